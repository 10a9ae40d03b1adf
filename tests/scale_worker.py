"""Runs grpo_multiturn_sql.py's `main` on a list of jobs, alone or through the tool, for test_train_distributed.py.

The sampler is replaced by scripted episodes that depend on their question alone, so that any number of processes gets
the same rollouts. A job without "scripted" samples for real.
"""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import grpo_multiturn_sql as script
from common import sql_pool, sql_scores
from tools import train_distributed
from tools.train_distributed import PROCESSES, RANK, whole


def scripted_rollout(args, model, chat, episodes, temperature):
    """Questions about owners get only wrong answers, so no signal, and shorter episodes."""
    for number, episode in enumerate(episodes):
        attempt = number % args.group_size if temperature else 0
        answer = episode.task.gold if "owner" not in episode.task.gold and attempt == 0 else f"SELECT {100 + attempt}"
        for token in chat.encode(answer):
            episode.add_action(token, 0.0, 0.0)
        episode.close_turn(chat)
        episode.add_outcome(chat, script.Outcome(answer=answer), args.max_episode_tokens)
    return 0.0


def run(job):
    args = script.Args(**job["args"])
    seen = {"gradients": [], "written": [], "evaluated": [], "queries": []}
    step, swap, judge, ask = script.optimizer_step, os.replace, sql_scores.judge, sql_pool._Pool.ask_worker

    def optimizer_step(args, optimizer, learning_rate):
        weights = optimizer.param_groups[0]["params"]
        seen["gradients"].append([whole(each.grad).clone() for each in weights if each.grad is not None])
        if job.get("stop") and RANK == 1 and len(seen["gradients"]) == 2:
            signal.raise_signal(signal.SIGINT)
        return step(args, optimizer, learning_rate)

    def noted_swap(new, path):
        seen["written"].append(Path(path).name)
        swap(new, path)

    def counted_judge(group, *rest):
        seen["evaluated"].append(group[0].task.question)
        return judge(group, *rest)

    def timed_ask(pool, request):
        reply = ask(pool, request)
        seen["queries"].append(time.time())
        return reply

    changes = {"optimizer_step": optimizer_step} | ({"rollout": scripted_rollout} if job.get("scripted") else {})
    with (
        patch.multiple(script, **changes),
        patch.object(sql_pool._Pool, "ask_worker", timed_ask),
        patch.object(os, "replace", noted_swap),
        patch.object(sql_scores, "judge", counted_judge),
        pytest.raises(SystemExit, match="stopped") if job.get("stop") else contextlib.nullcontext(),
    ):
        script.main(args)
    torch.save(seen, f"{args.run_dir}.{PROCESSES}.{RANK}.pt")


if __name__ == "__main__":
    train_distributed.load_script(Path(script.__file__))
    script = train_distributed.script
    train_distributed.start_processes(script.Args(device="cpu"))
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(job)
    torch.distributed.destroy_process_group()
