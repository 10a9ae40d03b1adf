"""A linear ranker of all IDs, from counts and item texts. tools/fit_ranker.py fits it. See docs/grpo_rec.md."""

import math
import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from common import tables
from common.rec_tasks import Catalogue, Row

FEATURES = ["follows the last", "occurs with the history", "occurs mostly with the history", "popularity"]
FEATURES += ["recent popularity", "title like the last", "title like the history", "title like any"]
FEATURES += ["brand of the last", "first token of the last", "two tokens of the last", "is the last"]
FEATURES += ["is in the history"]
DECAY = [1.0, 0.5, 0.25]  # for the newest items of a history; older ones are not read
PRIOR_MEETINGS = 5  # added to each ID's own, so that one chance meeting of two rare IDs counts for little
TAUGHT = 12  # IDs that the ranker teaches for one history


class Ranker:
    def __init__(self, catalogue: Catalogue, train: list[Row], weights: Tensor) -> None:
        """`train` is in time order. An ID that several items share has the title and brand of the most popular."""
        self.catalogue, self.weights, self.size = catalogue, weights, len(catalogue.sids)
        self.follows: dict[int, list[int]] = defaultdict(list)
        self.occurs_with: dict[int, list[int]] = defaultdict(list)
        targets = [catalogue.number[row.target] for row in train]
        for row, target in zip(train, targets, strict=True):
            self.follows[catalogue.number[row.history[-1]]].append(target)
            for number in map(catalogue.number.__getitem__, row.history):
                self.occurs_with[number].append(target)
                self.occurs_with[target].append(number)
        self.meetings = PRIOR_MEETINGS + torch.tensor([len(self.occurs_with[number]) for number in range(self.size)])
        self.popularity = torch.stack([self.count(targets), self.count(targets[len(targets) * 9 // 10 :])]).log1p()

        firsts = [items[0] for items in catalogue.items]
        self.titles = _weigh_words([catalogue.title[item] for item in firsts])
        brands = [catalogue.brand[item] or number for number, item in enumerate(firsts)]  # with none, it is its own
        kinds: list[list] = [brands, *([sid[:length] for sid in catalogue.sids] for length in (1, 2, None))]
        self.kinds = torch.tensor([_number(values) for values in kinds])  # [4, IDs]
        self.relations = lru_cache(maxsize=2**25 // self.size)(self._relations)  # at most 400 MB

    def count(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).bincount(minlength=self.size).float()

    def _relations(self, number: int) -> Tensor:
        """[3, IDs]: how often each followed this ID, how often they met, and the cosine of their titles."""
        cosines = self.titles @ self.titles[number].to_dense()
        return torch.stack([self.count(self.follows[number]), self.count(self.occurs_with[number]), cosines])

    def features(self, history: list[int]) -> Tensor:
        """[features, IDs], in the order of FEATURES."""
        newest = history[::-1][: len(DECAY)]
        follows, met, cosines = torch.stack([self.relations(number) for number in newest], dim=1)  # [history, IDs]
        decay = torch.tensor(DECAY[: len(newest)])
        counts = torch.stack([follows[0], decay @ met]).log1p()
        affinity = (decay / self.meetings[newest].sqrt()) @ met / self.meetings.sqrt()  # a popular ID meets every other
        titles = torch.stack([cosines[0], decay @ cosines / decay.sum(), cosines.amax(dim=0)])
        same_as_last = self.kinds == self.kinds[:, newest[0], None]
        in_history = self.count(newest).clamp(max=1)
        return torch.vstack([counts, affinity.sqrt(), self.popularity, titles, same_as_last, in_history])

    def numbers(self, row: Row) -> list[int]:
        return [self.catalogue.number[item] for item in row.history]

    def reward(self, rows: list[Row], candidates: Tensor) -> list[float]:
        logits = torch.stack([self.weights @ self.features(self.numbers(row)) for row in rows])
        return logits.gather(1, candidates).flatten().tolist()

    def rank(self, rows: list[Row], depth: int) -> list[list[str]]:
        """For each row, the items of its best IDs."""
        best = [(self.weights @ self.features(self.numbers(row))).topk(min(depth, self.size)).indices for row in rows]
        return [[item for number in numbers.tolist() for item in self.catalogue.items[number]] for numbers in best]

    def invent(self, rows: list[Row]) -> list[Row]:
        """New rows, too many to memorise: now and then an item is swapped for any other, and the target is drawn.

        The draw is at a temperature of 0.5, which keeps the order of the IDs and spends more draws on the first few.
        """
        invented = []
        for row in rows:
            history = torch.tensor(self.numbers(row))
            others = torch.randint(self.size, history.shape)
            numbers = torch.where(torch.rand(len(history)) < 0.3, others, history).tolist()
            cdf = (self.weights @ self.features(numbers) / 0.5).softmax(dim=0).cumsum(dim=0)
            target = int(torch.searchsorted(cdf, (1 - torch.rand(1)) * cdf[-1]))
            items = [self.catalogue.items[number][0] for number in [*numbers, target]]
            invented.append(Row(items[:-1], items[-1], {}))
        return invented

    def teach(self, rows: list[Row], invented: int) -> tuple[Tensor, Tensor]:
        """Targets and their weights, each [rows, targets]. The first `invented` rows get the ranker's best IDs.

        Their weights fall with the rank, and less steeply than the ranker's odds, so that the tenth is learned too.
        """
        size = min(TAUGHT, self.size)
        targets = torch.tensor([[self.catalogue.number[row.target]] * size for row in rows])
        for place, row in enumerate(rows[:invented]):
            targets[place] = (self.weights @ self.features(self.numbers(row))).topk(size).indices
        weights = 1 / torch.arange(1, size + 1)
        return targets, (weights / weights.sum()).expand(len(rows), -1)


def load(path: str, catalogue: Catalogue, train: list[Row]) -> Ranker:
    """The file has only the weights. The counts come from `train`, so no held-out row can be in them."""
    try:
        named = tables.read_object(Path(path))["weights"]
        weights = torch.tensor([float(named[name]) for name in FEATURES])
    except (KeyError, TypeError):
        raise ValueError(f"--ranker {path} is not a file that tools/fit_ranker.py made") from None
    return Ranker(catalogue, train, weights)


def _number(values: list) -> list[int]:
    """Equal values get equal numbers."""
    numbers: dict = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _weigh_words(texts: list[str]) -> Tensor:
    """A sparse [texts, words] matrix of TF-IDF weights, with rows of length 1."""
    bags = [sorted(set(re.findall(r"\w+", text.lower()))) for text in texts]
    counts = Counter(word for bag in bags for word in bag)
    rows, values = [], []
    for row, bag in enumerate(bags):
        weights = [math.log((1 + len(texts)) / counts[word]) for word in bag]
        rows += [row] * len(bag)
        values += [weight / math.hypot(*weights) for weight in weights]
    places = torch.tensor([rows, _number([word for bag in bags for word in bag])], dtype=torch.long)
    shape = len(texts), max(1, len(counts))
    return torch.sparse_coo_tensor(places, torch.tensor(values), shape, check_invariants=True).coalesce()
