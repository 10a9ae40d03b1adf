"""Measure `sql.match` on Spider: agreement with the official evaluator, pairs a second, and what twins catch.

CLEANTUNE_DATA=path/to/data python -m benchmark.sql_match
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, get_args

from common import sql, sql_tasks


def read_cases(spider: Path) -> list[dict[str, Any]]:
    cases = [json.loads(line) for line in (spider / "exec_match_cases.jsonl").read_text(encoding="utf-8").splitlines()]
    return [case | {"db": spider / "database" / case["db_id"] / f"{case['db_id']}.sqlite"} for case in cases]


def literal(value: Any) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def constant_answers(spider: Path) -> list[tuple[sql_tasks.Task, str]]:
    """For each dev question with one to three rows, the query that just spells those rows out."""
    answers = []
    for task in sql_tasks.load(spider / "dev.json"):
        rows = sql.execute(task.db, task.gold).rows
        if 1 <= len(rows) <= 3:
            answers.append((task, " UNION ALL ".join("SELECT " + ", ".join(map(literal, row)) for row in rows)))
    return answers


def twin_counts(spider: Path, twins: int) -> dict[str, int]:
    def passes(db: Path, gold: str, pred: str, twins: int) -> bool:
        return sql.match(db, gold, pred, rule="spider_keep_distinct", twins=twins)

    constants = [(task.db, task.gold, pred) for task, pred in constant_answers(spider)]
    right = [(case["db"], case["gold"], case["pred"]) for case in read_cases(spider) if case["spider_keep_distinct"]]
    return {
        "constants": len(constants),
        "caught": sum(passes(*pair, 0) and not passes(*pair, twins) for pair in constants),
        "labelled_right": len(right),
        "rejected": sum(passes(*pair, 0) and not passes(*pair, twins) for pair in right),
    }


def main() -> None:
    if "CLEANTUNE_DATA" not in os.environ:
        sys.exit("error: set CLEANTUNE_DATA to the folder that holds spider/ (see docs/data.md)")
    spider = Path(os.environ["CLEANTUNE_DATA"]) / "spider"
    cases = read_cases(spider)
    for rule in get_args(sql.Rule):
        rates = []
        for _ in range(5):
            sql.configure()  # new workers and an empty cache
            start = time.perf_counter()
            agree = sum(sql.match(case["db"], case["gold"], case["pred"], rule=rule) == case[rule] for case in cases)
            rates.append(len(cases) / (time.perf_counter() - start))
        print(f"{rule}: agrees on {agree} of {len(cases)}, {statistics.median(rates):.0f} pairs a second")
    for twins in sorted({1, 2, sql.DEFAULT_TWINS, 6}):
        print(f"twins={twins}: {twin_counts(spider, twins)}")


if __name__ == "__main__":
    main()
