"""tools/predict.py, and whose code the tools run."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import toy_jobs
from conftest import QUESTIONS, write_questions
from run_helpers import read_lines

import grpo_multiturn_sql
import ppo_detox
from common import files, tables
from tools import ask, eval_server, predict
from tools.predict import Settings


@pytest.fixture(params=toy_jobs.FLAGS)
def script(request, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    return toy_jobs.set_up(request.param, tmp_path / "home", monkeypatch)


def as_input(record):
    """A reported example without its label."""
    if "db_id" in record:
        return {"question": record["question"], "db_id": record["db_id"]}
    field = "question" if "demonstrations" in record else "history" if isinstance(record["input"], list) else "text"
    return {field: record["input"]}


def predicted(run, output="out.jsonl", **settings):
    predict.main(Settings(Path(run), Path("in.jsonl"), Path(output), device="cpu", **settings))
    return [row for _, row in tables.read_jsonl(Path(output))] if output.endswith("l") else None


def assert_reproduces(rows, records):
    for row, record in zip(rows, records, strict=True):
        if "query" in row:
            assert row["query"] == (record["output"][0]["answer"] or None)
        elif "items" in row:
            assert row["items"] == record["output"][:10] and all(title.startswith("hat") for title in row["titles"])
        elif "rewrite" in row:
            assert row["rewrite"] == record["output"]
        else:
            assert row["demonstrations"] == record["demonstrations"]
            assert row["answer"] == record["output"][-1].split("\n")[0].strip()


def test_it_reproduces_a_run_from_another_folder_without_its_data_or_judges(script, tmp_path, monkeypatch):
    Path("notes.txt").write_text("In years.")
    is_sql = "sql" in script.__name__
    args = toy_jobs.make_args(script, "--run-dir=run", *(["--schema-notes=notes.txt"] if is_sql else []))
    script.main(args)
    records = read_lines(args, "predictions.jsonl") * 2
    shutil.move("pets.sql", tmp_path)
    shutil.rmtree("shop")
    for name in "notes.txt", "q.json", "pairs.csv", "icd.jsonl":
        Path(name).unlink()
    monkeypatch.setattr(ppo_detox, "load_judge", None)
    monkeypatch.chdir(tmp_path)
    files.write_jsonl(Path("in.jsonl"), map(as_input, records))
    rows = predicted("home/run")
    assert_reproduces(rows, records)

    predicted("home/run", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(rows) and table[0].keys() == rows[0].keys()
    with pytest.raises(SystemExit, match="out.csv exists"):
        predicted("home/run", "out.csv")
    files.write_jsonl(Path("in.jsonl"), [as_input(records[0]), {"other": 1}])
    with pytest.raises(SystemExit, match="line 2"):
        predicted("home/run", "bad.jsonl")


def test_it_reproduces_a_format_1_folder(script):
    name = "lora" if script is grpo_multiturn_sql else script.__name__
    records = [record for _, record in tables.read_jsonl(Path(name, "predictions.jsonl"))]
    files.write_jsonl(Path("in.jsonl"), map(as_input, records))
    assert_reproduces(predicted(name), records)


@pytest.mark.parametrize("script", ["ppo_text2sql"], indirect=True)
def test_samples_vote_by_result_and_a_cell_stays_text(script, monkeypatch):
    queries = ["SELECT 1", "nope", "nope", "nope", "SELECT x'ff' UNION ALL SELECT 2", "VALUES (2), (x'ff')"]
    monkeypatch.setattr(script, "rollout", lambda *_: queries)
    files.write_jsonl(Path("in.jsonl"), [{"question": "=1+1"}])
    (row,) = predicted("ppo_text2sql", db=Path("pets.sql"), samples=6, max_rows=1)
    assert (row["query"], row["rows"], row["truncated"]) == (queries[4], [["ff"]], True)
    predicted("ppo_text2sql", "out.csv", db=Path("pets.sql"), samples=6)
    assert Path("out.csv").read_text().splitlines()[1].startswith("'=1+1,")


@pytest.mark.parametrize("script", ["grpo_multiturn_sql"], indirect=True)
def test_a_copy_s_code_runs_only_when_it_is_asked_for(script, chat_server):
    script.main(replace(toy_jobs.make_args(script, "--run-dir=run"), report=False))
    edits = """
Path("ran").touch()
make_prompt = lambda args, task: "Mine: " + task.question
env_step = lambda *_: Outcome(answer="SELECT count(*) FROM pet")
"""
    Path("run/script.py").write_text(Path("run/script.py").read_text() + edits)
    files.write_jsonl(Path("in.jsonl"), [{"question": "Pets?", "db_id": "pets"}])
    flags = f"--eval-data {write_questions(Path('one.json'), QUESTIONS[:1])}"
    served = eval_server.Settings(chat_server.url, "served", flags, run=Path("run"))
    chat_server.reply = lambda body: {"content": "anything"}
    for use in (
        (lambda: predicted("run")),
        (lambda: eval_server.main(served)),
        (lambda: ask.main("run", "pets.sql", "?")),
    ):
        with pytest.raises(SystemExit, match="differs from the installed.*--script own"):
            use()
    assert ask.ask("run", "pets.sql", "Pets?", "installed").result.error and not Path("ran").exists()

    assert predicted("run", script="own")[0]["rows"] == [[6]] and ask.ask("run", "pets.sql", "?", "own").result.rows
    assert eval_server.main(replace(served, script="own"))["scores"] == {"model": 1}
    assert [message["content"] for message in chat_server.requests[0][2]["messages"]] == ["Go.", "Mine: How many pets?"]
