"""The rules by which an answer's rows are those of a gold query. See docs/sql.md."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Literal

from common.sql_pool import QUOTED, Result

Rule = Literal["sound", "spider", "spider_keep_distinct", "bird"]
Run = Callable[..., Result]  # from a query, and optionally the most rows to fetch
ROUNDING = 1e-11  # relative; it covers a sum of a million floats, and not a penny in a million
ZERO = 1e-9  # what may be left of floats that should cancel
TIED_ROWS = 10_000  # how far past a LIMIT a tie is followed


def agree(rule: Rule, run: Run, gold: str, expected: Result, actual: Result) -> bool:
    """`expected` is the result of `gold`, which is clean."""
    if actual.error or actual.truncated:
        return False
    if rule == "bird":
        return set(expected.rows) == set(actual.rows)
    if rule != "sound":
        return same_rows(expected.rows, actual.rows, "order by" in re.sub(QUOTED, "", gold).lower())
    if len(expected.rows) != len(actual.rows):
        return False

    outline = _outline(gold)
    is_ordered, is_limited = "order by" in outline, re.search(r"\blimit\b", outline)
    wanted, got = round_alike(expected.rows, actual.rows)
    if same_rows(wanted, got, is_ordered):
        return True
    if not is_limited and not (is_ordered and same_rows(wanted, got, ordered=False)):
        return False
    ties, places = _find_ties(run, gold, expected)
    allowed, got = round_alike([row for tie in ties for row in tie], actual.rows)
    return bool(ties) and _fits(allowed, [number for number, tie in enumerate(ties) for _ in tie], got, places)


def round_alike(first: list[tuple], second: list[tuple]) -> tuple[list[tuple], list[tuple]]:
    """Both lists of rows, in which numbers that differ only by a float's rounding have become equal."""
    cells = [cell for row in first + second for cell in row]
    floats, integers = ({cell for cell in cells if type(cell) is kind} for kind in (float, int))
    moved: dict[float, float] = {}
    anchor, has_integer = math.nan, False  # each number is held against the first of its run, so steps cannot add up
    for number in sorted(floats | integers) if floats else []:
        if math.isclose(number, anchor, rel_tol=ROUNDING) and not (has_integer and number in integers):
            moved[number], has_integer = anchor, has_integer or number in integers
        else:
            anchor, has_integer = number, number in integers
    if 0 in floats | integers:
        moved |= {number: 0 for number in floats if 0 < abs(number) < ZERO}
    if not moved:
        return first, second
    first, second = ([tuple(moved.get(cell, cell) for cell in row) for row in rows] for rows in (first, second))
    return first, second


def same_rows(gold: list[tuple], pred: list[tuple], ordered: bool) -> bool:
    """Whether some order of `pred`'s columns gives `gold`'s rows, as a list or as a multiset."""
    labels = list(range(len(gold))) if ordered else [0] * len(gold)
    return gold == pred or (len(gold) == len(pred) and _fits(gold, labels, pred, labels))


def _fits(allowed: list[tuple], allowed_labels: list[int], rows: list[tuple], labels: list[int]) -> bool:
    """Whether, in some order of their columns, each of `rows` can take its own `allowed` row with the same label."""

    def count(labels: list[int], *columns: object) -> Counter:
        return Counter(zip(labels, *columns, strict=True))

    if count(labels, rows) <= count(allowed_labels, allowed):
        return True
    allowed_bags, bags = ([frozenset(Counter(row).items()) for row in each] for each in (allowed, rows))
    if not count(labels, bags) <= count(allowed_labels, allowed_bags):  # no order changes which values a row holds
        return False
    # Choose a column for each allowed one in turn, and give up on a choice as soon as the rows so far do not fit.
    allowed_columns = list(zip(*allowed, strict=True))
    stack: list[tuple[list[tuple], Counter]] = [([], Counter(zip(*rows, strict=True)))]
    while stack:
        chosen, unused = stack.pop()
        if not unused:
            return True
        wanted = count(allowed_labels, *allowed_columns[: len(chosen) + 1])
        for column in unused:
            if count(labels, *chosen, column) <= wanted:
                stack.append(([*chosen, column], unused - Counter([column])))
    return False


def _outline(query: str) -> str:
    """The query in lower case, with whatever is in quotes or brackets blanked out. Everything keeps its place."""
    depth, pieces = 0, []
    for piece in re.findall(rf"{QUOTED}|[A-Za-z ]+|.", query, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        is_hidden = depth or piece[0] in "'\"`[()"
        pieces.append("#" * len(piece) if is_hidden else piece.lower() if piece.isascii() else piece)
    return "".join(pieces)


def _find_ties(run: Run, gold: str, expected: Result) -> tuple[list[list[tuple]], list[int]]:
    """The sets of rows that the gold query's ORDER BY cannot tell apart, and which of them each of its rows is from.

    It runs without its LIMIT, once with ties broken upwards and once downwards. A tie ends where both have had the
    same rows. So SQLite itself reads the keys, with their aliases, collations and NULLs.
    """
    outline, offset = _outline(gold), 0
    limit = re.search(r"\blimit\b(?:(.*),|.*\boffset\b(.*))?", outline)
    if limit and limit.lastindex:
        skipped = run(f"SELECT max(0, CAST({gold[slice(*limit.span(limit.lastindex))]} AS INTEGER))")
        offset = skipped.rows[0][0] if skipped.rows else 0
    opening = gold[: limit.start() if limit else None] + (", " if "order by" in outline else " ORDER BY ")
    end, orders = offset + len(expected.rows), []
    for direction in "ASC", "DESC":
        keys = ", ".join(f"{number + 1} COLLATE BINARY {direction}" for number in range(len(expected.columns)))
        orders.append(run(f"{opening}{keys} LIMIT {end + TIED_ROWS}").rows)
    up, down = orders
    if not end <= len(up) == len(down):
        return [], []

    ties: list[list[tuple]] = []
    places: list[int] = []
    surplus: Counter = Counter()  # of the rows so far: how many more times `up` has had each
    for position in range(len(up)):
        for row, change in (up[position], 1), (down[position], -1):
            surplus[row] += change
            if not surplus[row]:
                del surplus[row]
        if not surplus or position == len(up) - 1:
            tie = slice(len(places), position + 1)
            places += [len(ties)] * len(up[tie])
            ties.append(list((Counter(up[tie]) | Counter(down[tie])).elements()))
            if len(places) >= end:
                break
    return ties, places[offset:end]
