"""sql.execute: what a query may do, its limits, and the databases that users bring."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import make_db

from common import sql, sql_worker

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def children(pid):
    return [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def test_rows_columns_and_truncation(db):
    assert sql.execute(db, "SELECT id, name FROM pet", max_rows=2) == sql.Result(
        ["id", "name"], [(1, "Rex"), (2, "Tom")], truncated=True
    )
    assert not sql.execute(db, "SELECT id FROM pet", max_rows=6).truncated
    assert sql.execute(db, ENDLESS + "SELECT x FROM n", max_rows=2).rows == [(1,), (2,)]


@pytest.mark.parametrize("suffix", [".sqlite", ".sql"])
@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM pet RETURNING id",
        "WITH x AS (SELECT 1) UPDATE pet SET age = 0 RETURNING id",
        "INSERT INTO pet (name) VALUES ('x')",
        "DROP TABLE pet",
        "CREATE TEMP TABLE pet (x)",
        "UPDATE sqlite_master SET sql = ''",
        "ATTACH '{out}' AS other",
        "VACUUM INTO '{out}'",
        "SELECT load_extension('{out}')",
        "PRAGMA query_only = OFF",
        "PRAGMA hard_heap_limit = 1",
        "PRAGMA case_sensitive_like = ON",
        "BEGIN",
        "SELECT 1; DELETE FROM pet",
        "SELECT 1; SELECT 2",
    ],
)
def test_nothing_but_reading_is_allowed(db, tmp_path, query, suffix):
    if suffix == ".sql":
        dump = "\n".join(sqlite3.connect(db).iterdump())
        db = db.with_suffix(suffix)
        db.write_text(dump)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for _ in range(2):
        assert sql.execute(db, query.format(out=tmp_path / "out")).error
    assert sql.execute(db, "SELECT count(*), sum(age), 'a' LIKE 'A' FROM pet").rows == [(6, 23, 1)]
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "query, first",
    [
        (ENDLESS + "SELECT x FROM n LIMIT 3", 1),
        ("SELECT rank() OVER (ORDER BY age DESC) FROM pet", 1),
        ("PRAGMA table_info(pet)", 0),
        ("SELECT name FROM pragma_table_info('pet')", "id"),
        ("SELECT value FROM json_each('[7, 8]')", 7),
        ("SELECT name AS \"drop\" FROM pet WHERE name LIKE '%drop%'", "Gumdrop"),
        ("-- it's a comment\nSELECT /* ; */ 1\n;  -- the end", 1),
        ("```sql\nSELECT 2;\n```", 2),
        ("```SELECT 2```", 2),
        ("SELECT 'a;  -- b\n/*c*/';;", "a;  -- b\n/*c*/"),
        ("SELECT 1 - -1", 2),
    ],
)
def test_harmless_queries_run(db, query, first):
    result = sql.execute(db, query)
    assert result.error is None and result.rows[0][0] == first


@pytest.mark.parametrize("query", ["", " ;", "-- only this", "/* or this */", "SELECT '\ud800'", "SELECT 1\0"])
def test_empty_or_unencodable_query_is_an_error(db, query):
    assert sql.execute(db, query).error


@linux_only
@pytest.mark.parametrize(
    "query",
    [
        ENDLESS + "SELECT count(*) FROM n",
        "SELECT count(*) FROM " + ", ".join(f"pet p{n}" for n in range(16)),
        "SELECT printf('%900000s', '') LIKE printf('%%%40000s', 'b')",
    ],
)
def test_timeout_leaves_nothing_running(db, query):
    before = set(children(os.getpid()))
    assert "timeout" in sql.execute(db, query, timeout=0.2).error
    assert set(children(os.getpid())) <= before
    assert sql.execute(db, "SELECT 1").rows == [(1,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT zeroblob(900000000)",
        "SELECT " + ", ".join(["zeroblob(999999)"] * 1000),
        "SELECT printf('%900000000s', 'a')",
        ENDLESS + "SELECT group_concat(zeroblob(1000000 + x)) FROM (SELECT x FROM n LIMIT 900)",
        ENDLESS + "SELECT x, zeroblob(10000) FROM n",
        ENDLESS + "SELECT hex(zeroblob(100000)) || x AS y FROM n ORDER BY y",
    ],
    ids=["zeroblob", "wide", "printf", "group_concat", "rows", "sort"],
)
def test_memory_limit_spares_other_threads(db, tmp_path, monkeypatch, query):
    monkeypatch.setenv("SQLITE_TMPDIR", str(tmp_path))
    queries = [query] + [f"SELECT {n}" for n in range(30)]
    with ThreadPoolExecutor(4) as pool:
        greedy, *innocent = pool.map(lambda query: sql.execute(db, query), queries)
    assert "memory limit" in greedy.error
    assert [result.rows for result in innocent] == [[(n,)] for n in range(30)]
    assert list(tmp_path.iterdir()) == [db]


@linux_only
def test_busy_worker_ends_with_its_parent(db):
    code = f"from common import sql; sql.execute({str(db)!r}, 'SELECT 1'); print(flush=True)\n"
    code += f"sql.execute({str(db)!r}, {ENDLESS + 'SELECT count(*) FROM n'!r}, timeout=600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = children(parent.pid)
        assert "torch" not in Path(f"/proc/{worker}/maps").read_text()
        time.sleep(0.2)
        parent.kill()
    for _ in range(200):
        status = subprocess.run(["cat", f"/proc/{worker}/status"], capture_output=True, text=True).stdout
        if not status or "zombie" in status:
            return
        time.sleep(0.05)
    pytest.fail("the worker outlived its parent")


def test_missing_database_is_not_created(tmp_path):
    assert "no such database" in sql.execute(tmp_path / "none.sqlite", "SELECT 1").error
    assert not list(tmp_path.iterdir())


def test_awkward_path_and_stored_values(tmp_path):
    script = "CREATE TABLE t (a, b); INSERT INTO t VALUES (CAST(x'41ff' AS TEXT), zeroblob(2000000))"
    db = make_db(tmp_path / "my data #1?" / "café 100%.sqlite", script)
    assert sql.execute(db, "SELECT a, length(b) FROM t").rows == [("A\\xff", 2_000_000)]


def test_column_name_that_is_not_utf8_is_an_error(tmp_path):
    db = make_db(tmp_path / "a.sqlite", "CREATE TABLE t (abcd); INSERT INTO t VALUES (1)")
    db.write_bytes(db.read_bytes().replace(b"abcd", b"ab\xffd"))
    assert sql.execute(db, "SELECT * FROM t").error
    assert sql.execute(db, "SELECT count(*) FROM t").rows == [(1,)]


def test_fts5_and_rtree(tmp_path):
    script = """CREATE VIRTUAL TABLE doc USING fts5(body); INSERT INTO doc VALUES ('red fox');
                CREATE VIRTUAL TABLE box USING rtree(id, low, high); INSERT INTO box VALUES (1, 0, 2);"""
    db = make_db(tmp_path / "a.sqlite", script)
    assert sql.execute(db, "SELECT body FROM doc WHERE doc MATCH 'fox'").rows == [("red fox",)]
    assert sql.execute(db, "SELECT id FROM box WHERE low < 1").rows == [(1,)]
    assert sql.columns(db) == {"doc": ["body"], "box": ["id", "low", "high"]}
    assert sql.match(db, "SELECT body FROM doc", "SELECT body FROM doc WHERE doc MATCH 'fox'", twins=3)


def test_rows_in_a_wal_file_are_seen_and_not_cached_away(db):
    writer = sqlite3.connect(db, isolation_level=None)
    writer.execute("PRAGMA journal_mode = WAL")
    for count in (7, 8):
        writer.execute("INSERT INTO pet (name) VALUES ('new')")
        assert sql.execute(db, "SELECT count(*) FROM pet").rows == [(count,)]


def test_wal_database_in_a_read_only_folder(tmp_path):
    db = make_db(tmp_path / "data" / "a.sqlite", "PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 5")
    # Permissions do not bind root, so a dangling link stands where the -shm file would be made.
    Path(f"{db}-shm").symlink_to(tmp_path / "no" / "such" / "folder")
    Path(f"{db}-wal").symlink_to(tmp_path / "no" / "such" / "folder")
    assert sql.execute(db, "SELECT * FROM t").rows == [(5,)]
    Path(f"{db}-wal").unlink()
    Path(f"{db}-wal").write_bytes(b"rows that `immutable` would ignore")
    with pytest.raises(sqlite3.OperationalError):
        sql_worker.open_database(db, 1.0)


def test_locked_database_fails_at_the_deadline_and_recovers(db):
    writer = sqlite3.connect(db, isolation_level=None)
    writer.execute("BEGIN EXCLUSIVE")
    assert sql.execute(db, "SELECT count(*) FROM pet", timeout=0.2).error
    writer.execute("ROLLBACK")
    assert sql.execute(db, "SELECT count(*) FROM pet", timeout=0.2).rows == [(6,)]


def test_log_and_cache(db, tmp_path):
    sql.configure(log=tmp_path / "log.jsonl")
    queries = ["SELECT 1", "SELECT random()", "SELECT date('now')", "SELECT CURRENT_TIME", "SELECT nothing_"] * 2
    for query in queries:
        sql.execute(db, query).rows.clear()
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["query"] for line in lines] == queries
    assert [line["query"] for line in lines if line["cached"]] == ["SELECT 1"]
    assert "no such column" in lines[-1]["error"]
    assert sql.execute(db, "SELECT 1").rows == [(1,)]


def test_rate_limit_is_shared_by_threads(db):
    sql.configure(workers=4, rate=50)
    start = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: sql.execute(db, f"SELECT {n}"), range(21)))
    assert time.monotonic() - start >= 20 / 50


def test_schema_text(db):
    assert sql.schema_text(db) == (
        "owner(id integer primary key, name text, city varchar)\n"
        "pet(id integer primary key, name text, age int, owner_id int references owner.id)"
    )
    assert sql.schema_text(db, ["OWNER"], values=2) == (
        "owner(id integer primary key [1, 2], name text ['Farm', 'Shelter'], city varchar ['Oslo', 'Lima'])"
    )


def test_schema_text_in_words_lowers_only_what_sqlite_ignores(tmp_path):
    db = make_db(tmp_path / "a.sqlite", 'CREATE TABLE Pet (Name, "Two Words", ÉCOLE); CREATE TABLE U (C);')
    assert sql.schema_text(db, style="words") == 'pet: name "Two Words" École | u: c'
    assert sql.schema_text(db, style="tables") == 'Pet(Name,"Two Words",ÉCOLE), U(C)'


def test_a_lowered_query_gives_the_same_rows(db):
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices("aZÉ'\"`[] ", k=6)).replace("'", "''")
        query = f"SELECT '{text}', NAME FROM Pet AS P WHERE P.Age > 0 AND '{text}' != 'B'"
        assert sql.lower(query) == f"select '{text}', name from pet as p where p.age > 0 and '{text}' != 'B'"
        assert sql.execute(db, sql.lower(query)).rows == sql.execute(db, query).rows != []


def test_schema_text_quotes_odd_names_and_skips_a_broken_view(tmp_path):
    script = 'CREATE TABLE "my ""t" ("a b" INT, "order"); CREATE VIEW v AS SELECT * FROM gone'
    assert sql.schema_text(make_db(tmp_path / "a.sqlite", script), values=1) == '"my ""t"("a b" int, "order")'


@linux_only
def test_queries_run_where_python_is_a_launcher_as_in_a_windows_virtual_environment(db, tmp_path, monkeypatch):
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    sql.configure()
    assert sql.execute(db, ENDLESS + "SELECT max(x) FROM (SELECT x FROM n LIMIT 500000)").rows == [(500_000,)]
