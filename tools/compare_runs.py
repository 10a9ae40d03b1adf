"""Read run folders of any of the five scripts, and work out what tools/report.py shows of them."""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from common import sql, sql_scores, tables
from common.rewards import paired_gain
from common.run_folder import FORMAT_VERSION
from tools.trained import MARKS

# These change nothing in what a run learns, so runs that differ in them alone are one group's seeds.
INCIDENTAL = {
    "seed",
    "run_dir",
    "cache_dir",
    "track",
    "wandb_project",
    "wandb_entity",
    "log_samples",
    "save",
    "save_every",
    "report",
}
Record = dict[str, Any]


@dataclass
class Run:
    name: str
    script: str
    args: dict[str, Any]
    metrics: list[dict[str, float]]
    results: dict[str, Any]  # empty until the reported split is scored, like the next two
    before: list[Record]
    after: list[Record]
    group: int = 0  # counted from 1
    label: str = ""  # its group's name
    source: str = ""  # a short hash of its script.py

    @property
    def settings(self) -> dict[str, Any]:
        """What decides what it learns, apart from the seed. An edited copy of a script can have the same flags."""
        return {name: value for name, value in self.args.items() if name not in INCIDENTAL} | {"script.py": self.source}


def read_run(folder: Path) -> Run:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} is not a run folder: it has no config.json")
    config = tables.read_object(folder / "config.json")
    if config.get("format_version") not in range(1, FORMAT_VERSION + 1) or "args" not in config:
        raise ValueError(f"{folder} is not a run folder that this release reads")

    def lines(name: str) -> list[Record]:
        """Without a last line that a running or killed script has not finished."""
        text = (folder / name).read_text(encoding="utf-8") if (folder / name).exists() else ""
        return [tables.parse_object(str(folder / name), line) for line in text.split("\n")[:-1] if line.strip()]

    results = tables.read_object(folder / "results.json") if (folder / "results.json").exists() else {}
    start = folder / "scored" / "step_0.json"
    before = tables.read_object(start)["records"] if "gain" in results and start.exists() else []
    script = next((script for flag, script in MARKS.items() if flag in config["args"]), "script")
    run = Run(str(folder), script, config["args"], lines("metrics.jsonl"), results, before, lines("predictions.jsonl"))
    if (folder / "script.py").exists():
        run.source = hashlib.sha256(tables.read_text(folder / "script.py").encode()).hexdigest()[:8]
    return run


def read_runs(folders: list[Path]) -> list[Run]:
    runs, groups = [read_run(folder) for folder in dict.fromkeys(folders)], dict[str, int]()
    for run in runs:
        run.group = groups.setdefault(json.dumps(run.settings, sort_keys=True), len(groups) + 1)
    for script in {run.script for run in runs}:
        own = [run for run in runs if run.script == script]
        for row in differing_settings(own):
            named = [f"{name}={value}" for name, value in row.items() if name not in ("group", "runs")]
            for run in [run for run in own if run.group == row["group"]]:
                run.label = ", ".join(named) if 0 < len(named) <= 3 else f"group {run.group}"
    return runs


def differing_settings(runs: list[Run]) -> list[Record]:
    """A row for each group of one script's runs, with the settings that are not the same in all."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)]
    rows: dict[int, Record] = {}
    for run in runs:
        settings = {name: str(run.settings.get(name)) for name in differing}
        rows.setdefault(run.group, {"group": run.group, "runs": 0} | settings)["runs"] += 1
    return list(rows.values())


def score_row(run: Run) -> Record:
    row = {"run": run.name, "script": run.script, "group": run.group, "seed": run.args.get("seed")}
    if validated := [each["val/score"] for each in run.metrics if "val/score" in each]:
        row["val/score"] = validated[-1]
    row |= {name: run.results[name] for name in ("metric", "n") if name in run.results} | run.results.get("scores", {})
    return row | {f"gain {part}": value for part, value in run.results.get("gain", {}).items()}


def scores(records: list[Record]) -> list[float]:
    return [record["scores"]["score"] for record in records]


def examples(run: Run) -> list:
    """What was asked, apart from the wording of the prompt."""
    return [(each.get("question", each["input"]), each.get("db_id"), each["reference"]) for each in run.after]


def paired_intervals(runs: list[Run]) -> list[Record]:
    """Between runs that were scored on the same examples in the same way. Above 8 runs, only against the first."""
    scored = [run for run in runs if run.after and run.results]
    pairs = itertools.combinations(scored, 2) if len(scored) <= 8 else [(scored[0], run) for run in scored[1:]]
    rows = []
    for first, second in pairs:
        measured = [
            [run.results.get(name) for name in ("metric", "rule", "shots", "judges")] for run in (first, second)
        ]
        if examples(first) == examples(second) and measured[0] == measured[1]:
            gain = paired_gain(scores(first.after), scores(second.after))
            rows.append({"run": second.name, "minus": first.name} | gain)
    return rows


def changed_examples(run: Run) -> dict[str, list[tuple[Record, Record]]]:
    """Each example's record before and after RL where its score moved, the largest move first."""
    pairs = list(zip(run.before, run.after, strict=False))
    moves = [after["scores"]["score"] - before["scores"]["score"] for before, after in pairs]
    order = sorted(range(len(pairs)), key=lambda index: -abs(moves[index]))
    return {"fixed": [pairs[i] for i in order if moves[i] > 0], "broke": [pairs[i] for i in order if moves[i] < 0]}


def stayed_wrong(run: Run) -> list[Record]:
    """The examples that score 0 after RL, and did before it."""
    before = scores(run.before) or [0.0] * len(run.after)
    return [record for record, was in zip(run.after, before, strict=False) if not was and not record["scores"]["score"]]


def accuracy_by(run: Run, field: str) -> list[Record]:
    """For SQL: the score by "db_id", "difficulty" or "join". Empty if the records have no such field."""
    places = defaultdict(list)
    for index, record in enumerate(run.after):
        has_join = re.search(r"(?i)\bjoin\b", re.sub(sql.QUOTED, "", record["reference"]))
        record = record | {"join": "yes" if has_join else "no"}
        if record.get(field):
            places[record[field]].append(index)
    stages = {"sft": run.before, "rl": run.after} if run.before else {"model": run.after}
    rows = []
    for value, indices in sorted(places.items()):
        means = {stage: float(mean(scores([records[i] for i in indices]))) for stage, records in stages.items()}
        rows.append({field: value, "n": len(indices)} | means)
    return rows


def majority_vote(records: list[Record]) -> float:
    """For SQL: the accuracy of the rows that most samples gave."""
    return mean(float(sql_scores.vote(record["output"])["score"]) for record in records)


def failed_on_twins(records: list[Record]) -> list[Record]:
    """For SQL: the answers that match on the database itself, but not on its variants."""
    return [
        {"question": record["question"], "answer": sample["answer"], "gold": record["reference"]}
        for record in records
        for sample in record["output"]
        if sample["score"] and not sample["guarded"]
    ]
