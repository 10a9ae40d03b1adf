"""Run a script over a grid of flags, one run after another, without W&B.

    python -m tools.run_grid ppo_detox.py --grid "bleu-weight 0 0.4" "seed 1 2 3" --flags="--total-steps 50"

Each run gets a folder and a log in --folder. The same command skips the finished runs and resumes the others. A run
that fails is recorded and passed over. A table of all of them is printed at the end, and saved as grid.json.
"""

import hashlib
import itertools
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro
from tqdm import tqdm

MAX_RUNS = 10_000


@dataclass
class Settings:
    script: tyro.conf.Positional[Path]
    """one of the scripts, or your copy of one"""
    grid: list[str]
    """for each flag, its name and its values in one pair of quotes, such as "learning-rate 1e-5 3e-5" """
    flags: str = ""
    """flags for every run"""
    folder: Path = Path("runs/grid")
    """where the runs, their logs and grid.json go"""


def make_points(grid: list[str]) -> list[dict[str, str]]:
    axes: dict[str, list[str]] = {}
    for axis in grid:
        name, *values = shlex.split(axis) or [""]
        name = name.lstrip("-").replace("_", "-")
        if not values or name in axes or name == "run-dir":
            raise ValueError(f"--grid {axis!r} must be a flag and its values, each flag once, and not run-dir")
        axes[name] = list(dict.fromkeys(values))
    points = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if len(points) > MAX_RUNS:
        raise ValueError(f"--grid makes more than {MAX_RUNS:,} runs")
    return [dict(zip(axes, values, strict=True)) for values in points]


def plan(settings: Settings, point: dict[str, str]) -> tuple[Path, list[str]]:
    """A run's folder and command. Other flags give another folder, so no run is taken for one that it is not."""
    flags = shlex.split(settings.flags) + [f"--{name}={value}" for name, value in sorted(point.items())]
    readable = re.sub(r"[^A-Za-z0-9.=]+", "-", " ".join(f"{name}={value}" for name, value in sorted(point.items())))
    digest = hashlib.sha256(json.dumps([settings.script.name, flags]).encode()).hexdigest()[:8]
    run_dir = settings.folder / f"{readable[:120]}-{digest}"
    return run_dir, [sys.executable, str(settings.script), *flags, f"--run-dir={run_dir}"]


def run(run_dir: Path, command: list[str]) -> str | None:
    """Returns the last line of the log if the run fails."""
    run_dir.mkdir(parents=True, exist_ok=True)
    with open(run_dir / "log.txt", "ab") as log:
        code = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
    if code == 0:
        (run_dir / "finished").touch()
        return None
    lines = (run_dir / "log.txt").read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return f"exit status {code}: {' '.join(lines[-1:])[:200]}"


def read_scores(run_dir: Path) -> dict[str, float]:
    """The last validation score, and the reported scores if the run has them."""
    scores: dict[str, float] = {}
    if (run_dir / "metrics.jsonl").exists():
        for line in (run_dir / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
            scores |= {name: value for name, value in json.loads(line).items() if name == "val/score"}
    if (run_dir / "results.json").exists():
        results = json.loads((run_dir / "results.json").read_text(encoding="utf-8"))
        scores |= results["scores"] | {f"gain {name}": value for name, value in results.get("gain", {}).items()}
    return scores


def group_seeds(records: list[dict[str, Any]]) -> list[tuple[dict[str, str], list[dict[str, float]]]]:
    """For a grid with seeds: each choice of the other flags, and the scores of its runs that ended."""
    groups: dict[tuple, list[dict[str, float]]] = {}
    for record in records:
        if "seed" in record["flags"] and not record["error"]:
            groups.setdefault(tuple((record["flags"] | {"seed": "mean"}).items()), []).append(record["scores"])
    return [(dict(flags), seeds) for flags, seeds in groups.items()]


def print_table(records: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record["scores"]))
    rows = [[*records[0]["flags"], *names, "status"]]
    for record in records:
        scores = [f"{record['scores'][name]:.3f}" if name in record["scores"] else "-" for name in names]
        rows.append([*record["flags"].values(), *scores, f"failed; see {record['log']}" if record["error"] else "done"])
    for flags, seeds in group_seeds(records):
        found = {name: [each[name] for each in seeds if name in each] for name in names if "gain " not in name}
        found["gain mean"] = [each["gain mean"] for each in seeds if "gain mean" in each]  # an interval has no mean
        means = [f"{fmean(found[name]):.3f}" if found.get(name) else "-" for name in names]
        rows.append([*flags.values(), *means, f"of {len(seeds)} seeds"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def main(settings: Settings) -> None:
    try:
        if not settings.script.is_file():
            raise ValueError(f"{settings.script}: no such file")
        points = make_points(settings.grid)
        plans = [plan(settings, point) for point in points]
        settings.folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    errors = {}
    todo = [(run_dir, command) for run_dir, command in plans if not (run_dir / "finished").exists()]
    for run_dir, command in tqdm(todo, "runs", initial=len(plans) - len(todo), total=len(plans)):
        if error_line := run(run_dir, command):
            errors[run_dir] = error_line
            tqdm.write(f"{run_dir} failed with {error_line}")

    records = []
    for point, (run_dir, _) in zip(points, plans, strict=True):
        record = {
            "flags": point,
            "run_dir": str(run_dir),
            "log": str(run_dir / "log.txt"),
            "error": errors.get(run_dir),
        }
        records.append(record | {"scores": {} if run_dir in errors else read_scores(run_dir)})
    (settings.folder / "grid.json").write_text(json.dumps(records, indent=2) + "\n", encoding="utf-8")
    print_table(records)
    if errors:
        sys.exit(f"error: {len(errors)} of {len(plans)} runs failed; the same command tries them again")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
