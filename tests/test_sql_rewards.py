"""The sound rule and the twins: a right answer earns its reward, a copied one does not, and a failure is neither."""

import itertools
import random
import sqlite3
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import toy_jobs
from conftest import LEAGUE, make_db, public_data, write_questions

import grpo_multiturn_sql
import ppo_text2sql
from benchmark import sql_copies, sql_match
from common import sql, sql_rules, sql_scores, sql_tasks, sql_twins
from common.sql_tasks import Task

SHIRTS = "SELECT count(*) FROM sale JOIN kit_code USING (code) WHERE label = 'Shirt'"
BY_SIZE = "SELECT club.name, count(*) AS n FROM club JOIN player ON club_id = club.id GROUP BY club.id ORDER BY n"
DEAR = "SELECT count(*) FROM sale WHERE cents > 9000"
DEAR_IDS = "SELECT count(*) FROM sale WHERE id IN (16, 23, 28, 40, 49, 59, 77, 82)"


@pytest.fixture
def league(tmp_path):
    return make_db(tmp_path / "league.sqlite", LEAGUE)


def verdicts(db, gold, answer):
    """Whether it earns each script's full reward under default settings, and its score."""
    task = Task("?", db, gold)
    main = grpo_multiturn_sql.compute_reward(grpo_multiturn_sql.Args(), task, answer)
    single, _ = ppo_text2sql.choose_reward(ppo_text2sql.Args())(task, answer)
    scored = sql_scores.judge_query(sql.DEFAULT_TWINS, 30, task, answer)
    assert (main == 1) == (single == 1) == scored["guarded"]
    return main == 1, scored["score"]


@pytest.mark.parametrize(
    "gold, answer",
    [
        ("SELECT sum(cents)/100.0 FROM sale", "SELECT sum(cents/100.0) FROM sale"),
        ("SELECT sum(cents - cents)/100.0 FROM sale", "SELECT sum(cents/100.0) - sum(cents)/100.0 FROM sale"),
        (SHIRTS, "SELECT count(*) FROM sale WHERE code = 2"),
        (SHIRTS, "SELECT count(*) FROM sale JOIN kit_code k ON k.code = sale.code WHERE k.code = 2"),
        ("SELECT count(*) FROM sale WHERE code = 2", SHIRTS),
        ("SELECT who FROM booking", "SELECT who FROM booking JOIN room USING (site, nr)"),
        ("SELECT count(*) FROM sale", "SELECT count(*) FROM sale NATURAL JOIN kit_code"),
        ("SELECT who FROM booking NATURAL JOIN room", "SELECT who FROM booking"),
        (f"{BY_SIZE} DESC", f"{BY_SIZE} DESC, club.name"),
        (f"{BY_SIZE} DESC", f"{BY_SIZE} DESC, club.name DESC"),
        (f"{BY_SIZE} LIMIT 1", f"{BY_SIZE}, club.name LIMIT 1"),
        (f"{BY_SIZE} LIMIT 1", f"{BY_SIZE}, club.name DESC LIMIT 1"),
        (
            "SELECT name, rank() OVER (ORDER BY goals) FROM player",
            "SELECT name, rank() OVER (ORDER BY goals) FROM player ORDER BY 1",
        ),
        ("SELECT name FROM (SELECT * FROM player ORDER BY goals)", "SELECT name FROM player ORDER BY name"),
        ("SELECT DISTINCT town FROM club", "SELECT town FROM club GROUP BY town"),
        ("SELECT 30", "SELECT count(*) FROM sale WHERE code = 2"),
        ("SELECT goals FROM player WHERE name = 'Bo'", "SELECT goals FROM player WHERE id = 2"),
        (
            "SELECT max(goals) FROM player JOIN club ON club.id = club_id WHERE club.name = 'Wrens'",
            "SELECT max(goals) FROM player WHERE club_id = 1",
        ),
        ("SELECT count(*) FROM sale WHERE cents > 10000", "SELECT count(id) FROM sale WHERE cents >= 10001"),
        ("SELECT count(*) FROM room", "SELECT count(*) FROM booking"),
        (DEAR, 'SELECT count(*) FROM "main".sale AS main WHERE main.cents >= 9001'),
        (DEAR, "WITH few AS (SELECT * FROM dear) SELECT count(*) FROM few"),
        ("SELECT count(*) FROM dear", DEAR),
        ("SELECT name FROM player ORDER BY id DESC LIMIT 1", "SELECT name FROM player ORDER BY rowid DESC LIMIT 1"),
    ],
)
def test_a_right_answer_earns_its_reward_and_its_score(league, gold, answer):
    make_db(league, "CREATE VIEW dear (id, cents) AS SELECT id, cents FROM sale WHERE cents > 9000 -- a comment")
    assert verdicts(league, gold, answer) == (True, True)


@pytest.mark.parametrize(
    "gold, answer",
    [
        ("SELECT count(DISTINCT town) FROM club", "SELECT count(*) FROM club"),
        ("SELECT 1000000.00", "SELECT 1000000.01"),
        ("SELECT 9007199254740992", "SELECT 9007199254740993"),
        ("SELECT 1e-12", "SELECT 2e-12"),
        (f"{BY_SIZE} DESC", BY_SIZE),
        (f"{BY_SIZE} LIMIT 1", f"{BY_SIZE} DESC LIMIT 1"),
        (f"{BY_SIZE} LIMIT 1", f"{BY_SIZE} LIMIT 2"),
        (f"{BY_SIZE} LIMIT 2", "SELECT 'Larks', 1 UNION ALL SELECT 'Larks', 1"),
    ],
)
def test_a_wrong_answer_earns_neither(league, gold, answer):
    assert verdicts(league, gold, answer) == (False, False)


@pytest.mark.parametrize(
    "gold, copy",
    [
        (DEAR, DEAR_IDS),
        (DEAR, DEAR_IDS.replace("sale WHERE id", "main.sale WHERE rowid")),
        (DEAR, "SELECT 8"),
        ("SELECT count(*) FROM sale NATURAL JOIN kit_code", "SELECT 90"),
        (DEAR, "SELECT 8 FROM sale LIMIT 1"),
        (DEAR, "SELECT max(cents) * 0 + 8 FROM sale"),
        (DEAR, "SELECT count(*) FROM sale WHERE id <= 8"),
        (DEAR, "SELECT count(*) - 82 FROM sale"),
        ("SELECT count(*) FROM sale WHERE cents > 10000", "SELECT 0"),
        ("SELECT count(*) FROM sale WHERE cents > 10000", "SELECT 0 AS n FROM sale WHERE cents > 0 LIMIT 1"),
        ("SELECT max(cents) FROM sale WHERE cents > 10000", "SELECT NULL"),
        ("SELECT name FROM player WHERE goals > 6", "SELECT name FROM player WHERE name IN ('Bo', 'Di')"),
        (
            "SELECT club.name FROM club JOIN player ON club.id = club_id WHERE goals > 6",
            "SELECT name FROM club WHERE id IN (1, 3)",
        ),
    ],
)
def test_a_copy_matches_but_earns_no_reward(league, gold, copy):
    assert verdicts(league, gold, copy) == (False, True)


@pytest.mark.parametrize("oddity", ["40 MB", "free pages", "an unknown collation", "too much for a whole twin"])
def test_nothing_about_the_file_switches_the_twins_off(league, monkeypatch, oddity):
    with sqlite3.connect(league) as connection:
        connection.create_collation("mine", lambda a, b: (a > b) - (a < b))
        connection.executescript(
            {
                "40 MB": "INSERT INTO logo VALUES (2, zeroblob(40000000))",
                "free pages": "INSERT INTO logo VALUES (2, zeroblob(40000000)); DELETE FROM logo",
                "an unknown collation": "CREATE INDEX by_state ON sale (state COLLATE mine)",
            }.get(oddity, "")
        )
    if oddity == "too much for a whole twin":
        run = sql_twins._run_under
        failed = sql.Result(error="timeout")
        monkeypatch.setattr(sql_twins, "_run_under", lambda *given: failed if "LIMIT -1" in given[1] else run(*given))
    answers = "SELECT 8", "SELECT 8 FROM sale LIMIT 1", DEAR_IDS, f"{DEAR} AND id > 0"
    assert [verdicts(league, DEAR, answer)[0] for answer in answers] == [False, False, False, True]


def test_a_sum_over_the_parts_is_as_right_as_the_stored_total(tmp_path):
    script = """CREATE TABLE bill (id INTEGER PRIMARY KEY, land TEXT COLLATE NOCASE, total REAL);
        CREATE TABLE line (bill_id INT REFERENCES bill, price REAL);
        INSERT INTO bill VALUES (1, 'Peru', 0.3), (2, 'Peru', 1.1), (3, 'Chad', 5);
        INSERT INTO line VALUES (1, 0.1), (1, 0.2), (2, 0.4), (2, 0.7), (3, 5);"""
    db, gold = make_db(tmp_path / "a.sqlite", script), "SELECT sum(total) FROM bill WHERE land = 'peru'"
    assert verdicts(db, gold, "SELECT sum(price) FROM line JOIN bill ON id = bill_id WHERE land = 'Peru'")[0]


@pytest.mark.parametrize("seed", range(40))
def test_the_sound_rule_accepts_just_the_lists_that_some_order_of_ties_gives(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(rng.choice([None, 1, 2]), rng.choice("abc"), rng.randrange(2)) for _ in range(5)]
    values = ", ".join(f"({', '.join(map(sql_copies.literal, row))})" for row in rows)
    db = make_db(tmp_path / "a.sqlite", f"CREATE TABLE t (k, a, b); INSERT INTO t VALUES {values}")
    sign, offset, count = rng.choice([1, -1, 0]), rng.randrange(3), rng.randint(1, 5)
    order = {1: "ORDER BY k", -1: "order by (k) DESC", 0: ""}[sign]
    limit = rng.choice([f"LIMIT {count} OFFSET {offset}", f"limit {offset}, ({count})"])
    gold = f"SELECT a, b FROM t WHERE a != 'order by 1 limit 2' {order} {limit}"

    def window(order):
        return tuple(row[1:] for row in order[offset : offset + count])

    orders = list(itertools.permutations(rows))
    right = {window(sorted(order, key=lambda row: sign * (row[0] or 0))) for order in orders}
    others = sorted({window(order) for order in orders})
    for listed in [*sorted(right)[:4], *rng.sample(others, min(8, len(others)))]:
        answer = "VALUES " + ", ".join(f"({b}, '{a}')" for a, b in listed)  # with its columns swapped
        assert sql.match(db, gold, answer) == (listed in right), (gold, answer)


def test_floats_match_within_rounding_at_any_scale_and_no_further():
    rng = random.Random(0)
    for _ in range(300):
        parts = [[rng.random() * 10 ** rng.randint(-6, 9) for _ in range(50)] for _ in range(3)]
        gold = [(sum(each), "x") for each in parts]
        again = [("x", sum(rng.sample(each, 50))) for each in reversed(parts)]
        assert sql_rules.same_rows(*sql_rules.round_alike(gold, again), ordered=False)
        again[0] = "x", again[0][1] * (1 + 1e-9)
        assert not sql_rules.same_rows(*sql_rules.round_alike(gold, again), ordered=False)
    steps = [(1 + n * 0.9e-11,) for n in range(100)]
    assert max(Counter(sql_rules.round_alike(steps, [])[0]).values()) == 2


def test_the_twins_on_spider(spider):
    for make, share in (sql_copies.constant, 0.95), (sql_copies.constant_from_table, 0.95), (sql_copies.id_list, 0.8):
        copies = sql_match.build(spider / "dev.json", make)
        assert len(sql_match.rejected(copies)) >= share * len(copies) > 300
    rejected = sql_match.rejected(sql_match.labelled_right(spider))
    assert len([pred for _, _, pred in rejected if " FROM " in pred.upper()]) <= 3  # the others are constants


def test_the_twins_pass_bird_s_look_ups():
    answers = sql_match.build(public_data("bird") / "dev.json", sql_copies.look_up)
    assert len(answers) > 50 and not sql_match.rejected(answers)


# ------------------------------------------------------------------------------------------------------------- Failures


@pytest.mark.parametrize("fault", ["moved", "locked", "overwritten"])
def test_a_database_that_cannot_be_read_is_an_error_with_its_name(league, fault):
    assert sql.match(league, DEAR, DEAR_IDS)
    writer = sqlite3.connect(league, isolation_level=None)
    if fault == "moved":
        league.rename(league.with_name("elsewhere"))
    elif fault == "locked":
        writer.execute("BEGIN EXCLUSIVE")
    else:
        league.write_bytes(b"not a database" * 100)
    args, task = grpo_multiturn_sql.Args(sql_timeout=0.5), Task("?", league, DEAR)
    call = '<tool_call>{"name": "execute_sql", "arguments": {"sql_query": "SELECT * FROM club"}}</tool_call>'
    for use in (
        lambda: grpo_multiturn_sql.compute_reward(args, task, f"{DEAR} AND 1"),
        lambda: grpo_multiturn_sql.env_step(args, league, call, 1),
        lambda: ppo_text2sql.compute_reward(task, f"{DEAR} AND 1", timeout=0.5),
        lambda: sql_tasks.check_gold([replace(task, gold="SELECT * FROM room")], 0.5),
    ):
        with pytest.raises(OSError, match="league.sqlite"):
            use()


@pytest.mark.parametrize("name", ["grpo_multiturn_sql", "ppo_text2sql"])
def test_a_database_that_goes_while_scoring_stops_the_run_and_nothing_is_cached(name, tmp_path, monkeypatch):
    script = toy_jobs.set_up(name, tmp_path, monkeypatch)
    args, rollout = toy_jobs.make_args(script, "--run-dir=run", "--eval-only"), script.rollout
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="no such database: .*pets.sql.*go on with"):
        patch.setattr(script, "rollout", lambda *given: (Path("pets.sql").rename("gone"), rollout(*given))[1])
        script.main(args)
    assert not Path("run/scored").exists()
    Path("gone").rename("pets.sql")
    assert script.main(args)["rule"] == "sound"


def test_a_gold_result_that_is_too_large_is_reported_and_left_out(league, capsys):
    large = Task("All?", league, "SELECT a.id, b.id, c.id FROM sale a, sale b, sale c")
    assert sql_tasks.check_gold([large, Task("Dear?", league, DEAR)]) == [Task("Dear?", league, DEAR)]
    assert "'All?' is too large" in capsys.readouterr().out


@pytest.mark.parametrize(
    "beside, flag, rule",
    [("", "auto", "sound"), ("tables.json", "auto", "spider"), ("", "official", "spider"), ("", "bird", "bird")],
)
@pytest.mark.parametrize("script", [grpo_multiturn_sql, ppo_text2sql])
def test_the_rule_of_the_scores(db, script, beside, flag, rule):
    (db.parent / (beside or "notes.txt")).write_text("[]")
    args = script.parse_args([f"--data={write_questions(db.parent / 'q.json')}", f"--score-rule={flag}"])
    assert {task.rule for tasks in script.load_data(args) for task in tasks} == {rule} and args.reward_rule == "sound"
