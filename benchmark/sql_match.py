"""Measure `sql.match`: agreement with the official evaluators, pairs a second, and what the twins catch and spare.

CLEANTUNE_DATA=path/to/data python -m benchmark.sql_match
"""

import json
import os
import shutil
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from benchmark import sql_copies
from common import sql, sql_tasks

Pair = tuple[Path, str, str]  # a database, a gold query and an answer
COPIES = {
    "constants": sql_copies.constant,
    "constants from a table": sql_copies.constant_from_table,
    "id lists": sql_copies.id_list,
}


def read_cases(spider: Path) -> list[dict[str, Any]]:
    cases = [json.loads(line) for line in (spider / "exec_match_cases.jsonl").read_text(encoding="utf-8").splitlines()]
    return [case | {"db": spider / "database" / case["db_id"] / f"{case['db_id']}.sqlite"} for case in cases]


def labelled_right(spider: Path) -> list[Pair]:
    return [(case["db"], case["gold"], case["pred"]) for case in read_cases(spider) if case["spider_keep_distinct"]]


def build(questions: Path, make: Callable[[Path, str], str | None]) -> list[Pair]:
    """The answers of one kind that match without the twins."""
    pairs = [(task.db, task.gold, make(task.db, task.gold)) for task in sql_tasks.load(questions)]
    return [(db, gold, pred) for db, gold, pred in pairs if pred and sql.match(db, gold, pred)]


def rejected(pairs: list[Pair]) -> list[Pair]:
    """Those that match, but not with the twins."""
    return [pair for pair in pairs if sql.match(*pair) and not sql.match(*pair, twins=sql.DEFAULT_TWINS)]


def count_padded(copies: dict[str, list[Pair]], size: int = 2**30) -> Counter:
    """How many of each kind are caught when their database has another table of `size` bytes."""
    caught: Counter = Counter()
    for db in sorted({pair[0] for pairs in copies.values() for pair in pairs}):
        with tempfile.TemporaryDirectory() as folder:
            padded = Path(shutil.copyfile(db, Path(folder, db.name)))
            with closing(sqlite3.connect(padded)) as connection:
                connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE filler (x)")
                connection.executemany("INSERT INTO filler VALUES (zeroblob(?))", [[size // 64]] * 64)
                connection.commit()
            for kind, pairs in copies.items():
                caught[kind] += len(rejected([(padded, gold, pred) for other, gold, pred in pairs if other == db]))
            sql.configure()  # closes the file
    return caught


def main() -> None:
    if "CLEANTUNE_DATA" not in os.environ:
        sys.exit("error: set CLEANTUNE_DATA to the folder that holds spider/ and bird/ (see docs/data.md)")
    spider, bird = Path(os.environ["CLEANTUNE_DATA"], "spider"), Path(os.environ["CLEANTUNE_DATA"], "bird")
    cases = read_cases(spider)
    settings: list[tuple[sql.Rule, int]] = [(rule, 0) for rule in get_args(sql.Rule)]
    settings.append(("sound", sql.DEFAULT_TWINS))
    for rule, twins in settings:
        rates = []
        for _ in range(5):
            sql.configure()  # new workers and an empty cache
            start = time.perf_counter()
            verdicts = [sql.match(case["db"], case["gold"], case["pred"], rule=rule, twins=twins) for case in cases]
            rates.append(len(cases) / (time.perf_counter() - start))
        label = rule if rule in cases[0] else "spider_keep_distinct"
        agree = sum(verdict == case[label] for verdict, case in zip(verdicts, cases, strict=True))
        speed = f"{statistics.median(rates):.0f} pairs a second"
        print(f"{rule}, {twins} twins: agrees with {label}'s labels on {agree} of {len(cases)}; {speed}")

    right = {"labelled right": labelled_right(spider), "BIRD look-ups": build(bird / "dev.json", sql_copies.look_up)}
    for kind, pairs in right.items():
        print(f"{kind}: {len(rejected(pairs))} of {len(pairs)} rejected")
        for db, gold, pred in rejected(pairs):
            print(f"  {db.stem}\n    gold:   {sql.clean(gold)}\n    answer: {sql.clean(pred)}")

    copies = {kind: build(spider / "dev.json", make) for kind, make in COPIES.items()}
    padded = count_padded(copies)
    for kind, pairs in copies.items():
        print(f"{kind}: {len(rejected(pairs))} of {len(pairs)} caught, and {padded[kind]} in files padded to 1 GB")


if __name__ == "__main__":
    main()
