"""Reading questions as publishers and users save them, and splitting them."""

import csv
import io
import json
import random
import re
from dataclasses import replace

import pytest
from conftest import QUESTIONS, make_db, write_questions

from common import sql, sql_tasks
from common.sql_tasks import Task
from grpo_multiturn_sql import Args, load_data


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.json", '[{"question": "Één, two?", "query": "SELECT 1", "sql": {"from": []}, "db_id": "pets"}]'),
        ("a.JSONL", '\ufeff\r\n{"Question": "Één, two?", "gold_sql": "SELECT 1", "db_id": "pets"}\r\n\r\n'),
        ("a.csv", 'question,sql,db_id\n"Één, two?",SELECT 1,pets'),
        ("a.csv", "\ufeffMy questions\r\n\r\nid; Question ;QUERY;db_id;\r\n;;;\r\n7;Één, two?;SELECT 1;pets;\r\n"),
        ("a.tsv", "db_id\tquestion\tquery\npets\tÉén, two?\tSELECT 1\n"),
    ],
)
def test_formats(db, name, text):
    (db.parent / name).write_bytes(text.encode())
    assert sql_tasks.load(db.parent / name) == [Task("Één, two?", db, "SELECT 1")]


def test_any_text_survives_a_table(db):
    rng = random.Random(0)
    for delimiter in ",;\t":
        rows = [["x" + "".join(rng.choices(",;\t\"'\né ", k=6)) + "x" for _ in range(2)] for _ in range(50)]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([["question", "query"], *rows])
        (db.parent / "a.csv").write_bytes(text.getvalue().encode())
        assert [[task.question, task.gold] for task in sql_tasks.load(db.parent / "a.csv", db=db)] == rows


def test_quotes_in_an_unquoted_tsv_are_kept(db):
    (db.parent / "a.tsv").write_text('question\tquery\n"Rex" is how old?\tSELECT "a"\n"Tom\tSELECT 2\n')
    tasks = sql_tasks.load(db.parent / "a.tsv", db=db)
    assert [(task.question, task.gold) for task in tasks] == [('"Rex" is how old?', 'SELECT "a"'), ('"Tom', "SELECT 2")]


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.txt", b"", "ending in .json"),
        ("a.json", b"[]", "no questions"),
        ("a.json", b'{\n "data": []\n}', "JSON list"),
        ("a.json", b"[1]", "item 1"),
        ("a.json", b"[" * 100_000, "nested deeper"),
        ("a.jsonl", b"\n{", "line 2"),
        ("a.jsonl", b'{"query": "SELECT 1", "db_id": "pets"}', "line 1: `question`"),
        ("a.jsonl", b'{"question": "q", "sql": {}, "db_id": "pets"}', "gold query"),
        ("a.jsonl", b'{"question": "q", "sql": "SELECT 1"}', "--db"),
        ("a.jsonl", b'{"question": "q", "sql": "SELECT 1", "db_id": "cats"}', "no database 'cats'"),
        ("a.csv", b"text,query\nq,SELECT 1", "no header"),
        ("a.csv", b"db_id,question,query\npets,q,SELECT 1, 2", "row 2: more cells"),
        ("a.csv", b'db_id,question,query\npets,q,"SELECT 1\npets,r,SELECT 2', "not valid CSV"),
        ("a.csv", "question,query".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(db, name, data, message):
    (db.parent / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        sql_tasks.load(db.parent / name)


def test_spider_layout(tmp_path):
    for file, folder in ("train_spider", "database"), ("dev", "database"), ("test", "test_database"):
        write_questions(tmp_path / f"{file}.json", db_id=file)
        db = make_db(tmp_path / folder / file / f"{file}.sqlite")
        assert sql_tasks.load(tmp_path / f"{file}.json")[0].db == db
    splits = sql_tasks.find_splits(tmp_path)
    assert splits["test"] == (tmp_path / "test.json", tmp_path / "test_database")
    train, _, test = load_data(Args(data=str(tmp_path)))
    assert (train[0].db.stem, test[0].db.stem) == ("train_spider", "dev")


def test_bird_layout(tmp_path, overlap):
    row = {"db_id": "pets", "question": "q", "SQL": "SELECT 1", "evidence": "a hint", "difficulty": "simple"}
    make_db(tmp_path / "train/train_databases/train_databases/pets/pets.sqlite")
    db = make_db(tmp_path / "dev_20240627/dev_databases/pets/pets.sqlite")
    for file in "train/train.json", "dev_20240627/dev.json":
        (tmp_path / file).write_text(json.dumps([row]))
    train, _, test = load_data(Args(data=str(tmp_path)))
    assert [replace(task, schema="") for task in test] == [Task("q", db, "SELECT 1", "a hint", "simple", "bird")]
    assert train[0].db.parent.parent.name == "train_databases"


def test_our_splits_share_no_question_and_follow_the_data_seed(db):
    questions = [(text, f"SELECT {n}") for n in range(30) for text in (f"number {n}?", f"Number  {n}?")]
    args = Args(data=str(write_questions(db.parent / "q.json", questions)))
    splits = load_data(args)
    golds = [{task.gold for task in tasks} for tasks in splits]
    assert all(golds) and sum(map(len, golds)) == len(set.union(*golds)) == 30
    assert load_data(replace(args, seed=5)) == splits != load_data(replace(args, data_seed=5))
    assert load_data(replace(args, eval_only=True))[2] == splits[2]


def test_failing_and_empty_gold_queries_leave_training_only(db, capsys, overlap):
    questions = [QUESTIONS[0], ("broken", "SELECT nope"), ("empty", "SELECT 1 WHERE 0")]
    file = str(write_questions(db.parent / "q.json", questions))
    args = Args(data=file, eval_data=file, val_size=0)
    train, _, test = load_data(args)
    assert [task.question for task in train] == ["How many pets?"] and len(test) == 3
    assert "'broken' fails on pets.sqlite: no such column: nope" in capsys.readouterr().out
    assert len(load_data(replace(args, keep_empty_gold=True))[0]) == 2


def test_spider_validates_on_whole_databases(spider):
    train, val, test = load_data(Args(data=str(spider), val_size=200))
    assert (len(val), len(test)) == (200, 972)
    assert not {task.db for task in train} & {task.db for task in val + test}


def test_bundled_sample_holds_out_new_queries():
    splits = [sql_tasks.load(*split) for split in sql_tasks.find_splits(sql_tasks.SAMPLE).values()]
    assert len(splits) == 3 and all(sql_tasks.check_gold(tasks) == tasks for tasks in splits)
    shapes = [{re.sub(r"'[^']*'|(?<=[<>=] )\d+", "?", task.gold) for task in tasks} for tasks in splits]
    assert sum(map(len, shapes)) == len(set.union(*shapes))


def test_the_results_sample_has_only_results_for_the_database_that_it_scores():
    folder = sql_tasks.SAMPLE.with_name("results")
    shapes = []
    for name, split in sql_tasks.find_splits(folder).items():
        rows = [json.loads(line) for line in split.file.read_text().splitlines()]
        assert all(("query" in row) == (row["db_id"] != "rental") for row in rows)
        assert name == "train" or {row["db_id"] for row in rows} == {"rental"}
        asked = [(task, row) for task, row in zip(sql_tasks.load(*split), rows, strict=True) if "answer" in row]
        assert all(sql.match(task.db, task.gold, row["withheld_query"]) for task, row in asked)
        shapes.append({re.sub(r"'[^']*'|(?<=[<>=] )\d+", "?", row["withheld_query"]) for _, row in asked})
    assert len(shapes) == 3 and sum(map(len, shapes)) == len(set.union(*shapes))


def test_files_for_spiders_evaluator(db):
    answers = ["SELECT 1 -- one\n+\t'a\nb';", None, "-- nothing"]
    sql_tasks.write_for_spider(db.parent, [Task("q", db, "SELECT\n1")] * 3, answers)
    assert (db.parent / "predictions.sql").read_text() == "SELECT 1 + 'a b'\nno answer\nno answer\n"
    assert (db.parent / "gold.sql").read_text() == "SELECT 1\tpets\n" * 3
    assert sql.execute(db, "no answer").error


@pytest.mark.parametrize("together", [1, 4])
def test_an_epoch_draws_each_task_once_with_so_many_of_a_database_in_a_row(together):
    tasks = [Task(str(number), f"db{number % 10}", "") for number in range(80)]
    steps = [sql_tasks.draw(tasks, step, 8, "seed", together) for step in range(1, 11)]
    assert sorted((task for step in steps for task in step), key=lambda task: int(task.question)) == tasks
    databases = sum(len({task.db for task in step}) for step in steps) / len(steps)
    assert databases > 5 if together == 1 else databases <= 2
