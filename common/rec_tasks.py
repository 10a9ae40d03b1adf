"""Read and split (history, next item) rows in MiniOneRec's layout, and measure rankings of items. See docs/data.md."""

import itertools
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import files, splits, tables

SAMPLE = Path(__file__).parent / "samples" / "rec"
FILLER = "<id_end>"  # brings a short ID to the length of the others


class Row(NamedTuple):
    history: list[str]  # items, oldest first
    target: str
    columns: dict[str, str]  # as the file has them, for a user's reward


class Catalogue:
    """The items, and their distinct semantic IDs. A candidate is a number: an index into `sids`."""

    def __init__(self, index: dict[str, list[str]], details: dict[str, dict], train: list[Row]) -> None:
        counts, depth = Counter(row.target for row in train), max(map(len, index.values()))
        filled = {item: (*sid, *[FILLER] * (depth - len(sid))) for item, sid in index.items()}
        self.sids = sorted(set(filled.values()))
        numbers = {sid: number for number, sid in enumerate(self.sids)}
        self.number = {item: numbers[sid] for item, sid in filled.items()}
        self.popular = sorted(index, key=lambda item: -counts[item])
        self.items: list[list[str]] = [[] for _ in self.sids]  # those that share each ID, the more popular first
        for item in self.popular:
            self.items[self.number[item]].append(item)
        self.id_text = {item: "".join(sid) for item, sid in index.items()}
        self.title = {item: str(details.get(item, {}).get("title") or "") for item in index}
        self.brand = {item: str(details.get(item, {}).get("brand") or "") for item in index}
        texts = {item: f"{self.title[item]} {details.get(item, {}).get('description') or ''}" for item in index}
        self.text = {item: text.strip() for item, text in texts.items() if text.strip()}  # of those that have any

    def find_hits(self, rows: list[Row], candidates: Tensor) -> Tensor:
        """Which of [rows, size] candidates have the ID of their row's target."""
        return candidates == torch.tensor([self.number[row.target] for row in rows])[:, None]

    def pair_up(self, rows: list[Row], candidates: Tensor) -> list[tuple[Row, str]]:
        """Each of [rows, size] candidates as its row and its item: of a shared ID, the target or the most popular."""
        pairs = [(row, self.items[n]) for row, group in zip(rows, candidates.tolist(), strict=True) for n in group]
        return [(row, row.target if row.target in items else items[0]) for row, items in pairs]


class Data(NamedTuple):
    catalogue: Catalogue
    train: list[Row]
    val: list[Row]
    test: list[Row]


def read_index(path: Path) -> tuple[dict[str, list[str]], dict[str, dict]]:
    """Each item's ID, and its details if there is a file of them."""
    index, item_file = tables.read_object(path), path.with_name(path.name[: -len("index.json")] + "item.json")
    for item, sid in index.items():
        if not (isinstance(sid, list) and 0 < len(sid) <= 16 and all(re.fullmatch(r"<\w+>", str(t)) for t in sid)):
            raise ValueError(f"{path}: item {item} needs a list of 1 to 16 tokens, such as <a_12>")
    if len(set(map(tuple, index.values()))) < 2:
        raise ValueError(f"{path}: needs at least two different IDs")
    details = tables.read_object(item_file) if item_file.exists() else {}
    if not all(isinstance(value, dict) for value in details.values()):
        raise ValueError(f"{item_file}: each item needs an object, with its title")
    return index, details


def write_catalogue(path: Path, catalogue: Catalogue) -> None:
    """What it takes to use a trained model: each item's ID and title, the more popular first."""
    items = {item: {"id": catalogue.id_text[item], "title": catalogue.title[item]} for item in catalogue.popular}
    files.write_json(path, items)


def read_catalogue(path: Path) -> Catalogue:
    items = tables.read_object(path)
    return Catalogue({item: re.findall(r"<\w+>", about["id"]) for item, about in items.items()}, items, [])


def read_history(cell: str) -> list[str]:
    return [item.strip(" '\"") for item in cell.strip(" []").split(",")]


def read_rows(path: Path, index: dict[str, list[str]]) -> list[Row]:
    wanted, rows = {"history_item_id", "item_id"}, []
    for where, columns in tables.read_table(path, wanted.issubset, "`history_item_id` and `item_id`"):
        history = read_history(columns.get("history_item_id", ""))
        target = columns.get("item_id", "").strip()
        target = target if target in index else target.removesuffix(".0")  # as pandas writes a whole number
        for item in *history, target:
            if item not in index:
                problem = f"item {item!r} is not in the index" if item else "an item is missing"
                raise ValueError(f"{where}: {problem}")
        if columns.get("item_sid", "").strip() not in ("", "".join(index[target])):
            raise ValueError(f"{where}: item_sid is not the ID that the index gives item {target}")
        rows.append(Row(history, target, columns))
    if not rows:
        raise ValueError(f"{path}: no rows below the header")
    return rows


def read_embeddings(path: Path) -> dict[str, Tensor]:
    """Each item's unit vector, from a .npy file whose row n is item n. A row of zeros stands for none."""
    with open(path, "rb") as file:
        try:
            table = torch.from_numpy(np.lib.format.read_array(file).astype(np.float32))
        except ValueError as error:
            raise ValueError(f"--embeddings {path} is not a .npy file of numbers: {error}") from None
    if table.ndim != 2 or not table.isfinite().all():
        raise ValueError(f"--embeddings {path} must be finite, with a row for each item")
    return {str(item): row for item, row in enumerate(torch.nn.functional.normalize(table)) if row.any()}


def _same_event(*files: list[Row]) -> Callable[[Row], tuple]:
    """A key for a row. Two users may have one history and one target, so it has the user if all the files do."""
    has_users = all("user_id" in rows[0].columns for rows in files if rows)
    return lambda row: (*row.history, row.target, row.columns.get("user_id", "").strip() if has_users else "")


def load_splits(
    path: Path, category: str | None, eval_data: str | None, val_data: str | None, max_history: int, seed: int
) -> Data:
    """A split with no file is a tenth of the training histories, as far as the model reads them."""
    folder = path.parent.parent if path.is_file() else path

    def find(part: str, name: str) -> Path | None:
        present = sorted(file for each in splits.NAMES.get(part, [part]) for file in folder.glob(f"{each}/[!.~]*"))
        found = [file for file in present if re.fullmatch(name, file.name, re.IGNORECASE)]
        others = [file for file in present if re.fullmatch(stem + r"\.\w+", file.name, re.IGNORECASE)]
        if part != "index" and not found and (unread := others or list(folder.glob(f"{part}*.*"))):
            raise ValueError(f"{unread[0]}: cannot be used; a split is a CSV, TSV, Parquet or .xlsx file in its folder")
        if len(found) > 1:
            raise ValueError(f"{folder / part} holds {', '.join(file.name for file in found)}; choose with --category")
        return found[0] if found else None

    stem = re.escape(category) + r"(_\d.*)?" if category else ".*"
    table = stem + r"\.((csv|tsv)(\.gz)?|parquet|xlsx)"
    index_file = find("index", stem + r"\.index\.json")
    train_file = path if path.is_file() else find("train", table)
    if not index_file or not train_file:
        name = category or "NAME"
        raise ValueError(f"{folder} needs index/{name}.index.json and train/{name}.csv; see tools/prepare_rec.py")
    index, details = read_index(index_file)
    train = read_rows(train_file, index)

    def seen_as(row: Row) -> tuple:
        return tuple(token for item in row.history[-max_history:] for token in index[item])

    held: list[list[Row]] = []
    rng = random.Random(seed)
    for given, part in (eval_data, "test"), (val_data, "val"):
        if file := given or find(part, table):
            rows = read_rows(Path(file), index)
            train = splits.remove_held_out(train, rows, _same_event(train, rows), "training")
            reported = held[0] if held else []
            held.append(splits.remove_held_out(rows, reported, _same_event(rows, reported), "validation"))
            continue
        histories = sorted(set(map(seen_as, train)))
        chosen = set(rng.sample(histories, math.ceil(len(histories) / 10)))
        held.append([row for row in train if seen_as(row) in chosen])
        train = [row for row in train if seen_as(row) not in chosen]
    if not train:
        raise ValueError(f"{train_file}: too few histories to hold some out; pass --eval-data and --val-data")
    test, val = held
    return Data(Catalogue(index, details, train), train, val, test)


def share_out(train: list[Row], rl_share: float) -> tuple[list[Row], list[Row]]:
    """The warm start's rows, and RL's: the last of the file. With no share, or one row, both get all."""
    if not rl_share or len(train) < 2:
        return train, train
    newest = min(max(1, round(rl_share * len(train))), len(train) - 1)
    return train[:-newest], train[-newest:]


def fingerprint(data: Data) -> str:
    """It changes when an item's ID or text, a row or its split does."""
    events = [[(row.history, row.target) for row in rows] for rows in (data.train, data.val, data.test)]
    return files.digest(value=[data.catalogue.id_text, data.catalogue.text, data.catalogue.brand, events])


def measure(catalogue: Catalogue, rows: list[Row], rankings: Iterable[list[str]], ks: list[int]) -> dict:
    """A summary, and a record of each row, from its ranked items. Ranks count from 1, and are None for a miss."""

    def rank(ranking: list[str], target: str) -> int | None:
        return ranking.index(target) + 1 if target in ranking else None

    def ndcg(rank: int | None, k: int) -> float:
        return 1 / math.log2(rank + 1) if rank and rank <= k else 0.0

    records: list[dict] = []
    for row, items in zip(rows, rankings, strict=True):
        sids, target = list(dict.fromkeys(map(catalogue.id_text.__getitem__, items))), catalogue.id_text[row.target]
        scores = {
            "score": ndcg(rank(sids, target), 10),
            "rank": rank(sids, target),
            "item_rank": rank(items, row.target),
        }
        records.append({"input": row.history, "output": items, "reference": row.target, "scores": scores})
    summary = {"score": fmean(record["scores"]["score"] for record in records)}
    for prefix, k in itertools.product(["", "item_"], sorted({10, *ks})):
        gains = [ndcg(record["scores"][prefix + "rank"], k) for record in records]
        summary |= {f"{prefix}hr@{k}": fmean(gain > 0 for gain in gains), f"{prefix}ndcg@{k}": fmean(gains)}
    return {"summary": summary, "records": records}


def rank_by_counts(catalogue: Catalogue, train: list[Row], rows: list[Row], depth: int) -> list[list[str]]:
    """The Markov baseline: `depth` IDs by how often they followed the last item in `train`, and then by popularity."""
    followers: dict[str, Counter] = defaultdict(Counter)
    for row in train:
        followers[row.history[-1]][row.target] += 1
    place, rankings = {item: index for index, item in enumerate(catalogue.popular)}, {}
    for last in {row.history[-1] for row in rows}:
        items, sids = {}, set[int]()
        for item in itertools.chain(sorted(followers[last], key=lambda i: (-followers[last][i], place[i])), place):
            if len(sids) == depth:
                break
            items[item] = True
            sids.add(catalogue.number[item])
        rankings[last] = list(items)
    return [rankings[row.history[-1]] for row in rows]
