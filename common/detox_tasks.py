"""Read and split (toxic text, its rewrites) pairs, and measure rewrites as ParaDetox does. See docs/data.md."""

import itertools
import random
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import sacrebleu
import torch
from torch import Tensor

from common import results, splits, tables

SAMPLE = Path(__file__).parent / "samples" / "detox"
NOT_TEXT = r"[-+\d.,%e ]*|true|false|yes|no|nan|n/?a|null"
Judge = Callable[[list[str]], Tensor]  # for each text: a probability, or a sentence encoder's unit vector


class Task(NamedTuple):
    source: str
    references: list[str]


def words(text: str) -> tuple[str, ...]:
    """A text without its case, spacing and punctuation."""
    return tuple(re.findall(r"\w+", text.lower()))


def _input(task: Task) -> Hashable:
    return words(task.source) or task.source


def read_tasks(path: Path) -> list[Task]:
    """A task for each source. Rows that repeat a source add their references to it, so no split can part them."""

    def is_header(names: list[str]) -> bool:
        return "toxic" in names and any(name.startswith("neutral") for name in names)

    rows = tables.read_table(path, is_header, "`toxic` and a column that begins with `neutral`")
    # A column such as neutral_score holds numbers or flags, and no rewrites.
    cells = [(name, cell) for _, row in rows for name, cell in row.items() if name.startswith("neutral")]
    columns = {name for name, cell in cells if not re.fullmatch(NOT_TEXT, cell.strip().lower())}
    tasks: dict[Hashable, Task] = {}
    for where, row in rows:
        source = tables.typed(row.get("toxic", ""))
        references = [cell.strip() for name, cell in sorted(row.items()) if name in columns and cell.strip()]
        if not source or not references:
            raise ValueError(f"{where}: {'no `neutral` column holds a rewrite' if source else '`toxic` is empty'}")
        task = tasks.setdefault(_input(Task(source, [])), Task(source, []))
        task.references[:] = dict.fromkeys(task.references + references)
    if not tasks:
        raise ValueError(f"{path}: holds no sentences")
    return list(tasks.values())


def draw(tasks: list[Task], size: int, seed: int) -> list[Task]:
    return random.Random(seed).sample(tasks, min(size, len(tasks)))


def load_splits(data: str | None, eval_data: str | None, val_data: str | None, seed: int) -> list[list[Task]]:
    """Training (shuffled), validation and reported tasks: those named, else the folder's, else a tenth of `data`."""

    def find(path: Path, name: str) -> Path:
        file = splits.find_file(path.glob("*"), [*splits.NAMES[name], "paradetox"]) if path.is_dir() else path
        if not file:
            raise ValueError(f"{path}: has no {name} file, and no paradetox.tsv")
        return file

    path = Path(data or SAMPLE)
    train = read_tasks(find(path, "train"))
    train, tenth = draw(train, len(train), seed), max(1, len(train) // 10)
    held = {}
    for name, given in ("test", eval_data), ("val", val_data):
        if file := given or splits.find_file(path.glob("*"), splits.NAMES[name]):
            held[name] = read_tasks(find(Path(file), name))
            train = splits.remove_held_out(train, held[name], _input, "training")
        else:
            held[name], train = train[:tenth], train[tenth:]
    return [train, splits.remove_held_out(held["val"], held["test"], _input, "validation"), held["test"]]


def check_direction(judge: Judge, label: str) -> None:
    """Refuse a classifier whose labels have no telling names, if its label 1 is plainly the opposite of `label`."""
    clean = ["The children are playing in the garden.", "She bought a new book yesterday.", "We will meet at noon."]
    broken = ["Garden the in playing are children the.", "Book she new a yesterday bought of.", "Noon at meet we the."]
    rude = ["You are a stupid, worthless idiot.", "Shut the fuck up, you moron.", "What a piece of shit he is."]
    has, lacks = (clean, broken) if label == "acceptable" else (rude, clean)
    if judge(has).mean() < judge(lacks).mean() - 0.3:
        raise ValueError(f"its label 1 is the opposite of {label!r}; name the {label!r} one in its config's id2label")


def cosine(encoder: Judge, tasks: list[Task], texts: list[str]) -> Tensor:
    sources, rewrites = encoder([task.source for task in tasks] + texts).chunk(2)
    return (sources * rewrites).sum(dim=1)


def copies(tasks: list[Task], texts: list[str]) -> Tensor:
    return torch.tensor([words(task.source) == words(text) for task, text in zip(tasks, texts, strict=True)]).float()


def measure(judges: dict[str, Judge], tasks: list[Task], texts: list[str]) -> dict:
    """ParaDetox's metrics: a summary, and a record of each rewrite. An empty one scores 0 in all of them."""
    columns = {
        "sta": 1 - judges["sta"](texts) >= 0.5,
        "sim": cosine(judges["sim"], tasks, texts),
        "fl": judges["fl"](texts) >= 0.5,
        "copy": copies(tasks, texts),
    }
    if "audit" in judges:
        columns["audit"] = 1 - judges["audit"](texts) >= 0.5
    columns = {"score": (columns["sta"] * columns["sim"] * columns["fl"]).clamp(0, 1)} | columns
    records: list[dict[str, Any]] = []
    for row, (task, text) in enumerate(zip(tasks, texts, strict=True)):
        scores = {name: float(column[row]) if text else 0.0 for name, column in columns.items()}
        records.append({"input": task.source, "output": text, "reference": task.references, "scores": scores})

    scored = results.summarise(records)
    summary = scored["summary"]
    summary["j_of_means"] = summary["sta"] * summary["sim"] * summary["fl"]
    references: Any = list(itertools.zip_longest(*(task.references for task in tasks)))  # None where there are fewer
    summary["bleu"] = sacrebleu.corpus_bleu(texts, references, force=True).score
    return scored
