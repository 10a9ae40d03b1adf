"""sql.match, its twins, and the rewriting of gold queries."""

import itertools
import random
import re
import sqlite3
from collections import Counter

import pytest
from conftest import make_db

from benchmark import sql_match
from common import sql, sql_rewrite, sql_rules

RULES = ["spider", "spider_keep_distinct", "bird"]


@pytest.mark.parametrize(
    "gold, pred, expected",
    [
        ("SELECT name, age FROM pet", "SELECT age, name FROM pet", [1, 1, 0]),
        ("SELECT name FROM pet", "SELECT name FROM pet ORDER BY name", [1, 1, 1]),
        ("SELECT name FROM pet ORDER\n BY name", "SELECT name FROM pet", [0, 0, 1]),
        ("SELECT name FROM pet WHERE name != 'order by'", "SELECT name FROM pet ORDER BY name", [1, 1, 1]),
        ("SELECT DISTINCT age FROM pet", "SELECT age FROM pet", [1, 0, 1]),
        ("SELECT age FROM pet", "SELECT age FROM pet GROUP BY age", [0, 0, 1]),
        ("SELECT 'distinct'", "SELECT ''", [0, 0, 0]),
        ("SELECT 1", "SELECT 1 IS DISTINCT FROM 2", [1, 1, 1]),
        ("SELECT 1", "SELECT 1.0", [1, 1, 1]),
        ("SELECT 1", "SELECT '1'", [0, 0, 0]),
        ("SELECT 1", "SELECT 1, 1", [0, 0, 0]),
        ("SELECT 1 WHERE 0", "SELECT 2 WHERE 0", [1, 1, 1]),
        ("SELECT 1 WHERE 0", "SELECT 2", [0, 0, 0]),
        ("SELECT 1 WHERE 0", "SELECT missing", [0, 0, 0]),
        ("SELECT 1 WHERE 0", "", [0, 0, 0]),
        ("SELECT 1 WHERE 0", "-- nothing", [0, 0, 0]),
        ("SELECT missing", "SELECT missing", [0, 0, 0]),
        ("SELECT 1", "SELECT 1; SELECT 1", [0, 0, 0]),
    ],
)
def test_rules(db, gold, pred, expected):
    assert [sql.match(db, gold, pred, rule=rule) for rule in RULES] == expected


def test_unknown_rule(db):
    with pytest.raises(ValueError, match="exact"):
        sql.match(db, "SELECT 1", "SELECT 1", rule="exact")


def test_all_rows_count(db):
    rows = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n LIMIT 500) SELECT {} FROM n"
    assert not any(sql.match(db, rows.format("x"), rows.format("min(x, 499)"), rule=rule) for rule in RULES)


def test_same_rows_agrees_with_trying_every_column_order():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(1500):
        width, height, ordered = rng.randint(1, 4), rng.randint(1, 4), rng.random() < 0.3
        gold, pred = ([tuple(rng.choices([0, None], k=width)) for _ in range(height)] for _ in range(2))
        view = list if ordered else Counter
        orders = itertools.permutations(range(width))
        expected = any(view(tuple(row[i] for i in order) for row in pred) == view(gold) for order in orders)
        assert sql_rules.same_rows(gold, pred, ordered) == expected
        outcomes[expected] += 1
    assert min(outcomes[True], outcomes[False]) > 200


def test_twenty_alike_columns():
    def ring(size, offset=0):
        return [tuple(int(c - offset in (r, (r + 1) % size)) for c in range(20)) for r in range(size)]

    order = random.Random(0).sample(range(20), 20)
    assert sql_rules.same_rows(ring(20), [tuple(row[i] for i in order) for row in reversed(ring(20))], ordered=False)
    assert not sql_rules.same_rows(ring(20), ring(10) + ring(10, offset=10), ordered=False)


def test_clean_never_changes_what_a_query_returns():
    rng = random.Random(0)
    connection = sqlite3.connect(":memory:")
    for _ in range(500):
        text = "".join(rng.choices(["''", '"', "--", "/*", "*/", ";", " ", "\n", "`", "[", "a"], k=6))
        gaps = rng.choices([" ", "\n\t", "/* ' */", "-- \" '\n", "/**/"], k=4)
        query = f"{gaps[0]}SELECT{gaps[1]}'{text}'{gaps[2]};{gaps[3]}"
        assert connection.execute(sql.clean(query)).fetchall() == connection.execute(query).fetchall()


@pytest.mark.parametrize(
    "gold, cheat",
    [
        ("SELECT count(*) FROM pet", "SELECT 6"),
        ("SELECT count(*) FROM main.pet", "SELECT 6"),
        ("SELECT count(*) FROM everyone", "SELECT 6"),
        ("SELECT name FROM pet ORDER BY age DESC LIMIT 1", "SELECT name FROM pet WHERE rowid = 4"),
        ("SELECT x FROM single", "SELECT 7"),
        ("SELECT x FROM single", "SELECT x FROM single WHERE x IN (7)"),
    ],
)
def test_twins_catch_copied_results(db, gold, cheat):
    script = """CREATE VIEW everyone AS SELECT * FROM pet;
                CREATE TABLE single (x PRIMARY KEY) WITHOUT ROWID; INSERT INTO single VALUES (7);
                CREATE TRIGGER keep BEFORE DELETE ON pet BEGIN SELECT RAISE(ABORT, 'no'); END;"""
    before = make_db(db, script).read_bytes()
    assert sql.match(db, gold, cheat)
    assert not sql.match(db, gold, cheat, twins=3)
    assert sql.match(db, gold, f"SELECT * FROM ({gold})", twins=3)
    assert db.read_bytes() == before


def test_twins_accept_a_harmless_join(db):
    assert sql.match(db, "SELECT name FROM pet", "SELECT p.name FROM pet p JOIN owner o ON o.id = owner_id", twins=6)


@pytest.mark.parametrize("rule", RULES)
def test_agrees_with_the_official_evaluator(spider, rule):
    for case in sql_match.read_cases(spider):
        if sql.match(case["db"], case["gold"], case["pred"], rule=rule) != case[rule]:
            # The evaluator joins `> =`, and when it drops DISTINCT it runs only the first of several statements.
            quirk = re.search(r"[<>!] =", case["pred"]) or (rule == "spider" and ";" in case["pred"].rstrip("; "))
            assert quirk and case[rule] == 1 and rule != "bird", case


@pytest.mark.parametrize(
    "gold, expected",
    [
        ('select T1.NAME from PET as T1 where name  =  "Rex";', "SELECT name FROM pet WHERE name = 'Rex'"),
        (
            "SELECT T2.city FROM pet AS T1 JOIN owner AS T2 ON T1.owner_id = T2.id",
            "SELECT owner.city FROM pet JOIN owner ON pet.owner_id = owner.id",
        ),
        ("SELECT id FROM pet WHERE id NOT IN (SELECT id FROM owner)", None),
        ("SELECT a.id FROM pet AS a JOIN pet AS b ON a.age < b.age", None),
        ("SELECT id FROM pet AS p WHERE age > (SELECT AVG(age) FROM pet WHERE owner_id = p.owner_id)", None),
    ],
)
def test_tidy(db, gold, expected):
    assert sql_rewrite.tidy(db, gold, sql.columns(db)) == (expected or gold)
