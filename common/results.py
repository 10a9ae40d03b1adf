"""Score each stage of a run once, compare the stages, and say how a run went. See docs/runs.md."""

import sys
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean

from torch import Tensor
from tqdm import tqdm

from common import files, rewards, tables

FEW = 50  # held-out examples; with fewer, an accuracy can be off by more than 0.14


def summarise(records: list[dict], **more: float) -> dict:
    """The outcome of an evaluation: its records, and a summary that has the means of their scores."""
    means = {name: fmean(record["scores"][name] for record in records) for name in records[0]["scores"]}
    return {"summary": means | more, "records": records}


def score_stages(
    run_dir: Path, kept_step: int | None, score: Callable[[str], dict], baselines: Sequence[str] = ()
) -> dict[str, dict]:
    """`score(stage)` for the baselines, then for "sft" and "rl", or with no kept step for "model".

    scored/ keeps each outcome, so the same weights meet the reported split once, also when a run is extended.
    """
    names = {stage: stage for stage in baselines}
    names |= {"model": "model"} if kept_step is None else {"sft": "step_0", "rl": f"step_{kept_step}"}
    scored = {}
    for stage, name in names.items():
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():
            print(f"scoring {stage} on the reported split")
            start = time.perf_counter()
            files.write_json(file, score(stage) | {"seconds": time.perf_counter() - start})
        scored[stage] = tables.read_object(file)
    return scored


def write(run_dir: Path, scored: dict[str, dict], history: list[dict], about: dict) -> list[dict]:
    """Write the last stage's records to predictions.jsonl, and then results.json. Returns those records."""
    by_example = {stage: [record["scores"]["score"] for record in scored[stage]["records"]] for stage in scored}
    results: dict = about | {"n": max(map(len, by_example.values()))}
    results["scores"] = {stage: scored[stage]["summary"]["score"] for stage in scored}
    if "rl" in scored:
        results["gain"] = rewards.paired_gain(by_example["sft"], by_example["rl"])
    results["seconds"] = {part: sum(row.get(f"time/{part}", 0) for row in history) for part in ("sft", "rl", "val")}
    results["seconds"]["eval"] = sum(scored[stage]["seconds"] for stage in scored)
    results["details"] = {stage: scored[stage]["summary"] for stage in scored}
    predictions = list(scored.values())[-1]["records"]
    files.write_jsonl(run_dir / "predictions.jsonl", predictions)
    files.write_json(run_dir / "results.json", results)
    return predictions


def with_rewards(episodes: list[dict], reward: Tensor, advantages: Tensor) -> list[dict]:
    """Lines for episodes.jsonl. Both tensors have a value for each episode."""
    rows = zip(episodes, reward.flatten().tolist(), advantages.flatten().tolist(), strict=True)
    return [episode | {"reward": value, "advantage": advantage} for episode, value, advantage in rows]


def warn_of_no_signal(history: list[dict], cause: str) -> None:
    """Name the likely cause, after every third step in a row in which all groups were tied."""
    dead = list(takewhile(lambda row: row.get("charts/no_signal") == 1, reversed(history)))
    if dead and len(dead) % 3 == 0:
        tqdm.write(f"warning: no signal for {len(dead)} steps, as every group tied. Likely cause: {cause}", sys.stderr)


def print_change(scored: dict[str, dict], show: Callable[[dict], str]) -> None:
    """The example on which RL gained the most. `show` gives what the model did, from the example's record."""
    if "rl" not in scored:
        return
    pairs = zip(scored["sft"]["records"], scored["rl"]["records"], strict=True)
    before, after = max(pairs, key=lambda pair: pair[1]["scores"]["score"] - pair[0]["scores"]["score"])
    text = f"\nWhere RL gained the most: {after.get('question') or after['input']}"
    for when, record in ("Before", before), ("After", after):
        text += f"\n\n{when} RL, with a score of {record['scores']['score']:g}:\n{show(record)}"
    print("".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text))


def print_table(run_dir: Path, columns: tuple[str, ...]) -> dict:
    """Print and return results.json, with the measures whose names begin like one of `columns`."""
    results = tables.read_object(run_dir / "results.json")
    names = [name for name in next(iter(results["details"].values())) if name.startswith(columns)]
    print(f"\n{results['metric']} on {results['n']} held-out examples, in {run_dir}")
    print(" " * 10 + "".join(f"{name:>13}" for name in names))
    for stage, summary in results["details"].items():
        print(f"{stage:<10}" + "".join(f"{summary[name]:>13.4f}" for name in names))
    if "gain" in results:
        print("gain{mean:>+19.4f}  (95% interval {low:+.4f} to {high:+.4f})".format(**results["gain"]))
    if results["n"] < FEW:
        print(f"note: {results['n']} examples are too few to compare scores on; hold out at least {FEW}")
    return results
