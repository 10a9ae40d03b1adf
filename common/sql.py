"""Run untrusted SQL on SQLite, describe a schema, and compare results. See docs/sql.md."""

import atexit
import hashlib
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from subprocess import PIPE
from typing import Literal, get_args

from cachetools import LRUCache

from common import sql_worker
from common.sql_worker import MB, quote

Rule = Literal["spider", "spider_keep_distinct", "bird"]
DEFAULT_TWINS = 3
TWIN_LIMIT = 32 * MB  # a larger database gets no twins
CACHE_LIMIT = 128 * MB
QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]\[]*\]"""
COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"


@dataclass(frozen=True)
class Result:
    columns: list[str] = field(default_factory=list)
    rows: list[tuple] = field(default_factory=list)
    truncated: bool = False
    error: str | None = None


class _Pool:
    """Worker processes, started when needed, behind a cache of results. Any thread may call `run`."""

    def __init__(self, workers: int, rate: float | None = None, log: Path | None = None) -> None:
        self.slots = threading.Semaphore(workers)
        self.lock = threading.Lock()
        self.idle: list[subprocess.Popen] = []
        self.cache: LRUCache = LRUCache(CACHE_LIMIT, getsizeof=lambda entry: entry[1])
        self.rate, self.log = rate, log
        self.next_start = 0.0

    def run(self, db: str | Path, query: str, timeout: float, max_rows: int | None = None, twin: int = 0) -> Result:
        if not os.path.isfile(db):
            return Result(error=f"no such database: {db}")
        path, start = os.path.realpath(db), time.monotonic()
        stats = [os.stat(file) for file in (path, path + "-wal") if os.path.exists(file)]
        version = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats if stat.st_size)
        request = (path, version, twin, query, max_rows, timeout)
        with self.lock:
            entry = self.cache.get(request)
        fields, size = entry or self.ask_worker(request)
        with self.lock:
            if entry is None and size is not None and size + len(query) < CACHE_LIMIT // 8:
                self.cache[request] = fields, size + len(query) + 1000  # the key and the containers count too
            if self.log:
                record = {"db": path, "twin": twin, "query": query, "error": fields.get("error"), "cached": bool(entry)}
                with open(self.log, "a", encoding="utf-8") as file:
                    print(json.dumps(record | {"seconds": round(time.monotonic() - start, 6)}), file=file)
        result = Result(**fields)
        return replace(result, columns=result.columns[:], rows=result.rows[:])  # the cache keeps its own lists

    def ask_worker(self, request: tuple) -> tuple[dict, int | None]:
        with self.slots:
            with self.lock:
                worker = self.idle.pop() if self.idle else None
                wait = self.next_start - time.monotonic()
                if self.rate:
                    self.next_start = max(self.next_start, time.monotonic()) + 1 / self.rate
            if wait > 0:
                time.sleep(wait)
            if worker is None or worker.poll() is not None:
                command = [sys.executable, "-I", "-S", sql_worker.__file__, str(os.getpid())]
                # In a session of its own, so that a signal to stop the run does not fail the step's last queries.
                worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True)
            assert worker.stdin and worker.stdout
            try:
                pickle.dump(request, worker.stdin)
                worker.stdin.flush()
                reply = pickle.load(worker.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                worker.communicate()
                if worker.returncode == sql_worker.TIMED_OUT:
                    return {"error": f"timeout: the query ran for more than {request[-1]:g} s"}, None
                return {"error": f"the SQL worker ended with code {worker.returncode}"}, None
            except KeyboardInterrupt:
                worker.kill()
                raise
            self.idle.append(worker)
            return reply

    def close(self) -> None:
        while self.idle:
            self.idle.pop().communicate()


_pool = _Pool(workers=4)
atexit.register(lambda: _pool.close())


def configure(workers: int = 4, rate: float | None = None, log: Path | None = None) -> None:
    """Start afresh with this many workers, at most `rate` queries a second, and a JSON line in `log` for each."""
    global _pool
    _pool.close()
    _pool = _Pool(workers, rate, log)


def clean(query: str) -> str:
    """The query without its code fence, comments and final semicolon, and with single spaces outside quotes."""
    query = query.strip()
    if query.startswith("```") and query.endswith("```"):
        query = re.sub(r"(?i)^sql(ite3?)?\b", "", query[3:-3])
    query = re.sub(rf"({QUOTED})|(?:{COMMENT}|[ \t\r\n\f])+", lambda found: found[1] or " ", query, flags=re.DOTALL)
    return query.rstrip("; ").lstrip()


def execute(
    db: str | Path, query: str, *, timeout: float = 30.0, max_rows: int | None = None, strict: bool = False
) -> Result:
    """Run one read-only statement. Whatever goes wrong comes back in `error`.

    SQLite reads an unknown "name" as text, which Spider's gold queries need. With `strict` it is an error.
    """

    def backticks(found: re.Match) -> str:  # which only ever hold a name
        return "`" + found[1].replace('""', '"').replace("`", "``") + "`" if found[1] else found[0]

    query = re.sub(rf'"((?:[^"]|"")*+)"|{QUOTED}', backticks, clean(query)) if strict else clean(query)
    return _pool.run(db, query, timeout, max_rows)


def result_text(result: Result, max_chars: int) -> str:
    """A result as a model sees it: a line for each row, or the error, with a note if anything was cut."""

    def show(cell: object) -> str:
        if isinstance(cell, bytes):
            return f"(blob of {len(cell)} bytes)"
        return "NULL" if cell is None else str(cell)

    lines = [" | ".join(result.columns)]
    lines += [" | ".join(map(show, row)) for row in result.rows] or ["(no rows)"]
    text = f"Error: {result.error}" if result.error else "\n".join(lines)
    if len(text) > max_chars:
        return f"{text[:max_chars]}\n(cut at {max_chars} characters)"
    return f"{text}\n(cut at {len(result.rows)} rows)" if result.truncated else text


def fingerprint(db: str | Path, query: str, timeout: float = 30.0) -> str | None:
    """A short text that is equal for queries with the same rows in any order, to vote by. None if the query fails."""
    result = execute(db, query, timeout=timeout)
    return None if result.error else hashlib.sha256(ascii(sorted(map(ascii, result.rows))).encode()).hexdigest()[:16]


def match(
    db: str | Path, gold: str, pred: str, *, rule: Rule = "spider", twins: int = 0, timeout: float = 30.0
) -> bool:
    """Whether `pred` returns the rows of `gold` on the database, and on `twins` seeded variants of it."""
    if rule not in get_args(Rule):
        raise ValueError(f"unknown rule {rule!r}: choose from {', '.join(get_args(Rule))}")
    gold, pred = clean(gold), clean(pred)
    if rule == "spider":
        distinct = re.compile(rf"({QUOTED})|\bDISTINCT\b(?! FROM\b)", re.IGNORECASE)
        gold, pred = distinct.sub(r"\1", gold), distinct.sub(r"\1", pred)
    ordered = "order by" in re.sub(QUOTED, "", gold).lower()
    if twins and os.path.isfile(db) and os.path.getsize(db) > TWIN_LIMIT:
        warnings.warn(f"{db} is over {TWIN_LIMIT // MB} MB and gets no twins: constants can match on it", stacklevel=1)
        twins = 0
    for twin in range(twins + 1):  # twin 0 is the database itself
        expected = _pool.run(db, gold, timeout, twin=twin)
        if expected.error and twin:
            warnings.warn(f"a twin of {db} was skipped, as a gold query failed on it: {expected.error}", stacklevel=1)
            continue
        if expected.error or pred == gold:
            return not expected.error
        actual = _pool.run(db, pred, timeout, None if rule == "bird" else len(expected.rows), twin)
        if actual.error or actual.truncated:
            return False
        if rule == "bird" and set(expected.rows) != set(actual.rows):
            return False
        if rule != "bird" and not same_rows(expected.rows, actual.rows, ordered):
            return False
    return True


def same_rows(gold: list[tuple], pred: list[tuple], ordered: bool) -> bool:
    """Whether some order of `pred`'s columns gives `gold`'s rows, as a list or as a multiset."""
    if gold == pred:
        return True
    if len(gold) != len(pred) or len(gold[0]) != len(pred[0]):
        return False
    gold_columns, pred_columns = list(zip(*gold, strict=True)), list(zip(*pred, strict=True))
    if ordered:
        return Counter(gold_columns) == Counter(pred_columns)
    gold_bags, pred_bags = (Counter(frozenset(Counter(row).items()) for row in rows) for rows in (gold, pred))
    if gold_bags != pred_bags:  # no order of columns changes which values a row holds
        return False
    # Choose a column for each of gold's in turn, and give up on a choice as soon as the rows so far differ.
    stack: list[tuple[list[tuple], Counter]] = [([], Counter(pred_columns))]
    while stack:
        chosen, unused = stack.pop()
        if not unused:
            return True
        wanted = Counter(zip(*gold_columns[: len(chosen) + 1], strict=True))
        for column in unused:
            if Counter(zip(*chosen, column, strict=True)) == wanted:
                stack.append(([*chosen, column], unused - Counter([column])))
    return False


def _read(db: str | Path, query: str) -> list[tuple]:
    result = execute(db, query)
    if result.error:
        raise ValueError(f"cannot read the schema of {db}: {result.error}")
    return result.rows


def columns(db: str | Path) -> dict[str, list[str]]:
    """The column names of each table and view, in the order in which they were created."""
    query = """SELECT m.name FROM sqlite_master m JOIN pragma_table_list l ON l.name = m.name
               WHERE m.type IN ('table', 'view') AND l.type != 'shadow' AND l.ncol > 0 AND m.name NOT GLOB 'sqlite_*'
               ORDER BY m.rowid"""
    found = {}
    for (table,) in _read(db, query):
        found[table] = [row[1] for row in _read(db, f"PRAGMA table_xinfo({quote(table)})") if row[6] != 1]  # 1: hidden
    return found


def lower(text: str) -> str:
    """Lower the letters whose case SQLite ignores: A to Z, outside quotes."""
    return re.sub(f"({QUOTED})|[A-Z]", lambda found: found[1] or found[0].lower(), text)


def schema_text(db: str | Path, tables: Sequence[str] = (), values: int = 0, style: str = "schema") -> str:
    """A line for each table (or each of `tables`): its columns, types, keys, and up to `values` values a column.

    Two other styles give the names alone, on one line: "tables" is `T(a,B), u(c)`, and "words" is `t: a b | u: c`.
    """

    def show(name: str) -> str:
        return name if name.isidentifier() else quote(name)

    lines = []
    for table, names in columns(db).items():
        if tables and table.lower() not in map(str.lower, tables):
            continue
        if style == "tables":
            lines.append(f"{show(table)}({','.join(map(show, names))})")
            continue
        if style == "words":
            lines.append(lower(f"{show(table)}: {' '.join(map(show, names))}"))
            continue
        parents = {}
        for _, _, parent, source, target, *_ in _read(db, f"PRAGMA foreign_key_list({quote(table)})"):
            parents[source.lower()] = show(parent) + (f".{show(target)}" if target else "")
        parts = []
        for _, name, kind, _, _, primary, _ in _read(db, f"PRAGMA table_xinfo({quote(table)})"):
            if name not in names:
                continue
            part = f"{show(name)} {kind.split('(')[0].lower()}".strip()
            if primary:
                part += " primary key"
            if name.lower() in parents:
                part += f" references {parents[name.lower()]}"
            if values:
                short = f"typeof({quote(name)}) NOT IN ('null', 'blob') AND length({quote(name)}) <= 40"
                rows = _read(db, f"SELECT DISTINCT {quote(name)} FROM {quote(table)} WHERE {short} LIMIT {values}")
                part += f" {[value for (value,) in rows]}" if rows else ""
            parts.append(part)
        lines.append(f"{show(table)}({', '.join(parts)})")
    return {"schema": "\n", "tables": ", ", "words": " | "}[style].join(lines)
