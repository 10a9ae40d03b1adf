"""Each script on a GPU, against the same run on a CPU. The other tests keep to the CPU, where runs repeat exactly."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from run_helpers import metrics

import grpo_multiturn_sql
import grpo_pointer_icd
from common import tables

SCRIPTS = sorted(file.stem for file in Path(__file__).parents[1].glob("*.py"))
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Parrot(grpo_pointer_icd.Frozen):
    """It runs its random model, which is never right, and then repeats the first demonstration's answer."""

    def answer(self, prompts):
        super().answer(prompts)
        return [rows[0].answers[0] for rows in prompts]


@pytest.fixture(params=SCRIPTS)
def job(request, small, monkeypatch):
    """A script and its arguments, with a reward that differs between the outputs of a random model."""
    script, (model, flags) = importlib.import_module(request.param), small[request.param]
    monkeypatch.setattr(grpo_multiturn_sql, "env_step", lambda args, db, text, turn: script.Outcome(answer=text))
    monkeypatch.setattr(grpo_multiturn_sql, "compute_reward", lambda args, task, answer: float(len(answer)))
    monkeypatch.setattr(grpo_pointer_icd, "Frozen", Parrot)
    Path("toy.py").write_text("def compute_reward(task, query):\n    return len(query) / 100, {}\n")
    flags += ["--reward-file=toy.py"] if request.param == "ppo_text2sql" else []
    flags += ["--dropout=0"] if request.param == "grpo_rec" else []
    args = script.parse_args([*flags, "--sft-steps=2", "--sft-batch-size=2", "--total-steps=2", "--kl-coef=0.1"])
    return script, replace(args, model=model, precision="fp32", run_dir="cpu")


def assert_same_metrics(args, expected):
    for row, wanted in zip(metrics(args), metrics(expected), strict=True):
        assert row == pytest.approx(wanted, rel=0.02, abs=1e-3)


def test_a_gpu_trains_and_scores_as_a_cpu_does(job):
    script, on_cpu = job
    on_gpu = replace(on_cpu, device="cuda", run_dir="gpu")
    assert script.main(on_gpu)["scores"] == pytest.approx(script.main(on_cpu)["scores"], abs=1e-3)
    assert metrics(on_gpu)[-1]["losses/grad_norm"] > 0
    assert_same_metrics(on_gpu, on_cpu)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_moves_between_devices(job, first, second):
    script, args = job
    args = replace(args, eval_every=1, report=False)
    moved = replace(args, run_dir="moved")
    script.main(args)
    script.main(replace(moved, device=first, total_steps=1))
    script.main(replace(moved, device=second))
    assert_same_metrics(moved, args)


def test_by_default_it_takes_the_gpu_and_the_sampler_stays_near_the_trainer(job):
    script, args = job
    args = replace(args, device=None, precision="auto")
    script.main(args)
    assert tables.read_object(Path(args.run_dir, "config.json"))["hardware"]["device"].startswith("cuda")
    assert max(row.get("losses/sampler_gap", 0) for row in metrics(args)) < 0.2
