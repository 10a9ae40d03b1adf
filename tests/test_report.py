"""tools/report.py, on run folders written by hand, and its page in a real browser."""

import csv
import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tools import compare_runs, report

HOSTILE = "</pre><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"


def sample(answer, score, rows="a", guarded=None):
    messages = [{"role": "assistant", "content": f"<answer>{answer}</answer>"}]
    guarded = score if guarded is None else guarded
    return {"messages": messages, "answer": answer, "score": score, "guarded": guarded, "rows": rows}


def record(question, db, *samples):
    scores = {"score": sum(each["score"] for each in samples) / len(samples)}
    asked = {"question": question, "db_id": db, "difficulty": "hard" if db == "zoo" else "", "reference": "SELECT 1"}
    return asked | {"input": [{"role": "user", "content": question}], "output": list(samples), "scores": scores}


def write_run(folder, right=(1, 1, 0), **settings):
    questions = [("Cats?", "zoo"), (HOSTILE, "zoo"), ("Hats?", "shop")]
    before, after = (
        [record(*asked, sample(HOSTILE, score, guarded=0)) for asked, score in zip(questions, scores, strict=True)]
        for scores in ((0, 0, 1), right)
    )
    results = {"metric": "execution_accuracy", "n": 3, "scores": {"sft": 1 / 3, "rl": sum(right) / 3}}
    files = {
        "config.json": [{"format_version": 1, "args": {"max_turns": 6, "seed": 1, "learning_rate": 0.1} | settings}],
        "results.json": [results | {"gain": {"mean": -0.25, "low": -1.0, "high": 1.0}}],
        "metrics.jsonl": [{"step": step, "charts/reward": step / 10, "val/score": step / 5} for step in range(3)],
        "scored/step_0.json": [{"records": before}],
        "predictions.jsonl": after,
    }
    (folder / "scored").mkdir(parents=True)
    for name, lines in files.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = write_run(tmp_path / "=first"), write_run(tmp_path / "second", (1, 1, 1), seed=2)
    third = write_run(tmp_path / "third", (0, 0, 1), learning_rate=0.2)
    return [folder.relative_to(tmp_path) for folder in (first, second, third)]


def test_seeds_are_grouped_and_runs_are_paired(folders):
    runs = compare_runs.read_runs(folders)
    assert compare_runs.differing_settings(runs) == [
        {"group": 1, "runs": 2, "learning_rate": "0.1"},
        {"group": 2, "runs": 1, "learning_rate": "0.2"},
    ]
    assert [row["mean"] for row in compare_runs.paired_intervals(runs)] == pytest.approx([1 / 3, -1 / 3, -2 / 3])
    runs[2].after[0]["question"] = "Dogs?"
    assert [(row["run"], row["minus"]) for row in compare_runs.paired_intervals(runs)] == [("second", "=first")]


def test_where_a_cache_lies_is_no_setting(tmp_path):
    runs = compare_runs.read_runs([write_run(tmp_path / name, cache_dir=name) for name in ("here", "there")])
    assert [run.group for run in runs] == [1, 1]


def test_an_edited_script_with_the_same_flags_is_not_another_seed(folders):
    folders[2] = write_run(folders[2].with_name("edited"), seed=3)
    for folder, source in zip(folders, [b"reward = 1\n", b"reward = 1\r\n", b"reward = 2\n"], strict=True):
        (folder / "script.py").write_bytes(source)
    original, edited = compare_runs.differing_settings(compare_runs.read_runs(folders))
    assert (original["runs"], edited["runs"]) == (2, 1)
    assert list(edited) == ["group", "runs", "script.py"] and original["script.py"] != edited["script.py"]


def test_what_a_sql_run_got_right(folders):
    run = compare_runs.read_run(folders[0])
    changed = compare_runs.changed_examples(run)
    assert [[after["question"] for _, after in pairs] for pairs in changed.values()] == [["Cats?", HOSTILE], ["Hats?"]]
    assert compare_runs.accuracy_by(run, "db_id") == [
        {"db_id": "shop", "n": 1, "sft": 1, "rl": 0},
        {"db_id": "zoo", "n": 2, "sft": 0, "rl": 1},
    ]
    assert compare_runs.accuracy_by(run, "difficulty") == [{"difficulty": "hard", "n": 2, "sft": 0, "rl": 1}]
    assert [row["question"] for row in compare_runs.failed_on_twins(run.after)] == ["Cats?", HOSTILE]


def test_groups_are_named_any_metric_is_plotted_and_what_stayed_wrong_is_listed(folders, tmp_path, monkeypatch):
    runs, drawn = compare_runs.read_runs(folders), []
    assert [run.label for run in runs] == ["learning_rate=0.1", "learning_rate=0.1", "learning_rate=0.2"]
    assert [[each["question"] for each in compare_runs.stayed_wrong(run)] for run in runs] == [
        [],
        [],
        ["Cats?", HOSTILE],
    ]
    assert compare_runs.accuracy_by(runs[0], "join") == [{"join": "no", "n": 3, "sft": 1 / 3, "rl": 2 / 3}]
    monkeypatch.setattr(report, "draw_curve", lambda axes, runs, name, **_: drawn.append(name))
    report.main(folders, tmp_path / "page.html", metrics=("val/score",))
    assert drawn == ["val/score"] and "third: 2 of 3" in (tmp_path / "page.html").read_text()
    with pytest.raises(SystemExit, match="no run logs loss; choose from charts/reward"):
        report.main(folders, tmp_path / "page.html", metrics=("loss",))


def test_the_vote_is_by_rows_and_failed_queries_have_none():
    right, also_right, wrong, failed = sample("x", 1), sample("y", 1), sample("z", 0, "b"), sample("?", 0, None)
    polls = [[wrong, right, also_right], [failed, failed, right], [wrong, right], [failed]]
    assert [compare_runs.majority_vote([record("Q", "zoo", *poll)]) for poll in polls] == [1, 1, 0, 0]


def test_text_stays_text_and_an_unfinished_run_is_shown(folders, tmp_path):
    (folders[2] / "results.json").unlink()
    (folders[2] / "predictions.jsonl").unlink()
    with open(folders[2] / "metrics.jsonl", "a") as file:
        file.write('{"step": 3, "val/sc')
    report.main(folders, tmp_path / "out" / "page.html")
    page = (tmp_path / "out" / "page.html").read_text()
    assert HOSTILE not in page and HOSTILE in html.unescape(page) and not re.search(r'(src|href)="(?!data:)', page)
    assert (tmp_path / "out" / "page.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((tmp_path / "out" / "page.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["run"], row["gain mean"], row["val/score"]) for row in rows] == [
        ("'=first", "-0.25", "0.4"),
        ("second", "-0.25", "0.4"),
        ("third", "", "0.4"),
    ]


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(SystemExit, match="nowhere is not a run folder"):
        report.main([tmp_path / "nowhere"], tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_filter_works_in_a_browser_and_no_text_runs(folders, tmp_path):
    page = tmp_path / "page.html"
    report.main(folders[:1], page)
    typing = """<script>
        const counts = [shown.value];
        for (const [field, value] of [[words, "ATS?"], [kind, "broke"], [words, "no such words"]]) {
            field.value = value;
            field.dispatchEvent(new Event("input", {bubbles: true}));
            counts.push([...document.querySelectorAll("details")].filter((each) => each.checkVisibility()).length);
        }
        onload = () => document.title += ` | ${counts} | ${document.images[0].naturalWidth}`;
    </script>"""
    page.write_text(page.read_text() + typing)
    flags = [
        "headless",
        "disable-gpu",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "dump-dom",
    ]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *(f"--{flag}" for flag in flags), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>cleantune report | 3 of 3 shown,2,1,0 | 1300</title>" in dom
