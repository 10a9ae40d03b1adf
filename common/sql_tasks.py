"""Read (question, database, gold query) from Spider's, BIRD's or a user's files. See docs/data.md."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

from tqdm import tqdm

from common import files, sql, sql_answers
from common.splits import DATABASE_SUFFIXES, NAMES, find_file, remove_held_out
from common.tables import FORMATS, read_records, read_text, typed

SAMPLE = Path(__file__).parent / "samples" / "sql"
GOLD_FIELDS = ("query", "sql", "gold_sql")
SPLIT_NAMES = NAMES | {"train": ("train_spider", "train"), "dev": ("dev", "mini_dev_sqlite")}
MAX_GOLD_ROWS = 100_000  # a larger result is too slow to compare in every step
ScoreRule = Literal["auto", "official", sql.Rule]
SplitBy = Literal["query", "question"]


@dataclass(frozen=True)
class Task:
    question: str
    db: Path
    gold: str
    evidence: str = ""
    difficulty: str = ""
    rule: sql.Rule = "sound"  # the one that its data set is scored by
    schema: str = ""  # the text about its database; `add_schemas` fills it in


class Sources(NamedTuple):
    """Where the questions and their databases are, as the flags of the same names give it."""

    data: str | Path | None  # None for the sample
    eval_data: str | None = None
    val_data: str | None = None
    db_root: str | None = None
    db: str | None = None
    split_by: SplitBy = "query"
    sample: Path = SAMPLE


class Split(NamedTuple):
    file: Path
    db_root: Path


def _read_gold(where: str, record: dict, fields: dict[str, str]) -> tuple[str, str]:
    """The gold query, and the field that it came from."""
    # Spider keeps a parsed `sql` object beside `query`.
    golds = {fields[name]: name for name in GOLD_FIELDS if fields.get(name) and fields[name][0] != "{"}
    if len(golds) > 1:
        raise ValueError(f"{where}: {' and '.join(golds.values())} differ; rename the one that is not the gold query")
    if golds:
        return golds.popitem()
    if record.get("answer") is None or fields.get("answer") == "":
        raise ValueError(f"{where}: the gold query ({', '.join(GOLD_FIELDS)}) is missing or empty, as is `answer`")
    return sql_answers.as_query(where, record["answer"]), "answer"


def _find_db_root(file: Path) -> Path:
    stem = "dev" if file.stem.startswith("mini_dev") else file.stem
    for name in (f"{stem}_databases", f"{stem}_database", "database", "databases"):
        if (file.parent / name).is_dir():
            return file.parent / name
    return file.parent


def _find_database(root: Path, db_id: str, where: str) -> Path:
    for suffix in (*DATABASE_SUFFIXES, ""):
        for folder in (root / db_id, root, root / root.name / db_id):  # BIRD's archives often unpack nested twice
            if (folder / (db_id + suffix)).is_file():
                return folder / (db_id + suffix)
    raise ValueError(f"{where}: no database {db_id!r} in {root}; name their folder with --db-root, or one with --db")


def load(
    path: str | Path, db_root: str | Path | None = None, db: str | Path | None = None, labelled: bool = True
) -> list[Task]:
    """The tasks in one file. Their databases are `db`, or are found by `db_id` in `db_root` or beside the file."""

    def is_header(names: list[str]) -> bool:
        return "question" in names and not (labelled and set(names).isdisjoint([*GOLD_FIELDS, "answer"]))

    path, wanted = Path(path), f"`question` and one of {', '.join(GOLD_FIELDS)}, answer" if labelled else "`question`"
    for file in (path, db):
        if file is not None and not Path(file).is_file():
            raise ValueError(f"{file}: no such file")
    root = Path(db_root) if db_root else _find_db_root(path)
    is_spider = any(path.parent.glob("train_spider.*")) or (path.parent / "tables.json").exists()
    databases: dict[str, Path] = {}
    tasks = []
    for where, record in read_records(path, is_header, wanted, parse_float=Decimal):  # so 2.50 keeps its digits
        fields = {name: str(value).strip() for name, value in record.items() if type(value) in (str, int)}
        db_id = fields.get("db_id", "")
        if not fields.get("question"):
            raise ValueError(f"{where}: `question` is missing or empty")
        gold, source = _read_gold(where, record, fields) if labelled else ("", "")
        if not db and not db_id:
            raise ValueError(f"{where}: `db_id` is missing or empty; add it, or name one database with --db")
        if db_id not in databases:
            databases[db_id] = Path(db) if db else _find_database(root, db_id, where)
        rule: sql.Rule = "spider" if is_spider or "query_toks" in record else "sound"
        rule = "bird" if source == "sql" and record.keys() >= {"db_id", "evidence"} else rule
        evidence, difficulty = fields.get("evidence", ""), fields.get("difficulty", "")
        tasks.append(Task(typed(fields["question"]), databases[db_id], gold, typed(evidence), difficulty, rule))
    if not tasks:
        raise ValueError(f"{path}: holds no questions")
    return tasks


def find_splits(folder: str | Path) -> dict[str, Split]:
    """Those of "train", "val", "dev" and "test" that a data set's folder has."""
    folder = Path(folder)
    splits = {}
    for split, stems in SPLIT_NAMES.items():
        paths = [*folder.glob("*"), *folder.glob(f"{split}*/*")]  # BIRD has train/ and dev_<date>/
        if file := find_file(paths, stems):
            splits[split] = Split(file, _find_db_root(file))
    if not splits:
        raise ValueError(f"{folder}: no train, val, dev or test file ending in {', '.join(FORMATS)}")
    return splits


def _input(task: Task) -> tuple[str, str]:
    return task.db.stem.lower(), " ".join(task.question.lower().split())


def what_is_asked(question: str, gold: str) -> str:
    """The same for paraphrases, which share a gold query. Questions that share only a result are none."""
    is_result = gold.startswith("VALUES ") or gold == sql_answers.NO_ROWS
    return question if is_result else re.sub(rf"({sql.QUOTED})| ", r"\1", sql.lower(sql.clean(gold)))


def hold_out(
    tasks: list[Task], size: int, seed: int, by: SplitBy | Literal["database"]
) -> tuple[list[Task], list[Task]]:
    """(the rest, about `size` tasks). Those that share a question, or what `by` names, stay on one side."""
    leaders: dict[tuple, tuple] = {}

    def lead(key: tuple) -> tuple:
        while leaders.setdefault(key, key) != key:
            key = leaders[key]
        return key

    for task in tasks if by != "question" else []:
        meaning = what_is_asked(task.question, task.gold)
        leaders[lead(_input(task))] = lead((task.db,) if by == "database" else (task.db, meaning))
    groups: dict[tuple, list[Task]] = {}
    for task in tasks:
        groups.setdefault(lead(_input(task)), []).append(task)
    rest = list(groups.values())
    random.Random(seed).shuffle(rest)
    held: list[Task] = []
    while len(held) < size and len(rest) > 1:  # so the rest is never empty
        held += rest.pop()
    return [task for group in rest for task in group], held


def load_splits(sources: Sources, val_size: int, eval_size: int, seed: int, eval_only: bool) -> list[list[Task]]:
    """Training, validation and reported tasks: those named, else the data set's own, else held out of training."""
    data, eval_data, val_data, db_root, db, split_by, sample = sources
    if not data and (db or db_root) and not (eval_only and eval_data):
        raise ValueError(f"{'--db' if db else '--db-root'} needs --data, your questions about it")
    data = data or sample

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
        train, test = hold_out(train, max(1, len(train) // 5), seed, split_by)
        if not test:
            raise ValueError(f"{data}: too few different queries to hold one out; add more, or pass --eval-data")
    reported = choose(test, eval_size or len(test))
    if eval_only:
        return [[], [], reported]

    val = read(val_data or data, "val") if val_data or "val" in own else []
    val = remove_held_out(val, test, _input, "validation") if val_size else val
    train = remove_held_out(train, val + test, _input, "training")
    if not val:
        size, has_several = min(val_size, max(1, len(train) // 5)), len({task.db for task in train}) > 1
        train, val = hold_out(train, size, seed, "database" if has_several else split_by)
    return [train, choose(val, val_size), reported]


def check_splits(splits: Sequence[list[Task]], timeout: float, keep_empty: bool, rule: ScoreRule) -> list[list[Task]]:
    """Run every gold query, and settle the `rule` of the scores. Only training loses those that are unfit."""
    train, val, test = splits
    check_gold(val + test, timeout)
    fit = check_gold(train, timeout, keep_empty)
    if train and not fit:
        raise ValueError("every training question's gold query fails, or gives no rows or too many")
    if train:
        print(f"training questions left out for a failing, empty or too large gold result: {len(train) - len(fit)}")
    if rule == "auto":
        rule = test[0].rule
    elif rule == "official":
        rule = "bird" if test[0].rule == "bird" else "spider"
    return [[replace(task, rule=rule) for task in tasks] for tasks in (fit, val, test)]


def check_gold(tasks: list[Task], timeout: float = 30.0, keep_empty: bool = False) -> list[Task]:
    """Report each gold query that fails, and return the tasks whose gold query runs and gives rows."""
    for db in {task.db for task in tasks}:
        sql.columns(db)  # an unreadable database is one error, not one for each of its questions
    fit = []
    for task in tqdm(tasks, "gold queries", delay=5):
        result = sql.execute(task.db, task.gold, timeout=timeout, max_rows=MAX_GOLD_ROWS).checked()
        if result.error:
            print(f"the gold query of {task.question!r} fails on {task.db.name}: {result.error}")
        elif result.truncated:
            print(f"the gold result of {task.question!r} is too large to train on: over {MAX_GOLD_ROWS:,} rows")
        elif result.rows or keep_empty:
            fit.append(task)
    return fit


def with_queries(tasks: list[Task], timeout: float) -> list[Task]:
    """Those that a warm start can teach: a gold query that reads no table is only a result."""
    results = [sql.execute(task.db, task.gold, timeout=timeout, max_rows=MAX_GOLD_ROWS) for task in tasks]  # cached
    kept = [task for task, result in zip(tasks, results, strict=True) if sql.tables_of(task.gold, result)]
    if tasks and not kept:
        start = "--model runs/NAME/sft --sft-steps 0, where NAME is a run with gold queries, such as the demo"
        raise ValueError(f"the warm start needs gold queries, and the data has only results; add {start}")
    return kept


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
