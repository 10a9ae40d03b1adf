"""Add a baseline to a run of grpo_pointer_icd.py: a classifier on the same embeddings, with no frozen model.

    python -m tools.icd_classifier runs/NAME

A pointer can win by guessing the label and showing only that. This says how much of its gain needs no frozen model.
It is a logistic regression on all training labels, whose penalty is chosen on validation. Its score goes into the
run's results.json, as `classifier`.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import transformers
import tyro
from torch import Tensor

import grpo_pointer_icd as script
from common import files, icd_tasks, results, run_folder, tables

MAX_LABELS = 1000


def fit(inputs: Tensor, targets: Tensor, labels: int, penalty: float) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs.shape[1], labels)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(layer(inputs), targets) + penalty * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return layer


def score(index: script.Index, data: icd_tasks.Data) -> float:
    labels = sorted({row.answer for row in data.train})
    if data.metric != "exact" or len(labels) > MAX_LABELS:
        raise ValueError(f"a classifier needs exact match, and at most {MAX_LABELS} different answers")
    train, val, test = index.queries.cpu().split([len(data.train), len(data.val), len(data.test)])
    targets = torch.tensor([labels.index(row.answer) for row in data.train])

    def accuracies(layer: torch.nn.Linear, inputs: Tensor, rows: list[icd_tasks.Example]) -> list[float]:
        guesses = zip(layer(inputs).argmax(dim=1), rows, strict=True)
        return [icd_tasks.accuracy("exact", labels[guess], row.answers) for guess, row in guesses]

    layers = [fit(train, targets, len(labels), penalty) for penalty in (3e-5, 3e-4, 3e-6)]
    best = max(layers, key=lambda layer: sum(accuracies(layer, val, data.val)))
    return fmean(accuracies(best, test, data.test))


def main(run: Path, /) -> dict:
    """
    Args:
        run: the folder of a run that has scored its reported split
    """
    transformers.logging.disable_progress_bar()
    try:
        if not (run / "results.json").exists() or "frozen_model" not in run_folder.read_config(run).get("args", {}):
            raise ValueError(f"{run} is not a finished run of grpo_pointer_icd.py")
        args = replace(script.parse_args([f"--run-dir={run}"]), device=None)
        with ExitStack() as cleanup:
            config, data = run_folder.claim(run, run_folder.read_config(run)["args"], cleanup), script.load_data(args)
            run_folder.check_inputs(run, config, script.fingerprint(args, data), [row.answers for row in data.test])
            saved = tables.read_object(run / "results.json")
            value = saved["scores"]["classifier"] = score(script.build_index(args, data), data)
            saved["details"]["classifier"] = {name: value for name in saved["details"]["nearest"] if name != "too_long"}
            files.write_json(run / "results.json", saved)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    return results.print_table(run, script.PRINTED)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
