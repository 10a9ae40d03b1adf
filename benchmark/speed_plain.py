"""Plain stand-ins for the parts of the main script's fast path. `benchmark.speed_study` runs this as a side."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

import grpo_multiturn_sql as script
from benchmark import speed_grpo
from benchmark.speed_side import Job, run_side

action_logprobs = script.action_logprobs


def generate(args: script.Args, model: Any, chat: script.Chat, episodes: list[script.Episode], *_: Any) -> float:
    """One turn by `model.generate` on a padded batch, in which each episode has its own copy of the prompt."""
    prompts = {"input_ids": [episode.ids for episode in episodes]}
    batch = chat.tokenizer.pad(prompts, padding_side="left", return_tensors="pt").to(model.device)
    count = args.max_turn_tokens
    written = model.generate(**batch, do_sample=True, top_k=0, min_new_tokens=count, max_new_tokens=count)
    for episode, ids in zip(episodes, written[:, -count:].tolist(), strict=True):
        episode.actions += range(len(episode.ids), len(episode.ids) + count)
        episode.ids += ids
        episode.logprobs += [0.0] * count  # only losses/sampler_gap reads them
    return 0.0


def one_episode_a_pass(args: script.Args, model: Any, batch: list[script.Episode], temperature: float) -> torch.Tensor:
    rows = [action_logprobs(args, model, [episode], temperature)[0] for episode in batch]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def with_old_policy_pass(*given: Any) -> torch.Tensor:
    with torch.no_grad():
        action_logprobs(*given)
    return action_logprobs(*given)


PARTS: dict[str, tuple[str, Callable]] = {  # the script's function that each replaces, and its stand-in
    "the shared sampler": ("rollout", generate),
    "packing in the update": ("action_logprobs", one_episode_a_pass),
    "reusing the update's pass": ("action_logprobs", with_old_policy_pass),
}


def stand_in(part: str | None) -> Any:
    """A context in which the script runs without that part."""
    return patch.object(script, *PARTS[part]) if part else contextlib.nullcontext()


def run_without(job: Job, take_turn: Callable[[], None]) -> None:
    with stand_in(job["without"]):
        speed_grpo.run_ours(job, take_turn)


if __name__ == "__main__":
    run_side(run_without, speed_grpo.run_trl)
