"""Write files whole or not at all, and tell whether files have changed."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write(path: Path, writer: Callable[[Path], object]) -> None:
    """Have `writer` make a file or folder under another name, and swap that in, so that a failure spoils nothing."""
    new = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(new)
    try:
        writer(new)
    except Exception as error:  # each library reports a full disk in its own way
        _remove(new)
        raise OSError(f"cannot write {path}, so check the room on its disk: {error}") from error
    if path.is_dir():
        shutil.rmtree(path)
    os.replace(new, path)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    text = "".join(line + "\n" for line in lines)
    write(path, lambda new: new.write_text(text, encoding="utf-8", errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=2)])


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    write_lines(path, map(json.dumps, rows))


def append_jsonl(path: Path, rows: Iterable[object]) -> None:
    with open(path, "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def digest(paths: Iterable[Path] = (), value: object = None) -> str:
    """A fingerprint of what the files hold, wherever they lie, and of a value that JSON can hold."""
    total = hashlib.sha256(json.dumps(value).encode())
    for path in paths:
        with open(path, "rb") as file:
            while piece := file.read(2**20):
                total.update(piece)
    return total.hexdigest()[:16]


def digest_model(model: str | None) -> str:
    """The same for the weights and the tokenizer in a folder. For a Hub name, it is the commit."""
    from transformers.utils import cached_file  # slow to import, and nothing else here needs it

    if not model:  # a new one, which its flags describe
        return ""
    folder = Path(str(cached_file(model, "config.json"))).parent
    if not Path(model).is_dir():  # on a first run, its other files are yet to be downloaded
        return folder.name
    patterns = "*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.jinja"
    return digest(sorted(file for pattern in patterns for file in folder.glob(pattern)))
