"""Read (question, database, gold query) from Spider's, BIRD's or a user's files. See docs/data.md."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from common import files, sql
from common.tables import parse_json, read_jsonl, read_table, read_text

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
    rule: sql.Rule = "spider"  # the one that its data set is scored by
    schema: str = ""  # the text about its database; `add_schemas` fills it in


class Sources(NamedTuple):
    """Where the questions and their databases are, as the flags of the same names give it."""

    data: str | Path
    eval_data: str | None = None
    val_data: str | None = None
    db_root: str | None = None
    db: str | None = None


class Split(NamedTuple):
    file: Path
    db_root: Path


def _read_records(path: Path) -> list[tuple[str, Any]]:
    """Each record of a file, with the words that tell a user where it is."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"{path}: expected a file ending in {', '.join(FORMATS)}")
    if suffix in (".csv", ".tsv"):
        return read_table(path, _is_header, f"`question` and one of {', '.join(GOLD_FIELDS)}")
    if suffix == ".jsonl":
        return list(read_jsonl(path))
    items = parse_json(str(path), read_text(path))
    if not isinstance(items, list):
        raise ValueError(f"{path}: expected a JSON list of objects")
    return [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]


def _is_header(names: list[str]) -> bool:
    return "question" in names and not set(names).isdisjoint(GOLD_FIELDS)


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
        rule: sql.Rule = "bird" if "SQL" in record and "evidence" in record else "spider"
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
        paths = sorted(folder.glob("*")) + sorted(folder.glob(f"{split}*/*"))  # BIRD has train/ and dev_<date>/
        found = [
            file for stem in stems for file in paths if file.stem.lower() == stem and file.suffix.lower() in FORMATS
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


def load_splits(sources: Sources, val_size: int, eval_size: int, seed: int, eval_only: bool) -> list[list[Task]]:
    """Training, validation and reported tasks: those named, else the data set's own, else held out of training."""
    data, eval_data, val_data, db_root, db = sources

    def read(source: str | Path, *names: str) -> list[Task]:
        if not Path(source).is_dir():
            return load(source, db_root, db)
        splits = find_splits(source)
        for name in names:
            if name in splits:
                return load(splits[name].file, db_root or splits[name].db_root, db)
        raise ValueError(f"{source}: has no {' or '.join(names)} split")

    def choose(tasks: list[Task], size: int) -> list[Task]:
        chosen = random.Random(seed).sample(range(len(tasks)), min(size, len(tasks)))
        return [tasks[index] for index in sorted(chosen)]

    own = find_splits(data) if Path(data).is_dir() else {}
    if eval_data or "dev" in own or "test" in own:
        test = read(eval_data or data, "dev", "test")
        train = [] if eval_only else read(data, "train")
    else:
        train = read(data, "train")
        train, test = hold_out(train, max(1, len(train) // 5), seed, whole_databases=False)
        if not test:
            raise ValueError(f"{data}: too few questions to hold one out; add more, or pass --eval-data")
    test = choose(test, eval_size or len(test))
    if eval_only:
        return [[], [], test]

    if val_data or "val" in own:
        val = read(val_data or data, "val", "dev")
    else:
        train, val = hold_out(train, min(val_size, max(1, len(train) // 5)), seed, whole_databases=True)
    return [train, choose(val, val_size), test]


def check_splits(splits: Sequence[list[Task]], timeout: float, keep_empty: bool) -> list[list[Task]]:
    """Run every gold query. Those that fail or give no rows leave training, but stay in the other two splits."""
    train, val, test = splits
    check_gold(val + test, timeout)
    fit = check_gold(train, timeout, keep_empty)
    if train and not fit:
        raise ValueError("every training question's gold query fails or gives no rows")
    if train:
        print(f"training questions left out for a failing or empty gold result: {len(train) - len(fit)}")
    return [fit, val, test]


def check_gold(tasks: list[Task], timeout: float = 30.0, keep_empty: bool = False) -> list[Task]:
    """Report each gold query that fails, and return the tasks whose gold query runs and gives rows."""
    for db in {task.db for task in tasks}:
        sql.columns(db)  # an unreadable database is one error, not one for each of its questions
    fit = []
    for task in tqdm(tasks, "gold queries", delay=5):
        result = sql.execute(task.db, task.gold, timeout=timeout, max_rows=1)
        if result.error:
            print(f"the gold query of {task.question!r} fails on {task.db.name}: {result.error}")
        elif result.rows or keep_empty:
            fit.append(task)
    return fit


def add_schemas(
    splits: Sequence[list[Task]], tables: list[str], values: int, notes: str | None, style: str = "schema"
) -> list[list[Task]]:
    """The same tasks with `schema` set: `sql.schema_text`, followed by the text of the file `notes`."""
    databases = sorted({task.db for tasks in splits for task in tasks})
    known = {table.lower() for db in databases for table in sql.columns(db)}
    if unknown := [table for table in tables if table.lower() not in known]:
        raise ValueError(f"--tables: no database has a table {unknown[0]!r}")
    ending = read_text(Path(notes)) if notes else ""
    texts = {db: f"{sql.schema_text(db, tables, values, style)}\n{ending}".strip() for db in databases}
    return [[replace(task, schema=texts[task.db]) for task in tasks] for tasks in splits]


def fingerprint(splits: Sequence[list[Task]]) -> str:
    """It changes when a question, its gold query, its schema text, its split or a database's content does."""
    databases = dict.fromkeys(task.db for tasks in splits for task in tasks)
    paths = [path for db in databases for path in (db, Path(f"{db.resolve()}-wal")) if path.exists()]
    rows = [[(task.question, task.gold, task.evidence, task.schema) for task in tasks] for tasks in splits]
    return files.digest(paths, rows)


def draw(tasks: list[Task], step: int, size: int, seed: str, together: int = 1) -> list[Task]:
    """The tasks of a step, counted from 1. Each epoch has its own order, with `together` of one database in a row."""
    drawn: list[Task] = []
    while len(drawn) < size:
        epoch, start = divmod((step - 1) * size + len(drawn), len(tasks))
        rng = random.Random(f"{seed} {epoch}")
        order = sorted(rng.sample(tasks, len(tasks)), key=lambda task: str(task.db))
        runs = [order[at : at + together] for at in range(0, len(order), together)]
        rng.shuffle(runs)
        drawn += [task for run in runs for task in run][start : start + size - len(drawn)]
    return drawn


def write_for_spider(folder: Path, tasks: list[Task], answers: list[str | None]) -> None:
    """Write the two files that Spider's evaluator reads. It splits at tabs and lines, and needs no line to be empty."""
    predictions = [re.sub(r"\s", " ", sql.clean(answer or "")) or "no answer" for answer in answers]
    golds = [re.sub(r"\s", " ", sql.clean(task.gold)) + f"\t{task.db.stem}" for task in tasks]
    files.write_lines(folder / "predictions.sql", predictions)
    files.write_lines(folder / "gold.sql", golds)
