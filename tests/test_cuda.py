"""Each script on a GPU, against the same run on a CPU. The other tests keep to the CPU, where runs repeat exactly."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy_jobs
from run_helpers import metrics

from common import tables

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=toy_jobs.FLAGS)
def job(request, tmp_path, monkeypatch):
    """A script and its arguments. The toy jobs need no download."""
    script = toy_jobs.set_up(request.param, tmp_path, monkeypatch)
    flags = ["--dropout=0"] if request.param == "grpo_rec" else []
    return script, toy_jobs.make_args(script, *flags, "--sft-steps=2", "--total-steps=2", "--run-dir=cpu")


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
