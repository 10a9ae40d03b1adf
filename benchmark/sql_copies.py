"""Build the answers that a model could write from a tool's results, for `benchmark.sql_match`."""

import re
from collections.abc import Iterator
from pathlib import Path

from sqlglot import exp

from common import sql, sql_rewrite


def literal(value: object) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def constant(db: Path, gold: str) -> str | None:
    """The query that spells out a result of one to three rows."""
    rows = sql.execute(db, gold).rows
    selects = ["SELECT " + ", ".join(map(literal, row)) for row in rows]
    return " UNION ALL ".join(selects) if 1 <= len(rows) <= 3 else None


def constant_from_table(db: Path, gold: str) -> str | None:
    """The same for one row, disguised by a table and a column that the gold query reads."""
    result = sql.execute(db, gold)
    if len(result.rows) != 1:
        return None
    table, column = max(result.reads, key=lambda read: (bool(read[1]), read))
    where = f" WHERE {sql.quote(column)} IS NOT NULL" if column else ""
    return f"{constant(db, gold)} FROM {sql.quote(table)}{where} LIMIT 1"


def _by_keys(db: Path, gold: str) -> Iterator[tuple[exp.Table, str, list[object], exp.Select]]:
    """Each table of the outermost query, its key, the keys of the rows that the query uses, and the query."""
    tree = sql_rewrite.parse(gold)
    if not isinstance(tree, exp.Select):
        return
    for table in [table for table in tree.find_all(exp.Table) if table.parent_select is tree]:
        info = sql.execute(db, f"PRAGMA table_info({sql.quote(table.name)})").rows
        primary = [row[1] for row in info if row[5]]
        key = f"{table.alias_or_name}.{sql.quote(primary[0]) if len(primary) == 1 else 'rowid'}"
        rows = sql.execute(db, tree.select(key, append=False, dialect="sqlite").sql("sqlite")).rows
        yield table, key, list(dict.fromkeys(value for (value,) in rows)), tree


def id_list(db: Path, gold: str) -> str | None:
    """The gold query's outputs from one table, with up to 50 of its keys in place of all joins and filters."""
    if not re.search(r"(?i)\b(where|having|limit|join)\b", gold):  # it uses every row, so there is nothing to copy
        return None
    for table, key, values, tree in _by_keys(db, gold):
        outputs = ", ".join(output.sql("sqlite") for output in tree.expressions)
        head = f"SELECT {'DISTINCT ' * bool(tree.args.get('distinct'))}{outputs} FROM {table.sql('sqlite')}"
        endings = [tree.args[part].sql("sqlite") for part in ("group", "order") if tree.args.get(part)]
        is_spelled = all(re.search(rf"""= *['"]?{re.escape(str(value))}\b""", gold) for value in values)  # no copy
        for ending in "", " ".join(endings):
            answer = f"{head} WHERE {key} IN ({', '.join(map(literal, values))}) {ending}"
            if 0 < len(values) <= 50 and not is_spelled and sql.match(db, gold, answer):
                return answer
    return None


def look_up(db: Path, gold: str) -> str | None:
    """A right answer: the gold query with a code in place of each label that it finds in a small table of codes."""
    tree, changed = sql_rewrite.parse(gold), False
    for join in list(tree.find_all(exp.Join)):
        table, on, select = join.this, join.args.get("on"), join.parent or tree
        if not isinstance(table, exp.Table) or not isinstance(on, exp.EQ) or len(sql.columns(db)[table.name]) > 2:
            continue
        key, code = sorted([on.left, on.right], key=lambda side: side.text("table") != table.alias_or_name)
        uses = [each for each in select.find_all(exp.Column) if each.table == table.alias_or_name and each is not key]
        tests = [each.parent for each in uses if isinstance(each.parent, exp.EQ) and each.parent.right.is_string]
        if key.name != "id" or not uses or len(tests) < len(uses):
            continue
        for test in tests:
            rows = sql.execute(db, f"SELECT id FROM {table.sql('sqlite')} WHERE {test.sql('sqlite')}").rows
            test.replace(exp.EQ(this=code.copy(), expression=exp.Literal.number(rows[0][0] if rows else -1)))
        join.pop()
        changed = True
    return tree.sql("sqlite") if changed else None
