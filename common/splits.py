"""Find the file of a split, and keep the splits apart. See docs/data.md."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from common import tables

Example = TypeVar("Example")
NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3", ".sql")


def find_file(paths: Iterable[Path], names: Sequence[str]) -> Path | None:
    """The file with the first of these names, also as the Hub numbers them. One that cannot be read is an error."""
    files = sorted(path for path in paths if path.is_file() and path.suffix.lower() not in DATABASE_SUFFIXES)
    named = [file for name in names for file in files if re.match(rf"{name}(-\d+-of-\d+)?\.", file.name.lower())]
    readable = [file for file in named if tables.kind_of(file) in tables.FORMATS]
    if named and not readable:
        raise ValueError(f"{named[0]}: cannot be read; save it as one of {', '.join(tables.FORMATS)}, or move it away")
    if readable and re.search(r"-of-(?!0*1\.)\d+\.", readable[0].name):
        raise ValueError(f"{readable[0]}: is one part of several; join them into one file")
    return readable[0] if readable else None


def remove_held_out(
    rows: list[Example], held: list[Example], key: Callable[[Example], Hashable], name: str
) -> list[Example]:
    """The rows of the `name` split, without those whose input is also among `held`."""
    inputs = set(map(key, held))
    kept = [row for row in rows if key(row) not in inputs]
    other = "reported" if name == "validation" else "reported or validation"
    if rows and not kept:
        raise ValueError(f"every {name} example is also a {other} one; name files that differ, or only --data")
    if len(kept) < len(rows):
        print(f"{name} examples left out, as they are also {other} ones: {len(rows) - len(kept)}")
    return kept
