"""Time grpo_multiturn_sql.py's own RL loop beside TRL's GRPOTrainer. Nothing else should run meanwhile.

    pip install ".[benchmark]" && python -m benchmark.speed

Each side runs in its own process, so that its peak memory is its own, and they take turns a step at a time. All get
the same model, prompts and group size, write exactly --new-tokens tokens, and make one update a step with no KL term.
The reward alternates between 0 and 1, so that no episode is skipped for want of an advantage.
"""

import itertools
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
import tyro

import grpo_multiturn_sql as script
from common.sql_tasks import Task


@dataclass
class Settings:
    model: str = script.Args.model
    """a chat model's Hub name or folder"""
    steps: int = 3
    """timed steps, after one to warm up"""
    prompts: int = 2
    """prompts in a step, each about another database of the bundled sample (at most 4)"""
    group_size: int = 8
    """completions for each prompt"""
    new_tokens: int = 48
    """tokens in each completion"""
    peers: tuple[str, ...] = ("bf16:16", "bf16:4", "fp32:4")
    """TRL settings to try, as weights:micro-batch; the ratio is against the fastest"""
    output: Path | None = None
    """also write the result to this JSON file"""


def make_args(settings: Settings, folder: str) -> script.Args:
    return script.Args(
        model=settings.model,
        run_dir=folder,
        schema_values=1,
        sft_steps=0,
        total_steps=settings.steps + 2,  # it is stopped at the start of the last
        val_size=0,
        save_every=0,
        max_turns=1,
        final_summary=False,
        max_turn_tokens=settings.new_tokens,
        questions_per_step=settings.prompts,
        group_size=settings.group_size,
        learning_rate=1e-6,
    )


def choose_tasks(args: script.Args) -> list[Task]:
    return list({task.db: task for task in script.load_data(args)[0]}.values())[: args.questions_per_step]


def run_ours(args: script.Args, take_turn: Callable[[], None]) -> None:
    tasks, sample, update = choose_tasks(args), script.sample, script.grpo_update
    ends = transformers.AutoTokenizer.from_pretrained(args.model).all_special_ids
    rewards = itertools.cycle([0.0, 1.0])

    def draw_tasks(*_: Any, **__: Any) -> list[Task]:  # the loop calls this once a step
        take_turn()
        return tasks

    def sample_without_end(logits: torch.Tensor, *rest: Any) -> Any:
        logits[:, ends] = -1e4
        return sample(logits, *rest)

    def checked_update(*given: Any) -> dict[str, float]:
        episodes, advantages = given[-2:]
        assert advantages.all() and {len(episode.actions) for episode in episodes} == {args.max_turn_tokens}
        return update(*given)

    changes: dict[str, Any] = {"draw_tasks": draw_tasks, "sample": sample_without_end, "grpo_update": checked_update}
    with patch.multiple(script, compute_reward=lambda *_: next(rewards), **changes):
        script.main(args)


def run_trl(args: script.Args, take_turn: Callable[[], None], peer: str) -> None:
    import datasets
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            take_turn()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {args.max_turn_tokens}
        return [float(index % 2) for index in range(len(completion_ids))]

    chat = script.Chat(args.model, args.system_prompt)
    prompts = [script.start_episodes(args, chat, task)[0].messages for task in choose_tasks(args)]
    weights, micro_batch = peer.split(":")
    device, dtype = script.choose_hardware(args)
    config = trl.GRPOConfig(
        output_dir=args.run_dir,
        model_init_kwargs={"dtype": {"bf16": torch.bfloat16, "fp32": torch.float32}[weights]},
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=len(prompts) * args.group_size // int(micro_batch),
        num_generations=args.group_size,
        max_completion_length=args.max_turn_tokens,
        generation_kwargs={"min_new_tokens": args.max_turn_tokens},
        learning_rate=args.learning_rate,
        beta=0.0,
        max_steps=args.total_steps,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_dict({"prompt": prompts})
    trl.GRPOTrainer(args.model, reward_funcs=reward, args=config, train_dataset=data, callbacks=[TakeTurns()]).train()


def run_side(side: str, args: script.Args, pipe: Connection) -> None:
    def take_turn() -> None:
        """Report the end of a step with the peak memory so far, and wait for leave to start the next."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        pipe.send(peak / 1e9)
        if not pipe.recv():
            sys.exit()

    if side == "cleantune":
        run_ours(args, take_turn)
    else:
        run_trl(args, take_turn, side.removeprefix("trl "))


def main(settings: Settings) -> None:
    sides = ["cleantune", *(f"trl {peer}" for peer in settings.peers)]
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    memory, pipes, processes = {}, {}, []
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for number, side in enumerate(sides):
            args = make_args(settings, f"{folder}/{number}")
            pipes[side], other_end = context.Pipe()
            processes.append(context.Process(target=run_side, args=(side, args, other_end), daemon=True))
            processes[-1].start()
            other_end.close()
            pipes[side].recv()
        for step, side in itertools.product(range(settings.steps + 1), sides):
            start = time.perf_counter()
            pipes[side].send(True)
            memory[side] = pipes[side].recv()
            if step:
                seconds[side].append(time.perf_counter() - start)
        for side, process in zip(sides, processes, strict=True):
            pipes[side].send(False)
            process.join()

    chat = script.Chat(args.model, args.system_prompt)
    fastest = min(sides[1:], key=lambda side: statistics.median(seconds[side]))
    ratio = statistics.median(
        theirs / ours for ours, theirs in zip(seconds["cleantune"], seconds[fastest], strict=True)
    )
    result = {
        "ratio": ratio,
        "against": fastest,
        "seconds": seconds,
        "peak_gb": memory,
        "prompt_tokens": [len(script.start_episodes(args, chat, task)[0].ids) for task in choose_tasks(args)],
        "settings": vars(settings) | {"output": None},
        "versions": {package: version(package) for package in ("torch", "transformers", "trl")},
    }
    print()
    for side in sides:
        print(f"{side:<14}{statistics.median(seconds[side]):>7.1f} s a step{memory[side]:>7.1f} GB")
    print(f"{ratio:.1f} times as fast as {fastest}, on prompts of {result['prompt_tokens']} tokens")
    if settings.output:
        settings.output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
