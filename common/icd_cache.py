"""Keep embeddings and a frozen model's answers on disk, where parallel runs may share them."""

import hashlib
import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import transformers
from tqdm import tqdm

FORMAT_VERSION = 1  # of the cache


def identify(name: str) -> list:
    """What tells a model from any other: its commit on the Hub, or its folder's files."""
    if not Path(name).is_dir():
        return [name, Path(str(transformers.utils.cached_file(name, "config.json"))).parent.name]
    return [
        [str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in sorted(Path(name).iterdir())
    ]


def remember(folder: str, context: list, keys: list[str], compute: Callable[[list[str]], list[bytes]]) -> list[bytes]:
    """Each key's value, after computing those that the cache lacks. The first value stored stays."""
    opening = json.dumps([FORMAT_VERSION, version("transformers"), context])
    hashes = {key: hashlib.sha256((opening + json.dumps(key)).encode()).digest() for key in keys}
    Path(folder).mkdir(parents=True, exist_ok=True)
    look_up, size = "SELECT value FROM cache WHERE key = ?", 32 if context[0] == "embedding" else 256
    try:
        with closing(sqlite3.connect(Path(folder, "cache.sqlite"), timeout=600)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS cache (key BLOB PRIMARY KEY, value BLOB)")
            missing = [key for key in hashes if not db.execute(look_up, [hashes[key]]).fetchone()]
            for start in tqdm(range(0, len(missing), size), f"{context[0]}s", delay=10, leave=False):
                batch = missing[start : start + size]
                rows = [(hashes[key], value) for key, value in zip(batch, compute(batch), strict=True)]
                with db:
                    db.executemany("INSERT OR IGNORE INTO cache VALUES (?, ?)", rows)
            return [db.execute(look_up, [hashes[key]]).fetchone()[0] for key in keys]
    except sqlite3.Error as error:
        raise OSError(f"--cache-dir {folder}: {error}") from error
