"""Time the main script's step without each part of its fast path, and at other sizes. See docs/speed.md.

    python -m benchmark.speed_study

The step is that of `benchmark.speed`'s GRPO row. Each case runs alone in a new process. The unchanged step runs first
and last, so the two show how much the machine drifted.
"""

import json
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from benchmark import speed, speed_grpo, speed_plain


@dataclass
class Case:
    without: str | None = None  # a name in speed_plain.py
    args: dict[str, Any] = field(default_factory=dict)
    schema_copies: int = 1


CASES = {
    "as it is": Case(),
    **{f"without {part}": Case(without=part) for part in speed_plain.PARTS},
    "groups of 4": Case(args={"group_size": 4}),
    "groups of 32": Case(args={"group_size": 32}),
    "long prompts": Case(schema_copies=speed_grpo.LONG),
    "as it is, again": Case(),
}


@dataclass
class Settings:
    cases: tuple[str, ...] = tuple(CASES)
    """the cases to run; times are compared with the first"""
    model: str | None = None
    """a Hub name or folder; by default the script's own"""
    steps: int = 3
    """timed steps, after one to warm up"""
    new_tokens: int = 48
    """tokens in each completion"""
    output: Path | None = None
    """a folder in which to write speed_study_<the hardware's precision>.json"""


def run_case(settings: Settings, case: Case) -> dict[str, Any]:
    job = speed_grpo.make_job(settings.model, settings.steps + 2, settings.new_tokens, 1, case.schema_copies)
    job |= {"args": job["args"] | case.args, "without": case.without}
    result = speed.race("plain", {"cleantune": sys.executable}, job, settings.steps)["cleantune"]
    return {"seconds": result["seconds"], "peak_gb": result["peak_gb"], "prompt_tokens": job["prompt_tokens"]}


def main(settings: Settings) -> None:
    if not settings.cases or not CASES.keys() >= set(settings.cases):
        sys.exit(f"error: --cases must be some of {list(CASES)}")
    results = {name: run_case(settings, CASES[name]) for name in settings.cases}
    first = statistics.median(results[settings.cases[0]]["seconds"])
    for name, result in results.items():
        seconds = statistics.median(result["seconds"])
        print(f"{name:<30}{seconds:>7.1f} s a step{seconds / first:>7.2f} times{result['peak_gb']:>7.1f} GB")
    if settings.output:
        settings.output.mkdir(parents=True, exist_ok=True)
        (settings.output / f"speed_study_{speed.PRECISION}.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
