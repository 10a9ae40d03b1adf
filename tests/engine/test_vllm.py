"""--engine vllm against the real package, on a CPU. `make test-engine` gives it an environment of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import families
import pytest
import torch
import transformers
import worker
from conftest import make_db, write_questions
from run_helpers import metrics, read_lines

import grpo_multiturn_sql as script

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: make test-engine")
ROOT = Path(script.__file__).parent
ON_A_CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1"}
ON_A_CPU |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": str(ROOT)}


def python(*words):
    done = subprocess.run([sys.executable, *words], env=os.environ | ON_A_CPU, capture_output=True, timeout=900)
    assert done.returncode == 0, (done.stdout.decode()[-2000:], done.stderr.decode()[-6000:])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_db(tmp_path_factory.mktemp("engine") / "pets.sqlite").parent
    torch.manual_seed(0)
    config = families.make_config("qwen2.5", hidden_size=64, num_attention_heads=2, head_dim=32)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0)
    model.save_pretrained(folder / "model")
    families.make_tokenizer("qwen2.5").save_pretrained(folder / "model")
    args = script.Args(
        str(write_questions(folder / "q.json")), model=str(folder / "model"), run_dir=str(folder / "run")
    )
    args = replace(args, system_prompt="Go.", template_tools=False, schema_style="words", max_episode_tokens=512)
    args = replace(args, device="cpu", precision="fp32", sft_steps=0, val_size=0, max_turn_tokens=3, temperature=0.8)
    return replace(args, total_steps=3, questions_per_step=2, group_size=12, learning_rate=3e-3, importance_cap=2.0)


@pytest.fixture(scope="module")
def runs(base):
    kinds = {"plain": {"total_steps": 12}, "lora": {"lora_rank": 2, "learning_rate": 0.03}, "stale": {"report": False}}
    args = {name: replace(base, run_dir=f"{base.run_dir} {name}", **changes) for name, changes in kinds.items()}
    jobs = Path(base.data).with_name("jobs.json")
    jobs.write_text(json.dumps([{"args": asdict(each), "skip_sync": name == "stale"} for name, each in args.items()]))
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python("-m", "torch.distributed.run", *launch, worker.__file__, str(jobs))
    return args


def test_two_processes_learn_the_toy_task(runs):
    rewards = [row["charts/reward"] for row in metrics(runs["plain"])[1:]]
    assert rewards[0] < 0.8 and sum(rewards[-3:]) / 3 > 0.9
    assert {len(episode["messages"]) for episode in read_lines(runs["plain"], "episodes.jsonl")} == {1, 3}


@pytest.mark.parametrize("name", ["plain", "lora"])
def test_the_engine_samples_from_each_step_s_weights(runs, name):
    rows = [row for row in metrics(runs[name])[1:] if row["losses/grad_norm"]]
    assert len(rows) >= 3 and max(row["losses/sampler_gap"] for row in rows) < 1e-3
    assert [row["losses/importance"] for row in rows] == pytest.approx([1] * len(rows), abs=1e-3)


def test_a_skipped_sync_is_noticed(runs):
    assert min(row["losses/sampler_gap"] for row in metrics(runs["stale"])[1:]) > 0.1


@pytest.mark.parametrize("name", ["plain", "lora"])
def test_the_gradients_are_those_of_one_process_on_the_same_episodes(runs, name):
    alone = replace(runs[name], run_dir=f"{runs[name].run_dir} alone", total_steps=2, report=False)
    worker.run({"args": asdict(alone), "replay": f"{runs[name].run_dir}.pt"})
    one, two = (torch.load(f"{args.run_dir}.pt", weights_only=False)["gradients"] for args in (alone, runs[name]))
    for expected, actual in zip(map(torch.cat, one), map(torch.cat, two[:2]), strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm()


def test_the_engine_scores_each_stage_as_the_script_s_sampler_does(runs):
    for stage, step in ("sft", 0), ("model", 12):
        folder = runs["plain"].run_dir
        again = replace(runs["plain"], model=f"{folder}/{stage}", eval_only=True, run_dir=f"{folder} {stage}")
        worker.run({"args": asdict(again)})
        scored = json.loads(Path(folder, f"scored/step_{step}.json").read_text())
        assert read_lines(again, "predictions.jsonl") == scored["records"]


def test_one_process_needs_no_torchrun(base):
    args = replace(base, run_dir=f"{base.run_dir} one", total_steps=1, sft_steps=2, sft_eval_every=1, val_size=1)
    flags = [f"--{name}={value}" for name, value in asdict(args).items() if name != "importance_cap"]
    python(worker.__file__, script.__file__, "--engine", "vllm", *flags)
    assert json.loads(Path(args.run_dir, "config.json").read_text())["args"]["importance_cap"] == 2
    assert ["val/score" in row for row in metrics(args)] == [True] * 3 and read_lines(args, "predictions.jsonl")
