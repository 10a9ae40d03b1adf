"""Turn WikiSQL's published files into a folder that both SQL scripts read.

    python -m tools.convert_wikisql path/to/WikiSQL/data wikisql
    python ppo_text2sql.py --data wikisql

Each table becomes a database with one table, `records`, whose columns are named by the real headers. WikiSQL's dev
split is written as `val`, so that its test split is the reported one.
"""

import json
import re
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from tqdm import tqdm

from common.sql_worker import quote

SPLITS = {"train": "train", "dev": "val", "test": "test"}
AGGREGATES = dict(enumerate(["{}", "MAX({})", "MIN({})", "COUNT({})", "SUM({})", "AVG({})"]))
OPERATORS = dict(enumerate(["=", ">", "<"]))
NUMBER = r"[-+]?(?:\d[\d,]*(?:\.\d+)?|\.\d+)"


class Column(NamedTuple):
    name: str
    numeric: bool
    spellings: dict[str, str]  # of its cells that are not ASCII, by their lower case


def map_lines(path: Path, convert: Callable[[Any], Any]) -> list[Any]:
    """`convert` of each object in a JSONL file. An error names the line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    results = []
    for number, line in enumerate(tqdm(text.split("\n"), path.name, delay=2), 1):
        try:
            if line.strip():
                results.append(convert(json.loads(line)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, sqlite3.Error) as error:
            raise ValueError(f"{path}, line {number}: not in WikiSQL's format: {error!r}") from None
    return results


def name_columns(headers: list[str]) -> list[str]:
    """The headers, with a number after any that SQLite would take for an earlier one."""
    names: list[str] = []
    for header in headers:
        name = stem = " ".join(header.split()) or "column"
        copies = 1
        while name.lower() in map(str.lower, names):
            copies += 1
            name = f"{stem} {copies}"
        names.append(name)
    return names


def to_number(value: Any) -> Any:
    """48065 for "48,065". Anything that is not a number in text comes back as it is."""
    if not isinstance(value, str) or not re.fullmatch(NUMBER, value.strip()):
        return value
    return float(value.replace(",", ""))


def write_database(table: dict[str, Any], folder: Path) -> dict[int, Column]:
    if not re.fullmatch(r"[\w-]+", table["id"]):
        raise ValueError(f"the table ID {table['id']!r} cannot be a file's name")
    columns = []
    for index, (name, kind) in enumerate(zip(name_columns(table["header"]), table["types"], strict=True)):
        cells = [str(row[index]) for row in table["rows"]]
        columns.append(Column(name, kind == "real", {cell.lower(): cell for cell in cells if not cell.isascii()}))
    rows = [
        [to_number(cell) if column.numeric else cell for column, cell in zip(columns, row, strict=True)]
        for row in table["rows"]
    ]
    # A question's values often differ in case from the cells, and WikiSQL's own evaluator ignores that.
    declared = [f"{quote(column.name)} {'REAL' if column.numeric else 'TEXT COLLATE NOCASE'}" for column in columns]
    path = folder / f"{table['id']}.sqlite"
    path.unlink(missing_ok=True)  # a table may be in several splits
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute(f"CREATE TABLE records ({', '.join(declared)})")
        connection.executemany(f"INSERT INTO records VALUES ({', '.join('?' * len(columns))})", rows)
    return dict(enumerate(columns))


def write_value(column: Column, value: Any) -> str:
    if column.numeric and not isinstance(value, str):
        return repr(value)
    if column.numeric and (number := re.search(NUMBER, value)):  # as in WikiSQL's evaluator, "12th" means 12
        return repr(to_number(number[0])).removesuffix(".0")
    text = column.spellings.get(str(value).lower(), str(value))  # NOCASE folds only ASCII
    return "'" + text.replace("'", "''") + "'"


def write_query(parsed: dict[str, Any], columns: dict[int, Column]) -> str:
    selected = AGGREGATES[parsed["agg"]].format(quote(columns[parsed["sel"]].name))
    conditions = [
        f"{quote(columns[index].name)} {OPERATORS[operator]} {write_value(columns[index], value)}"
        for index, operator, value in parsed["conds"]
    ]
    return f"SELECT {selected} FROM records" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")


def convert_split(source: Path, split: str, folder: Path) -> None:
    def convert_table(table: dict[str, Any]) -> tuple[str, dict[int, Column]]:
        return table["id"], write_database(table, folder / "database")

    def convert_question(record: dict[str, Any]) -> dict[str, str]:
        query = write_query(record["sql"], tables[record["table_id"]])
        return {"db_id": record["table_id"], "question": record["question"], "query": query}

    tables = dict(map_lines(source / f"{split}.tables.jsonl", convert_table))
    questions = map_lines(source / f"{split}.jsonl", convert_question)
    (folder / f"{SPLITS[split]}.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    print(f"{SPLITS[split]}.jsonl: {len(questions)} questions on {len(tables)} tables")


def main(source: Path, output: Path, /) -> None:
    """
    Args:
        source: the folder with train.jsonl and train.tables.jsonl, and the same for dev and test
        output: a folder that does not exist yet
    """
    splits = [split for split in SPLITS if (source / f"{split}.jsonl").is_file()]
    try:
        if not splits:
            raise ValueError(f"{source}: holds no train.jsonl, dev.jsonl or test.jsonl")
        if output.exists():
            raise ValueError(f"{output}: exists already; choose a new folder")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:  # so that a failure leaves nothing half done
            folder = Path(scratch) / "wikisql"
            (folder / "database").mkdir(parents=True)
            for split in splits:
                convert_split(source, split, folder)
            folder.rename(output)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
