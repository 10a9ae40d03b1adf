"""The process that runs untrusted SQL. `sql.py` starts it and exchanges pickled tuples with it over its pipes.

It imports the standard library alone, so that replacing one that ran past its deadline takes milliseconds.
"""

import math
import os
import pickle
import signal
import sqlite3
import sys
import threading
import time
from pathlib import Path
from typing import Any

MB = 2**20
HEAP_LIMIT = 512 * MB  # all that SQLite may allocate
RESULT_LIMIT = 128 * MB  # one result's rows, as Python holds them
OPEN_LIMIT = 256 * MB  # the open databases' share of the heap
TIMED_OUT = 124  # exit code

READ_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
READ_PRAGMAS = {"table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list", "index_info"}
READ_PRAGMAS |= {"index_xinfo", "data_version"}  # FTS5 asks for the last on every read
UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
VOLATILE_FUNCTIONS = {"random", "randomblob", "date", "time", "datetime", "julianday", "strftime", "unixepoch"}
VOLATILE_FUNCTIONS |= {"timediff", "current_date", "current_time", "current_timestamp"}
DATABASE_FAULTS = tuple(f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "CORRUPT", "IOERR", "NOTADB", "PROTOCOL"))

deadline = math.inf
opened: dict[tuple, tuple[sqlite3.Connection, int]] = {}  # with their bytes; the least recently used comes first


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def open_database(path: Path, timeout: float) -> sqlite3.Connection:
    if path.suffix.lower() == ".sql":
        connection = sqlite3.connect(":memory:", isolation_level=None)
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.executescript(path.read_text(encoding="utf-8-sig"))
        return connection
    connection = sqlite3.connect(path.as_uri() + "?mode=ro", uri=True, timeout=timeout, isolation_level=None)
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        # WAL mode needs a writable folder. `immutable` does not, but it would ignore the rows in a -wal file.
        if (
            not error.sqlite_errorname.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY"))
            or Path(f"{path}-wal").exists()
        ):
            raise
        connection = sqlite3.connect(path.as_uri() + "?immutable=1", uri=True, isolation_level=None)
    return connection


def connect(path: Path, version: tuple, timeout: float) -> sqlite3.Connection:
    key, patience = (path, version), 0.7 * timeout  # so that a lock shows as one, before the deadline ends the process
    if key not in opened:
        size = max(2 * MB, path.stat().st_size if path.suffix.lower() == ".sql" else 0)  # 2 MB is SQLite's page cache
        while opened and size + sum(held for _, held in opened.values()) > OPEN_LIMIT:
            opened.pop(next(iter(opened)))[0].close()
        connection = open_database(path, patience)
        connection.text_factory = lambda data: data.decode(errors="backslashreplace")
        connection.execute(f"PRAGMA hard_heap_limit = {HEAP_LIMIT}")
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("PRAGMA query_only = ON")
        # This opens FTS5 and R-tree tables, which prepare writes that we would refuse.
        connection.execute("SELECT name FROM pragma_table_list").fetchall()
        opened[key] = connection, size
    connection, _ = opened[key] = opened.pop(key)
    connection.set_authorizer(None)
    connection.execute(f"PRAGMA busy_timeout = {round(1000 * patience)}")
    return connection


def run(connection: sqlite3.Connection, query: str, max_rows: int | None) -> tuple[dict[str, Any], int | None]:
    """The fields of a `Result`, and its size in bytes, or None if running it again may give other rows."""
    functions, reads = set(), set()

    def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ:
            reads.add((str(first).lower(), str(second).lower()))
        if action == sqlite3.SQLITE_FUNCTION:
            functions.add(second)
            allowed = second not in UNSAFE_FUNCTIONS
        elif action == sqlite3.SQLITE_PRAGMA:
            allowed = str(first).lower() in READ_PRAGMAS
        elif action == sqlite3.SQLITE_UPDATE:
            allowed = first == "sqlite_master"  # json_each() and the like ask for this; SQLite refuses a real update
        else:
            allowed = action in READ_ACTIONS
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    connection.set_authorizer(authorize)  # for every query, or a repeated statement would skip it
    cursor = connection.execute(query)
    if cursor.description is None:
        return {"error": "the query is empty, or is not one that returns rows"}, 0
    result: dict[str, Any] = {"columns": [column[0] for column in cursor.description], "rows": []}
    result["reads"] = frozenset(reads)
    size = 0
    for row in cursor:
        if len(result["rows"]) == max_rows:
            result["truncated"] = True
            break
        size += sys.getsizeof(row) + sum(map(sys.getsizeof, row))
        if size > RESULT_LIMIT:
            raise MemoryError
        result["rows"].append(row)
    cursor.close()
    return result, None if functions & VOLATILE_FUNCTIONS else size


def watch(parent: int) -> None:
    """End the process, because nothing gentler stops SQLite inside one long call such as LIKE or printf."""
    while time.monotonic() < deadline and os.getppid() == parent:
        time.sleep(0.05)
    os._exit(TIMED_OUT)


def main() -> None:
    global deadline
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=watch, args=[int(sys.argv[1])], daemon=True).start()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        path, version, query, max_rows, timeout = pickle.load(sys.stdin.buffer)
        deadline, connection = time.monotonic() + timeout, None
        try:
            connection = connect(Path(path), version, timeout)
            reply = run(connection, query, max_rows)
        except MemoryError:
            limits = f"{HEAP_LIMIT // MB} MB to work in, {RESULT_LIMIT // MB} MB of rows"
            reply = {"error": f"the query passed the memory limit ({limits})"}, None
        except (sqlite3.Error, ValueError, OSError) as error:  # ValueError covers text that is not Unicode
            reply = {"error": str(error)}, None
            if connection is None or getattr(error, "sqlite_errorname", "").startswith(DATABASE_FAULTS):
                reply = {"error": f"cannot read the database {path}: {error}", "unavailable": True}, None
        deadline = math.inf
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        del reply


if __name__ == "__main__":
    main()
