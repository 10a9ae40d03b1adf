"""Run untrusted SQL in worker processes, behind a cache. See docs/sql.md."""

import atexit
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from subprocess import PIPE

from cachetools import LRUCache

from common import sql_worker
from common.sql_worker import MB

CACHE_LIMIT = 128 * MB
QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]\[]*\]"""
COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"


@dataclass(frozen=True)
class Result:
    columns: list[str] = field(default_factory=list)
    rows: list[tuple] = field(default_factory=list)
    truncated: bool = False
    error: str | None = None
    unavailable: bool = field(default=False, compare=False)  # the error is the database's, and not the query's
    reads: frozenset[tuple[str, str]] = field(default=frozenset(), compare=False)  # (table, column or ""), lower case

    def checked(self) -> "Result":
        """Itself, unless the database is missing, locked or unreadable, which says nothing about the query."""
        if self.unavailable:
            raise OSError(self.error)
        return self


class _Pool:
    """Worker processes, started when needed, behind a cache of results. Any thread may call `run`."""

    def __init__(self, workers: int, rate: float | None = None, log: Path | None = None) -> None:
        self.slots = threading.Semaphore(workers)
        self.lock = threading.Lock()
        self.idle: list[subprocess.Popen] = []
        self.cache: LRUCache = LRUCache(CACHE_LIMIT, getsizeof=lambda entry: entry[1])
        self.rate, self.log = rate, log
        self.next_start = 0.0

    def run(self, db: str | Path, query: str, timeout: float, max_rows: int | None = None) -> Result:
        if not os.path.isfile(db):
            return Result(error=f"no such database: {db}", unavailable=True)
        path, start = os.path.realpath(db), time.monotonic()
        stats = [os.stat(file) for file in (path, path + "-wal") if os.path.exists(file)]
        version = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats if stat.st_size)
        request = (path, version, query, max_rows, timeout)
        with self.lock:
            entry = self.cache.get(request)
        fields, size = entry or self.ask_worker(request)
        with self.lock:
            if entry is None and size is not None and size + len(query) < CACHE_LIMIT // 8:
                self.cache[request] = fields, size + len(query) + 1000  # the key and the containers count too
            if self.log:
                record = {"db": path, "query": query, "error": fields.get("error"), "cached": bool(entry)}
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
                # In a Windows virtual environment, sys.executable is a launcher, which would be the worker's parent.
                python = getattr(sys, "_base_executable", sys.executable)
                command = [python, "-I", "-S", sql_worker.__file__, str(os.getpid())]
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
