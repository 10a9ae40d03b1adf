"""What a new user does with every script: install it, sweep it, report on it, ask it, and modify a copy."""

import importlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy_jobs
import yaml
from conftest import QUESTIONS, SECRET, write_questions
from run_helpers import metrics
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import ppo_text2sql
from common.sql_tasks import Task
from tools import ask, report, sql_replies, trained

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(file.stem for file in ROOT.glob("*.py"))


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    yield
    sys.modules["wandb"].teardown()


def sent(run_dir):
    return b"".join(file.read_bytes() for file in Path(run_dir, "wandb").rglob("*") if file.is_file())


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_sweep_trial_starts_from_the_shared_warm_start_and_sends_no_text(name, small, offline):
    script, (model, flags), file = importlib.import_module(name), small[name], ROOT / "sweeps" / f"{name}.yaml"
    sweep = yaml.safe_load(file.read_text())
    first = re.search(rf"#   python {name}.py (.*)", file.read_text())[1].split()
    start = replace(script.parse_args(first + flags), model=model, sft_steps=1, sft_batch_size=2)
    script.main(start)

    chosen = {key: {"value": each.get("min") or each["values"][-1]} for key, each in sweep["parameters"].items()}
    assert sweep["command"][:3] == ["${env}", "${interpreter}", "${program}"] and sweep["program"] == f"{name}.py"
    words = [*sweep["command"][3:-1], *create_sweep_command_args({"args": chosen})["args"]]
    args = script.parse_args([*words, *flags, "--total-steps=1"])
    assert all(getattr(args, key) == each["value"] for key, each in chosen.items())
    script.main(args)
    (trial,) = Path("runs").glob(f"{name}__*")
    rows = metrics(replace(args, run_dir=trial))
    assert rows[0]["step"] == 0 and rows[0]["val/score"] == metrics(start)[-1]["val/score"]
    assert sweep["metric"] == {"name": "val/score", "goal": "maximize"} and "val/score" in rows[-1]
    left = {path.name for path in trial.iterdir()} - {".lock"}
    assert left == {"config.json", "script.py", "metrics.jsonl", "episodes.jsonl", "wandb"}
    assert b"val/score" in sent(trial) and SECRET.encode() not in sent(trial)

    script.main(replace(args, log_samples=True, report=True, run_dir="shown"))
    assert SECRET.encode() in sent("shown") and not Path("shown/model").exists()
    report.main([trial, Path("shown")])
    assert "gain mean" in Path("runs/report.html").read_text()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_asks_the_hub_for_no_compiled_code(name, tmp_path, monkeypatch, no_hub_kernels):
    script = toy_jobs.set_up(name, tmp_path, monkeypatch)
    assert script.main(toy_jobs.make_args(script))["n"] > 0


def test_the_wheel_holds_every_script_s_command_sample_and_tool(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    files = [*source.glob("*.py"), *source.glob("common/**/*.*"), *source.glob("tools/*")]
    assert [file for file in files if not (tmp_path / "site" / file.relative_to(source)).exists()] == []
    commands = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert commands == {name.replace("_", "-"): f"{name}:cli" for name in SCRIPTS}

    run = "import grpo_rec; print(grpo_rec.rec_tasks.SAMPLE); raise SystemExit(grpo_rec.cli())"
    command = [sys.executable, "-c", run, "--sft-steps=1", "--total-steps=1", "--eval-size=5", "--val-size=5"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert printed.startswith(str(tmp_path / "site")) and "95% interval" in printed


@pytest.mark.parametrize("name", ["grpo_multiturn_sql", "ppo_text2sql"])
def test_ask_shows_what_evaluation_saw(name, small, capsys, overlap):
    script, (model, flags) = importlib.import_module(name), small[name]
    data = str(write_questions(Path("one.json"), QUESTIONS[:1]))
    args = replace(script.parse_args(flags), model=model, data=data, eval_data=data, run_dir="run", val_size=0)
    args = replace(args, sft_steps=40, sft_batch_size=1, sft_learning_rate=0.03, total_steps=0)
    script.main(replace(args, max_turn_tokens=60, max_turns=0) if name == "grpo_multiturn_sql" else args)
    reply = ask.ask("run", "pets.sqlite", QUESTIONS[0][0])
    assert reply.query == json.loads(Path("run/predictions.jsonl").read_text())["output"][0]["answer"]
    assert reply.result.rows == [(6,)] and reply.query in reply.turns[-1]["content"]
    ask.main(Path("run"), Path("pets.sqlite"), QUESTIONS[0][0])
    assert capsys.readouterr().out.endswith("\n6\n")
    for given, message in (("run", "no.db", "Q"), "no.db"), ((".", "pets.sqlite", "Q"), "not a finished run"):
        with pytest.raises(SystemExit, match=message):
            ask.main(*given)
    with pytest.raises(ValueError, match="take more than"):
        ask.ask("run", "pets.sqlite", "Why? " * 5000)


@pytest.mark.parametrize(("template", "shown"), [("words", "owner: id name"), ("names", "owner(id,name")])
def test_ask_shows_the_schema_as_the_run_s_template_does(template, shown, tiny_seq2seq, db, monkeypatch):
    def echo(args, agent, completions, temperature):
        return [agent.tokenizer.decode(completions[0].source)]

    monkeypatch.setattr(ppo_text2sql, "rollout", echo)
    args = ppo_text2sql.Args(model=tiny_seq2seq["t5"], template=template)
    run = trained.Trained(Path(), "ppo_text2sql", ppo_text2sql, args, Path())
    assert shown in sql_replies.reply(run, [Task("Q", db, "")])[0].query


def test_the_walkthrough_s_edits_apply_and_run(small, tmp_path, monkeypatch):
    source, manual = (ROOT / "grpo_multiturn_sql.py").read_text(), (ROOT / "docs" / "modify.md").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", manual, re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    mine, (model, flags) = importlib.import_module("mine"), small["grpo_multiturn_sql"]
    args = mine.parse_args([*flags, *re.search(r"Run it with `(.*?)`", manual)[1].split(), f"--model={model}"])

    task = Task("Q", tmp_path / "pets.sqlite", "SELECT name FROM pet")
    assert [mine.compute_reward(args, task, query) for query in (task.gold, "SELECT 1", "SELECT nope")] == [1, 0.1, 0]
    outcomes = [mine.Outcome("rows"), mine.Outcome(answer=task.gold)]
    assert mine.episode_reward(args, mine.Episode(task, [], [], outcomes=outcomes)) == 0.95
    call = '<tool_call>{"name": "peek", "arguments": {"table": "owner"}}</tool_call>'
    assert "2 | Shelter | Lima" in mine.env_step(args, task.db, call, 1).observation and "peek" in args.system_prompt
    new, old, mask = torch.tensor([[0.1, 0.3, 9.0]]), torch.zeros(1, 3), torch.tensor([[1.0, 1.0, 0.0]])
    loss, _ = mine.grpo_loss(args, new, old, new, mask, -torch.ones(1, 1), 1, 2)
    assert loss.item() == pytest.approx(math.exp(0.2))

    monkeypatch.setattr(
        mine, "env_step", lambda args, db, text, turn: mine.Outcome(answer="SELECT 1" if "e" in text else "?")
    )
    args = replace(args, sft_steps=0, total_steps=1, learning_rate=0.01, run_dir="run")
    assert mine.main(args)["n"] == 1 and metrics(args)[1]["losses/clip_fraction"] > 0
