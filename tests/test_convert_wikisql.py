"""tools/convert_wikisql.py, on a table written for this test."""

import json
import random

import pytest

from common import sql, sql_tasks
from tools import convert_wikisql

TABLE = {
    "id": "1-23-4",
    "header": ["Home team", "home  team", "Crowd", "From", 'Pitch "{0}"', ""],
    "types": ["text", "text", "real", "text", "text", "real"],
    "rows": [
        ["Northside", "ÉTOILE", "48,065", "1998", "King's; -- Park", 1],
        ["Harbour", "Valley", 900, "2001", "Dock", "n/a"],
        ["Harbour", "Hill", "1,200.5", "2004", "Dock", -3],
    ],
}
CASES = [
    ({"sel": 2, "agg": 0, "conds": [[0, 0, "northside"]]}, [48065]),
    ({"sel": 0, "agg": 0, "conds": [[1, 0, "étoile"]]}, ["Northside"]),
    ({"sel": 1, "agg": 0, "conds": [[2, 1, "1,000"], [2, 2, 2000]]}, ["Hill"]),
    ({"sel": 2, "agg": 4, "conds": []}, [50165.5]),
    ({"sel": 4, "agg": 3, "conds": [[3, 0, 2001]]}, [1]),
    ({"sel": 3, "agg": 1, "conds": [[4, 0, "king's; -- park"]]}, ["1998"]),
    ({"sel": 2, "agg": 2, "conds": [[5, 0, "1st"]]}, [48065]),
    ({"sel": 2, "agg": 5, "conds": [[5, 0, "n/a"]]}, [900]),
    ({"sel": 3, "agg": 0, "conds": [[5, 2, "-2"]]}, ["2004"]),
]


def write_source(folder, table=TABLE, parsed=tuple(case[0] for case in CASES)):
    questions = [json.dumps({"question": "Which?", "table_id": "1-23-4", "sql": each}) for each in parsed]
    for split in ("train", "dev", "test"):
        (folder / f"{split}.tables.jsonl").write_text(json.dumps(table))
        (folder / f"{split}.jsonl").write_text("\r\n\r\n".join(questions), encoding="utf-8-sig")


def test_the_gold_queries_give_the_right_rows(tmp_path):
    write_source(tmp_path)
    convert_wikisql.main(tmp_path, tmp_path / "out")
    splits = sql_tasks.find_splits(tmp_path / "out")
    assert splits.keys() == {"train", "val", "test"}
    tasks = sql_tasks.load(*splits["test"])
    assert [[cell for (cell,) in sql.execute(task.db, task.gold).rows] for task in tasks] == [c[1] for c in CASES]
    assert sql.columns(tasks[0].db) == {
        "records": ["Home team", "home team 2", "Crowd", "From", 'Pitch "{0}"', "column"]
    }
    with pytest.raises(SystemExit, match="exists already"):
        convert_wikisql.main(tmp_path, tmp_path / "out")


def test_column_names_never_collide():
    rng = random.Random(0)
    for _ in range(200):
        names = convert_wikisql.name_columns(rng.choices(["a", "A", "a 2", " a ", "", "column"], k=6))
        assert len({name.lower() for name in names}) == 6 and all(names)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"table": TABLE | {"id": "../x"}}, "train.tables.jsonl, line 1.*file's name"),
        ({"table": TABLE | {"rows": [["short"]]}}, "train.tables.jsonl, line 1"),
        ({"table": TABLE | {"id": "other"}}, "train.jsonl, line 1.*1-23-4"),
        ({"parsed": [CASES[0][0], {"sel": -1, "agg": 0, "conds": []}]}, "train.jsonl, line 3"),
    ],
)
def test_a_bad_line_is_named_and_leaves_nothing(tmp_path, change, message):
    write_source(tmp_path, **change)
    with pytest.raises(SystemExit, match=message):
        convert_wikisql.main(tmp_path, tmp_path / "out")
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
