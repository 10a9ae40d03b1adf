"""Training from results alone: reading an `answer`, matching it to its digits, and refusing a constant."""

import csv
import importlib
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import LEAGUE, QUESTIONS, make_db
from run_helpers import read_lines

import grpo_multiturn_sql
import ppo_text2sql
from common import sql, sql_answers, sql_tasks


@pytest.fixture
def league(tmp_path):
    return make_db(tmp_path / "league.sqlite", LEAGUE)


def load(league, text, suffix=".csv"):
    """The task whose answer is this text in a cell, or this JSON."""
    file = league.with_suffix(suffix)
    with open(file, "w", newline="", encoding="utf-8") as out:
        if suffix == ".csv":
            csv.writer(out).writerows([["question", "answer"], ["Q", text]])
        else:
            out.write(f'{{"question": "Q", "answer": {text}}}')
    return sql_tasks.load(file, db=league)[0]


@pytest.mark.parametrize(
    "answer, query, is_right",
    [
        ("2.33", "SELECT 7 / 3.0", True),
        ("2.30", "SELECT 7 / 3.0", False),
        ("2.3", "SELECT 7 / 3.0", True),
        ("-2.30", "SELECT -7 / 3.0", False),
        ("2", "SELECT 7 / 3.0", True),
        ("3", "SELECT 7 / 3.0", False),
        ("0", "SELECT 0", True),
        ("2.68", "SELECT 2.675", True),
        ("42", "SELECT '42'", True),
        ("[1, 2.5]", "VALUES (2.52), (1)", True),
        ("[1, 1]", "VALUES (1), (2)", False),
        ("[2, 2.4]", "VALUES (2.41), (1.9)", True),
        ('[["O\'Neil", 1.5], ["Bo", null]]', "VALUES (NULL, 'Bo'), (1.54, 'O''Neil')", True),
        ('[["a", 1], ["b", 2]]', "VALUES ('a', 2), ('b', 1)", False),
        ("[1]", "VALUES (1), (1)", False),
        ("[1]", "VALUES (1, 1)", False),
        ("[]", "SELECT 1 WHERE 0", True),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_number_matches_to_the_digits_that_were_given(league, answer, query, is_right, suffix):
    assert sql.match(league, load(league, answer, suffix).gold, query) == is_right


@pytest.mark.parametrize(
    "cell, value, is_right",
    [("Bo", "'Bo'", True), ("02134", "'02134'", True), ("02134", "2134", False), ("$1,234.50", "1234.501", True)]
    + [("12,5", "12.5", True), ("12,5", "125", False), ("['a']", "'a'", True), ("x'); --", "'x''); --'", True)],
)
def test_a_cell_as_people_type_it(league, cell, value, is_right):
    assert sql.match(league, load(league, cell).gold, f"SELECT {value}") == is_right


def test_any_rows_match_their_own_rounding_and_not_a_changed_one(league):
    rng = random.Random(0)
    for _ in range(100):
        rows = [[rng.choice(["a", "b'c", None]), rng.uniform(-50, 50)] for _ in range(rng.randint(1, 5))]
        digits = rng.randint(0, 3)
        given = ", ".join(f"[{json.dumps(name)}, {number:.{digits}f}]" for name, number in rows)
        gold = sql_answers.as_query("", f"[{given}]")
        rng.shuffle(rows)
        assert sql.match(league, gold, sql_answers.as_query("", [row[::-1] for row in rows]))
        rows[0][1] += 1.1 / 10**digits
        assert not sql.match(league, gold, sql_answers.as_query("", rows))


@pytest.mark.parametrize(
    "cell, message",
    [
        ("[1, 2", "JSON list"),
        ("[[1], [1, 2]]", "same number"),
        ('[{"a": 1}]', "only numbers"),
        ("[NaN]", "only numbers"),
    ]
    + [(str([0] * 1001), "limit of 1,000"), ("SELECT a FROM b", "holds a query"), (" ", "missing or empty")],
    ids=lambda text: text[:15],
)
def test_a_bad_answer_is_named_with_its_row(league, cell, message):
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        load(league, cell)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM sale WHERE code = 2",
        "SELECT count(*) FROM player WHERE name = 'Bo'",
        "SELECT count(*) FROM sale WHERE cents > 10000",
        "SELECT count(DISTINCT town) FROM club",
        "SELECT count(*) FROM sale NATURAL JOIN kit_code",
        "SELECT DISTINCT town FROM club",
        "SELECT min(code) FROM sale",
        "SELECT round(avg(cents), 1) FROM sale",
        "SELECT name FROM player ORDER BY goals DESC LIMIT 1",
        "SELECT iif(avg(cents) > 5, 'yes', 'no') FROM sale",
    ],
)
def test_a_query_that_finds_the_result_earns_the_reward_and_a_constant_does_not(league, query):
    rows = sql.execute(league, query).rows
    task = load(league, json.dumps(rows))

    def rewards(answer):
        main = grpo_multiturn_sql.compute_reward(grpo_multiturn_sql.Args(), task, answer)
        return main, ppo_text2sql.compute_reward(task, answer)[0]

    assert rewards(query) == (1, 1) and max(rewards(task.gold)) == 0
    value = repr(rows[0][0])
    disguises = [f"SELECT {value} FROM sale LIMIT 1"]
    disguises += [f"SELECT iif(count(*) >= 0, {value}, 0) FROM sale", f"SELECT coalesce({value}, id) FROM sale LIMIT 1"]
    for constant in disguises[: 3 if rows[0][0] else 1] if len(rows) == 1 else []:
        assert sql.match(league, task.gold, constant) and max(rewards(constant)) < 1


def test_questions_that_share_only_a_result_may_be_parted(league):
    tasks = [replace(load(league, "yes"), question=str(number)) for number in range(10)]
    assert [len(part) for part in sql_tasks.hold_out(tasks, 2, 0, "query")] == [8, 2]


@pytest.mark.parametrize("name", ["grpo_multiturn_sql", "ppo_text2sql"])
def test_results_train_by_rl_alone_and_without_any_query_the_error_gives_the_flags(name, small, monkeypatch):
    script, (model, flags), taught = importlib.import_module(name), small[name], set()
    tidy = ppo_text2sql.sql_rewrite.tidy
    monkeypatch.setattr(ppo_text2sql.sql_rewrite, "tidy", lambda *given: taught.add(given[1]) or tidy(*given))
    rows = [{"question": "Pets?", "answer": 6}, {"question": "Owners?", "query": "SELECT 3"}]
    Path("results.json").write_text(json.dumps(rows))
    Path("both.json").write_text(json.dumps([*rows, {"question": "Age?", "query": QUESTIONS[2][1], "answer": 0}]))
    Path("test.json").write_text(json.dumps([{"question": "Cities?", "answer": ["Oslo", "Lima"]}]))
    args = replace(script.parse_args(flags), model=model, db="pets.sqlite", eval_data="test.json", run_dir="run")
    args = replace(args, val_size=0, sft_steps=1, sft_batch_size=2, total_steps=1, questions_per_step=3)
    with pytest.raises(SystemExit, match="only results; add --model runs/NAME/sft --sft-steps 0"):
        script.main(replace(args, data="results.json"))
    assert script.main(replace(args, data="both.json"))["n"] == 1 and taught == {QUESTIONS[2][1]}
    assert {line["question"] for line in read_lines(args, "episodes.jsonl")} == {"Pets?", "Owners?", "Age?"}
    assert script.main(replace(args, data="results.json", model="run/sft", sft_steps=0, run_dir="next"))["n"] == 1


def test_the_main_script_s_sample_of_results_is_on_a_database_that_its_warm_start_never_saw():
    folder = Path(sql_tasks.SAMPLE).with_name("answers")
    train, val, test = grpo_multiturn_sql.load_data(grpo_multiturn_sql.Args(data=str(folder), val_size=100))
    assert [len(tasks) for tasks in (train, val, test)] == [92, 30, 80]
    taught, _, _ = grpo_multiturn_sql.load_data(grpo_multiturn_sql.Args())
    assert {task.db.stem for task in train + val + test} - {task.db.stem for task in taught} == {"ferry"}
