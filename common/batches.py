"""The order of training examples, which follows from a seed and the step alone, so that a run can resume."""

import itertools
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Example = TypeVar("Example")


def draw(examples: Sequence[Example], step: int, size: int, seed: str) -> list[Example]:
    """The examples of a step, counted from 1. Each epoch has its own order."""
    drawn, count = [], len(examples)
    for epoch, places in itertools.groupby(range((step - 1) * size, step * size), lambda place: place // count):
        order = np.random.default_rng(random.Random(f"{seed} {epoch}").getrandbits(63)).permutation(count)
        drawn += [examples[order[place % count]] for place in places]
    return drawn
