"""Put a small model's common mistakes into a right query, for lessons in repair. SQLite refuses every result."""

import random
import re
from pathlib import Path

from sqlglot import exp

from common import sql, sql_hints, sql_rewrite
from common.sql_hints import Schema


def misremember(name: str, others: list[str], rng: random.Random) -> exp.Identifier:
    """The name with a word dropped, moved, added or exchanged for one of `others`, or in the other number."""
    parts, other = sql_hints.words(name) or ["name"], rng.choice(others)
    at = rng.randrange(len(parts))
    variants = [
        parts[:at] + parts[at + 1 :],
        rng.sample(parts, len(parts)),
        [other, *parts],
        [*parts, other],
        [*parts[:at], other, *parts[at + 1 :]],
        [*parts[:-1], parts[-1].removesuffix("s") if parts[-1].endswith("s") else f"{parts[-1]}s"],
    ]
    return exp.to_identifier("_".join(rng.choice(variants) or [other]))


def rename(tree: exp.Expr, kind: type[exp.Column] | type[exp.Table], question: str, rng: random.Random) -> None:
    """One column or table gets a name that is made up, wherever it stands."""
    others = re.findall(r"[a-z]{4,}", question.lower()) + ["name", "id"]
    others += 3 * [sql_hints.words(table.name + " table")[0].removesuffix("s") for table in tree.find_all(exp.Table)]
    names = [node.name for node in tree.find_all(kind) if not node.is_star and not node.find_ancestor(exp.Join)]
    if not names:
        return
    old = rng.choice(names)
    new = misremember(old, others, rng)
    for node in list(tree.find_all(kind)):
        if node.name == old:
            node.set("this", new.copy())
    for column in tree.find_all(exp.Column):
        if kind is exp.Table and column.table == old:
            column.set("table", new.copy())


def misplace(tree: exp.Expr, schema: Schema, rng: random.Random) -> None:
    """Look for a column in the wrong table: leave the joins out or add one, or name another table."""
    select = rng.choice(list(tree.find_all(exp.Select)) or [exp.Select()])
    tables = [table for table in select.find_all(exp.Table) if table.parent_select is select]
    columns = [column for column in select.find_all(exp.Column) if column.parent_select is select]
    if not tables or not columns:
        return
    column, stranger = rng.choice(columns), exp.to_identifier(rng.choice(list(schema)))
    if len(tables) > 1 and rng.random() < 0.7:  # all from the table of the first column
        tables[0].set("this", (columns[0].args.get("table") or tables[0].this).copy())
        select.set("joins", None)
        for column in columns:
            column.set("table", None)
    elif len(tables) > 1:
        column.set("table", rng.choice(tables).this.copy())
    elif rng.random() < 0.7:
        tables[0].set("this", stranger)
    else:
        for each in columns:
            each.set("table", (stranger if each is column else tables[0].this).copy())
        key = rng.choice(schema[stranger.name])
        condition = exp.column(key, tables[0].name).eq(exp.column(key, stranger.name))
        select.join(exp.Table(this=stranger), on=condition, copy=False)


def corrupt(db: Path, query: str, question: str, rng: random.Random) -> str:
    """The query with one mistake, or now and then two."""
    schema = sql.columns(db)
    for _ in range(20):
        tree = sql_rewrite.parse(query)
        for _ in range(rng.choice([1, 1, 1, 2])):
            if rng.random() < (0.65 if tree.find(exp.Join) else 0.25):
                misplace(tree, schema, rng)
            else:
                rename(tree, rng.choice([exp.Column, exp.Column, exp.Table]), question, rng)
        if sql.execute(db, sql_rewrite.write(tree), timeout=1, max_rows=1).error:
            return sql_rewrite.write(tree)
    return "SELECT " + query  # always a syntax error
