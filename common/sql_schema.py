"""Describe a database's tables, for a prompt. See docs/sql.md."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from common.sql_pool import COMMENT, QUOTED, execute
from common.sql_worker import quote


def _read(db: str | Path, query: str) -> list[tuple]:
    result = execute(db, query)
    if result.error:
        raise (OSError if result.unavailable else ValueError)(f"cannot read the schema of {db}: {result.error}")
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


@cache
def show(name: str) -> str:
    """The name as a query must spell it. SQLite itself says which words are not names without quotes."""
    if not name.isidentifier():
        return quote(name)
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            query = f"WITH {quote(name)} ({quote(name)}) AS (SELECT 7) SELECT {name}, {name}.{name} FROM {name}"
            return name if connection.execute(query).fetchall() == [(7, 7)] else quote(name)
        except sqlite3.Error:
            return quote(name)


def read_remarks(statement: str) -> list[tuple[str, list[str]]]:
    """For each column or constraint of a CREATE TABLE: its first word in lower case, and its checks and comments."""
    entries: list[list[str]] = [[]]  # the tokens of each
    comments: dict[int, list[str]] = defaultdict(list)
    depth, line_owner = 0, None  # a comment is about the entry whose text its line holds, or else the next
    for token in re.findall(rf"(?:{QUOTED})+|{COMMENT}|\w+|\s+|.", statement, re.DOTALL):
        depth -= token == ")"
        if token.startswith(("--", "/*")):
            text = " ".join(token[2:].replace("*/", " ").split())
            comments[len(entries) - 1 if line_owner is None else line_owner] += [f"/* {text} */"] if text else []
        elif token.isspace():
            line_owner = None if "\n" in token else line_owner
            entries[-1] += [" "] if entries[-1] else []
        elif depth == 1 and token == ",":
            entries.append([])
        elif depth:
            entries[-1].append(token)
            line_owner = len(entries) - 1
        depth += token == "("

    remarks = []
    for number, tokens in enumerate(entries):
        checks: list[str] = []
        start = None
        for place, token in enumerate(tokens):
            start = place + 1 if token.lower() == "check" and start is None else start
            if start and token == ")" and tokens[start : place + 1].count("(") == tokens[start : place + 1].count(")"):
                checks, start = [*checks, "check " + "".join(tokens[start : place + 1]).strip()], None
        first = tokens[0] if tokens else ""
        name = first[1:-1].replace(2 * first[0], first[0]) if re.match(QUOTED, first) else first
        remarks.append((name.lower(), checks + comments[number]))
    return remarks


def _describe_table(db: str | Path, table: str, names: list[str], values: int) -> list[str]:
    """Each column with its type, keys, checks, comments and example values, and then what spans several columns."""
    info = [row for row in _read(db, f"PRAGMA table_xinfo({quote(table)})") if row[1] in names]
    primary = [row[1] for row in sorted(info, key=lambda row: row[5]) if row[5]]
    ending = [f"primary key ({', '.join(map(show, primary))})"] if len(primary) > 1 else []
    links, parents = defaultdict(list), {}
    for number, _, parent, source, target, *_ in _read(db, f"PRAGMA foreign_key_list({quote(table)})"):
        links[number, show(parent)].append((source, target))
    for (_, parent), pairs in links.items():
        sources, targets = (", ".join(show(name) for name in side if name) for side in zip(*pairs, strict=True))
        if len(pairs) == 1:
            parents[pairs[0][0].lower()] = f"{parent}.{targets}" if targets else parent
        else:
            ending.append(f"foreign key ({sources}) references {parent}" + (f"({targets})" if targets else ""))
    statements = dict(_read(db, "SELECT name, sql FROM sqlite_master WHERE sql LIKE 'CREATE TABLE%'"))
    remarks = read_remarks(statements.get(table, ""))

    parts = []
    for _, name, kind, *_ in info:
        words = [show(name), kind.split("(")[0].lower().strip(), "primary key" if primary == [name] else ""]
        words += [f"references {parents[name.lower()]}"] if name.lower() in parents else []
        words += next((said for first, said in remarks[: len(info)] if first == name.lower()), [])
        if values:
            short = f"typeof({quote(name)}) NOT IN ('null', 'blob') AND length({quote(name)}) <= 40"
            rows = _read(db, f"SELECT DISTINCT {quote(name)} FROM {quote(table)} WHERE {short} LIMIT {values}")
            words += [str([value for (value,) in rows])] if rows else []
        parts.append(" ".join(filter(None, words)))
    return parts + ending + [" ".join(said) for _, said in remarks[len(info) :] if said]


def schema_text(db: str | Path, tables: Sequence[str] = (), values: int = 0, style: str = "schema") -> str:
    """A line for each table (or each of `tables`), with up to `values` example values for each column.

    Two other styles give the names alone, on one line: "tables" is `T(a,B), u(c)`, and "words" is `t: a b | u: c`.
    """
    lines = []
    for table, names in columns(db).items():
        if tables and table.lower() not in map(str.lower, tables):
            continue
        if style == "tables":
            lines.append(f"{show(table)}({','.join(map(show, names))})")
        elif style == "words":
            lines.append(lower(f"{show(table)}: {' '.join(map(show, names))}"))
        else:
            lines.append(f"{show(table)}({', '.join(_describe_table(db, table, names, values))})")
    return {"schema": "\n", "tables": ", ", "words": " | "}[style].join(lines)
