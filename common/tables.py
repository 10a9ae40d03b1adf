"""Read text files, records and tables as people save them. See docs/data.md."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import files, sheets

FORMATS = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")
HEADER_LINES = 100  # how far down a table's header may stand
MAX_BYTES = 2**30  # of a file, unzipped
MAX_FIELD = 1_000_000  # characters in a cell or a JSON string
MAX_DEPTH = 100  # of JSON's lists and objects
csv.field_size_limit(max(MAX_FIELD, csv.field_size_limit()))


def kind_of(path: Path) -> str:
    """Its suffix, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    content = bytearray()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            while piece := file.read(2**20):  # one read of MAX_BYTES would reserve that much for any file
                content += piece
                if max(len(content), path.stat().st_size) > MAX_BYTES:
                    raise ValueError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: not a whole gzip file: {error}") from None


def check_fields(where: str, fields: list) -> None:
    if any(type(field) is str and len(field) > MAX_FIELD for field in fields):
        raise ValueError(f"{where}: a field is longer than the limit of {MAX_FIELD:,} characters")


def parse_json(where: str, text: str, parse_float: Callable | None = None) -> Any:
    try:
        value = json.loads(text, parse_float=parse_float)
    except RecursionError:
        raise ValueError(f"{where}: nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        raise ValueError(f"{where}: not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        check_fields(where, level)
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return value
        level = list(itertools.chain(*containers))
    raise ValueError(f"{where}: nested deeper than the limit of {MAX_DEPTH}")


def parse_object(where: str, text: str, parse_float: Callable | None = None) -> dict[str, Any]:
    if not isinstance(value := parse_json(where, text, parse_float), dict):
        raise ValueError(f"{where}: not a JSON object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(str(path), read_text(path))


def read_jsonl(path: Path, parse_float: Callable | None = None) -> list[tuple[str, dict[str, Any]]]:
    """Each line's object, with the words that tell a user where it is."""
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(read_text(path).split("\n"), 1)]
    return [(where, parse_object(where, line, parse_float)) for where, line in lines if line.strip()]


def typed(text: str) -> str:
    """A model's input as someone would type it: text pasted from a page has spaces that do not break."""
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


def as_text(cell: str) -> str:
    """For writing a table: a spreadsheet would run a cell that begins like a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """For a spreadsheet. A list or an object is written as JSON."""

    def as_cell(value: object) -> object:
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        return as_text(value) if isinstance(value, str) else value

    text, names = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    lines: list[list] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows(map(as_cell, line) for line in lines)
    files.write(path, lambda new: new.write_bytes(text.getvalue().encode("utf-8-sig", errors="backslashreplace")))


def split_rows(path: Path, lines: list[str], start: int, delimiter: str) -> list[list[str]]:
    """The cells of the lines from `start` on. TSV is often written with no quoting at all."""
    reader, first = csv.reader(lines[start:], delimiter=delimiter, strict=True), start + 1
    unquoted = [line.removesuffix("\n").split("\t") for line in lines[start:]] if delimiter == "\t" else []
    rows = []
    try:
        for row in reader:
            rows.append(row)
            first = start + reader.line_num + 1
    except csv.Error as error:
        if unquoted:
            return unquoted
        raise ValueError(f"{path}, line {first}: not valid CSV, so check its quotes: {error}") from None
    # Two quotes that are only text can pair up by chance. Then every line is a row, and a cell has swallowed some.
    is_each_a_row = unquoted and all("\t" in line.strip() for line in lines[start:] if line.strip())
    if is_each_a_row and any("\n" in cell and re.search(r"\S *\t", cell) for row in rows for cell in row):
        return unquoted
    return rows


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip(' "\n').lower() for cell in cells]


def _find_table(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, list[list[str]]] | None:
    """The number of the header's row, and the rows from it on."""
    if kind_of(path) == ".parquet":
        rows = sheets.read_parquet(path, MAX_BYTES)
        return (0, rows) if is_header(_as_names(rows[0])) else None
    if kind_of(path) == ".xlsx":
        found: dict[str, tuple[int, list[list[str]]]] = {}
        for name, rows in sheets.read_workbook(path, MAX_BYTES).items():
            starts = [start for start, row in enumerate(rows[:HEADER_LINES]) if is_header(_as_names(row))]
            found |= {name: (starts[0] + 1, rows[starts[0] :])} if starts else {}
        if len(found) > 1:
            raise ValueError(f"{path}: the sheets {', '.join(found)} each hold such a table; save one by itself")
        return next(iter(found.values()), None)
    lines = io.StringIO(read_text(path)).readlines()
    for start, delimiter in itertools.product(range(min(len(lines), HEADER_LINES)), ",\t;"):
        if is_header(header := _as_names(next(csv.reader([lines[start][:MAX_FIELD]], delimiter=delimiter)))):
            return start + 1, [header, *split_rows(path, lines, start, delimiter)[1:]]
    return None


def read_table(path: Path, is_header: Callable[[list[str]], bool], wanted: str) -> list[tuple[str, dict[str, str]]]:
    """Each row below the header, by lower-case column name, with the words that tell a user where it is.

    The header is the first row that `is_header` accepts, in text under some delimiter. `wanted` describes it.
    """
    if not (found := _find_table(path, is_header)):
        raise ValueError(f"{path}: no header with {wanted}")
    start, (first, *rows) = found
    header = _as_names(first)
    names = [f"{name} ({number})" if name in header[:number] else name for number, name in enumerate(header)]
    records = []
    for number, row in enumerate(rows, start + 1):
        check_fields(f"{path}, row {number}", row)
        cells = [cell.strip().lower() for cell in row]
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, row {number}: more cells than the header; quote any that hold the delimiter")
        if any(cells) and cells != header:
            records.append((f"{path}, row {number}", dict(zip(names, row, strict=False))))
    return records


def read_records(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, parse_float: Callable | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """The same for any of `FORMATS`. JSON may be a list of objects or an object on each line, whatever its suffix."""
    if kind_of(path) not in FORMATS:
        raise ValueError(f"{path}: expected a file ending in {', '.join(FORMATS)}")
    if kind_of(path) not in (".json", ".jsonl"):
        return read_table(path, is_header, wanted)
    text = read_text(path)
    if text.lstrip().startswith("["):
        listed = parse_json(str(path), text, parse_float)
        items = [(f"{path}, item {number}", item) for number, item in enumerate(listed, 1)]
    elif re.match(r"\s*\{ *\n *\"", text):
        raise ValueError(f"{path}: expected a JSON list of objects, or a whole object on each line")
    else:
        items = list(read_jsonl(path, parse_float))
    for where, item in items:
        if not isinstance(item, dict):
            raise ValueError(f"{where}: expected an object with {wanted}")
    return [(where, {name.strip().lower(): value for name, value in item.items()}) for where, item in items]
