"""Read (question, database, gold query) from Spider's, BIRD's or a user's files. See docs/data.md."""

import csv
import io
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from common.sql import Rule, execute

SAMPLE = Path(__file__).parent / "samples" / "sql"
FORMATS = (".json", ".jsonl", ".csv", ".tsv")
GOLD_FIELDS = ("query", "sql", "gold_sql")
DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3", ".sql")
SPLIT_NAMES = {"train": ("train_spider", "train"), "val": ("val", "validation"), "dev": ("dev",), "test": ("test",)}


@dataclass(frozen=True)
class Task:
    question: str
    db: Path
    gold: str
    evidence: str = ""
    difficulty: str = ""
    rule: Rule = "spider"  # the one that its data set is scored by


class Split(NamedTuple):
    file: Path
    db_root: Path


def _read_records(path: Path) -> list[tuple[str, Any]]:
    """Each record of a file, with the words that tell a user where it is."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"{path}: expected a file ending in {', '.join(FORMATS)}")
    where = str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".json":
            items = json.loads(text)
            if not isinstance(items, list):
                raise ValueError(f"{path}: expected a JSON list of objects")
            return [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
        if suffix == ".jsonl":
            records = []
            for number, line in enumerate(text.split("\n"), 1):
                where = f"{path}, line {number}"
                if line.strip():
                    records.append((where, json.loads(line)))
            return records
        return _read_table(path, text)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (json.JSONDecodeError, csv.Error, RecursionError) as error:
        raise ValueError(f"{where}: not valid {suffix[1:].upper()}: {error}") from None


def _read_table(path: Path, text: str) -> list[tuple[str, Any]]:
    """The rows below the header, which is the first row to hold the required columns under some delimiter."""
    for delimiter in ",\t;":
        header: list[str] = []
        records = []
        for number, row in enumerate(csv.reader(io.StringIO(text), delimiter=delimiter), 1):
            names = [cell.strip().lower() for cell in row]
            if not header and "question" in names and set(names) & set(GOLD_FIELDS):
                header = names
            elif header and any(names) and names != header:
                if any(names[len(header) :]):
                    raise ValueError(
                        f"{path}, row {number}: more cells than the header; quote any that hold {delimiter!r}"
                    )
                records.append((f"{path}, row {number}", dict(zip(header, row, strict=False))))
        if header:
            return records
    raise ValueError(f"{path}: no header with `question` and one of {', '.join(GOLD_FIELDS)}")


def _find_db_root(file: Path) -> Path:
    for name in (f"{file.stem}_databases", f"{file.stem}_database", "database", "databases"):
        if (file.parent / name).is_dir():
            return file.parent / name
    return file.parent


def _find_database(root: Path, db_id: str, where: str) -> Path:
    for suffix in (*DATABASE_SUFFIXES, ""):
        for folder in (root / db_id, root, root / root.name / db_id):  # BIRD's archives often unpack nested twice
            if (folder / (db_id + suffix)).is_file():
                return folder / (db_id + suffix)
    raise ValueError(f"{where}: no database {db_id!r} in {root}; name their folder with --db-root, or one with --db")


def load(path: str | Path, db_root: str | Path | None = None, db: str | Path | None = None) -> list[Task]:
    """The tasks in one file. Their databases are `db`, or are found by `db_id` in `db_root` or beside the file."""
    path = Path(path)
    for file in (path, db):
        if file is not None and not Path(file).is_file():
            raise ValueError(f"{file}: no such file")
    root = Path(db_root) if db_root else _find_db_root(path)
    databases: dict[str, Path] = {}
    tasks = []
    for where, record in _read_records(path):
        if not isinstance(record, dict):
            raise ValueError(f"{where}: expected an object with `question` and a query")
        # Text and numbers only: Spider keeps a parsed `sql` object beside `query`.
        fields = {key.strip().lower(): str(value).strip() for key, value in record.items() if type(value) in (str, int)}
        gold = next((fields[name] for name in GOLD_FIELDS if fields.get(name)), None)
        db_id = fields.get("db_id", "")
        if not fields.get("question"):
            raise ValueError(f"{where}: `question` is missing or empty")
        if not gold:
            raise ValueError(f"{where}: the gold query ({', '.join(GOLD_FIELDS)}) is missing or empty")
        if not db and not db_id:
            raise ValueError(f"{where}: `db_id` is missing or empty; add it, or name one database with --db")
        if db_id not in databases:
            databases[db_id] = Path(db) if db else _find_database(root, db_id, where)
        rule: Rule = "bird" if "SQL" in record and "evidence" in record else "spider"
        evidence, difficulty = fields.get("evidence", ""), fields.get("difficulty", "")
        tasks.append(Task(fields["question"], databases[db_id], gold, evidence, difficulty, rule))
    if not tasks:
        raise ValueError(f"{path}: holds no questions")
    return tasks


def find_splits(folder: str | Path) -> dict[str, Split]:
    """Those of "train", "val", "dev" and "test" that a data set's folder has."""
    folder = Path(folder)
    splits = {}
    for split, stems in SPLIT_NAMES.items():
        files = sorted(folder.glob("*")) + sorted(folder.glob(f"{split}*/*"))  # BIRD has train/ and dev_<date>/
        found = [
            file for stem in stems for file in files if file.stem.lower() == stem and file.suffix.lower() in FORMATS
        ]
        if found:
            splits[split] = Split(found[0], _find_db_root(found[0]))
    if not splits:
        raise ValueError(f"{folder}: no train, val, dev or test file ending in {', '.join(FORMATS)}")
    return splits


def hold_out(tasks: list[Task], size: int, seed: int, *, whole_databases: bool) -> tuple[list[Task], list[Task]]:
    """(the rest, about `size` tasks). Copies of a question stay together, and the rest is never empty."""
    by_database = whole_databases and len({task.db for task in tasks}) > 1
    groups: dict[tuple[Path, str], list[Task]] = {}
    for task in tasks:
        groups.setdefault((task.db, "" if by_database else " ".join(task.question.lower().split())), []).append(task)
    rest = list(groups.values())
    random.Random(seed).shuffle(rest)
    held: list[Task] = []
    while len(held) < size and len(rest) > 1:
        held += rest.pop()
    return [task for group in rest for task in group], held


def load_splits(
    data: str | Path,
    val_data: str | Path | None = None,
    eval_data: str | Path | None = None,
    db_root: str | Path | None = None,
    db: str | Path | None = None,
    val_size: int = 0,
    seed: int = 0,
    eval_only: bool = False,
) -> tuple[list[Task], list[Task], list[Task]]:
    """Training, validation and reported tasks: those given, else the data set's own, else held out of training."""

    def read(source: str | Path, *names: str) -> list[Task]:
        if not Path(source).is_dir():
            return load(source, db_root, db)
        splits = find_splits(source)
        for name in names:
            if name in splits:
                return load(splits[name].file, db_root or splits[name].db_root, db)
        raise ValueError(f"{source}: has no {' or '.join(names)} split")

    own = find_splits(data) if Path(data).is_dir() else {}
    if eval_data or "dev" in own or "test" in own:
        test = read(eval_data or data, "dev", "test")
        train = [] if eval_only else read(data, "train")
    else:
        train = read(data, "train")
        train, test = hold_out(train, max(1, len(train) // 5), seed, whole_databases=False)
        if not test:
            raise ValueError(f"{data}: too few questions to hold one out; add more, or pass --eval-data")
    if eval_only:
        return [], [], test
    if val_data or "val" in own:
        return train, read(val_data or data, "val", "dev"), test
    return *hold_out(train, min(val_size, max(1, len(train) // 5)), seed, whole_databases=True), test


def check_gold(tasks: list[Task], timeout: float = 30.0, keep_empty: bool = False) -> list[Task]:
    """Report each gold query that fails, and return the tasks whose gold query runs and gives rows."""
    fit = []
    for task in tqdm(tasks, "gold queries", delay=5):
        result = execute(task.db, task.gold, timeout=timeout, max_rows=1)
        if result.error:
            print(f"the gold query of {task.question!r} fails on {task.db.name}: {result.error}")
        elif result.rows or keep_empty:
            fit.append(task)
    return fit
