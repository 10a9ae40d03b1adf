"""Turn one split of VQA v2 or OK-VQA, as published, into the JSONL that grpo_pointer_icd.py reads.

    python -m tools.convert_vqa train_questions.json train_annotations.json train2014/ vqa/train.jsonl

The images stay where they are, and the file names them by a relative path.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from common import files, tables


@dataclass
class Settings:
    questions: tyro.conf.Positional[Path]
    """the questions file"""
    annotations: tyro.conf.Positional[Path]
    """the annotations file of the same split"""
    images: tyro.conf.Positional[Path]
    """a folder with its COCO images, whose names end in the image's number"""
    output: tyro.conf.Positional[Path]
    """a new JSONL file"""
    ids: bool = True
    """write each question_id as its id; without, the ids are row numbers from 0, as in Lever-Plus's candidate files"""


def read_list(path: Path, key: str) -> list[dict[str, Any]]:
    rows = tables.read_object(path).get(key)
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) and "question_id" in row for row in rows)):
        raise ValueError(f"{path}: needs `{key}`, a list of objects with a question_id")
    return rows


def convert(settings: Settings) -> list[dict[str, Any]]:
    annotations = {row["question_id"]: row for row in read_list(settings.annotations, "annotations")}
    images = {}
    for file in sorted(settings.images.resolve().rglob("[!.]*")):
        if number := re.search(r"(\d+)\.(jpe?g|png)$", file.name, re.IGNORECASE):
            images[int(number[1])] = file
    rows = []
    for question in read_list(settings.questions, "questions"):
        key = question["question_id"]
        if key not in annotations:
            raise ValueError(f"{settings.annotations}: no answers for question {key}; is it the same split?")
        if question.get("image_id") not in images:
            raise ValueError(f"{settings.images}: no image {question.get('image_id')}, for question {key}")
        try:
            row = {
                "question": question["question"],
                "answers": [each["answer"] for each in annotations[key]["answers"]],
            }
        except (KeyError, TypeError):
            raise ValueError(f"question {key} lacks its `question` or its `answers`") from None
        row["image"] = Path(os.path.relpath(images[question["image_id"]], settings.output.resolve().parent)).as_posix()
        rows.append({"id": key} | row if settings.ids else row)
    return rows


def main(settings: Settings) -> None:
    try:
        if settings.output.exists():
            raise ValueError(f"{settings.output} exists; choose a new file")
        rows = convert(settings)
        files.write_jsonl(settings.output, rows)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{settings.output}: {len(rows)} questions")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
