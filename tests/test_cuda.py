"""Each script on a GPU, against the same run on a CPU. The other tests keep to the CPU, where runs repeat exactly."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import families
import pytest
import torch
import toy_jobs
from run_helpers import metrics, weights

import grpo_multiturn_sql as main_job
from common import tables
from common.sql_tasks import Task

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


@pytest.mark.parametrize("family", families.TEMPLATES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.25)])
def test_a_gpu_s_attention_over_packed_rows_gives_the_model_s_own_logprobs(
    family, precision, tolerance, tmp_path, monkeypatch
):
    def env_step(args, db, text, turn):
        return main_job.Outcome("rows" if turn < 3 - len(text) % 2 else None)

    monkeypatch.setattr(main_job, "env_step", env_step)
    args = main_job.Args(model=families.save(family, tmp_path), system_prompt="Be brief.", template_tools=False)
    args = replace(args, device="cuda", precision=precision, max_turn_tokens=6)
    chat, (policy, optimizer) = main_job.load_chat(args), main_job.load_policy(args, args.model, {})
    episodes = [main_job.start_episode(args, chat, Task(text, None, "")) for text in ["A?"] * 3 + ["Bb b?"] * 3]
    torch.manual_seed(0)
    main_job.rollout(args, main_job.load_sampler(args, args.model), chat, episodes, 1.0)
    trained = main_job.action_logprobs(args, policy, episodes, 1.0)
    trained.sum().backward()
    assert 0 < main_job.optimizer_step(args, optimizer, learning_rate=0.0) < float("inf")

    plain = main_job.load_model(args.model, torch.device("cpu"), torch.float32)
    for episode, row in zip(episodes, trained, strict=True):
        logprobs = plain(torch.tensor([episode.ids])).logits[0].log_softmax(dim=1)
        expected = [logprobs[at - 1, episode.ids[at]].item() for at in episode.actions]
        assert episode.logprobs == pytest.approx(expected, abs=tolerance)
        assert row[: len(expected)].tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("flags", ["--precision=fp32", "--precision=fp32 --lora-rank=2", "--precision=bf16"])
def test_sharded_over_nccl_it_trains_and_resumes_as_the_script_does(flags, tmp_path, monkeypatch):
    script = toy_jobs.set_up("grpo_multiturn_sql", tmp_path, monkeypatch)
    source = Path(script.__file__)
    toy = "def env_step(args, db, text, turn):\n    return Outcome(answer=text)\n\n\n"
    toy += "def compute_reward(args, task, answer):\n    return float(answer.isascii())\n\n\n"
    Path("copy_of_it.py").write_text(source.read_text().replace("def cli()", f"{toy}def cli()"))
    flags = f"{toy_jobs.FLAGS[script.__name__]} {flags} --sft-steps=2 --sft-batch-size=2 --kl-coef=0.1".split()
    flags += ["--device=cuda", "--learning-rate=0.01", "--eval-every=1"]
    for more in ["--total-steps=1", "--no-report"], ["--total-steps=2"]:
        command = [sys.executable, "-m", "tools.train_distributed", "copy_of_it.py", *flags, *more, "--run-dir=sharded"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True, timeout=300)

    plain = script.parse_args([*flags, "--total-steps=2", "--run-dir=plain"])
    sharded = replace(plain, run_dir="sharded")
    script.main(plain)
    assert metrics(sharded)[-1]["losses/grad_norm"] > 0 and not weights(sharded).equal(weights(sharded, "sft"))
    if plain.precision == "fp32":  # in bf16 they round differently, and so sample different episodes
        assert_same_metrics(sharded, plain)
    assert metrics(sharded)[-1]["losses/sampler_gap"] < 0.2
