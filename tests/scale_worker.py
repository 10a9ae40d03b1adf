"""Runs grpo_multiturn_sql.py's `main` on a list of jobs, alone or under torchrun, for test_multiturn_scale.py.

The sampler is replaced by scripted episodes that depend on their question alone, so that any number of processes gets
the same rollouts. A job without "scripted" samples for real.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

import grpo_multiturn_sql as script


def scripted_rollout(args, model, chat, episodes, temperature, rng):
    """Questions about owners get only wrong answers, so no signal, and shorter episodes."""
    played = Counter()
    for episode in episodes:
        played[episode.task] += 1
        right = "owner" not in episode.task.gold and played[episode.task] == 1
        answer = episode.task.gold if right else f"SELECT {100 + played[episode.task]}"
        ids = chat.encode("@USER@", answer)
        episode.actions += range(len(episode.ids), len(episode.ids) + len(ids))
        episode.ids += ids
        episode.logprobs, episode.entropies = [0.0] * len(ids), [0.0] * len(ids)
        script.end_turn(args, chat, episode, answer, script.Outcome(answer=answer))
    return 0.0


def run(job):
    args = script.Args(**job["args"])
    seen = {"gradients": [], "written": [], "evaluated": [], "queries": []}
    step, write, measure, ask = script.optimizer_step, script.write_file, script.measure, script.sql._Pool.ask_worker

    def optimizer_step(args, optimizer):
        weights = optimizer.param_groups[0]["params"]
        seen["gradients"].append([script.whole(each.grad).clone() for each in weights if each.grad is not None])
        return step(args, optimizer)

    def write_file(path, writer):
        seen["written"].append(path.name)
        write(path, writer)

    def counted_measure(args, groups):
        seen["evaluated"].append([group[0].task.question for group in groups])
        return measure(args, groups)

    def timed_ask(pool, request):
        reply = ask(pool, request)
        seen["queries"].append(time.time())
        return reply

    changes = {"optimizer_step": optimizer_step, "write_file": write_file, "measure": counted_measure}
    changes |= {"rollout": scripted_rollout} if job.get("scripted") else {}
    with patch.multiple(script, **changes), patch.object(script.sql._Pool, "ask_worker", timed_ask):
        script.main(args)
    torch.save(seen, f"{args.run_dir}.{script.PROCESSES}.{script.RANK}.pt")


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(job)
