"""grpo_multiturn_sql.py from end to end: learning, the run folder, resuming and the command line."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from conftest import QUESTIONS, make_db, write_questions
from run_helpers import metrics, read_lines, run_with_failing_writes, weights

import grpo_multiturn_sql as script
from grpo_multiturn_sql import Args, Outcome


@pytest.fixture(scope="module")
def common_args(tiny_models, tmp_path_factory):
    folder = make_db(tmp_path_factory.mktemp("data") / "pets.sqlite").parent
    return Args(
        data=str(write_questions(folder / "questions.json")),
        model=tiny_models["qwen2"],
        system_prompt="Be brief.",
        device="cpu",
        precision="fp32",
        sft_steps=0,
        sft_batch_size=2,
        total_steps=1,
        questions_per_step=2,
        group_size=4,
        max_turn_tokens=2,
    )


@pytest.fixture
def args(common_args, tmp_path):
    return replace(common_args, run_dir=str(tmp_path / "run"))


@pytest.fixture
def toy_task(monkeypatch):
    """Whatever the model writes is its answer, and it is right if it holds an "e"."""
    monkeypatch.setattr(script, "env_step", lambda args, db, text, turn: Outcome(answer=text))
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float("e" in answer))


@pytest.mark.parametrize("sign", [1, -1])
def test_learns_from_reward_alone_and_not_with_the_sign_flipped(args, toy_task, monkeypatch, sign):
    advantages = script.rewards.group_advantages
    monkeypatch.setattr(script.rewards, "group_advantages", lambda *a, **k: sign * advantages(*a, **k))
    args = replace(args, total_steps=35, group_size=64, max_turn_tokens=1, learning_rate=0.02, val_size=0)
    script.main(args)
    rows = metrics(args)[1:]
    start, end = (sum(row["charts/reward"] for row in part) / 3 for part in (rows[:3], rows[-3:]))
    assert 0.3 < start < 0.7
    assert end > 0.9 if sign == 1 else end < 0.3
    assert max(row["losses/sampler_gap"] for row in rows) < 1e-4  # so the sampler had each step's new weights


def test_bf16_keeps_fp32_master_weights_and_logs_the_gap(args, toy_task):
    args = replace(args, precision="bf16", learning_rate=1e-6, warmup_steps=0, group_size=16, max_turn_tokens=1)
    script.main(args)
    change = (weights(args) - weights(args, "sft")).abs().max()
    assert weights(args).dtype == torch.float32 and 5e-7 < change < 2e-6
    assert 0 <= metrics(args)[1]["losses/sampler_gap"] < 0.2


def test_equal_prompts_keep_their_own_targets(args, toy_task, monkeypatch, db):
    data = str(write_questions(db.parent / "q.json", [("Same?", "SELECT 1"), ("Same?", "SELECT 2")]))
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float(task.gold == "SELECT 1"))
    args = replace(args, data=data, eval_data=data, val_size=0)
    script.main(args)
    assert (metrics(args)[1]["charts/reward"], metrics(args)[1]["charts/no_signal"]) == (0.5, 1)


def test_a_nan_reward_stops_the_run(args, monkeypatch):
    monkeypatch.setattr(script, "compute_reward", lambda *_: math.nan)
    with pytest.raises(ValueError, match="compute_reward returned NaN"):
        script.main(args)


def test_three_rows_are_enough(args, db):
    args = replace(args, data=str(write_questions(db.parent / "q.json", QUESTIONS[:3])), sft_steps=1)
    assert script.main(args)["n"] == 1
    assert metrics(args)[1]["charts/reward"] == -1 and "val/score" in metrics(args)[1]


def test_a_long_prompt_is_skipped_in_training_and_scores_zero(args, db, monkeypatch, capsys):
    monkeypatch.setattr(script, "env_step", lambda *_: Outcome(answer="SELECT 1"))
    data = str(write_questions(db.parent / "q.json", [("Short?", "SELECT 1"), ("Long? " * 99, "SELECT 1")]))
    args = replace(args, data=data, eval_data=data, val_size=0, max_episode_tokens=150)
    results = script.main(args)
    assert "1 training questions (1 more are too long)" in capsys.readouterr().out
    assert (results["n"], results["scores"]["rl"], results["details"]["rl"]["too_long"]) == (2, 0.5, 1)
    assert metrics(args)[1]["charts/reward"] == 1


def test_sampled_evaluation_and_the_guarded_score(args, db, monkeypatch):
    answers = itertools.cycle(["SELECT count(*) FROM pet", "SELECT 6", "SELECT 0", None])
    monkeypatch.setattr(script, "env_step", lambda *_: Outcome(answer=next(answers)))
    data = str(write_questions(db.parent / "q.json", QUESTIONS[:1]))
    results = script.main(replace(args, eval_data=data, eval_only=True, eval_samples=4))
    assert results["scores"] == {"model": 0.5} and "gain" not in results
    assert (results["details"]["model"]["guarded"], results["details"]["model"]["pass@4"]) == (0.25, 1)


def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tmp_path):
    args = replace(args, eval_data=args.data, val_data=args.data, max_turns=2, max_turn_tokens=50, sql_log=True)
    args = replace(args, sft_steps=120, sft_learning_rate=0.02, total_steps=2, temperature=0.7)
    results = script.main(args)
    run = Path(args.run_dir)
    assert results == json.loads((run / "results.json").read_text())
    assert results["scores"]["base"] == 0 < results["scores"]["sft"]
    assert results["gain"]["mean"] == pytest.approx(results["scores"]["rl"] - results["scores"]["sft"])
    assert json.loads((run / "config.json").read_text())["args"] == asdict(args)
    assert (run / "script.py").read_text() == Path(script.__file__).read_text()
    assert [row["step"] for row in metrics(args)] == list(range(-119, 3))
    assert max(row.get("charts/turns", 0) for row in metrics(args)) > 1 and read_lines(args, "queries.jsonl")
    manual = (Path(script.__file__).parent / "docs" / "grpo_multiturn_sql.md").read_text()
    logged = {name for row in read_lines(args, "metrics.jsonl") for name in row}
    assert not [name for name in logged if f"`{name}`" not in manual]

    again = replace(args, model=str(run / "model"), eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["scores"] == {"model": results["scores"]["rl"]}
    assert read_lines(again, "predictions.jsonl") == read_lines(args, "predictions.jsonl")


def test_a_run_stopped_at_any_write_resumes_to_the_same_end(args, toy_task, monkeypatch, tmp_path):
    args = replace(args, sft_steps=2, total_steps=4, save_every=2, eval_every=2, kl_coef=0.1, learning_rate=0.01)
    results = script.main(args)
    assert metrics(args)[-1]["losses/kl"] > 0

    broken = replace(args, run_dir=str(tmp_path / "broken"))
    assert run_with_failing_writes(script, broken, monkeypatch) == 3
    assert metrics(broken) == metrics(args) and torch.equal(weights(broken), weights(args))
    assert script.main(broken)["scores"] == results["scores"]


def test_finished_extended_and_changed_runs(args, toy_task, monkeypatch, tmp_path, capsys):
    args = replace(args, total_steps=3, eval_every=1, learning_rate=0.01)
    script.main(args)
    short = replace(args, total_steps=1, run_dir=str(tmp_path / "short"))
    script.main(short)
    (tmp_path / "short" / "script.py").write_text("# an earlier version")
    capsys.readouterr()
    results = script.main(replace(short, total_steps=3, save_every=1))
    printed = capsys.readouterr()
    assert "script has changed" in printed.err and "scoring rl" in printed.out and "scoring sft" not in printed.out
    assert metrics(short) == metrics(args) and torch.equal(weights(short), weights(args))

    monkeypatch.setattr(script, "load_model", None)
    assert script.main(replace(short, total_steps=3)) == results
    for change, message in ({"seed": 2}, "--seed 1"), ({"total_steps": 2}, "--total-steps 3"):
        with pytest.raises(SystemExit, match=message):
            script.main(replace(args, **change))


def test_a_run_can_leave_the_reported_split_for_later(args, toy_task):
    assert script.main(replace(args, report=False)) == {}
    assert {path.name for path in Path(args.run_dir).iterdir()}.isdisjoint({"scored", "results.json"})
    before = read_lines(args, "metrics.jsonl")
    assert set(script.main(args)["scores"]) == {"sft", "rl"} and read_lines(args, "metrics.jsonl") == before


def test_a_folder_with_other_things_in_it_is_not_overwritten(args):
    shutil.copytree(args.model, args.run_dir)
    with pytest.raises(SystemExit, match="--run-dir"):
        script.main(args)
    assert "hidden_size" in (Path(args.run_dir) / "config.json").read_text()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": "nowhere.json"}, "nowhere.json: no such file"),
        ({"db": "nowhere.db"}, "nowhere.db: no such file"),
        ({"db": __file__}, "not a database"),
        ({"schema_notes": "nowhere.txt"}, "nowhere.txt"),
        ({"tables": ["cat"]}, "--tables.*'cat'"),
        ({"group_size": 1}, "--group-size"),
        ({"temperature": 0.0}, "--temperature"),
        ({"learning_rate": math.nan}, "--learning-rate"),
        ({"sft_steps": -1}, "--sft-steps"),
        ({"max_episode_tokens": 10}, "--max-episode-tokens"),
        ({"device": "abacus"}, "--device abacus"),
    ],
)
def test_a_mistake_exits_with_one_line_before_any_model_loads(args, monkeypatch, change, message):
    monkeypatch.setattr(script, "load_model", None)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(replace(args, **change))
    assert "\n" not in str(error.value) and not Path(args.run_dir).exists()


def test_flags_parse_as_people_and_a_wandb_agent_write_them():
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    values = {"learning_rate": 1e-5, "track": True, "final_summary": False, "sql_rate": None, "tables": ["a", "b c"]}
    words = create_sweep_command_args({"args": {name: {"value": value} for name, value in values.items()}})["args"]
    typed = ["--learning-rate", "1e-5", "--track", "--no-final-summary", "--tables", "a", "b c"]
    assert script.parse_args(words) == script.parse_args(typed) == Args(**values)
    assert script.parse_args(["--final-summary", "False", "--tables=[a, b]"]) == Args(
        final_summary=False, tables=["a", "b"]
    )


def test_a_copy_of_the_script_runs_as_a_command_and_tracks_offline(args, tmp_path):
    shutil.copy(script.__file__, tmp_path / "mine.py")
    flags = [f"--{name}={value}" for name, value in asdict(replace(args, track=True, run_dir=None)).items()]
    env = os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": str(Path(script.__file__).parent)}
    done = subprocess.run([sys.executable, "mine.py", *flags], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "95% interval" in done.stdout
    (log,) = tmp_path.glob("runs/mine__1__*/wandb/offline-run-*/*.wandb")
    assert b"charts/reward" in log.read_bytes()
