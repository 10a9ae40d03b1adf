"""Scored groups of demonstration lists, and their files in Lever-Plus's format. See docs/data.md."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common import files, tables
from common.icd_tasks import Data, Example, gives_away


class Candidate(NamedTuple):
    picks: list[int]  # positions in its group's pool
    source: str  # such as "beam"
    reward: float  # raw
    failed: bool = False  # so that it cannot be trained on
    accuracy: float | None = None  # with all its demonstrations, if the frozen model was asked for an answer
    by_shots: Sequence[float] = ()  # the reward after 1, 2, 3... of them


class Group(NamedTuple):
    question: int  # a number among the training examples, like those of the pool, where -1 stands for none
    pool: list[int]
    candidates: list[Candidate]

    @property
    def rewards(self) -> list[float]:
        return [candidate.reward for candidate in self.candidates]

    @property
    def has_signal(self) -> bool:
        return len(set(self.rewards)) > 1 and max(map(abs, self.rewards)) >= 0.1  # log-probabilities are below 0


def write(path: Path, train: list[Example], groups: list[Group]) -> None:
    stored = {}
    for group in groups:
        ids, entries = [train[number].id if number >= 0 else None for number in group.pool], []
        for picks, source, reward, failed, accuracy, by_shots in group.candidates:
            entry = {"pointer": picks, "pointer_global": [ids[at] for at in picks], "gen_method": source}
            scores = {} if accuracy is None else {"vqa_correct": int(accuracy > 0), "vqa_acc_score": accuracy}
            entries.append(entry | scores | {"vqa_R_list": by_shots, "vqa_R_total": reward, "eval_failed": failed})
        stored[train[group.question].id] = {"candidate_pool_ids": ids, "pointer_candidates": entries}
    files.write_json(path, stored)


def _check_picks(entry: dict, ids: list[str | None], shots: int) -> list[int]:
    picks = entry["pointer"]
    if len(picks) != shots:
        raise ValueError(f"the pointer {picks} has {len(picks)} picks, but --shots is {shots}")
    if not all(type(at) is int and 0 <= at < len(ids) for at in picks) or len(set(picks)) < len(picks):
        raise ValueError(f"the pointer {picks} needs different positions in a pool of {len(ids)}")
    picked = [str(ids[at]) for at in picks]
    if [str(key) for key in entry.get("pointer_global", picked)] != picked:
        raise ValueError(f"pointer_global is not what the pointer {picks} picks from the pool")
    return picks


def read(path: Path, data: Data, shots: int, hard_weight: float, soft_weight: float) -> list[Group]:
    """A candidate also counts as failed if it uses a held-out row, or one that gives its question away."""
    numbers = dict.fromkeys(data.ids, -1) | {row.id: number for number, row in enumerate(data.train)}

    def read_group(query: str, stored: dict) -> Group:
        ids = [None if key is None else str(key) for key in stored["candidate_pool_ids"]]
        if unknown := {query, *ids} - numbers.keys() - {None}:
            raise ValueError(f"the id {min(map(str, unknown))} is not in the training file")
        question, pool = numbers[query], [-1 if key is None else numbers[key] for key in ids]
        pool = [-1 if n < 0 or gives_away(data.train[question], data.train[n]) else n for n in pool]
        group = Group(question, pool, [])
        for entry in stored["pointer_candidates"]:
            picks, source = _check_picks(entry, ids, shots), str(entry.get("gen_method"))
            if entry.get("eval_failed") or question < 0 or any(pool[at] < 0 and ids[at] is not None for at in picks):
                group.candidates.append(Candidate(picks, source, 0.0, failed=True))
                continue
            if (reward := entry.get("vqa_R_total")) is None:
                reward = hard_weight * entry["vqa_correct"] + soft_weight * entry["vqa_acc_score"]
            if not math.isfinite(reward):
                raise ValueError("a reward is NaN or infinity")
            group.candidates.append(Candidate(picks, source, float(reward)))
        return group

    groups = []
    for query, stored in tables.read_object(path).items():
        try:
            groups += [] if query == "_meta" else [read_group(query, stored)]
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}, query {query}: {problem}") from None
    return groups


def as_episodes(train: list[Example], groups: list[Group]) -> list[dict]:
    """Lines for episodes.jsonl, with the IDs of each candidate's demonstrations."""
    episodes = []
    for question, pool, candidates in groups:
        about = {"id": train[question].id, "input": train[question].question}
        for each in candidates:
            shown = [train[pool[at]].id for at in each.picks if pool[at] >= 0]
            episodes.append(about | {"output": shown, "source": each.source, "reward": each.reward})
    return episodes


def explain_ties(metrics: dict[str, float]) -> str:
    """The likely cause of a step in which no group had signal."""
    if metrics["charts/too_long"]:
        return "prompts are too long: raise --max-prompt-tokens, or lower --shots"
    if 0 <= metrics["charts/reward"] < 0.1:
        return "the frozen model is hardly ever right: try --reward-type logprob, an --instruction or a larger one"
    return "the demonstrations make no difference to the frozen model: raise --group or --temperature"
