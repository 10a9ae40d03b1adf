"""Runs jobs of grpo_multiturn_sql.py through the tool for test_vllm.py: on an engine, or replaying what one played."""

import copy
import importlib
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

import grpo_multiturn_sql as script
from tools import train_distributed, vllm_engine


def env_step(args, db, text, turn):
    """Episodes have one or two turns."""
    return script.Outcome("rows") if turn == 1 and text.isupper() else script.Outcome(answer=text)


def episode_reward(args, episode):
    return float(episode.ids[episode.actions[0]] % 2)


def run(job):
    args, seen = script.Args(**job["args"]), {"gradients": [], "rollouts": []}
    step, play = script.optimizer_step, script.rollout
    recorded = iter(torch.load(job["replay"], weights_only=False)["rollouts"] if "replay" in job else [])

    def optimizer_step(args, optimizer, learning_rate):
        weights = [each for each in optimizer.param_groups[0]["params"] if each.grad is not None]
        seen["gradients"].append([train_distributed.whole(each.grad).flatten().clone() for each in weights])
        return step(args, optimizer, learning_rate)

    def rollout(args, model, chat, episodes, temperature):
        if "replay" in job:
            episodes[:] = next(recorded)
        else:
            play(args, model, chat, episodes, temperature)
        seen["rollouts"].append(copy.deepcopy(episodes))
        return 0.0

    with ExitStack() as patches:
        changes = {"optimizer_step": optimizer_step, "rollout": rollout, "env_step": env_step}
        patches.enter_context(patch.multiple(script, **changes, episode_reward=episode_reward))
        if job.get("skip_sync"):
            patches.enter_context(patch.object(vllm_engine.Engine, "sync", lambda *_: None))
        script.main(args)
    if train_distributed.RANK == 0:
        torch.save(seen, f"{args.run_dir}.pt")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        importlib.import_module("cpu_kernels")
    if sys.argv[1].endswith(".py"):  # the tool's own command line
        sys.exit(train_distributed.main(sys.argv[1:]))
    train_distributed.load_script(Path(script.__file__))
    script = train_distributed.script
    train_distributed.choose_engine(["--engine=vllm"])
    train_distributed.start_processes(script.Args(device="cpu"))
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(job)
    train_distributed.stop_processes()
