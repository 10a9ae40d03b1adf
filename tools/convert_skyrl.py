"""Turn a Parquet file of NovaSky-AI/SkyRL-SQL-653-data into a question file for the SQL scripts.

    python -m tools.convert_skyrl train.parquet path/to/OmniSQL/data skyrl/train.jsonl
    python grpo_multiturn_sql.py --data skyrl/train.jsonl --db-root path/to/OmniSQL/data

The question and any outside knowledge are taken from the prompt. Its instructions and schema are dropped.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import tyro

from common import files

FOLDERS = {"synsql": "SynSQL-2.5M/databases", "spider": "spider/database", "bird": "bird/train/train_databases"}


def split_prompt(text: str) -> tuple[str, str]:
    """The question and the outside knowledge, from SkyRL's own wording or from OmniSQL's."""
    before, marker, question = text.rpartition("{question}:")
    if marker:
        knowledge = before.partition("{external_knowledge}:")[2].strip().removesuffix(";")
        return question.strip(), knowledge.strip()
    if found := re.search(r"^Question:\n(.*?)^Instructions:", text, re.DOTALL | re.MULTILINE):
        knowledge, _, question = found[1].strip().rpartition("\n")
        return question.strip(), knowledge.strip()
    raise ValueError("its prompt has neither `{question}:` nor a `Question:` section")


def convert_row(row: dict[str, Any], databases: Path) -> dict[str, str]:
    if row["data"] not in FOLDERS:
        raise ValueError(f"`data` is {row['data']!r}, not one of {', '.join(FOLDERS)}")
    gold = (row.get("reward_spec") or row.get("reward_model") or {}).get("ground_truth")
    texts = [message["content"] for message in row["prompt"] if message["role"] == "user"]
    question, knowledge = split_prompt(texts[-1] if texts else "")
    if not (question and isinstance(gold, str) and gold.strip()):
        raise ValueError("needs a question, and `ground_truth` under `reward_spec` or `reward_model`")
    db_id = f"{FOLDERS[row['data']]}/{row['db_id']}/{row['db_id']}"  # a path, since the three sets share some names
    if not (databases / f"{db_id}.sqlite").is_file():
        raise ValueError(f"no database at {databases / db_id}.sqlite")
    return {"question": question, "evidence": knowledge, "query": gold, "db_id": db_id}


def main(source: Path, databases: Path, output: Path, /) -> None:
    """Convert one Parquet file.

    Args:
        source: the Parquet file
        databases: the folder of the OmniSQL data, which holds SynSQL-2.5M/, spider/ and bird/
        output: a new JSONL file
    """
    where = str(source)
    try:
        import pyarrow.parquet

        if output.exists():
            sys.exit(f"error: {output} exists; choose a new file")
        lines = []
        for number, row in enumerate(pyarrow.parquet.ParquetFile(source).read().to_pylist(), 1):
            where = f"{source}, row {number}"
            lines.append(json.dumps(convert_row(row, databases)))
    except ImportError:
        sys.exit("error: reading Parquet needs `pip install pyarrow`")
    except (ValueError, OSError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"error: {where}: {error}" + " is missing" * isinstance(error, KeyError))
    text = "".join(line + "\n" for line in lines)
    files.write(output, lambda new: new.write_text(text, encoding="utf-8", errors="backslashreplace"))
    print(f"{len(lines)} questions: use --data {output} --db-root {databases}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
