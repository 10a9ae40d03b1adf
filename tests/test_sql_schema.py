"""The schema as a prompt shows it."""

import random
import sqlite3

import pytest
from conftest import LEAGUE, make_db

from common import sql, sql_schema


def test_keys_checks_and_comments_reach_the_prompt(tmp_path):
    lines = sql.schema_text(make_db(tmp_path / "league.sqlite", LEAGUE)).splitlines()
    assert "room(site text, nr int, primary key (site, nr))" in lines
    assert "booking(site text, nr int, who text, foreign key (site, nr) references room(site, nr))" in lines
    assert '"order"(id integer primary key, "group" text, "Net Fee (k)" real)' in lines
    assert lines[-1].endswith("cents int, state text check (state IN ('P', 'R')) /* P paid, R refunded */)")


@pytest.mark.parametrize(
    "name", ["order", "group", "Select", "current_date", "null", "cast", "date", "key", "a b", "É"]
)
@pytest.mark.parametrize("style", ["schema", "tables", "words"])
def test_a_copied_name_runs(tmp_path, name, style):
    db = make_db(tmp_path / "a.sqlite", f'CREATE TABLE "{name}" ("{name}"); INSERT INTO "{name}" VALUES (5)')
    table, column = sql.schema_text(db, style=style).removesuffix(")").replace(": ", "(").split("(")
    assert sql.execute(db, f"SELECT {column} FROM {table}", strict=True).rows == [(5,)]
    assert table.startswith('"') == (name not in ("date", "key", "É"))


def test_each_remark_goes_to_its_own_column():
    rng = random.Random(0)
    for _ in range(200):
        statement, expected = "CREATE TABLE t (\n", []
        for number, name in enumerate(rng.sample(["a", '"b,("', "[c--]", "`d`", '"e""f"'], 3)):
            check = rng.choice(["", f"({name} IN (',', ')', '--'))", f"(length({name}) > (1))"])
            text, place = "it's (odd, " + str(number), rng.choice(["above", "inside", "after", None])
            statement += (
                f"-- {text}\n" * (place == "above") + f"{name} DECIMAL(9, 2)" + f" /* {text} */" * (place == "inside")
            )
            statement += (
                f" CHECK {check}" * bool(check) + "," * (number < 2) + f" -- {text}" * (place == "after") + "\n"
            )
            expected.append([f"check {check}"] * bool(check) + [f"/* {text} */"] * bool(place))
        names = [
            row[1] for row in sqlite3.connect(":memory:").executescript(statement + ")").execute("PRAGMA table_info(t)")
        ]
        assert sql_schema.read_remarks(statement + ")") == list(zip(names, expected, strict=True))
