"""Every script's run folder: what it refuses, and stopping, resuming and extending."""

import errno
import json
import math
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import asdict, make_dataclass, replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import safetensors.torch
import torch
import toy_jobs
import transformers
import wandb
from conftest import QUESTIONS, make_db, write_questions
from run_helpers import Killed, metrics, read_lines, run_with_failing_writes, weights

import grpo_pointer_icd
from common import files
from tools import ask, compare_runs

FORMAT_1 = {name: name for name in toy_jobs.FLAGS} | {"grpo_multiturn_sql": "lora"}  # a folder of each script
LONG = ["--sft-steps=2", "--total-steps=4", "--save-every=2", "--eval-every=2"]  # so that a run uses all its state


@pytest.fixture(params=toy_jobs.FLAGS)
def script(request, tmp_path, monkeypatch):
    return toy_jobs.set_up(request.param, tmp_path, monkeypatch)


@pytest.fixture
def args(script):
    return toy_jobs.make_args(script, "--run-dir=run")


@pytest.fixture
def finished(script):
    args = toy_jobs.make_args(script, *LONG, "--run-dir=finished")
    main(args)
    assert metrics(args)[-1]["losses/kl"] != 0
    return args


def main(args):
    return sys.modules[type(args).__module__].main(args)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


def assert_refused(args, message):
    """With one line, and with the folder left as it was."""
    before = contents(args.run_dir)
    with pytest.raises(SystemExit, match=message) as error:
        main(args)
    assert "\n" not in str(error.value) and contents(args.run_dir) == before


def assert_same_run(args, expected):
    assert metrics(args) == metrics(expected) and torch.equal(weights(args), weights(expected))
    assert read_lines(args, "episodes.jsonl") == read_lines(expected, "episodes.jsonl")


def at_update(script, monkeypatch, number, action):
    """Call `action` in the middle of that update, counting the warm start's too."""
    calls, step = [], script.optimizer_step

    def optimizer_step(*given):
        norm = step(*given)
        calls.append(1)
        if len(calls) == number:
            action()
        return norm

    monkeypatch.setattr(script, "optimizer_step", optimizer_step)


def updates_in_a_step(args):
    return getattr(args, "num_minibatches", 1) * args.update_epochs


def kill():
    raise Killed


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def resume(args, *flags):
    return main(sys.modules[type(args).__module__].parse_args(["--run-dir", args.run_dir, *flags]))


# --------------------------------------------------------------------------------------------------- Whose folder it is


@pytest.mark.parametrize("name", ["sft/notes.txt", "script.py", "metrics.jsonl", "config.json", ".env"])
def test_a_user_s_folder_is_refused(args, name):
    Path(args.run_dir, name).parent.mkdir(parents=True)
    Path(args.run_dir, name).write_text('{"mine": 1}')
    assert_refused(args, "neither empty nor a run")
    assert not Path(args.run_dir, ".lock").exists()


@pytest.mark.parametrize(
    "text", ["// mine", "[]", '{"format_version": 1}', '{"format_version": 9, "args": {"seed": 1}}']
)
def test_a_config_that_is_not_a_run_s_is_refused(script, args, text):
    Path(args.run_dir).mkdir()
    Path(args.run_dir, "config.json").write_text(text)
    assert_refused(script.parse_args(["--run-dir", args.run_dir]), "neither empty nor a run")


def test_another_script_s_run_is_refused(script, args):
    for other in {*FORMAT_1.values()} - {FORMAT_1[script.__name__]}:
        assert_refused(replace(args, run_dir=other), "nor a run of this script")


@pytest.mark.parametrize("change", [{}, {"eval_only": True, "save": False}])
def test_an_input_model_in_the_run_folder_is_untouched(args, finished, change):
    shutil.copytree(f"{finished.run_dir}/sft", f"{args.run_dir}/sft")
    assert_refused(replace(args, model=f"{args.run_dir}/sft", **change), "neither empty")
    assert_refused(replace(finished, model=f"{finished.run_dir}/sft", **change), "started with --model")


def test_a_second_command_on_a_folder_in_use_is_refused(script, args, monkeypatch):
    at_update(script, monkeypatch, 1, lambda: assert_refused(args, "another command is using"))
    assert main(args) == main(args)


# ------------------------------------------------------------------------------------------------------- Changed inputs


def test_data_that_lost_a_row_is_refused(args):
    args = replace(args, report=False)
    main(args)
    write_questions(Path("q.json"), QUESTIONS[1:])
    for file in map(Path, ["pairs.csv", "icd.jsonl", "shop/train/shop.csv"]):
        file.write_text("\n".join(file.read_text().splitlines()[:-1]))
    assert_refused(replace(args, total_steps=2), "the data has changed")


@pytest.mark.parametrize("script", ["grpo_multiturn_sql", "ppo_text2sql"], indirect=True)
@pytest.mark.parametrize("change", ["the database", "the notes"])
def test_a_changed_database_or_note_is_refused(args, change):
    Path("notes.txt").write_text("In years.")
    args = replace(args, db=str(make_db(Path("my.sqlite"))), schema_notes="notes.txt", report=False)
    main(args)
    if change == "the notes":
        Path("notes.txt").write_text("In months.")
    else:
        with sqlite3.connect("my.sqlite") as connection:
            connection.execute("UPDATE pet SET age = 4 WHERE id = 1")
    assert_refused(replace(args, total_steps=2), "the data has changed")


@pytest.mark.parametrize(
    "script, folder, role",
    [
        ("ppo_detox", "tiny-bert", "sim judge"),
        ("grpo_pointer_icd", "tiny-bert", "text encoder"),
        ("grpo_pointer_icd", "tiny-llama", "frozen model"),
    ],
    indirect=["script"],
)
def test_a_changed_judge_or_frozen_model_is_refused(args, folder, role):
    main(args)
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    safetensors.torch.save_file({name: 2 * each for name, each in tensors.items()}, f"{folder}/model.safetensors")
    assert_refused(replace(args, total_steps=2), f"the {role} has changed")


@pytest.mark.parametrize("script", ["ppo_text2sql"], indirect=True)
def test_a_changed_reward_file_is_refused(args):
    main(args)
    Path("toy.py").write_text(Path("toy.py").read_text().replace("24", "25"))
    assert_refused(args, "the reward file has changed")


def test_a_changed_model_does_not_get_its_old_score(args, finished):
    args = replace(args, model=f"{finished.run_dir}/model", eval_only=True)
    main(args)
    shutil.copy(f"{finished.run_dir}/sft/model.safetensors", args.model)
    assert_refused(args, "the model has changed")


def test_a_hub_model_has_one_fingerprint_before_and_after_its_weights_are_downloaded(tmp_path, monkeypatch):
    def fingerprint_at(commit):
        (tmp_path / commit).mkdir(exist_ok=True)
        (tmp_path / commit / "config.json").write_text("{}")
        monkeypatch.setattr(transformers.utils, "cached_file", lambda name, file: str(tmp_path / commit / file))
        return files.digest_model("some/model")

    before = fingerprint_at("abc")
    (tmp_path / "abc" / "model.safetensors").write_text("weights")
    assert fingerprint_at("abc") == before != fingerprint_at("def")


def test_changed_flags_are_refused_by_name(finished):
    assert_refused(replace(finished, seed=2), "--seed 1")
    assert_refused(replace(finished, total_steps=3), "has taken 4 steps")


# ------------------------------------------------------------------------------------------------ Stopping and going on


def test_a_run_killed_at_any_write_resumes_to_the_same_end(script, finished, monkeypatch):
    args = replace(finished, run_dir="run")
    assert run_with_failing_writes(script, args, monkeypatch) == 3
    assert_same_run(args, finished)


@pytest.mark.parametrize("update", range(1, 7))
@pytest.mark.parametrize("stop", [kill, ctrl_c])
def test_a_run_stopped_at_any_step_resumes_from_its_folder_alone(script, finished, monkeypatch, update, stop):
    args = replace(finished, run_dir="run")
    at_update(script, monkeypatch, update, stop)
    with pytest.raises(Killed if stop is kill else SystemExit) as error:
        main(args)
    if stop is ctrl_c:
        assert f"--run-dir {args.run_dir}" in str(error.value)
        step = update - 2 if update <= 2 else math.ceil((update - 2) / updates_in_a_step(args))
        assert torch.load(f"{args.run_dir}/checkpoint.pt")["history"][-1]["step"] == step
        assert main(replace(args, model="run/model", eval_only=True, run_dir="scored"))["scores"]["model"] >= 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resume(args)
    assert_same_run(args, finished)


def test_a_real_ctrl_c_on_far_too_many_steps_then_the_intended_number(script, args):
    flags = [f"--{name}={value}" for name, value in asdict(replace(args, total_steps=10_000, save_every=0)).items()]
    command = [sys.executable, script.__file__, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        log = Path(args.run_dir, "metrics.jsonl")
        while process.poll() is None and not (log.exists() and '"step": 2' in log.read_text()):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.stderr.read()
    assert "Traceback" not in printed and f"--run-dir {args.run_dir}" in printed.splitlines()[-1]
    rows = read_lines(args, "metrics.jsonl")
    assert resume(args, f"--total-steps={len(rows)}")["total_steps"] == len(rows)
    assert read_lines(args, "metrics.jsonl")[:-1] == rows


def test_a_second_ctrl_c_stops_at_once(script, args, monkeypatch):
    at_update(script, monkeypatch, 1, lambda: (ctrl_c(), ctrl_c()))
    with pytest.raises(SystemExit, match="go on with"):
        main(args)
    assert metrics(args)[-1]["step"] == 0


def test_it_runs_outside_the_main_thread_as_under_a_sweep_agent(script, args):
    thread = threading.Thread(target=script.main, args=[args])
    thread.start()
    thread.join()
    assert Path(args.run_dir, "results.json").exists()


def test_a_finished_run_only_prints_its_results(script, finished, monkeypatch):
    Path(finished.run_dir, "checkpoint.pt").unlink()
    before = contents(finished.run_dir)
    monkeypatch.setattr(script, "rollout", None)
    assert [resume(finished)] == [json.loads(Path(finished.run_dir, "results.json").read_text())]
    assert contents(finished.run_dir) == before


def test_an_extended_run_equals_a_longer_one_and_scores_its_start_once(finished, capsys):
    args = replace(finished, total_steps=2, run_dir="run")
    main(args)
    Path(args.run_dir, "script.py").write_text("# as it was")
    capsys.readouterr()
    resume(args, "--total-steps=4")
    printed = capsys.readouterr()
    assert "script has changed" in printed.err and "scoring rl" in printed.out and "scoring sft" not in printed.out
    assert_same_run(args, finished)


def test_extending_with_no_report_leaves_no_stale_results_and_scores_later(finished):
    assert resume(finished, "--total-steps=5", "--no-report") == {}
    assert not [name for name in os.listdir(finished.run_dir) if name.startswith(("results", "predictions", "gold"))]
    before = read_lines(finished, "metrics.jsonl")
    assert resume(finished)["total_steps"] == 5 and read_lines(finished, "metrics.jsonl") == before


def test_no_step_is_taken_at_a_learning_rate_of_zero(args):
    args = replace(args, decay_steps=1)
    main(args)
    assert_refused(replace(args, total_steps=2), "--decay-steps")
    resume(args, "--total-steps=2", "--decay-steps=2")
    assert metrics(args)[-1]["charts/learning_rate"] > 0


def test_a_run_that_ran_out_of_memory_goes_on_in_smaller_batches(script, args, monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    at_update(script, monkeypatch, 1, run_out)
    with pytest.raises(SystemExit, match="out of memory.*--run-dir"):
        main(args)
    budgets = [f"--{name}=40" for name in ("micro_batch_tokens", "rollout_tokens") if hasattr(args, name)]
    assert budgets and resume(args, *budgets)["total_steps"] == 1


def test_wandb_gets_each_step_once(script, args, monkeypatch):
    tracker = MagicMock()
    monkeypatch.setattr(wandb, "init", lambda *_, **__: tracker)
    tracker.__exit__.return_value = None
    args = replace(args, track=True, total_steps=5, save_every=0)
    for update in 4, 2:
        at_update(script, monkeypatch, update, kill)
        with pytest.raises(Killed):
            main(args)
    resume(args)
    assert [call.args[0]["step"] for call in tracker.log.call_args_list] == list(range(6))


# ------------------------------------------------------------------------------------------------------------- Failures


@pytest.mark.parametrize("file", ["checkpoint", "model"])
def test_a_full_disk_is_one_line_and_spoils_nothing(script, finished, monkeypatch, file):
    writer = (transformers.PreTrainedModel, "save_pretrained") if file == "model" else (torch, "save")
    if (file, script) == ("model", grpo_pointer_icd):
        writer = safetensors.torch, "save_file"

    def fill(_, path):
        Path(path).write_text("half")
        raise RuntimeError(os.strerror(errno.ENOSPC))

    model = weights(finished)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="room on its disk.*--run-dir"):
        patch.setattr(*writer, fill)
        resume(finished, "--total-steps=5")
    assert torch.equal(weights(finished), model) and not list(Path(finished.run_dir).glob("*.partial"))
    assert resume(finished)["total_steps"] == 5 and not torch.equal(weights(finished), model)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda run: os.truncate(run / "checkpoint.pt", 5000), "checkpoint.pt is missing or cut short.*--model"),
        (lambda run: (run / "checkpoint.pt").unlink(), "checkpoint.pt is missing or cut short.*--model"),
        (lambda run: shutil.rmtree(run / "sft"), "sft is missing.*--model"),
    ],
)
def test_a_damaged_folder_is_refused_with_a_remedy(finished, damage, message):
    damage(Path(finished.run_dir))
    assert_refused(replace(finished, total_steps=5), message)


@pytest.mark.parametrize("change", [{"learning_rate": 1e37}, {"sft_steps": 3, "sft_learning_rate": 1e30}])
def test_divergence_is_one_line(args, change):
    with pytest.raises(SystemExit, match="diverged.*learning-rate"):
        main(replace(args, total_steps=3, **change))


def test_a_run_folder_as_the_model_is_explained(args, finished):
    assert_refused(replace(args, model=finished.run_dir), "is a run folder; name its model/")


def test_a_copy_s_own_flag_may_be_negative(script, args):
    script.check_args(make_dataclass("Mine", [("penalty", float, -0.5)], bases=(script.Args,))(**asdict(args)))
    with pytest.raises(ValueError, match="--learning-rate must be 0 or more"):
        script.check_args(replace(args, learning_rate=-0.5))


# -------------------------------------------------------------------------------------------------------- What is shown


def test_every_step_s_episodes_are_written_and_the_end_shows_a_change(args, capsys):
    args = replace(args, total_steps=2)
    main(args)
    for row in metrics(args)[1:]:
        values = [line["reward"] for line in read_lines(args, "episodes.jsonl") if line["step"] == row["step"]]
        assert sum(values) / len(values) == pytest.approx(row["charts/reward"], abs=1e-5)
    printed = capsys.readouterr()
    assert "Before RL" in printed.out and "After RL" in printed.out and "no signal" not in printed.err


def test_steps_with_no_signal_get_a_warning_with_a_cause(script, args, monkeypatch, capsys):
    monkeypatch.setattr(script.rewards, "mix", lambda named, count, *_: torch.zeros(count))
    main(replace(args, total_steps=4, report=False))
    assert capsys.readouterr().err.count("no signal for 3 steps, as every group tied. Likely cause: ") == 1


# ----------------------------------------------------------------------------------------------------------------- Keep


@pytest.mark.parametrize(
    "keep, scores, kept", [("best", [3, 5, 5, 4], 2), ("best", [5, 4, 4, 3], 0), ("last", [5, 4, 4, 3], 3)]
)
def test_keep_chooses_on_validation_also_across_a_resume(script, args, monkeypatch, keep, scores, kept):
    args = replace(args, total_steps=3, eval_every=1, learning_rate=0.01)
    plain = replace(args, total_steps=kept, run_dir="plain")
    main(plain)

    log = script.Run.log
    monkeypatch.setattr(
        script.Run, "log", lambda run, step, row, *rest: log(run, step, row | {"val/score": scores[step]}, *rest)
    )
    at_update(script, monkeypatch, 3, kill)
    with pytest.raises(Killed):
        main(replace(args, keep=keep))
    assert resume(args)["kept_step"] == kept and torch.equal(weights(args), weights(plain))
    assert read_lines(args, "predictions.jsonl") == read_lines(plain, "predictions.jsonl")
    if keep == "best":  # only model/ has those weights
        shutil.rmtree(f"{args.run_dir}/model")
        assert_refused(replace(args, keep=keep, total_steps=4), "model is missing")


def test_with_keep_best_a_step_that_ctrl_c_ends_on_is_a_candidate(script, args, monkeypatch):
    at_update(script, monkeypatch, 1, ctrl_c)
    with pytest.raises(SystemExit, match="stopped"):
        main(replace(args, keep="best", total_steps=9))
    assert metrics(args)[-1]["step"] == 1 and "val/score" in metrics(args)[-1]


# ------------------------------------------------------------------------------------------------------------- Format 1


# Commit 2d1e3a9 wrote these folders, each with 2 RL steps of its toy job. `sample` is on the main script's default data
# of that release, and in `ppo_text2sql` the first step has the best validation score.


@pytest.mark.parametrize("script, name", [*FORMAT_1.items(), ("grpo_multiturn_sql", "sample")], indirect=["script"])
def test_a_format_1_folder_opens_reports_and_extends(script, name):
    args = script.parse_args(["--run-dir", name])
    results, rows, model = main(args), read_lines(args, "metrics.jsonl"), weights(args)
    predictions = read_lines(args, "predictions.jsonl")
    assert results == compare_runs.read_run(Path(name)).results
    assert "sql" not in script.__name__ or ask.ask(name, "pets.sql", "Who?").turns

    # As if it had been killed before its last files: they come out as that release made them.
    shutil.rmtree(f"{name}/model")
    for file in "results.json", f"scored/step_{results.get('best_step', 2)}.json":
        Path(name, file).unlink()
    args = script.parse_args(["--run-dir", name])
    assert main(args)["scores"] == pytest.approx({k: v for k, v in results["scores"].items() if k != "classifier"})
    for now, before in zip(read_lines(args, "predictions.jsonl"), predictions, strict=True):
        assert now.pop("scores") == pytest.approx(before.pop("scores"), abs=1e-5) and now == before
    torch.testing.assert_close(weights(args), model)

    before = torch.load(f"{name}/checkpoint.pt")
    assert resume(args, "--total-steps=3")["n"] == results["n"] and read_lines(args, "metrics.jsonl")[:-1] == rows
    after = torch.load(f"{name}/checkpoint.pt")
    assert not all(map(torch.equal, before["policy"].values(), after["policy"].values()))
    moments = after["optimizer"].get("state", after["optimizer"]).values()
    assert {state["step"].item() for state in moments} == {3 * updates_in_a_step(args)}


@pytest.mark.parametrize("script", ["ppo_text2sql"], indirect=True)
def test_a_format_1_folder_keeps_its_best_step_when_extended(script):
    args = script.parse_args(["--run-dir=ppo_text2sql"])
    model = weights(args)
    assert resume(args, "--total-steps=3")["best_step"] == resume(args, "--total-steps=4")["best_step"] == 1
    assert torch.equal(weights(args), model)


@pytest.mark.parametrize("script", ["ppo_text2sql"], indirect=True)
def test_a_format_1_folder_on_the_default_data_keeps_the_sample_that_it_had(script):
    file = Path("ppo_text2sql/config.json")
    config = json.loads(file.read_text())
    config["args"]["data"] = None
    file.write_text(json.dumps(config))
    train, _, _ = script.load_data(script.parse_args(["--run-dir=ppo_text2sql"]))
    assert {task.db.stem for task in train} == {"music", "railway", "shop", "zoo"}


@pytest.mark.parametrize("script", ["grpo_rec"], indirect=True)
def test_a_format_1_folder_keeps_all_its_rows_for_rl(script):
    assert script.parse_args(["--run-dir=grpo_rec"]).rl_share == 0 < script.parse_args([]).rl_share


def test_a_format_1_folder_notices_another_reported_split(script):
    write_questions(Path("q.json"), [(text, f"{query};") for text, query in QUESTIONS])
    for file in map(Path, ["pairs.csv", "icd.jsonl", "shop/train/shop.csv"]):  # each row gets another target
        header, _, rows = file.read_text().partition("\n")
        target = "other" if file.name == "pairs.csv" else "12"
        file.write_text(header + "\n" + re.sub(r'(?<=,)\w+$|(?<=\[")\w+', target, rows, flags=re.MULTILINE))
    args = script.parse_args([f"--run-dir={FORMAT_1[script.__name__]}", "--total-steps=3"])
    assert_refused(args, "the data has changed")
