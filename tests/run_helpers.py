"""Reading and interrupting a script's run, for the tests of every script."""

import contextlib
import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file


def read_lines(args, name):
    return [json.loads(line) for line in (Path(args.run_dir) / name).read_text().splitlines()]


def metrics(args):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in read_lines(args, "metrics.jsonl")]


def weights(args, folder="model"):
    tensors = load_file(Path(args.run_dir) / folder / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


class Killed(BaseException):
    pass


def run_with_failing_writes(script, args, monkeypatch):
    """Each attempt gets one file further than the last, and dies with the next half written. Counts the checkpoints."""
    written, swap = set(), os.replace

    def failing_swap(new, path):
        rows = len(metrics(args)) if Path(path).name == "checkpoint.pt" else 0
        if str(path).startswith(args.run_dir) and (path, rows) not in written:
            written.add((path, rows))
            if Path(new).is_file():
                Path(new).write_bytes(b"half")
            raise Killed
        swap(new, path)

    monkeypatch.setattr(os, "replace", failing_swap)
    while not (Path(args.run_dir) / "results.json").exists():
        with contextlib.suppress(Killed):
            script.main(args)
    return sum(path.name == "checkpoint.pt" for path, _ in written)
