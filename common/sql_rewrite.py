"""Read queries as trees, and respell gold ones for a warm start, in one way that is easy to learn."""

import re
from pathlib import Path

import sqlglot
from sqlglot import exp

from common import sql

CLAUSES = (exp.Join, exp.Where, exp.Group, exp.Having, exp.Order, exp.Limit, exp.Distinct, exp.SetOperation)


def parse(query: str) -> exp.Expr:
    """The query's tree, or one with nothing in it if sqlglot cannot read what SQLite can."""
    try:
        return sqlglot.parse_one(sql.clean(query), read="sqlite")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return exp.Select()


def find_clauses(query: str) -> set[type]:
    tree = parse(query)
    return {clause for clause in CLAUSES if tree.find(clause)}


def tidy(db: Path, gold: str, schema: dict[str, list[str]]) -> str:
    """The query with names as the schema spells them, tables in place of aliases, and strings in single quotes.

    A small model learns `singer.Name` sooner than `T2.name`. If the rewrite gives other rows, the gold query stays.
    """
    tables = {table.lower(): table for table in schema}
    tree = parse(gold)
    for select in tree.find_all(exp.Select):
        sources = [table for table in select.find_all(exp.Table) if table.parent_select is select]
        real = {table.alias_or_name.lower(): tables.get(table.name.lower(), table.name) for table in sources}
        self_join = len(set(real.values())) < len(sources)
        for column in [column for column in select.find_all(exp.Column) if column.parent_select is select]:
            owner = real.get(column.table.lower())
            names = [name for table in ([owner] if owner else real.values()) for name in schema.get(table, [])]
            spelling = next((name for name in names if name.lower() == column.name.lower()), None)
            if spelling:
                column.this.set("this", spelling)
            elif not column.table and column.this.args.get("quoted"):  # SQLite reads an unknown "name" as a string
                column.replace(exp.Literal.string(column.name))
            if owner and not self_join:
                column.set("table", exp.to_identifier(owner) if len(sources) > 1 else None)
        for table in [] if self_join else sources:
            table.set("this", exp.to_identifier(real[table.alias_or_name.lower()]))
            table.set("alias", None)
    query = re.sub(r"\bNOT ([\w.]+) (IN|LIKE) ", r"\1 NOT \2 ", tree.sql("sqlite"))  # sqlglot puts NOT first
    return query if sql.match(db, gold, query, rule="spider_keep_distinct") else sql.clean(gold)
