"""tools/train_distributed.py with two processes over gloo, LoRA, and the flags of the full-size recipes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import scale_worker
import torch
import transformers
from conftest import QUESTIONS, make_db, write_questions
from run_helpers import metrics, read_lines, weights

import grpo_multiturn_sql as script
from grpo_multiturn_sql import Args, Outcome

ROOT = Path(script.__file__).parent
RATE = 40


def torchrun(*words):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", *words]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-5000:]
    return done.stdout.decode()


@pytest.fixture(scope="module")
def base(tiny_models, tmp_path_factory):
    folder = make_db(tmp_path_factory.mktemp("scale") / "pets.sqlite").parent
    return Args(
        data=str(write_questions(folder / "train.json", QUESTIONS[:2])),  # one has signal, and one has none
        val_data=str(write_questions(folder / "val.json", QUESTIONS[2:3])),  # so one process has none
        eval_data=str(write_questions(folder / "test.json", QUESTIONS[3:])),
        run_dir=str(folder / "run"),
        model=tiny_models["qwen2"],
        system_prompt="Be brief.",
        device="cpu",
        precision="fp32",
        eval_base=False,
        eval_every=1,
        sft_steps=1,
        sft_batch_size=2,
        total_steps=2,
        questions_per_step=2,
        group_size=3,
        max_turn_tokens=2,
        max_refills=0,
        micro_batch_tokens=1,  # three passes, for two processes
        learning_rate=1e-3,
    )


@pytest.fixture(scope="module")
def runs(base):
    """Each job's arguments, after it ran under a name that ends in its number of processes."""
    kinds = {"plain": {}, "kl": {"kl_coef": 0.5, "update_epochs": 2}, "lora": {"lora_rank": 2, "kl_coef": 0.5}}
    kinds["bf16"] = {"precision": "bf16", "lora_rank": 2, "kl_coef": 0.5, "total_steps": 1, "report": False}
    kinds["silent"] = {"data": str(write_questions(Path(base.data).with_name("owners.json"), QUESTIONS[1:2]))}
    jobs = {f"{kind} {n}": changes for kind, changes in kinds.items() for n in (1, 2)}
    jobs |= {"grown": {}, "shrunk": {}, "rate": {"sql_rate": RATE, "eval_only": True, "eval_samples": 3}}
    jobs |= {"sampled": {"sql_log": True, "questions_per_step": 1}, "stopped": {"total_steps": 100}}
    args = {name: replace(base, run_dir=f"{base.run_dir} {name}", **changes) for name, changes in jobs.items()}

    def job(name, **changes):
        return {"args": asdict(replace(args[name], **changes)), "scripted": name != "sampled"}

    for alone in [job(f"{kind} 1") for kind in kinds] + [job("grown", total_steps=1)]:
        scale_worker.run(alone)
    together = [job(f"{kind} 2") for kind in kinds]
    together += [job("grown"), job("shrunk", total_steps=1), job("rate"), job("sampled")]
    together += [job("stopped") | {"stop": True}, job("stopped", total_steps=2)]
    file = Path(base.data).with_name("jobs.json")
    file.write_text(json.dumps(together))
    torchrun(scale_worker.__file__, str(file))
    scale_worker.run(job("shrunk"))
    return args


def seen(args, processes, rank=0):
    return torch.load(f"{args.run_dir}.{processes}.{rank}.pt")


def assert_same_run(args, expected):
    for row, wanted in zip(metrics(args), metrics(expected), strict=True):
        assert row == pytest.approx(wanted, rel=1e-2, abs=1e-4)
    # Adam gives a gradient that is only rounding a full step, so single weights may differ.
    assert (weights(args) - weights(expected)).norm() <= 0.02 * (weights(expected) - weights(expected, "sft")).norm()


@pytest.mark.parametrize("kind", ["plain", "kl", "lora"])
def test_two_processes_get_the_gradients_and_metrics_of_one(runs, kind):
    one, two = runs[f"{kind} 1"], runs[f"{kind} 2"]
    assert metrics(two)[1]["charts/no_signal"] == 0.5
    for alone, together in zip(seen(one, 1)["gradients"], seen(two, 2)["gradients"], strict=True):
        alone, together = (torch.cat([each.flatten() for each in step]) for step in (alone, together))
        assert (alone - together).norm() < 1e-3 * alone.norm()
    assert_same_run(two, one)


def test_in_bf16_the_slices_and_their_gradients_stay_fp32(runs):
    first, second = (seen(runs[f"bf16 {count}"], count)["gradients"][0] for count in (1, 2))
    alone, together = (torch.cat([each.flatten() for each in step]) for step in (first, second))
    assert together.dtype == weights(runs["bf16 2"]).dtype == torch.float32
    assert 0 < (alone - together).norm() < 0.2 * alone.norm()


def test_nothing_hangs_when_no_process_has_signal_or_one_has_no_episode(runs):
    assert [row["charts/no_signal"] for row in metrics(runs["silent 2"])[1:]] == [1, 1]
    assert torch.equal(weights(runs["silent 2"]), weights(runs["silent 2"], "sft"))
    assert metrics(runs["sampled"])[-1]["charts/length"] == 2
    assert read_lines(runs["sampled"], "queries.jsonl") and read_lines(runs["sampled"], "queries_1.jsonl")


def test_each_question_is_scored_once_and_one_process_writes(runs):
    first, second = (seen(runs["plain 2"], 2, rank) for rank in (0, 1))
    questions = [question for question, _ in QUESTIONS]
    assert first["evaluated"] == questions[3:4] * 2
    assert Counter(second["evaluated"]) == Counter(questions[2:3] * 3 + questions[4:] * 2)
    assert read_lines(runs["plain 2"], "predictions.jsonl") == read_lines(runs["plain 1"], "predictions.jsonl")
    assert {"checkpoint.pt", "model", "results.json"} <= set(first["written"]) and not second["written"]


@pytest.mark.parametrize("name", ["grown", "shrunk", "stopped"])
def test_a_run_resumes_with_another_number_of_processes_or_after_one_of_them_got_ctrl_c(runs, name):
    assert len(seen(runs[name], 2)["gradients"]) == {"grown": 1, "shrunk": 2, "stopped": 1}[name]
    assert_same_run(runs[name], runs["plain 1"])


def test_the_rate_limit_is_divided_between_the_processes(runs):
    for rank in 0, 1:
        times = seen(runs["rate"], 2, rank)["queries"]
        assert len(times) > 6 and max(times) - min(times) > 0.7 * (len(times) - 2) / (RATE / 2)


def test_the_command_trains_a_copy_with_its_edits(base, tmp_path):
    copy = Path(shutil.copy(script.__file__, tmp_path / "mine.py"))
    copy.write_text(copy.read_text().replace("return -1.0", "return -7.0"))
    args = replace(base, run_dir=str(tmp_path / "run"), total_steps=1)
    flags = [f"--{name}={value}" for name, value in asdict(args).items()]
    assert torchrun("-m", "tools.train_distributed", str(copy), *flags).count("95% interval") == 1
    assert metrics(args)[-1]["charts/reward"] == -7 and (tmp_path / "run/script.py").read_text() == copy.read_text()
    episodes = [json.dumps(episode["messages"]) for episode in read_lines(args, "episodes.jsonl")]
    assert len(episodes) == len(set(episodes)) == 6


def test_lora_merges_each_stage_and_its_reference_is_the_warm_start(runs, base):
    args = runs["lora 1"]
    start, sft, end = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
        for folder in (base.model, f"{args.run_dir}/sft", f"{args.run_dir}/model")
    )
    for before, after in (start, sft), (sft, end):
        name = "model.layers.0.mlp.up_proj.weight"
        assert torch.linalg.matrix_rank(after[name] - before[name], atol=1e-5) == 2
        assert torch.equal(after["lm_head.weight"], before["lm_head.weight"])
    assert metrics(args)[1]["losses/kl"] == 0 < metrics(args)[2]["losses/kl"]
    assert all("lora_" in name for name in torch.load(f"{args.run_dir}/checkpoint.pt")["policy"])


def test_with_lora_the_sampler_has_the_trainer_s_weights(base, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "env_step", lambda args, db, text, turn: Outcome(answer=text))
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float("e" in answer))
    args = replace(base, run_dir=str(tmp_path / "run"), lora_rank=2, kl_coef=0.1, learning_rate=0.03, total_steps=3)
    script.main(replace(args, group_size=8, report=False))
    assert metrics(args)[-1]["losses/kl"] > 1e-3 and max(row["losses/sampler_gap"] for row in metrics(args)[1:]) < 1e-4


RECIPES = ["skyrl_7b", "skyrl_14b", "skyrl_7b_no_summary", "skyrl_7b_10_turns", "skyrl_coder_7b"]


@pytest.mark.parametrize("command", [f"skyrl.sh {name}" for name in RECIPES] + ["lora_own_database.sh q.csv my.db"])
def test_a_recipe_s_flags_run_on_a_tiny_model(base, tmp_path, command):
    echo = tmp_path / "echo"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    echo.chmod(0o755)
    env = os.environ | {"PYTHON": str(echo), "CLEANTUNE_DATA": "data"}
    words = subprocess.check_output(["bash", *shlex.split(command)], cwd=ROOT / "benchmark", env=env, text=True)
    words = words.split("grpo_multiturn_sql.py\n--engine\nvllm\n")[1].replace("--engine-memory\n0.6\n", "")
    args = script.parse_args(words.splitlines())
    assert args.model.startswith("Qwen/Qwen2.5-")
    files = {name: getattr(base, name) for name in ("data", "val_data", "eval_data", "model", "device")}
    small = {"questions_per_step": 2, "total_steps": 1, "sft_steps": min(1, args.sft_steps), "max_turn_tokens": 2}
    small |= {"run_dir": str(tmp_path / "run"), "db": None, "db_root": None, "max_episode_tokens": 4096}
    assert script.main(replace(args, **files, **small))["n"] == 3
