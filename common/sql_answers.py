"""A result given in place of a gold query. It becomes a query that reads no table. See docs/data.md."""

import ast
import itertools
import json
import math
import re
from collections import Counter
from decimal import Decimal

from common.sql_pool import QUOTED

MAX_ROWS = 1000
NO_ROWS = "SELECT NULL WHERE 0"
NUMBER = r"(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"  # with no leading 0, which a postcode may have


def as_query(where: str, answer: object) -> str:
    """From one value, or a list of values or of rows. A table's cell holds any of those as text."""
    if isinstance(answer, str):
        answer = _read_cell(where, answer.strip())
    items = answer if isinstance(answer, list) else [answer]
    rows = [item if isinstance(item, list | tuple) else [item] for item in items]
    if len(rows) > MAX_ROWS:
        raise ValueError(f"{where}: `answer` has more than the limit of {MAX_ROWS:,} rows")
    if len(set(map(len, rows))) > 1 or not all(rows):
        raise ValueError(f"{where}: the rows of `answer` must all have the same number of values")
    listed = [f"({', '.join(_literal(where, value) for value in row)})" for row in rows]
    return f"VALUES {', '.join(listed)}" if rows else NO_ROWS


def _read_cell(where: str, text: str) -> object:
    if re.match(r"(?is)select\s.*\bfrom\s", text):
        raise ValueError(f"{where}: `answer` holds a query; name that field `query`")
    if re.fullmatch(f"-?{NUMBER}", text):
        return Decimal(text)
    if not text.startswith("["):
        return text
    for read in (lambda: json.loads(text, parse_float=Decimal)), (lambda: ast.literal_eval(text)):  # as pandas saves it
        try:
            return read()
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            continue
    raise ValueError(f"""{where}: write `answer` as a JSON list, such as ["a", "b"] or [["a", 1], ["b", 2]]""")


def _literal(where: str, value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return str(value)
    raise ValueError(f"{where}: `answer` may hold only numbers, text and null, in at most two levels of lists")


def agree(gold: str, expected: list[tuple], actual: list[tuple]) -> bool:
    """Whether the rows are the given ones, in any order, with each number right to the digits that `gold` spells."""
    if not 0 < len(expected) == len(actual) <= MAX_ROWS or len(expected[0]) != len(actual[0]):
        return False
    literals = map(Decimal, re.findall(rf"(?<![\w.]){NUMBER}", re.sub(QUOTED, "", gold)))
    spelled = {float(number): number for number in sorted(literals, key=_last_digit, reverse=True)}

    def as_given(value: object) -> object:
        return (
            spelled[abs(value)].copy_sign(Decimal(value)) if type(value) is float and abs(value) in spelled else value
        )

    def precision(row: tuple) -> Decimal:
        return sum((_last_digit(number) for value in row for number in _readings(value)), Decimal(0))

    wanted = sorted((tuple(map(as_given, row)) for row in expected), key=precision)  # the strictest chooses first
    width = len(actual[0])
    orders = itertools.permutations(range(width)) if width <= 4 else [tuple(range(width))]
    return any(_pair_up(wanted, [tuple(row[column] for column in order) for row in actual]) for order in orders)


def _pair_up(wanted: list[tuple], rows: list[tuple]) -> bool:
    left = Counter(rows)
    for row in wanted:
        found = row if left[row] else next((each for each in +left if all(map(_is_near, row, each))), None)
        if found is None:
            return False
        left[found] -= 1
    return True


def _last_digit(number: Decimal) -> Decimal:
    return Decimal(1).scaleb(int(number.as_tuple().exponent))


def _readings(value: object) -> list[Decimal]:
    """The numbers that a value can stand for. In text, a comma can part thousands or decimals."""
    if not isinstance(value, str):
        return [Decimal(str(value))] if isinstance(value, int | float | Decimal) and math.isfinite(value) else []
    text = value.strip("$€£ ")
    forms = [text, text.replace(".", "").replace(",", ".") if "," in text else ""]
    forms += [text.replace(",", "")] if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", text) else []
    return [Decimal(form) for form in forms if re.fullmatch(f"-?{NUMBER}", form)]


def _is_near(given: object, value: object) -> bool:
    if given == value or (isinstance(given, str) and isinstance(value, str)):
        return given == value
    pairs = itertools.product(_readings(given), _readings(value))
    return any(abs(number - other) <= _last_digit(number) * Decimal("0.500001") for number, other in pairs)
