"""Run untrusted SQL on SQLite, describe a schema, and say whether a query is right. See docs/sql.md."""

import hashlib
import re
from pathlib import Path
from typing import get_args

from common import sql_answers, sql_rules, sql_twins
from common.sql_pool import QUOTED, Result, clean, configure, execute
from common.sql_rules import Rule
from common.sql_schema import columns, lower, schema_text
from common.sql_twins import tables_of
from common.sql_worker import quote

__all__ = ["QUOTED", "Result", "Rule", "clean", "columns", "configure", "execute", "lower", "quote", "schema_text"]
__all__ += ["tables_of"]
DEFAULT_TWINS = 3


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
    result = execute(db, query, timeout=timeout).checked()
    return None if result.error else hashlib.sha256(ascii(sorted(map(ascii, result.rows))).encode()).hexdigest()[:16]


def match(db: str | Path, gold: str, pred: str, *, rule: Rule = "sound", twins: int = 0, timeout: float = 30.0) -> bool:
    """Whether `pred` returns the rows of `gold`. With `twins`, it must not have copied them either.

    A database that is missing, locked or unreadable raises OSError.
    """
    if rule not in get_args(Rule):
        raise ValueError(f"unknown rule {rule!r}: choose from {', '.join(get_args(Rule))}")
    gold, pred = clean(gold), clean(pred)
    if rule == "spider":
        distinct = re.compile(rf"({QUOTED})|\bDISTINCT\b(?! FROM\b)", re.IGNORECASE)
        gold, pred = distinct.sub(r"\1", gold), distinct.sub(r"\1", pred)

    def run(query: str, max_rows: int | None = None) -> Result:
        return execute(db, query, timeout=timeout, max_rows=max_rows).checked()

    expected = run(gold)
    is_result = not tables_of(gold, expected)
    if expected.error or (pred == gold and not is_result):
        return not expected.error
    actual = run(pred, None if rule == "bird" else len(expected.rows))
    if not sql_rules.agree(rule, run, gold, expected, actual):
        is_whole = not (actual.error or actual.truncated)
        if not (is_result and is_whole and rule == "sound" and sql_answers.agree(gold, expected.rows, actual.rows)):
            return False
    return not (twins and sql_twins.is_copy(rule, run, gold, pred, expected, actual, twins))
