"""The two sides of `benchmark.speed`'s GRPO row: grpo_multiturn_sql.py, and TRL's GRPOTrainer."""

import itertools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from unittest.mock import patch

import torch
import transformers

import grpo_multiturn_sql as script
from benchmark.speed_side import Job, peer_settings, run_side
from common.sql_tasks import Task


def choose_tasks(args: script.Args) -> list[Task]:
    """One question each about different databases, so that their prompts share no schema."""
    return list({task.db: task for task in script.load_data(args)[0]}.values())[: args.questions_per_step]


def make_job(model: str | None, steps: int, new_tokens: int) -> Job:
    args = script.Args(
        model=model or script.Args.model,
        schema_values=1,
        sft_steps=0,
        total_steps=steps,
        val_size=0,
        save_every=0,
        max_turns=1,
        final_summary=False,
        max_turn_tokens=new_tokens,
        questions_per_step=2,
        group_size=8,
        learning_rate=1e-6,
    )
    chat = script.Chat(args.model, args.system_prompt)
    episodes = [script.start_episodes(args, chat, task)[0] for task in choose_tasks(args)]
    prompts, lengths = [episode.messages for episode in episodes], [len(episode.ids) for episode in episodes]
    return {"args": asdict(args), "prompts": prompts, "prompt_tokens": lengths}


def run_ours(job: Job, take_turn: Callable[[], None]) -> None:
    args = script.Args(**job["args"] | {"run_dir": job["folder"]})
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


def run_trl(job: Job, take_turn: Callable[[], None]) -> None:
    import datasets
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            take_turn()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {args.max_turn_tokens}
        return [float(index % 2) for index in range(len(completion_ids))]

    args = script.Args(**job["args"])
    weights, micro_batch = peer_settings(job)
    device, dtype = script.choose_hardware(args)
    config = trl.GRPOConfig(
        output_dir=job["folder"],
        model_init_kwargs={"dtype": weights},
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=args.questions_per_step * args.group_size // micro_batch,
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
    data = datasets.Dataset.from_dict({"prompt": job["prompts"]})
    trl.GRPOTrainer(args.model, reward_funcs=reward, args=config, train_dataset=data, callbacks=[TakeTurns()]).train()


if __name__ == "__main__":
    run_side(run_ours, run_trl)
