"""Every script: no held-out input is trained on, and no file is passed over or misread."""

import csv
import json
import random
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import toy_jobs
from conftest import QUESTIONS, make_db, write_questions, write_shop

import grpo_multiturn_sql
import grpo_rec
import ppo_detox
from common import detox_tasks, icd_tasks, sql_tasks, tables

ROWS = {  # for each script, the nth row of its data
    "grpo_multiturn_sql": lambda n: {"question": f"Number {n}?", "query": f"SELECT {n + 1}", "db_id": "pets"},
    "ppo_detox": lambda n: {"toxic": f"dumb cat {n}", "neutral": f"cat {n}"},
    "grpo_rec": lambda n: {"history_item_id": [n % 10, n // 10], "item_id": 1},
    "grpo_pointer_icd": lambda n: {"question": f"Number {n}?", "answers": ["a", "b"]},
}
ROWS["ppo_text2sql"] = ROWS["grpo_multiturn_sql"]


def write(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [list(rows[0]), *([str(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Notes"])
        sheet = book.create_sheet("Data")
        for row in [["A title"], [], *cells]:
            sheet.append(row)
        book.save(path)
    else:
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows(cells)
    return str(path)


class Job:
    """A script whose data is the folder `own`."""

    def __init__(self, script):
        self.script, self.is_rec = script, script is grpo_rec
        make_db(Path("own/pets.sqlite"))
        write_shop(Path("own"))
        Path("own/train/shop.csv").unlink()

    def put(self, split, numbers, suffix=".csv"):
        name = f"own/{split}/shop{suffix}" if self.is_rec else f"own/{split}{suffix}"
        return write(name, [ROWS[self.script.__name__](number) for number in numbers])

    def load(self, *flags):
        """The numbers of the training, validation and reported rows."""
        data = self.script.load_data(toy_jobs.make_args(self.script, "--data=own", *flags))
        if self.is_rec:
            return [sorted(int("".join(reversed(row.history))) for row in rows) for rows in data[1:]]
        texts = [[getattr(row, "source", None) or row.question for row in rows] for rows in data[:3]]
        return [sorted(int(text.split()[-1].strip("?")) for text in each) for each in texts]


@pytest.fixture(params=toy_jobs.FLAGS)
def job(request, tmp_path, monkeypatch):
    return Job(toy_jobs.set_up(request.param, tmp_path, monkeypatch))


def test_rows_that_a_flag_names_leave_training_with_a_count(job, capsys):
    job.put("train", range(20))
    reported, validation = job.put("some", [0, 1, 2]), job.put("more", [2, 3, 4])
    train, val, test = job.load(f"--eval-data={reported}", f"--val-data={validation}", "--eval-size=1")
    assert (train, val, len(test)) == (list(range(5, 20)), [3, 4], 1)
    printed = capsys.readouterr().out
    assert "training examples left out" in printed and "as they are also reported ones: 1" in printed
    train, val, test = job.load(f"--eval-data={reported}")
    assert sorted(train + val) == list(range(3, 20)) and test == [0, 1, 2]
    train, val, test = job.load(f"--val-data={validation}")
    assert not set(train) & set(val + test) and not set(val) & set(test)
    with pytest.raises(ValueError, match="every training example is also"):
        job.load(f"--eval-data={job.put('all', range(20))}")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize("name", ["val", "valid", "validation"])
def test_a_folder_s_splits_are_read_under_any_name_and_format(job, name, suffix):
    job.put("train", range(6), suffix), job.put(name, [6, 7], suffix), job.put("test", [8], suffix)
    assert job.load() == [list(range(6)), [6, 7], [8]]


def test_a_split_that_cannot_be_read_is_refused_by_name(job):
    job.put("train", range(20)), job.put("test", [20], ".ods")
    with pytest.raises(ValueError, match=r"\.ods: cannot be"):
        job.load()


@pytest.mark.parametrize("flag", ["data", "eval_data", "val_data", "run_dir", "model"])
def test_an_empty_name_is_refused(job, flag):
    with pytest.raises(SystemExit, match=f"--{flag.replace('_', '-')} is empty"):
        job.script.main(replace(toy_jobs.make_args(job.script), **{flag: ""}))


def test_a_model_is_not_scored_on_another_split_of_the_data_that_trained_it(job):
    run = {"grpo_multiturn_sql": "lora"}.get(job.script.__name__, job.script.__name__)
    args = replace(job.script.parse_args([f"--run-dir={run}"]), model=f"{run}/model", run_dir="new", eval_only=True)
    with pytest.raises(SystemExit, match="split this data with --data-seed 0"):
        job.script.main(replace(args, data_seed=1))
    assert "model" in job.script.main(args)["scores"]


# ------------------------------------------------------------------------------------------------------------------ SQL


def load_sql(*flags):
    return grpo_multiturn_sql.load_data(grpo_multiturn_sql.parse_args(list(map(str, flags))))


def test_a_folder_with_only_dev_is_no_validation_split(db):
    write_questions(db.with_name("train.json")), write_questions(db.with_name("dev.json"), [("Dev?", "SELECT 1")])
    with pytest.raises(ValueError, match="has no val split"):
        load_sql("--data", db.parent, "--val-data", db.parent)


@pytest.mark.parametrize("flag", ["--db", "--db-root"])
def test_a_database_needs_questions(db, flag):
    with pytest.raises(ValueError, match=f"{flag} needs --data"):
        load_sql(flag, db)
    assert load_sql("--db", db, "--eval-only", "--eval-data", write_questions(db.with_name("q.json")))[2]


@pytest.mark.parametrize("seed", range(10))
def test_paraphrases_of_one_query_stay_on_one_side(db, seed):
    rng = random.Random(seed)
    spellings = ["SELECT {} + 1", "select {}+1;"]
    pairs = [(f"Say {rng.randrange(400)}", rng.choice(spellings).format(rng.randrange(40))) for _ in range(90)]
    flags = "--data", write_questions(db.with_name("q.json"), pairs), "--data-seed", seed
    splits = load_sql(*flags, "--val-size", 99)
    assert all(splits) and sum(map(len, splits)) == 90
    for key in lambda task: task.question, lambda task: task.gold.split("+")[0].split()[1]:
        sides = [set(map(key, tasks)) for tasks in splits]
        assert sum(map(len, sides)) == len(set.union(*sides))
    train, _, test = load_sql(*flags, "--split-by", "question")
    assert {task.gold for task in train} & {task.gold for task in test}


def test_spider_s_training_file_shares_no_query_with_what_is_held_out_of_it(spider):
    rest, held = sql_tasks.hold_out(sql_tasks.load(spider / "train_spider.json"), 1305, 0, "query")
    assert len(held) >= 1305 and not {(task.db, task.gold) for task in rest} & {(task.db, task.gold) for task in held}


def test_bird_s_fields_in_a_table_and_its_mini_dev(tmp_path):
    db = make_db(tmp_path / "dev_databases/pets/pets.sqlite")
    row = {"db_id": "pets", "question": "Q", "evidence": "", "SQL": "SELECT 1"}
    (tmp_path / "mini_dev_sqlite.json").write_text(json.dumps([row]))
    for source in tmp_path / "mini_dev_sqlite.json", tmp_path, write(tmp_path / "dev.csv", [row]):
        (task,) = load_sql("--data", source, "--eval-data", source, "--eval-only")[2]
        assert (task.db, task.rule) == (db, "bird")


def test_spider_as_the_hub_ships_it(db):
    row = {"db_id": "pets", "query": "SELECT 1", "question": "Q", "query_toks": ["SELECT", "1"], "sql": {"from": 1}}
    file = write(db.with_name("validation-00000-of-00001.parquet"), [row])
    assert sql_tasks.load(file) == [sql_tasks.Task("Q", db, "SELECT 1", rule="spider")]
    assert sql_tasks.find_splits(db.parent)["val"].file == Path(file)
    write(db.with_name("train-00000-of-00002.parquet"), [row])
    with pytest.raises(ValueError, match="one part of several"):
        sql_tasks.find_splits(db.parent)


def test_json_lines_named_json_and_a_list_named_jsonl(db):
    rows = json.loads(write_questions(db.with_name("list.jsonl")).read_text())
    db.with_name("lines.json").write_text("\n".join(map(json.dumps, rows)))
    assert sql_tasks.load(db.with_name("lines.json")) == sql_tasks.load(db.with_name("list.jsonl"))
    assert len(rows) == len(QUESTIONS)


def test_two_gold_columns_that_differ_are_refused(db):
    file = write(db.with_name("q.csv"), [{"question": "Q", "query": "pets by age", "sql": "SELECT 1"}])
    with pytest.raises(ValueError, match="row 2: query and sql differ"):
        sql_tasks.load(file, db=db)


# --------------------------------------------------------------------------------------------------------------- Tables


def read(path):
    return [list(row.values()) for _, row in tables.read_table(Path(path), lambda names: "a" in names, "a")]


def test_quotes_that_pair_up_across_rows_of_an_unquoted_tsv_are_text(tmp_path):
    rows = [["1", "one"], ['"2', "two"], ["3", "three"], ["4", "four"], ["5", 'five"']]
    (tmp_path / "a.tsv").write_text("a\tb\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert read(tmp_path / "a.tsv") == rows
    (tmp_path / "a.tsv").write_text('a\tb\n1\t"SELECT x\n\tFROM t"\n')
    assert read(tmp_path / "a.tsv") == [["1", "SELECT x\n\tFROM t"]]


def test_a_stray_quote_in_a_csv_is_an_error_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_text('A title\na,b\n"1\n1",one\n2,"two\n3,three\n')
    with pytest.raises(ValueError, match="a.csv, line 5: not valid CSV"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix, library", [(".parquet", "pyarrow"), (".xlsx", "openpyxl")])
def test_typed_cells_read_as_text_and_failures_name_their_cause(tmp_path, monkeypatch, suffix, library):
    rows = [{"a": 7.0, "b": datetime(2024, 1, 2, 3), "c": "é"}, {"a": 0.5, "b": None, "c": "x\ny"}]
    file = Path(write(tmp_path / f"a{suffix}", rows))
    assert read(file) == [["7", "2024-01-02 03:00:00", "é"], ["0.5", "", "x\ny"]]
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="larger than the limit"):
        patch.setattr(tables, "MAX_BYTES", 10)
        read(file)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match=file.name):
        read(file)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=f"pip install {library}"):
        read(file)


# ------------------------------------------------------------------------------------------------------ The other tasks


def test_a_column_of_scores_is_not_a_rewrite(tmp_path):
    rows = [{"toxic": "dumb cat", "neutral_score": 0.97, "neutral_sentence": "cat", "neutral_ok": True}]
    assert detox_tasks.read_tasks(Path(write(tmp_path / "a.csv", rows))) == [("dumb cat", ["cat"])]


@pytest.mark.parametrize("flags", [{"eval_only": True, "eval_data": "mine.tsv"}, {"val_data": "mine.tsv"}])
def test_a_user_s_own_text_gets_the_real_judges(flags):
    assert ppo_detox.choose_judges(ppo_detox.Args(**flags))["sta"] == "s-nlp/roberta_toxicity_classifier"


@pytest.mark.parametrize(
    "text, answers", [("['a', 'b']", ("a", "b")), ('["a"]', ("a",)), ("['a' 'b']", None), ("[a, b]", None)]
)
def test_a_list_of_answers_as_text(tmp_path, text, answers):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q", "answers": text}))
    if answers:
        assert icd_tasks.read_examples(tmp_path / "a.jsonl")[0].answers == answers
    else:
        with pytest.raises(ValueError, match="line 1: write `answers` as a list"):
            icd_tasks.read_examples(tmp_path / "a.jsonl")


def test_only_the_longest_history_is_tokenised_to_check_the_model(tmp_path, monkeypatch):
    args = grpo_rec.Args(data=write_shop(tmp_path, [([n] * (1 + n % 5), 0) for n in range(12)]), device="cpu")
    data, seen, encode = grpo_rec.load_data(args), [], grpo_rec.encode_prompts
    monkeypatch.setattr(grpo_rec, "encode_prompts", lambda *given: seen.extend(given[-1]) or encode(*given))
    grpo_rec.check_model(args, *grpo_rec.load_model(args, data.catalogue, None), data)
    assert [len(row.history) for row in seen] == [5]
