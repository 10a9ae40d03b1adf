"""Turn your own interactions and item texts into the folder that grpo_rec.py reads.

    python -m tools.prepare_rec interactions.csv items.csv shop
    python grpo_rec.py --data shop

The interactions have the columns user, item and time; the items have item, title (or text), and optionally
description. `user_id`, `item_id`, `timestamp` and `date` work too. A time is a number or an ISO 8601 date.
"""

import csv
import math
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
import tyro
from torch import Tensor

import grpo_rec as script
from common import files, tables

COLUMNS = {"user": ["user", "user_id"], "item": ["item", "item_id"], "time": ["time", "timestamp", "date"]}
COLUMNS |= {"title": ["title", "text"]}
HEADER = ["user_id", "history_item_title", "item_title", "history_item_id", "item_id", "history_item_sid", "item_sid"]


@dataclass
class Settings:
    interactions: tyro.conf.Positional[Path]
    """a table of user, item and time"""
    items: tyro.conf.Positional[Path]
    """a table of item and title"""
    output: tyro.conf.Positional[Path]
    """a new folder"""
    levels: int = 3
    """rounds of k-means, each a token of the ID; one more token is added if items still share an ID"""
    codes: int = 0
    """clusters in a round, at most 1024 (0: twice the root of the number of items that the levels give, up to 256)"""
    max_history: int = 10
    """a row holds this many of its user's latest items"""
    held_out: float = 0.1
    """the share of rows for testing, which are the latest, and the share just before them for validation"""
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """embeds each item's title and description"""
    seed: int = 0
    """seeds the k-means"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""
    columns: tuple[str, ...] = ()
    """the columns to read where a file has two for one role, such as: user_id timestamp"""


class Event(NamedTuple):
    time: float
    user: str
    history: list[int]
    target: int


def read_columns(path: Path, roles: list[str], chosen: tuple[str, ...]) -> list[tuple[str, dict[str, str]]]:
    """Each row, with a filled cell under each role's name."""

    def is_header(names: list[str]) -> bool:
        return all(set(COLUMNS[role]) & set(names) for role in roles)

    rows = tables.read_table(path, is_header, ", ".join(f"`{role}`" for role in roles))
    present = {name for _, row in rows for name in row}
    for role in roles:
        names = [name for name in COLUMNS[role] if name in present]
        names = [name for name in names if name in map(str.lower, chosen)] or names or [role]
        if len(names) > 1:
            raise ValueError(f"{path}: which column is the {role}, {' or '.join(names)}? Name it with --columns")
        for where, row in rows:
            row[role] = row.get(names[0], "").strip()
            if not row[role]:
                raise ValueError(f"{where}: the {role} is empty")
    return rows


def read_items(path: Path, chosen: tuple[str, ...]) -> list[dict[str, str]]:
    items: dict[str, dict[str, str]] = {}
    for where, row in read_columns(path, ["item", "title"], chosen):
        item = {"title": row["title"], "description": row.get("description", "").strip(), "original_id": row["item"]}
        if items.setdefault(row["item"], item) != item:
            raise ValueError(f"{where}: item {row['item']!r} is there twice, with different texts")
    if len(items) < 2:
        raise ValueError(f"{path}: needs at least two items")
    return list(items.values())


def read_time(where: str, text: str) -> tuple[str, float]:
    """Its kind and its value. A date with no zone is in UTC."""
    if re.fullmatch(r"-?\d{1,20}(\.\d+)?", text):
        return "number", float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{where}: write the time {text!r} as a plain number, or as 2024-01-31 13:00") from None
    return "date", moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def read_events(settings: Settings, items: list[dict[str, str]]) -> list[Event]:
    """Every interaction but each user's first, with the history before it. A repeated line counts once."""
    numbers = {item["original_id"]: number for number, item in enumerate(items)}
    interactions, kinds = [], set()
    for where, row in read_columns(settings.interactions, ["user", "item", "time"], settings.columns):
        if row["item"] not in numbers:
            raise ValueError(f"{where}: item {row['item']!r} is not in {settings.items}")
        kind, time = read_time(where, row["time"])
        kinds.add(kind)
        if len(kinds) > 1:
            raise ValueError(f"{where}: the times mix numbers and dates; write them all one way")
        interactions.append((time, row["user"], numbers[row["item"]]))
    # The sort is stable, so at one time the file's order holds.
    events, histories = [], defaultdict[str, list[int]](list)
    for time, user, item in sorted(dict.fromkeys(interactions), key=lambda interaction: interaction[0]):
        if histories[user]:
            events.append(Event(time, user, histories[user][-settings.max_history :], item))
        histories[user].append(item)
    return events


def split_by_time(settings: Settings, events: list[Event]) -> dict[str, list[Event]]:
    """Rows with the same time stay on one side."""
    splits = {}
    size = math.ceil(settings.held_out * len(events))
    for name in "test", "valid":
        start = events[-min(size, len(events))].time if events else 0
        splits[name] = [event for event in events if event.time >= start]
        events = [event for event in events if event.time < start]
    if not events:
        raise ValueError(f"{settings.interactions}: too few different times after users' first to make three splits")
    return splits | {"train": events}


def kmeans(points: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each point's cluster, and the centres."""
    distinct = points.unique(dim=0)
    centres = distinct[torch.randperm(len(distinct), generator=generator)[:count]]
    for _ in range(50):
        clusters = torch.cat([torch.cdist(chunk, centres).argmin(dim=1) for chunk in points.split(8192)])
        sizes = clusters.bincount(minlength=len(centres))[:, None]
        before, sums = centres, torch.zeros_like(centres).index_add_(0, clusters, points)
        centres = torch.where(sizes > 0, sums / sizes, centres)
        if torch.equal(before, centres):
            break
    return clusters, centres


def make_ids(settings: Settings, vectors: Tensor) -> list[list[str]]:
    """Residual k-means: each round clusters what the centres of the rounds before left over."""
    count = settings.codes or min(256, math.ceil(2 * len(vectors) ** (1 / settings.levels)))
    generator, levels = torch.Generator().manual_seed(settings.seed), []
    for _ in range(settings.levels):
        clusters, centres = kmeans(vectors, count, generator)
        vectors = vectors - centres[clusters]
        levels.append(clusters.tolist())
    taken, places = Counter[tuple](), []
    for codes in zip(*levels, strict=True):
        places.append(taken[codes])
        taken[codes] += 1
    levels += [places] if any(places) else []
    return [[f"<{chr(97 + level)}_{code}>" for level, code in enumerate(codes)] for codes in zip(*levels, strict=True)]


def write_folder(folder: Path, items: list[dict], ids: list[list[str]], vectors: Tensor, splits: dict) -> None:
    titles, sids = [" ".join(item["title"].split()) for item in items], ["".join(tokens) for tokens in ids]
    files.write_json(folder / "index" / "data.index.json", dict(enumerate(ids)))
    files.write_json(folder / "index" / "data.item.json", dict(enumerate(items)))
    np.save(folder / "index" / "data.embeddings.npy", vectors.numpy())
    files.write_lines(
        folder / "info" / "data.txt", (f"{sids[n]}\t{tables.as_text(titles[n])}\t{n}" for n in range(len(ids)))
    )
    for name, events in splits.items():
        (folder / name).mkdir(exist_ok=True)
        with open(folder / name / "data.csv", "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(HEADER)
            for _, user, history, target in events:
                shown = [[titles[item][:500] for item in history], tables.as_text(titles[target])]
                writer.writerow(
                    [tables.as_text(user), *shown, history, target, [sids[n] for n in history], sids[target]]
                )


def main(settings: Settings) -> None:
    transformers.logging.disable_progress_bar()
    try:
        if settings.output.exists():
            raise ValueError(f"{settings.output} exists; choose a new folder")
        if not (1 <= settings.levels <= 8 and 0 <= settings.codes <= 1024 and 1 <= settings.max_history <= 200):
            raise ValueError("--levels must be 1 to 8, --codes 0 to 1024, and --max-history 1 to 200")
        if not 0 < settings.held_out < 0.5:
            raise ValueError("--held-out must lie between 0 and 0.5")
        device, _ = script.choose_hardware(script.Args(device=settings.device))
        items = read_items(settings.items, settings.columns)
        splits = split_by_time(settings, read_events(settings, items))
        texts = [f"{item['title']} {item['description']}".strip() for item in items]
        vectors = script.embed(settings.embedding_model, texts, device)
        ids = make_ids(settings, vectors)
        files.write(settings.output, lambda new: write_folder(new, items, ids, vectors, splits))
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    sizes = ", ".join(f"{len(splits[name])} {name}" for name in ("train", "valid", "test"))
    print(f"{settings.output}: {len(items)} items with IDs of {len(ids[0])} tokens; rows: {sizes}")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
