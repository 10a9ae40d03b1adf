"""Time the scripts' own RL loops beside TRL's trainers. Nothing else should run meanwhile. See docs/speed.md.

    python -m benchmark.speed --rows grpo multiturn
    python -m benchmark.speed --rows real --model runs/DEMO/sft
    python -m benchmark.speed --rows ppo --ppo-python path/to/old-trl/bin/python

Each side runs in its own process, so that its peak memory is its own, and they take turns a step at a time. All get
the same model, prompts and group size, and make the same number of updates. Except in the row of real work, they write
exactly --new-tokens tokens, and the reward alternates between 0 and 1, so none is skipped for want of an advantage.
"""

import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import grpo_multiturn_sql as script
from benchmark import speed_grpo, speed_ppo, speed_real

ROWS: dict[str, tuple[str, Any]] = {  # the module benchmark.speed_<name> that has the two sides, and the job's maker
    "grpo": ("grpo", speed_grpo.make_job),
    "multiturn": ("grpo", partial(speed_grpo.make_job, turns=3)),
    "long": ("grpo", partial(speed_grpo.make_job, schema_copies=speed_grpo.LONG)),
    "real": ("real", speed_real.make_job),
    "ppo": ("ppo", speed_ppo.make_job),
}
PRECISION = "bf16" if script.choose_hardware(script.Args())[1] == torch.bfloat16 else "fp32"
PEERS = {"bf16": ("bf16:16", "bf16:4", "fp32:4"), "fp32": ("fp32:8", "fp32:4")}


@dataclass
class Settings:
    rows: tuple[Literal["grpo", "multiturn", "long", "real", "ppo"], ...] = ("grpo",)
    """the comparisons to run"""
    ppo_python: str | None = None
    """the Python of an environment with TRL 0.11, which the ppo row needs"""
    model: str | None = None
    """a Hub name or folder; by default each script's own"""
    steps: int = 5
    """timed steps, after one to warm up"""
    new_tokens: int = 48
    """tokens in each completion; in the multiturn row, in its three turns together"""
    fp32: bool = False
    """in the GRPO rows, have both sides compute in fp32 even where the hardware has bf16"""
    peers: tuple[str, ...] = ()
    """TRL settings to try, as weights:micro-batch, by default a few good ones; the ratio is against the fastest"""
    output: Path | None = None
    """a folder in which to write speed_<row>_<precision>.json"""


def race(module: str, pythons: dict[str, str], job: dict[str, Any], steps: int) -> dict[str, dict[str, Any]]:
    """Run each side's steps in turn. Returns its seconds for each timed step, its peak memory and its versions."""
    results: dict[str, dict[str, Any]] = {side: {"seconds": []} for side in pythons}
    pipes, processes = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for number, (side, python) in enumerate(pythons.items()):
            pipes[side], far_end = multiprocessing.Pipe()
            command = [python, "-m", f"benchmark.speed_{module}", str(far_end.fileno())]
            processes.append(subprocess.Popen(command, pass_fds=[far_end.fileno()], cwd=Path(__file__).parents[1]))
            far_end.close()
            pipes[side].send(job | {"side": side, "folder": f"{folder}/{number}"})
            pipes[side].recv()
        for step, side in itertools.product(range(steps + 1), pythons):
            start = time.perf_counter()
            pipes[side].send(True)
            results[side] |= pipes[side].recv()
            if step:
                results[side]["seconds"].append(time.perf_counter() - start)
        for side, process in zip(pythons, processes, strict=True):
            pipes[side].send(False)
            process.wait()
    return results


def compare(sides: dict[str, dict[str, Any]], own_side: str = "cleantune") -> tuple[str, float]:
    """The fastest peer, and the median over steps of its time over ours."""
    peers = [side for side in sides if side.startswith("trl")]
    fastest = min(peers, key=lambda side: statistics.median(sides[side]["seconds"]))
    pairs = zip(sides[own_side]["seconds"], sides[fastest]["seconds"], strict=True)
    return fastest, statistics.median(theirs / ours for ours, theirs in pairs)


def main(settings: Settings) -> None:
    if "ppo" in settings.rows and not settings.ppo_python:
        sys.exit("error: the ppo row needs --ppo-python, the Python of an environment with TRL 0.11 (docs/speed.md)")
    if "real" in settings.rows and not settings.model:
        sys.exit("error: the real row needs --model, the sft/ of a run of the demo")
    precision = "fp32" if settings.fp32 else PRECISION
    peers = settings.peers or PEERS[precision]
    lines = []
    for row in settings.rows:
        module, make_job = ROWS[row]
        job = make_job(settings.model, settings.steps + 2, settings.new_tokens)  # it is stopped as the last begins
        if module != "ppo":
            job["args"]["precision"] = precision
        peer_python = str(settings.ppo_python) if row == "ppo" else sys.executable
        pythons = {"cleantune": sys.executable} | {f"trl {peer}": peer_python for peer in peers}
        try:
            sides = race(module, pythons, job, settings.steps)
        except (EOFError, OSError) as error:
            sys.exit(f"error: a side of the {row} row did not start or ended early: {error!r}")
        fastest, ratio = compare(sides)

        lines.append(f"\n{row}: {ratio:.1f} times as fast as {fastest}, on prompts of {job['prompt_tokens']} tokens")
        for side, result in sides.items():
            seconds, result["ratio"] = statistics.median(result["seconds"]), compare(sides, side)[1]
            lines.append(f"{side:<28}{seconds:>7.1f} s a step{result['ratio']:>6.2f} times{result['peak_gb']:>7.1f} GB")
        if settings.output:
            saved = {"ratio": ratio, "against": fastest, "sides": sides, "new_tokens": settings.new_tokens}
            saved |= {"model": job["args"]["model"], "prompt_tokens": job["prompt_tokens"]}
            settings.output.mkdir(parents=True, exist_ok=True)
            (settings.output / f"speed_{row}_{precision}.json").write_text(json.dumps(saved, indent=2) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
