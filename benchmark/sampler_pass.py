"""The sampler's own work for a pass, on a model with no layers: groups of 8 episodes, each with its own prompt.

python -m benchmark.sampler_pass
"""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import tyro

import grpo_multiturn_sql as script
from benchmark import random_model
from common.sql_tasks import Task


def time_a_pass(model: str, groups: int, prompt_tokens: int) -> float:
    """The median seconds from one pass to the next, once all episodes are running."""
    args = script.Args(model=model, device="cpu", precision="fp32", max_turn_tokens=groups + 30)
    args.rollout_tokens = 10**9
    chat, sampler = script.load_chat(args), script.load_sampler(args, model)
    prompts = [random.Random(group).choices(range(256), k=prompt_tokens) for group in range(groups)]
    task = Task("", Path(), "")
    batches = [[script.Episode(task, [], list(ids), prompt_tokens) for _ in range(8)] for ids in prompts]
    starts: list[float] = []
    sampler.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    sampler.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :256])  # so no turn ends early
    with patch.object(script, "split_by_tokens", lambda *_, **__: list(batches)):  # a group joins in each pass
        script.rollout(args, sampler, chat, sum(batches, []), temperature=1.0)
    return statistics.median(after - before for before, after in itertools.pairwise(starts[groups : groups + 30]))


def main(groups: int = 32, prompt_tokens: tuple[int, ...] = (300, 3000)) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = random_model.save(Path(folder), random_model.NO_SIZE)
        for tokens in prompt_tokens:
            print(
                f"{8 * groups} episodes, prompts of {tokens} tokens: {1000 * time_a_pass(model, groups, tokens):.1f} ms"
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
