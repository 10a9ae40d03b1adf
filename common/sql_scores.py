"""Score queries and finished episodes, and say in words how they went."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from common import results, sql
from common.sql_episodes import Episode, Outcome
from common.sql_tasks import Task


def describe(episodes: list[Episode]) -> dict[str, float]:
    tokens = sum(len(episode.actions) for episode in episodes)
    return {
        "turns": fmean(len(episode.outcomes) for episode in episodes),
        "tool_errors": fmean(sum(bool(outcome.error) for outcome in episode.outcomes) for episode in episodes),
        "no_answer": fmean(episode.answer is None for episode in episodes),
        "cut": fmean(episode.cut for episode in episodes),
        "length": tokens / len(episodes),
        "entropy": sum(episode.entropy for episode in episodes) / max(1, tokens),
    }


def explain_ties(metrics: dict[str, float]) -> str:
    """The likely cause of a step in which every group was tied."""
    if metrics["charts/cut"] > 0.5:
        return "most episodes meet a token limit: raise --max-turn-tokens or --max-episode-tokens"
    if metrics["charts/no_answer"] > 0.5:
        return "most episodes give no <answer>: raise --sft-steps"
    if metrics["charts/accuracy"] > 0.9:
        return "nearly every answer is right: the questions are too easy"
    if metrics["charts/accuracy"] < 0.1:
        return "hardly any answer is right: raise --sft-steps or --group-size, or take a larger --model"
    return "a question's episodes are too alike: raise --temperature, or check that the reward tells them apart"


def judge_query(twins: int, timeout: float, task: Task, query: str) -> dict:
    """`score` follows the task's rule, and `guarded` adds the twins."""
    match = partial(sql.match, task.db, task.gold, query, rule=task.rule, timeout=timeout)
    right = match()
    return {"score": right, "guarded": right and match(twins=twins), "rows": sql.fingerprint(task.db, query, timeout)}


def vote(samples: list[dict]) -> dict:
    """The first sample with the rows that most gave. A query that failed has no vote, and the earlier wins a tie."""
    votes = Counter(sample["rows"] for sample in samples if sample["rows"])
    return max(samples, key=lambda sample: votes[sample["rows"]])


def make_record(task: Task, prompt: object, samples: list[dict], measures: Sequence[str]) -> dict:
    """One question's line of predictions.jsonl, with the means of those measures over its samples."""
    scores = {name: fmean(sample[name] for sample in samples) for name in measures}
    scores[f"pass@{len(samples)}"] = float(scores["score"] > 0)
    if len(samples) > 1:
        scores["vote"] = float(vote(samples)["score"])
    about = {"question": task.question, "db_id": task.db.stem, "difficulty": task.difficulty}
    return about | {"input": prompt, "output": samples, "reference": task.gold, "scores": scores}


def judge(group: list[Episode], twins: int, timeout: float) -> dict:
    """The record of one question's episodes."""
    task, played = group[0].task, []
    for episode in group:
        verdicts = judge_query(twins, timeout, task, episode.answer or "")
        first = episode.outcomes[0] if episode.outcomes else Outcome()
        tried = sql.match(task.db, task.gold, first.query or "", rule=task.rule, timeout=timeout)
        verdicts["first_query"] = verdicts["score"] if first.answer else tried
        played.append({"messages": episode.messages[2:], "answer": episode.answer, "cut": episode.cut} | verdicts)
    return make_record(task, group[0].messages[:2], played, ["score", "guarded", "first_query"])


def summarise(groups: list[list[Episode]], records: list[dict]) -> dict:
    too_long = sum(not group[0].outcomes for group in groups)
    return results.summarise(records, **describe([episode for group in groups for episode in group]), too_long=too_long)


def show(record: dict) -> str:
    """The turns of a question's first episode."""
    return "\n".join(message["content"] for message in record["output"][0]["messages"])
