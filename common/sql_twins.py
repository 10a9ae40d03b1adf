"""Tell an answer that finds its rows from one that copies them, by how it responds to changes. See docs/sql.md.

A twin is the database with one table changed: a part of its rows is gone, and the others have new keys, as if they had
just been added. It is a WITH clause around the query, so nothing is copied or written.
"""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from common import sql_rules
from common.sql_pool import QUOTED, Result
from common.sql_rules import Rule, Run
from common.sql_worker import quote

SHIFT = 1_000_000_007  # added to a key that is a number
SAMPLE = 10_000  # the rows that a twin keeps when the whole table is too much for the gold query
PROBE = 1000  # the rows that show whether a column is unique
ROWID = ("rowid", "_rowid_", "oid")
UNREPORTED = r"(?i)\b(using|natural)\b"  # SQLite reports no read of the columns that such a join compares
VALUE = r"""(?:'(?:[^']|'')*+'|(?<!\w)-?\d++(?:\.\d+)?|\bNULL\b)"""
SPELLED = rf"SELECT (?:DISTINCT )?((?:{VALUE}(?: AS \w+)? ?,? ?)++)FROM\b"  # no output reads a column
TEXT_OR_VALUE = rf""""[^"]*"|{VALUE}"""  # Spider puts text in double quotes
NAMING = rf"({QUOTED}|\b\w+)\)? ?(?:not )?(?:==?|!=|<>|like|in) ?\(?((?: ?(?:{TEXT_OR_VALUE}) ?,?)+)"  # name = 'Una'


class Column(NamedTuple):
    name: str
    can_name: bool  # one of its values names a row
    new_value: str | None  # for a key: what it becomes in a twin


def is_copy(rule: Rule, run: Run, gold: str, pred: str, expected: Result, actual: Result, twins: int) -> bool:
    """For a `pred` whose result, `actual`, agrees with the gold query's. One table that it keeps up with clears it."""
    listed = run("SELECT name, type, wr FROM pragma_table_list WHERE schema = 'main' ORDER BY name").rows
    known = {name.lower() for name, _, _ in listed}
    gold_tables, pred_tables = tables_of(gold, expected) & known, tables_of(pred, actual) & known
    spelled = re.match(SPELLED, pred, re.IGNORECASE)
    if not gold_tables:  # it is only a result, so there is nothing to keep up with
        tables = [name for name, kind, _ in listed if kind == "table" and name.lower() in pred_tables]
        return bool(not pred_tables or spelled or (tables and _is_constant(run, pred, actual, tables, known)))
    if not pred_tables or (spelled and not _values(spelled[1]) <= _values(gold)):
        return True

    has_differed = False
    for table, kind, without_rowid in sorted(listed, key=lambda row: row[0].lower() not in pred_tables):
        if kind != "table" or table.lower() not in gold_tables | pred_tables:
            continue
        columns = _describe(run, table, expected.reads, actual.reads, f"{gold} {pred}", without_rowid)
        always_agrees, ever_says = True, False
        for on_twin, wanted in _make_twins(run, table, columns, without_rowid, gold, twins, known):
            got = on_twin(pred)
            if got.error:  # such as a timeout, which a right answer can meet too
                continue
            if table.lower() not in gold_tables:  # another way to the same rows, such as a sum over their parts
                if _says_something(got) and not sql_rules.same_rows(actual.rows, got.rows, ordered=False):
                    return False
            elif not any(sql_rules.agree(each, on_twin, gold, wanted, got) for each in (rule, "sound")):
                always_agrees, has_differed = False, True
            elif _says_something(wanted):
                ever_says = True
                if not sql_rules.agree("sound", on_twin, gold, wanted, actual):  # its first rows would be wrong here
                    return False
        if always_agrees and ever_says and table.lower() in pred_tables:
            return False
    return has_differed


def _is_constant(run: Run, pred: str, actual: Result, tables: list[str], known: set[str]) -> bool:
    """Whether no other value comes out when a table's rows are doubled, or a column's values are moved up or down."""
    views, has_run = _restate_views(run), False
    for table in tables:
        names = [row[1] for row in run(f"PRAGMA table_xinfo({quote(table)})").rows]
        read = [name for name in names if (table.lower(), name.lower()) in actual.reads]
        whole = f"SELECT * FROM main.{quote(table)}"
        twins = [f"{whole} UNION ALL {whole}"]
        for name, (shift, mark) in itertools.product(read, [(SHIFT, "~"), (-SHIFT, "!")]):
            cell = quote(name)
            moved = f"iif(typeof({cell}) = 'text', '{mark}' || {cell}, {cell} + {shift}) AS {cell}"
            changed = whole.replace("*", ", ".join(moved if each == name else quote(each) for each in names), 1)
            twins += [changed, f"{whole} UNION ALL {changed}"]
        for twin in twins:
            got = _run_under(run, f"WITH {quote(table)} AS ({twin}){views}", known, pred)
            has_run |= not got.error
            if any(cell is not None for row in set(got.rows) - set(actual.rows) for cell in row):
                return False
    return has_run and _says_something(actual)  # nothing need move an empty result, 0 or NULL


def tables_of(query: str, result: Result) -> set[str]:
    """Those that a query reads. Where SQLite may have missed one, also its other words."""
    words = re.findall(rf"{QUOTED}|\w+", query) if re.search(UNREPORTED, query) else []
    return {table for table, _ in result.reads} | {word.strip('"`[]').lower() for word in words}


def _values(text: str) -> set[str]:
    return set(re.findall(VALUE, text.upper()))


def _says_something(result: Result) -> bool:
    """No rows, 0 and NULL are what a list of old keys gives too."""
    return len(result.rows) > 1 or any(any(row) for row in result.rows)


def _describe(
    run: Run, table: str, gold_reads: frozenset, pred_reads: frozenset, queries: str, without_rowid: bool
) -> list[Column]:
    """The columns that the queries read. Of those that the answer reads, the ones that tell rows apart are keys."""
    info = run(f"PRAGMA table_xinfo({quote(table)})").rows
    links = run(f"PRAGMA foreign_key_list({quote(table)})").rows
    tables = {name for name, _ in gold_reads | pred_reads}
    foreign = {source.lower() for _, _, parent, source, *_ in links if parent.lower() in tables}  # joins need these
    primary = [row[1] for row in info if row[5]] or [info[0][1]]
    columns = []
    for _, name, *_ in info:
        read, cell = (table.lower(), name.lower()), quote(name)
        if read not in gold_reads | pred_reads and not re.search(UNREPORTED, queries):
            continue
        counts = f"count(DISTINCT {cell}) = count({cell}), min(typeof({cell}) = 'text'), min({cell} GLOB '[^0-9+-]*')"
        sample = f"SELECT {cell} FROM {quote(table)} WHERE {cell} IS NOT NULL LIMIT {PROBE}"
        is_unique, is_text, is_word = (run(f"SELECT {counts} FROM ({sample})").rows or [(0, 0, 0)])[0]
        is_key = is_unique and name.lower() not in foreign and (primary == [name] or (is_text and is_word))
        new_value = f"CAST({cell} || '~' AS TEXT)" if is_text else f"CAST({cell} + {SHIFT} AS NUMERIC)"
        can_name = bool(is_unique and (is_text or primary == [name]))
        columns.append(Column(name, can_name, new_value if is_key and read in pred_reads else None))
    for name in [] if without_rowid else set(ROWID) - {row[1].lower() for row in info}:
        if re.search(rf"(?i)\b{name}\b", queries):
            columns.append(Column(name, True, f"CAST({name} + {SHIFT} AS NUMERIC)"))
    return columns


def _is_named(columns: list[Column], gold: str) -> str:
    """The condition for a row that the gold query names by a unique value. Looking up its key is no copying."""
    unique, tests = {column.name.lower() for column in columns if column.can_name}, ["0"]
    for name, values in re.findall(NAMING, gold, re.IGNORECASE):
        if (name := name.strip('"`[]')).lower() in unique:
            for value in re.findall(TEXT_OR_VALUE, values):
                text = "'" + value[1:-1].replace("'", "''") + "'" if value[0] == '"' else value
                tests.append(f"coalesce({quote(name)} LIKE {text}, 0)")
    return " OR ".join(tests)


def _make_twins(
    run: Run, table: str, columns: list[Column], without_rowid: bool, gold: str, twins: int, known: set[str]
) -> Iterator[tuple[Run, Result]]:
    """For each twin of a table: a function that runs a query on it, and the gold query's result there."""
    old = [quote(column.name) for column in columns] or ["1"]
    new = [column.new_value or quote(column.name) for column in columns] or ["1"]
    selected = ", ".join(f"{cell} AS {cell}" for cell in old) if columns else "1"
    place = "row_number() OVER ()" if without_rowid else "_rowid_"
    rows = f"(SELECT {selected}, {place} AS twin_place FROM main.{quote(table)})"
    named, views, limit = _is_named(columns, gold), _restate_views(run), -1
    for number in range(twins):
        for _ in "whole", "sampled":
            kept = f"abs(twin_place % {max(3, twins)}) != {number}"
            parts = [f"SELECT {', '.join(old)} FROM {rows} WHERE {kept} AND ({named})"]
            parts += [f"SELECT {', '.join(new)} FROM {rows} WHERE {kept} AND NOT ({named}) LIMIT {limit}"]
            clause = f"WITH {quote(table)} AS MATERIALIZED ({' UNION ALL '.join(parts)}){views}"
            on_twin = partial(_run_under, run, clause, known)
            if not (wanted := on_twin(gold)).error:
                yield on_twin, wanted
                break
            limit = SAMPLE


def _restate_views(run: Run) -> str:
    """As more parts of a WITH clause, since a stored view would read the real table."""
    text = ""
    for (statement,) in run("SELECT sql FROM sqlite_master WHERE type = 'view'").rows:
        text += ", " + re.sub(rf"(?is)^CREATE VIEW ((?:{QUOTED}|.)*?)\bAS\b(.*)", r"\1 AS (\2\n)", statement)
    return text


def _run_under(run: Run, clause: str, known: set[str], query: str, max_rows: int | None = None) -> Result:
    def unqualified(found: re.Match) -> str:  # `main.sale` would be the real table
        return found[1] if found[1] and found[1].strip('"`[]').lower() in known else found[0]

    query = re.sub(rf"""(?i)["`\[]?\bmain\b["`\]]? ?\. ?({QUOTED}|\w+)|{QUOTED}""", unqualified, query)
    return run(f"{clause} SELECT * FROM ({query})", max_rows)
