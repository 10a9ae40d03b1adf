"""Read and split (toxic text, its rewrites) pairs, and measure rewrites as ParaDetox does. See docs/data.md."""

import itertools
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import sacrebleu
import torch
from torch import Tensor

from common import results, tables

SAMPLE = Path(__file__).parent / "samples" / "detox"
Judge = Callable[[list[str]], Tensor]  # for each text: a probability, or a sentence encoder's unit vector


class Task(NamedTuple):
    source: str
    references: list[str]


def words(text: str) -> tuple[str, ...]:
    """A text without its case, spacing and punctuation."""
    return tuple(re.findall(r"\w+", text.lower()))


def read_tasks(path: Path) -> list[Task]:
    """A task for each source. Rows that repeat a source add their references to it, so no split can part them."""

    def is_header(names: list[str]) -> bool:
        return "toxic" in names and any(name.startswith("neutral") for name in names)

    path = path / "paradetox.tsv" if path.is_dir() else path
    tasks: dict[tuple[str, ...] | str, Task] = {}
    for where, row in tables.read_table(path, is_header, "`toxic` and a column that begins with `neutral`"):
        source = row.get("toxic", "").strip()
        references = [cell.strip() for name, cell in row.items() if name.startswith("neutral") and cell.strip()]
        if not source or not references:
            raise ValueError(f"{where}: {'every `neutral` column' if source else '`toxic`'} is empty")
        task = tasks.setdefault(words(source) or source, Task(source, []))
        task.references[:] = dict.fromkeys(task.references + references)
    if not tasks:
        raise ValueError(f"{path}: holds no sentences")
    return list(tasks.values())


def draw(tasks: list[Task], size: int, seed: int) -> list[Task]:
    return random.Random(seed).sample(tasks, min(size, len(tasks)))


def load_splits(data: str | None, eval_data: str | None, val_data: str | None, seed: int) -> list[list[Task]]:
    """Training (shuffled), validation and reported tasks: those named, else the sample's, else a tenth of `data`."""
    train = read_tasks(Path(data or SAMPLE / "train.tsv"))
    train, tenth = draw(train, len(train), seed), max(1, len(train) // 10)
    held = {}
    for name, given in ("test", eval_data), ("val", val_data):
        if given or not data:
            held[name] = read_tasks(Path(given or SAMPLE / f"{name}.tsv"))
        else:
            held[name], train = train[:tenth], train[tenth:]
    return [train, held["val"], held["test"]]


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
