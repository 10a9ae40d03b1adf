"""What the schema can say about a query that names a column or a table wrongly."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

from sqlglot import exp

from common import sql, sql_rewrite
from common.sql_schema import foreign_keys, show

Schema = dict[str, list[str]]
WRONG_NAME = re.compile(r"(no such table|no such column|ambiguous column name): (?:.*\.)?(.+)")
AT_HAND = 0.3  # a column of the query's own tables counts as this much more alike,
SAME_NAME = 0.25  # one with the very name this much,
EACH_JOIN = 0.02  # and one in another table this much less for each join that leads there
SHOWN = 2  # names in a hint


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", name)]


def likeness(one: str, other: str) -> float:
    """From 0 to 1: by their letters in order, and by how their words begin in any order."""
    stems = [{word[:4] for word in words(name)} for name in (one, other)]
    shared = 2 * len(stems[0] & stems[1]) / max(1, len(stems[0]) + len(stems[1]))
    return (shared + SequenceMatcher(None, one.lower()[:100], other.lower()[:100]).ratio()) / 2


def find_ways(db: Path, schema: Schema, start: str) -> dict[str, list[str]]:
    """For each table that foreign keys lead to from `start`, the fewest joins that get there."""
    ways: dict[str, list[str]] = {start: []}
    links, queue = foreign_keys(db), [start]
    for here in queue:
        for link in links:
            for (near, near_key), (far, far_key) in link, link[::-1]:
                if near == here and far in schema and far not in ways:
                    condition = f"{show(near)}.{show(near_key)} = {show(far)}.{show(far_key)}"
                    ways[far] = [*ways[here], f"JOIN {show(far)} ON {condition}"]
                    queue.append(far)
    return ways


def about_table(schema: Schema, tree: exp.Expr, name: str) -> str:
    """The tables that are nearest by their name, and by holding the columns that the query wants."""
    wanted = {column.name.lower() for column in tree.find_all(exp.Column)}

    def fit(table: str) -> float:
        held = wanted.intersection(map(str.lower, schema[table]))
        return likeness(name, table) + len(held) / max(1, len(wanted))

    return f"Nearest: {', '.join(map(show, sorted(schema, key=fit, reverse=True)[:SHOWN]))}"


def about_column(db: Path, schema: Schema, tree: exp.Expr, name: str) -> str:
    """The nearest columns, and the joins that reach the first of them, or that mend a join's condition."""
    column = next((each for each in tree.find_all(exp.Column) if each.name.lower() == name.lower()), None)
    select = column.parent_select if column else None
    sources = [table.name.lower() for table in (select or tree).find_all(exp.Table) if table.parent_select is select]
    at_hand = [table for source in sources for table in schema if table.lower() == source]
    ways = find_ways(db, schema, at_hand[0]) if at_hand else {}

    def fit(place: tuple[str, str]) -> float:
        table, other = place
        alike = max(likeness(name, other), 0.9 * likeness(name, f"{table} {other}"))
        joins = len(ways[table]) if table in ways else 5
        return (
            alike + SAME_NAME * (name.lower() == other.lower()) + (AT_HAND if table in at_hand else -EACH_JOIN * joins)
        )

    nearest = sorted(((table, other) for table in schema for other in schema[table]), key=fit, reverse=True)[:SHOWN]
    names = [show(other) if at_hand == [table] else f"{show(table)}.{show(other)}" for table, other in nearest]
    lines = [f"Nearest: {', '.join(names)}"]

    is_in_condition = column and isinstance(column.find_ancestor(exp.Join, exp.Select), exp.Join)
    needed = at_hand if is_in_condition else [*at_hand, nearest[0][0]]
    if (is_in_condition or nearest[0][0] not in at_hand) and len(needed) > 1 and ways.keys() >= set(needed):
        joins = dict.fromkeys(join for table in needed for join in ways[table])
        lines.append(" ".join([f"FROM {show(needed[0])}", *joins]))
    return "\n".join(lines)


def hint(db: Path, query: str, error: str, tables: Sequence[str] = ()) -> str:
    """A line or two to show after SQLite's error, about `tables` alone if there are any. Empty for other errors."""
    shown = set(map(str.lower, tables))
    schema = {table: names for table, names in sql.columns(db).items() if not shown or table.lower() in shown}
    found = WRONG_NAME.fullmatch(error)
    if not found or not schema:
        return ""
    tree = sql_rewrite.parse(query)
    if found[1] == "no such table":
        return about_table(schema, tree, found[2])
    return about_column(db, schema, tree, found[2])
