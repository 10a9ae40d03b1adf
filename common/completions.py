"""What an encoder-decoder wrote for one input, as the token IDs that are trained on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean


@dataclass
class Completion:
    source: list[int]  # the encoder's input
    actions: list[int] = field(default_factory=list)  # the tokens that the model chose, with its end token
    logprobs: list[float] = field(default_factory=list)  # this and the next two are the sampler's, for each action
    values: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut: bool = False  # by the token limit


def split_by_tokens(completions: list[Completion], rows: Iterable[int], budget: int) -> list[list[int]]:
    """Those rows in batches whose padded sources and outputs fit in `budget` tokens. A longer completion goes alone."""
    batches: list[list[int]] = []
    for row in sorted(rows, key=lambda row: (len(completions[row].source), completions[row].source)):
        joined = [*batches[-1], row] if batches else [row]
        width = len(completions[row].source) + max(len(completions[each].actions) for each in joined)
        if not batches or len(joined) * width > budget:
            batches.append([])
        batches[-1].append(row)
    return batches


def describe(completions: list[Completion]) -> dict[str, float]:
    entropies = [entropy for completion in completions for entropy in completion.entropies]
    cut = fmean(completion.cut for completion in completions)
    return {"cut": cut, "length": len(entropies) / len(completions), "entropy": fmean(entropies or [0])}


def explain_ties(metrics: dict[str, float]) -> str:
    """The likely cause of a step in which every group was tied."""
    if metrics["charts/cut"] > 0.5:
        return "most outputs meet the token limit: raise --max-new-tokens or --sft-steps"
    if metrics["charts/entropy"] < 0.1:
        return "the outputs for one input are too alike: raise --temperature"
    return "the outputs differ, but their reward does not: raise --sft-steps, or check the reward"
