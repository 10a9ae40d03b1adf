"""Read and split questions with answers, and say how accurate an answer is. See docs/data.md."""

import ast
import hashlib
import math
import random
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from common import files, splits, tables

SAMPLE = Path(__file__).parent / "samples" / "parse"
VQA = tables.read_object(Path(__file__).with_name("vqa_tables.json"))


class Example(NamedTuple):
    id: str
    question: str
    answers: tuple[str, ...]
    image: Path | None = None
    image_hash: str = ""

    @property
    def answer(self) -> str:
        """What it shows as a demonstration."""
        return Counter(self.answers).most_common(1)[0][0]


class Data(NamedTuple):
    train: list[Example]  # also the demonstrations
    val: list[Example]
    test: list[Example]
    ids: set[str]  # of the training file, with the rows that were held out of it
    metric: str


def words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())) or text


def gives_away(question: Example, demonstration: Example) -> bool:
    same_image = bool(question.image_hash) and question.image_hash == demonstration.image_hash
    return same_image or words(question.question) == words(demonstration.question)


def has_long_answers(examples: list[Example]) -> bool:
    """Over 3 words on average. A whole answer is then so seldom right that a group's accuracies often tie."""
    return sum(len(words(row.answer).split()) for row in examples) > 3 * len(examples)


def open_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def _as_list(where: str, answers: object) -> list:
    """A table holds a list as text, such as ['a', 'b']."""
    if isinstance(answers, str) and answers.lstrip().startswith("["):
        try:
            if re.search(r"""['"]\s+['"]""", answers):  # NumPy prints no commas, and Python would join the texts
                raise ValueError
            answers = ast.literal_eval(answers.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise ValueError(f"{where}: write `answers` as a list of quoted texts, such as ['a', 'b']") from None
    return answers if isinstance(answers, list) else [answers]


def read_examples(path: Path, labelled: bool = True) -> list[Example]:
    examples: dict[str, Example] = {}
    digest = cache(lambda file: hashlib.sha256(file.read_bytes()).hexdigest())
    needed = ["question", "answers"] if labelled else ["question"]
    for where, row in tables.read_records(path, set(needed).issubset, " and ".join(f"`{name}`" for name in needed)):
        question, image = row.get("question"), row.get("image")
        answers = _as_list(where, row.get("answers")) if labelled else []
        if not (isinstance(question, str) and question.strip()):
            raise ValueError(f"{where}: needs a `question`")
        is_text = [isinstance(answer, str | int | float) and str(answer).strip() for answer in answers]
        if labelled and not (answers and all(is_text)):
            raise ValueError(f"{where}: needs `answers`, a list of texts")
        file = path.parent / str(image) if image else None
        if file and not file.is_file():
            raise ValueError(f"{where}: no image at {file}")
        key = str(row.get("id", len(examples)))
        if key in examples:
            raise ValueError(f"{where}: the id {key} is used twice")
        texts = tuple(str(answer).strip() for answer in answers)
        examples[key] = Example(key, tables.typed(question), texts, file, digest(file) if file else "")
    if not examples:
        raise ValueError(f"{path}: no questions")
    return list(examples.values())


def write_examples(path: Path, examples: list[Example]) -> None:
    """For `read_examples`. Images stay where they are."""
    rows = [{"id": row.id, "question": row.question, "answers": row.answers} for row in examples]
    for row, example in zip(rows, examples, strict=True):
        row |= {"image": str(example.image.resolve())} if example.image else {}
    files.write_jsonl(path, rows)


def load_splits(
    path: Path, eval_data: str | None, val_data: str | None, val_size: int, eval_size: int, metric: str, seed: int
) -> Data:
    """A split with no file is up to a tenth of the training questions."""

    def find(name: str) -> Path | None:
        return splits.find_file(path.glob("*"), splits.NAMES[name])

    def as_input(row: Example) -> tuple[str, str]:
        return words(row.question), row.image_hash

    rng = random.Random(seed)
    train = everything = read_examples((find("train") or path / "train.jsonl") if path.is_dir() else path)
    held: list[list[Example]] = []
    reported: list[Example] = []
    for given, name, size in (eval_data, "test", eval_size or sys.maxsize), (val_data, "val", val_size):
        if file := given or find(name):
            rows = read_examples(Path(file))
            train = splits.remove_held_out(train, rows, as_input, "training")
            rows = splits.remove_held_out(rows, reported, as_input, "validation")
        else:  # an image's questions, or the copies of a question with no image, stay on one side
            keys = [row.image_hash or words(row.question) for row in train]
            count = min(math.ceil(len(set(keys)) / 10), size if name == "val" else sys.maxsize)
            chosen = set(rng.sample(sorted(set(keys)), count))
            rows = [row for row, key in zip(train, keys, strict=True) if key in chosen]
            train = [row for row, key in zip(train, keys, strict=True) if key not in chosen]
        reported = rows
        held.append(rows if size >= len(rows) else random.Random(seed).sample(rows, size))
    if not train:
        raise ValueError(f"{path}: too few questions to hold some out; add more, or pass --eval-data and --val-data")
    test, val = held
    voted = {len(row.answers) >= 4 for row in train + val + test}
    if metric == "auto":
        metric = "vqa" if True in voted else "exact"
    if metric == "vqa" and False in voted:
        raise ValueError(f"{path}: VQA accuracy needs four or more answers for every question; or use --metric exact")
    return Data(train, val, test, {row.id for row in everything}, metric)


def fingerprint(data: Data) -> str:
    """It changes when a question, its answers, its image's content or its split does."""
    examples = [[row._replace(image=None) for row in rows] for rows in (data.train, data.val, data.test)]
    return files.digest(value=examples)


def clean_answer(text: str) -> str:
    """A model's `Yes.` is `yes`, which the official metric does not always grant."""
    return text.split("\n")[0].strip().removesuffix(".").lower()


def vqa_normalise(text: str) -> str:
    original, in_number = text, re.search(r"\d,\d", text)
    for mark in VQA["marks"]:
        text = text.replace(mark, "" if in_number or f"{mark} " in original or f" {mark}" in original else " ")
    text = re.sub(r"\.(?!\d)", "", text, count=32)
    return " ".join(VQA["spelling"].get(word, word) for word in text.lower().split() if word not in ("a", "an", "the"))


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """The official metric: leaving out each annotator in turn, three others who agree give full marks."""
    texts = [re.sub(r"[\n\t]", " ", text).strip() for text in (prediction, *answers)]
    prediction, *answers = map(vqa_normalise, texts) if len(set(texts[1:])) > 1 else texts
    return sum(min(1, (answers.count(prediction) - (answer == prediction)) / 3) for answer in answers) / len(answers)


def accuracy(metric: str, output: str | None, answers: Sequence[str]) -> float:
    if output is None:  # the prompt was too long
        return 0.0
    if metric == "vqa":
        return vqa_accuracy(clean_answer(output), [answer.lower() for answer in answers])
    return float(clean_answer(output) in [clean_answer(" ".join(answer.split())) for answer in answers])
