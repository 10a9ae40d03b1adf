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

LONG = 19  # copies of the schema, which make prompts of 2,000 tokens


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
    changes["in_threads"] = lambda _, function, *lists: list(map(function, *lists))  # so that rewards alternate
    changes["compute_reward"] = lambda *_: next(rewards)
    with patch.multiple(script, **changes), patch.object(sql_tasks, "draw", draw):
        script.main(args)


def write_turns(trainer: Any, episodes: list[script.Episode]) -> None:
    """As in TRL's tool loop, a turn is one padded batch for its own generation, which reads the conversation again."""
    written, *_ = trainer._generate_single_turn([episode.ids for episode in episodes], None, {}, 1)
    for episode, ids in zip(episodes, written, strict=True):
        episode.actions += range(len(episode.ids), len(episode.ids) + len(ids))
        episode.ids += ids


def for_trl(episodes: list[script.Episode]) -> dict[str, Any]:
    """What its `rollout_func` returns."""
    played: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
    for episode in episodes:
        start, end = episode.actions[0], episode.actions[-1] + 1
        played["prompt_ids"].append(episode.ids[:start])
        played["completion_ids"].append(episode.ids[start:end])
        played["env_mask"].append([int(place in episode.actions) for place in range(start, end)])
    return played


def play_turns(job: Job) -> Callable[[list, Any], dict[str, Any]]:
    """A rollout for TRL. Its own tool loop refuses SmolLM2's chat template, so this one makes the same calls."""
    args = script.Args(**job["args"])
    chat = script.load_chat(args)
    tasks = {script.make_prompt(args, task): task for task in choose_tasks(args, job["schema_copies"])}

    def rollout(prompts: list, trainer: Any) -> dict[str, Any]:
        episodes = [script.start_episode(args, chat, tasks[prompt[-1]["content"]]) for prompt in prompts]
        for turn in range(1, args.max_turns + 1):
            write_turns(trainer, episodes)
            for episode in episodes:
                episode.close_turn(chat)
                outcome = script.env_step(args, episode.task.db, gold_call(episode.task), turn)
                episode.add_outcome(chat, outcome, args.max_episode_tokens)
        assert {len(episode.actions) for episode in episodes} == {args.max_turns * args.max_turn_tokens}
        return for_trl(episodes)

    return rollout


def run_trl(job: Job, take_turn: Callable[[], None]) -> None:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert rollout or {len(ids) for ids in completion_ids} == {tokens}
        return [float(index % 2) for index in range(len(completion_ids))]

    rollout, tokens = play_turns(job) if job["args"]["max_turns"] > 1 else None, job["args"]["max_turn_tokens"]
    train_trl(job, take_turn, reward, rollout, generation_kwargs={"min_new_tokens": tokens})


def train_trl(job: Job, take_turn: Callable, reward: Callable, rollout: Callable | None, **settings: Any) -> None:
    import datasets
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            take_turn()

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
        learning_rate=args.learning_rate,
        beta=0.0,
        max_steps=args.total_steps,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        **settings,
    )
    data = datasets.Dataset.from_dict({"prompt": job["prompts"]})
    given: dict[str, Any] = {"reward_funcs": reward, "rollout_func": rollout, "callbacks": [TakeTurns()]}
    trl.GRPOTrainer(args.model, args=config, train_dataset=data, **given).train()


if __name__ == "__main__":
    run_side(run_ours, run_trl)
