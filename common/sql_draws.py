"""Which questions each stage of the main job trains on, and which of them an RL step gets."""

import json
import random
from collections import Counter
from functools import cache
from itertools import groupby
from pathlib import Path

from common import sql_tasks
from common.sql_tasks import Task


def share_out(tasks: list[Task], rl_share: float, seed: int) -> tuple[list[Task], list[Task]]:
    """The warm start's questions and RL's. With a share, RL gets whole databases that the warm start never sees."""
    if not rl_share or not tasks:
        return tasks, tasks
    has_several = len({task.db for task in tasks}) > 1
    size = max(1, round(rl_share * len(tasks)))
    taught, kept = sql_tasks.hold_out(tasks, size, seed, "database" if has_several else "query")
    if not kept:
        raise ValueError("--rl-share needs at least two different gold queries")
    return taught, kept


@cache
def _key(db_id: str, question: str, gold: str) -> tuple[str, str]:
    return db_id, sql_tasks.what_is_asked(question, gold)


class Draws:
    """Questions in epochs. One whose groups have tied, as when all are right or all wrong, comes up less often."""

    def __init__(self, tasks: list[Task], seed: str, episodes_file: Path) -> None:
        self.tasks, self.seed = tasks, seed
        self.ties: Counter = Counter()  # in a row, for a question with its paraphrases
        with open(episodes_file, encoding="utf-8") as lines:  # so that a resumed run draws as an unbroken one
            for _, records in groupby(map(json.loads, lines), lambda record: record["step"]):
                self.note(list(records))

    def note(self, records: list[dict]) -> None:
        """Take in a step's lines of episodes.jsonl."""
        keys = [_key(record["db_id"], record["question"], record["reference"]) for record in records]
        with_signal = {key for key, record in zip(keys, records, strict=True) if record["advantage"]}
        for key in set(keys):
            self.ties[key] = 0 if key in with_signal else self.ties[key] + 1

    def chance(self, task: Task) -> float:
        """It halves with each tie, down to a sixteenth, as the model may have changed since."""
        return 0.5 ** min(4, self.ties[_key(task.db.stem, task.question, task.gold)])

    def draw(self, step: int, refill: int, size: int) -> list[Task]:
        """For a step's first rollout, whose `refill` is 0, or for a later one."""
        rng = random.Random(f"{self.seed} {step} {refill}")
        chances = [self.chance(task) for task in self.tasks]
        if refill:
            return choose(rng, self.tasks, chances, size)
        drawn = sql_tasks.draw(self.tasks, step, size, self.seed)
        kept = [task for task in drawn if rng.random() < self.chance(task)]
        return kept + choose(rng, self.tasks, chances, size - len(kept))


def choose(rng: random.Random, tasks: list[Task], chances: list[float], size: int) -> list[Task]:
    """By their chances, and none twice while there are others (Efraimidis and Spirakis, 2006)."""
    keys = [rng.expovariate(chance) for chance in chances]
    order = sorted(range(len(tasks)), key=keys.__getitem__)
    return [tasks[order[place % len(order)]] for place in range(size)]
