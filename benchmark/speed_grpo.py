"""The two sides of `benchmark.speed`'s GRPO rows: grpo_multiturn_sql.py, and TRL's GRPOTrainer."""

import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import grpo_multiturn_sql as script
from benchmark.speed_side import Job, peer_settings, run_side
from common import sql_tasks
from common.sql_tasks import Task

NO_CHECKPOINTING = "cleantune, no checkpointing"  # a second side of ours, since TRL's runs without it too


def choose_tasks(args: script.Args, schema_copies: int) -> list[Task]:
    """One question each about different databases, so that their prompts share no schema."""
    tasks = list({task.db: task for task in script.load_data(args)[0]}.values())[: args.questions_per_step]
    return [replace(task, schema="\n".join([task.schema] * schema_copies)) for task in tasks]


def gold_call(task: Task) -> str:
    """What the environment is told that a turn said, whatever was sampled, so that all episodes are equally long."""
    return f"<tool_call>{json.dumps({'name': 'execute_sql', 'arguments': {'sql_query': task.gold}})}</tool_call>"


def make_job(model: str | None, steps: int, new_tokens: int, turns: int = 1, schema_copies: int = 1) -> Job:
    args = script.Args(
        model=model or script.Args.model,
        data=str(sql_tasks.SAMPLE),
        schema_values=1,
        sft_steps=0,
        total_steps=steps,
        val_size=0,
        save_every=0,
        max_turns=turns,
        final_summary=False,
        max_turn_tokens=new_tokens // turns,
        questions_per_step=2,
        group_size=8,
        learning_rate=1e-6,
    )
    chat = script.load_chat(args)
    episodes = [script.start_episode(args, chat, task) for task in choose_tasks(args, schema_copies)]
    prompts, lengths = [episode.messages for episode in episodes], [len(episode.ids) for episode in episodes]
    return {"args": asdict(args), "prompts": prompts, "prompt_tokens": lengths, "schema_copies": schema_copies}


def run_ours(job: Job, take_turn: Callable[[], None]) -> None:
    args = script.Args(**job["args"] | {"run_dir": job["folder"]})
    args.activation_checkpointing = job["side"] != NO_CHECKPOINTING
    tasks = choose_tasks(args, job["schema_copies"])
    load, step, loss = script.load_model, script.env_step, script.grpo_loss
    calls = {task.db: gold_call(task) for task in tasks}
    ends = transformers.AutoTokenizer.from_pretrained(args.model).all_special_ids
    rewards = itertools.cycle([0.0, 1.0])

    def draw(*_: Any) -> list[Task]:  # the loop calls this once a step
        take_turn()
        return tasks

    def ban_ends(_: Any, __: Any, logits: torch.Tensor) -> None:
        if torch.is_inference_mode_enabled():  # which is while it samples
            logits[..., ends] = -1e4

    def load_without_end(*given: Any) -> transformers.PreTrainedModel:
        model = load(*given)
        model.get_output_embeddings().register_forward_hook(ban_ends)
        return model

    def env_step(args: script.Args, db: Path, _: str, turn: int) -> script.Outcome:
        return step(args, db, calls[db], turn)

    def checked_loss(*given: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        mask, advantages = given[4:6]
        assert mask.all() and mask.shape[1] == args.max_turns * args.max_turn_tokens and advantages.all()
        return loss(*given)

    changes: dict[str, Any] = {"load_model": load_without_end, "env_step": env_step, "grpo_loss": checked_loss}
    changes["in_threads"] = lambda _, function, *lists: list(
        map(function, *lists)
    )  # so that rewards alternate in order
    changes["compute_reward"] = lambda *_: next(rewards)
    with patch.multiple(script, **changes), patch.object(sql_tasks, "draw", draw):
        script.main(args)


def play_turns(job: Job) -> Callable[[list, Any], dict[str, Any]]:
    """A rollout for TRL. Its own tool loop refuses SmolLM2's chat template, so this one makes the same calls.

    As there, each turn is one padded batch for TRL's own generation, which reads the whole conversation again.
    """
    args = script.Args(**job["args"])
    chat = script.load_chat(args)
    tasks = {script.make_prompt(args, task): task for task in choose_tasks(args, job["schema_copies"])}

    def rollout(prompts: list, trainer: Any) -> dict[str, Any]:
        episodes = [script.start_episode(args, chat, tasks[prompt[-1]["content"]]) for prompt in prompts]
        for turn in range(1, args.max_turns + 1):
            written, *_ = trainer._generate_single_turn([episode.ids for episode in episodes], None, {}, 1)
            for episode, ids in zip(episodes, written, strict=True):
                episode.actions += range(len(episode.ids), len(episode.ids) + len(ids))
                episode.ids += ids
                episode.close_turn(chat)
                outcome = script.env_step(args, episode.task.db, gold_call(episode.task), turn)
                episode.add_outcome(chat, outcome, args.max_episode_tokens)

        played: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
        for episode in episodes:
            assert len(episode.actions) == args.max_turns * args.max_turn_tokens
            start, end = episode.actions[0], episode.actions[-1] + 1
            played["prompt_ids"].append(episode.ids[:start])
            played["completion_ids"].append(episode.ids[start:end])
            played["env_mask"].append([int(place in episode.actions) for place in range(start, end)])
        return played

    return rollout


def run_trl(job: Job, take_turn: Callable[[], None]) -> None:
    import datasets
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            take_turn()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert rollout or {len(ids) for ids in completion_ids} == {args.max_turn_tokens}
        return [float(index % 2) for index in range(len(completion_ids))]

    args = script.Args(**job["args"])
    rollout = play_turns(job) if args.max_turns > 1 else None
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
    given: dict[str, Any] = {"reward_funcs": reward, "rollout_func": rollout, "callbacks": [TakeTurns()]}
    trl.GRPOTrainer(args.model, args=config, train_dataset=data, **given).train()


if __name__ == "__main__":
    run_side(run_ours, run_trl)
