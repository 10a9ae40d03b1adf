"""The two sides of `benchmark.speed`'s row of real work: the demo's RL steps, with real lengths, tool and rewards."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from unittest.mock import patch

import grpo_multiturn_sql as script
from benchmark import speed_grpo
from benchmark.speed_side import Job, run_side
from common import sql_tasks
from common.sql_draws import Draws
from common.sql_tasks import Task


def choose_tasks(args: script.Args) -> list[Task]:
    """Those of all steps, in order."""
    return sql_tasks.draw(script.load_data(args)[0], 1, args.total_steps * args.questions_per_step, "speed")


def make_job(model: str | None, steps: int, _: int) -> Job:
    """`model` is the demo's warm start."""
    args = script.Args(model=str(model), sft_steps=0, total_steps=steps, val_size=0, save_every=0, max_refills=0)
    args.warmup_steps, args.learning_rate = 0, 1e-6  # so that the two sides' episodes stay alike
    chat = script.load_chat(args)
    episodes = [script.start_episode(args, chat, task) for task in choose_tasks(args)]
    lengths = sorted(len(episode.ids) for episode in episodes)
    prompts = [episode.messages for episode in episodes]
    return {"args": asdict(args), "prompts": prompts, "prompt_tokens": [lengths[0], lengths[-1]]}


def run_ours(job: Job, take_turn: Callable[[], None]) -> None:
    args = script.Args(**job["args"] | {"run_dir": job["folder"]})
    tasks = choose_tasks(args)

    def draw(_: Draws, step: int, __: int, size: int) -> list[Task]:
        take_turn()
        return tasks[(step - 1) * size : step * size]

    with patch.object(Draws, "draw", draw):
        script.main(args)


def run_trl(job: Job, take_turn: Callable[[], None]) -> None:
    args = script.Args(**job["args"])
    chat, tasks = script.load_chat(args), {script.make_prompt(args, task): task for task in choose_tasks(args)}

    def rollout(prompts: list, trainer: Any) -> dict[str, Any]:
        episodes = [script.start_episode(args, chat, tasks[prompt[-1]["content"]]) for prompt in prompts]
        while running := [episode for episode in episodes if not episode.done]:
            speed_grpo.write_turns(trainer, running)
            script.end_turns(args, chat, running)
        return speed_grpo.for_trl(episodes) | {"earned": [script.episode_reward(args, each) for each in episodes]}

    speed_grpo.train_trl(job, take_turn, lambda earned, **_: earned, rollout, shuffle_dataset=False)


if __name__ == "__main__":
    run_side(run_ours, run_trl)
