"""grpo_multiturn_sql.py from end to end: learning, what a run shows, and the command line."""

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
from conftest import QUESTIONS, write_questions
from multiturn_fixtures import args, common_args, toy_task  # noqa: F401
from run_helpers import metrics, read_lines, weights

import grpo_multiturn_sql as script
from common import results, sql_scores
from grpo_multiturn_sql import Args, Outcome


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


def test_equal_prompts_keep_their_own_targets(args, toy_task, monkeypatch, db, overlap):
    data = str(write_questions(db.parent / "q.json", [("Same?", "SELECT 1"), ("Same?", "SELECT 2")]))
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float(task.gold == "SELECT 1"))
    args = replace(args, data=data, eval_data=data, val_size=0)
    script.main(args)
    assert (metrics(args)[1]["charts/reward"], metrics(args)[1]["charts/no_signal"]) == (0.5, 1)


def test_a_nan_reward_stops_the_run(args, monkeypatch):
    monkeypatch.setattr(script, "compute_reward", lambda *_: math.nan)
    with pytest.raises(ValueError, match="episode_reward returned NaN"):
        script.main(args)


def test_three_rows_are_enough(args, db):
    args = replace(args, data=str(write_questions(db.parent / "q.json", QUESTIONS[:3])), sft_steps=1)
    assert script.main(args)["n"] == 1
    assert metrics(args)[1]["charts/reward"] == -1 and "val/score" in metrics(args)[1]


def test_a_long_prompt_is_skipped_in_training_and_scores_zero(args, db, monkeypatch, capsys, overlap):
    monkeypatch.setattr(script, "env_step", lambda *_: Outcome(answer="SELECT 1"))
    data = str(write_questions(db.parent / "q.json", [("Short?", "SELECT 1"), ("Long? " * 99, "SELECT 1")]))
    args = replace(args, data=data, eval_data=data, val_size=0, max_episode_tokens=150, twins=0)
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


def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tmp_path, overlap):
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
    assert read_lines(args, "queries.jsonl")
    manual = (Path(script.__file__).parent / "docs" / "grpo_multiturn_sql.md").read_text()
    logged = {name for row in read_lines(args, "metrics.jsonl") for name in row}
    assert not [name for name in logged if f"`{name}`" not in manual]

    again = replace(args, model=str(run / "model"), eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["scores"] == {"model": results["scores"]["rl"]}
    assert read_lines(again, "predictions.jsonl") == read_lines(args, "predictions.jsonl")


def test_a_reward_can_read_the_episode_and_accuracy_still_comes_from_the_match(args, db, monkeypatch, overlap):
    def env_step(args, db, text, turn):
        return Outcome("again") if turn == 1 and "e" in text else Outcome(answer=f"SELECT {int(turn == 2)}")

    monkeypatch.setattr(script, "env_step", env_step)
    monkeypatch.setattr(script, "episode_reward", lambda args, episode: 10 - len(episode.outcomes))
    data = str(write_questions(db.parent / "q.json", [("One?", "SELECT 1")]))
    args = replace(args, data=data, eval_data=data, val_size=0, total_steps=2, group_size=8, max_turn_tokens=1)
    script.main(replace(args, twins=0))
    for row in metrics(args)[1:]:
        assert 0 < row["charts/accuracy"] == row["charts/turns"] - 1 == 9 - row["charts/reward"] < 1
        episodes = [each for each in read_lines(args, "episodes.jsonl") if each["step"] == row["step"]]
        assert len(episodes) == 16 and {each["question"] for each in episodes} == {"One?"}
        assert {(len(each["messages"]), each["reward"]) for each in episodes} == {(1, 9), (3, 8)}
        assert all(each["advantage"] * (each["reward"] - 8.5) >= 0 for each in episodes)


@pytest.mark.parametrize(
    "cut, no_answer, accuracy, cause",
    [(1, 1, 0, "--max-turn-tokens"), (0, 1, 0, "no <answer>"), (0, 0, 1, "too easy"), (0, 0, 0, "hardly any answer")]
    + [(0, 0, 0.5, "--temperature")],
)
def test_the_cause_of_three_steps_without_signal_is_named(capsys, cut, no_answer, accuracy, cause):
    dead = {"charts/no_signal": 1, "charts/cut": cut, "charts/no_answer": no_answer, "charts/accuracy": accuracy}
    results.warn_of_no_signal([dead, dead, dead | {"charts/no_signal": 0.9}, dead, dead], "any")
    assert not capsys.readouterr().err
    results.warn_of_no_signal([{"step": 0}, dead, dead, dead], sql_scores.explain_ties(dead))
    assert cause in capsys.readouterr().err


def test_a_dead_run_warns_and_a_run_ends_with_a_question_before_and_after(args, capsys):
    script.main(replace(args, total_steps=4))
    printed = capsys.readouterr()
    assert printed.err.count("no signal for 3 steps") == 1
    (record,) = read_lines(args, "predictions.jsonl")
    shown = printed.out.split(record["question"])[1]
    assert "Before RL" in shown and record["output"][0]["messages"][0]["content"] in shown.split("After RL")[1]


def test_the_question_shown_is_the_one_that_gained_most_and_cannot_drive_the_terminal(capsys):
    def record(question, score, text):
        return {"question": question, "scores": {"score": score}, "output": [{"messages": [{"content": text}]}]}

    before, after = [record("A", 1, "a"), record("B", 0, "guess")], [record("A", 1, "a"), record("B", 1, "\x1b[2Jlook")]
    results.print_change({"sft": {"records": before}, "rl": {"records": after}}, sql_scores.show)
    assert capsys.readouterr().out.split("most: ")[1] == (
        "B\n\nBefore RL, with a score of 0:\nguess\n\nAfter RL, with a score of 1:\n\\x1b[2Jlook\n"
    )


def test_torchrun_on_the_script_itself_is_pointed_to_the_tool(args, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="tools.train_distributed"):
        script.main(args)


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
