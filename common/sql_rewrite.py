"""Rewrite gold queries for a warm start: one spelling that is easy to learn, and broken versions to repair."""

import difflib
import itertools
import random
import re
from collections import Counter
from pathlib import Path

import sqlglot
from sqlglot import exp

from common import sql


def tidy(db: Path, gold: str, schema: dict[str, list[str]]) -> str:
    """The query with names as the schema spells them, tables in place of aliases, and strings in single quotes.

    A small model learns `singer.Name` sooner than `T2.name`. If the rewrite gives other rows, the gold query stays.
    """
    tables = {table.lower(): table for table in schema}
    try:
        tree = sqlglot.parse_one(sql.clean(gold), read="sqlite")
    except sqlglot.errors.SqlglotError:
        return sql.clean(gold)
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


def corrupt(db: Path, query: str, question: str, schema: dict[str, list[str]], rng: random.Random) -> str:
    """The query with one mistake of the kind that small models make, and that SQLite refuses."""
    words = re.findall(r"[a-z]{3,}", question.lower()) or ["name"]
    names = sorted(set().union(*schema.values()))
    for _ in range(20):
        try:
            tree = sqlglot.parse_one(query, read="sqlite")
        except sqlglot.errors.SqlglotError:
            break
        columns, tables = list(tree.find_all(exp.Column)), list(tree.find_all(exp.Table))
        if not tables:
            break
        column = rng.choice(columns) if columns else None
        table, other = rng.choice(tables), rng.choice(list(schema))
        mistake = rng.choice(["other column", "made-up column", "other owner", "other table", "no join", "extra join"])
        if mistake == "other column" and column:
            alike = difflib.get_close_matches(column.name, names, n=5, cutoff=0)
            column.set("this", exp.to_identifier(rng.choice(alike)))
        elif mistake == "made-up column" and column:
            start = rng.randrange(len(words))
            column.set("this", exp.to_identifier("_".join(words[start : start + rng.randint(1, 2)])))
        elif mistake == "other owner" and column and column.table:
            column.set("table", exp.to_identifier(table.name))
        elif mistake == "other table":
            table.set("this", exp.to_identifier(rng.choice([other, other, rng.choice(words)])))
        elif mistake == "no join" and isinstance(tree, exp.Select) and tree.args.get("joins"):
            dropped = tree.args["joins"][0].pop().this.name
            for each in columns:  # the first table is asked for the columns of the one that is gone
                if not tree.args["joins"]:
                    each.set("table", None)
                elif each.table == dropped:
                    each.set("table", exp.to_identifier(tables[0].name))
        elif mistake == "extra join" and isinstance(tree, exp.Select) and len(tables) == 1 and other != table.name:
            for each in columns:
                each.set("table", exp.to_identifier(rng.choice([table.name, table.name, other])))
            key = schema[other][0]
            tree = tree.join(exp.table_(other), on=exp.column(key, table.name).eq(exp.column(key, other)))
        if sql.execute(db, tree.sql("sqlite"), timeout=1, max_rows=1).error:
            return tree.sql("sqlite")
    return "SELECT " + query  # always a syntax error


def advise(broken: str, error: str, gold: str, schema: dict[str, list[str]]) -> str:
    """A thought that leads from a failed query to the gold one: a column for the refused name, and the tables to read.

    A small model that goes straight from an error to its next query writes the failed one again.
    """
    columns = set().union(*schema.values())
    had, words = (re.findall(r"[\w.]+", re.sub(r"'[^']*'", "", query)) for query in (broken, gold))
    lacked = {word.split(".")[-1]: word for word in Counter(words) - Counter(had) if word.split(".")[-1] in columns}
    refused = re.split(r"[ .]", error)[-1]
    column = [lacked[name] for name in difflib.get_close_matches(refused, lacked, n=1, cutoff=0)]
    tables = dict.fromkeys(word for before, word in itertools.pairwise(words) if before in ("FROM", "JOIN"))
    return f"That failed. I need {' from '.join([*column, ', '.join(tables) or 'no table'])}."
