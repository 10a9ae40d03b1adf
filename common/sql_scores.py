"""Score finished episodes, and say in words how they went."""

import sys
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from common import rewards, sql, tables
from common.sql_episodes import Episode, Outcome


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


def warn_of_no_signal(history: list[dict[str, float]]) -> None:
    """Name the likely cause, after every third step in a row in which all groups were tied."""
    dead = list(takewhile(lambda row: row.get("charts/no_signal") == 1, reversed(history)))
    if not dead or len(dead) % 3:
        return
    cut, no_answer, right = (fmean(row[f"charts/{name}"] for row in dead) for name in ("cut", "no_answer", "accuracy"))
    if cut > 0.5:
        cause = "most episodes meet a token limit: raise --max-turn-tokens or --max-episode-tokens"
    elif no_answer > 0.5:
        cause = "most episodes give no <answer>: raise --sft-steps"
    elif right > 0.9:
        cause = "nearly every answer is right: the questions are too easy"
    elif right < 0.1:
        cause = "hardly any answer is right: raise --sft-steps or --group-size, or take a larger --model"
    else:
        cause = "a question's episodes are too alike: raise --temperature, or check that the reward tells them apart"
    tqdm.write(f"warning: no signal for {len(dead)} steps, as every group tied. Likely cause: {cause}", sys.stderr)


def judge(group: list[Episode], twins: int, timeout: float) -> dict:
    """One question's record. `score` follows its data set's own rule, and `guarded` adds the twins."""
    task = group[0].task
    match = partial(sql.match, task.db, task.gold, rule=task.rule, timeout=timeout)
    played: list[dict] = []
    for episode in group:
        answer = episode.answer or ""
        first = episode.outcomes[0] if episode.outcomes else Outcome()
        right = match(answer)
        verdicts = {"score": right, "guarded": right and match(answer, twins=twins)}
        verdicts["first_query"] = right if first.answer else match(first.query or "")
        said = {"messages": episode.messages[2:], "answer": episode.answer, "cut": episode.cut}
        played.append(said | verdicts | {"rows": sql.fingerprint(task.db, answer, timeout)})
    scores = {name: fmean(each[name] for each in played) for name in verdicts}
    scores[f"pass@{len(group)}"] = float(scores["score"] > 0)
    about = {"question": task.question, "db_id": task.db.stem, "difficulty": task.difficulty}
    return about | {"input": group[0].messages[:2], "output": played, "reference": task.gold, "scores": scores}


def summarise(groups: list[list[Episode]], records: list[dict], seconds: float) -> dict:
    """What a file in scored/ holds."""
    summary = {name: fmean(record["scores"][name] for record in records) for name in records[0]["scores"]}
    summary |= describe([episode for group in groups for episode in group])
    summary["too_long"] = sum(not group[0].outcomes for group in groups)
    return {"summary": summary, "records": records, "seconds": seconds}


def collect(scored: dict[str, dict], history: list[dict], rule: sql.Rule) -> dict:
    """What results.json holds, from what `summarise` gave for each stage, and the run's metrics."""
    details = {stage: scored[stage]["summary"] for stage in scored}
    by_question = {stage: [record["scores"]["score"] for record in scored[stage]["records"]] for stage in scored}
    results: dict = {"metric": "execution_accuracy", "rule": rule, "n": max(map(len, by_question.values()))}
    results["scores"] = {stage: summary["score"] for stage, summary in details.items()}
    if "rl" in scored:
        results["gain"] = rewards.paired_gain(by_question["sft"], by_question["rl"])
    results["seconds"] = {part: sum(row.get(f"time/{part}", 0) for row in history) for part in ("sft", "rl", "val")}
    results["seconds"]["eval"] = sum(scored[stage]["seconds"] for stage in scored)
    return results | {"details": details}


def show_change(before: list[dict], after: list[dict]) -> str:
    """The question on which RL gained the most, from the records of the two stages."""
    pair = max(zip(before, after, strict=True), key=lambda two: two[1]["scores"]["score"] - two[0]["scores"]["score"])
    lines = ["", f"Where RL gained the most: {pair[0]['question']}"]
    for when, record in zip(("Before", "After"), pair, strict=True):
        lines += ["", f"{when} RL, with a score of {record['scores']['score']:g}:"]
        lines += [message["content"] for message in record["output"][0]["messages"]]
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in "\n".join(lines))


def print_results(run_dir: Path) -> dict:
    results = tables.read_object(run_dir / "results.json")
    first = next(iter(results["details"].values()))
    names = [name for name in first if name.startswith(("score", "guarded", "pass@", "turns"))]
    print(f"\n{results['metric']} on {results['n']} held-out examples, in {run_dir}")
    print(" " * 10 + "".join(f"{name:>13}" for name in names))
    for stage, summary in results["details"].items():
        print(f"{stage:<10}" + "".join(f"{summary[name]:>13.4f}" for name in names))
    if "gain" in results:
        print("gain{mean:>+19.4f}  (95% interval {low:+.4f} to {high:+.4f})".format(**results["gain"]))
    return results
