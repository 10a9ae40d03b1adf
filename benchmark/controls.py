"""Is it RL, or only more training? Each run beside a control that spends RL's time on more supervised steps.

    python -m benchmark.controls                       # every script's demo, with three seeds
    python -m benchmark.controls --runs runs/spider    # the control of a finished run

A control has its run's settings, no RL, and a longer warm start on all the training data, whose learning rate falls
over all its steps. Where the run began from another run's sft/, its control goes on from there too.
Nothing else should run meanwhile, as the extra steps come from measured times. It can resume.
"""

import json
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tqdm import tqdm

from common.files import write_json
from common.rewards import paired_gain
from common.tables import read_object
from tools import run_grid

ROOT = Path(__file__).parents[1]
DEMOS: dict[str, list[str]] = {  # with any flags that a demo needs
    "grpo_multiturn_sql": ["--precision=fp32"],
    "ppo_text2sql": [],
    "ppo_detox": [],
    "grpo_rec": [],
    "grpo_pointer_icd": [],
}


@dataclass
class Settings:
    scripts: tuple[str, ...] = tuple(DEMOS)
    """the demos to run"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """of each demo"""
    runs: tuple[Path, ...] = ()
    """finished runs, in place of the demos; each gets a row"""
    folder: Path = Path("runs/controls")
    """where the demos go; a control goes beside its run"""
    output: Path | None = None
    """a JSON file for every run's scores; it keeps the rows that are not run again"""


def read_lines(file: Path) -> list[dict[str, Any]]:
    with open(file, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def extra_steps(history: list[dict[str, float]]) -> int:
    """The supervised steps that fit in RL's time. The first is not timed, as it can hold work that is done once."""
    supervised = [row["time/sft"] for row in history if "time/sft" in row][1:]
    if not supervised:
        raise ValueError("a control needs a warm start of at least 2 steps, in the run or the one that it began from")
    return round(sum(row.get("time/rl", 0) for row in history) / statistics.mean(supervised))


def as_flags(args: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in args.items() if name != "run_dir"]


def train(script: Path, flags: list[str], run_dir: Path) -> Path:
    if not (run_dir / "finished").exists():
        command = [sys.executable, str(script), *flags, f"--run-dir={run_dir}"]
        if error := run_grid.run(run_dir, command):
            raise ValueError(f"{run_dir} failed with {error}")
    return run_dir


def train_demo(settings: Settings, name: str, seed: int) -> Path:
    return train(ROOT / f"{name}.py", [*DEMOS[name], f"--seed={seed}"], settings.folder / f"{name}-{seed}")


def train_control(run_dir: Path) -> Path:
    """With the script that the run saved, so that a copy's edits apply to its control too."""
    if not (run_dir / "results.json").exists():
        raise ValueError(f"{run_dir} is not a finished run: it has no results.json")
    args = read_object(run_dir / "config.json")["args"]
    history = read_lines(run_dir / "metrics.jsonl")
    if not args["sft_steps"] and (start := Path(args["model"] or "")).name == "sft":
        history += [row for row in read_lines(start.parent / "metrics.jsonl") if "time/sft" in row]
        timed = read_object(start.parent / "config.json")["args"]  # so the steps are like those that were timed
        args |= {name: timed[name] for name in ("sft_batch_size", "sft_lessons") if name in timed}
    if args.get("sft_size") and not args["candidates"]:  # the pointer's time goes to scoring, so it gets RL's groups
        growth = 1 + args["total_steps"] * args["questions_per_step"] / args["sft_size"]
        args |= {name: round(args[name] * growth) for name in ("sft_size", "sft_steps")}
    else:
        args["sft_steps"] += extra_steps(history)
    args |= {name: 0 for name in ("total_steps", "rl_share") if name in args}  # so it is taught RL's questions too
    flags = as_flags(args | {"track": False})
    return train(run_dir / "script.py", flags, run_dir.with_name(f"{run_dir.name}-control"))


def compare(runs: list[Path], controls: list[Path]) -> dict[str, Any]:
    """The scores by seed, and RL's lead with a paired interval over examples, each averaged over the seeds."""

    def scores(folders: list[Path], stage: str) -> list[float]:
        return [read_object(folder / "results.json")["scores"][stage] for folder in folders]

    def sft_steps(folders: list[Path]) -> list[int]:
        return [read_object(folder / "config.json")["args"]["sft_steps"] for folder in folders]

    def by_example(folders: list[Path]) -> list[float]:
        predictions = [read_lines(folder / "predictions.jsonl") for folder in folders]
        return np.mean([[record["scores"]["score"] for record in records] for records in predictions], axis=0).tolist()

    return {
        "scores": {"sft": scores(runs, "sft"), "control": scores(controls, "sft"), "rl": scores(runs, "rl")},
        "sft_steps": {"sft": sft_steps(runs), "control": sft_steps(controls)},
        "rl_minus_control": paired_gain(by_example(controls), by_example(runs)),
    }


def print_table(results: dict[str, dict[str, Any]]) -> None:
    print("| | Warm start | Control | RL | RL minus control, 95% interval |\n| --- | --- | --- | --- | --- |")
    for name, result in results.items():
        cells = [f"{np.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in result["scores"].values()]
        cells.append("{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**result["rl_minus_control"]))
        print(f"| `{name}` | {' | '.join(cells)} |")


def main(settings: Settings) -> None:
    os.environ["PYTHONPATH"] = str(ROOT)  # a saved script finds `common` there
    results = {}
    try:
        if not settings.seeds or not DEMOS.keys() >= set(settings.scripts):
            raise ValueError(f"give at least one of --seeds, and --scripts among {', '.join(DEMOS)}")
        for name in tqdm([str(run_dir) for run_dir in settings.runs] or settings.scripts, "rows"):
            runs = [Path(name)] if settings.runs else [train_demo(settings, name, seed) for seed in settings.seeds]
            results[name] = compare(runs, [train_control(run_dir) for run_dir in runs])
            if settings.output:
                kept = read_object(settings.output) if settings.output.exists() else {}
                write_json(settings.output, kept | results)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print_table(results)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
