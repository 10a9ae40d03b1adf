"""grpo_multiturn_sql.py's run folder: what it refuses, and stopping, resuming and extending."""

import errno
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from conftest import QUESTIONS, write_questions
from multiturn_fixtures import args, common_args, toy_task  # noqa: F401
from run_helpers import Killed, metrics, read_lines, run_with_failing_writes, weights

import grpo_multiturn_sql as script
from tools import ask, compare_runs

pytestmark = pytest.mark.usefixtures("toy_task")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


def assert_refused(args, message):
    """With one line, and with the folder left as it was."""
    before = contents(args.run_dir)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(args)
    assert "\n" not in str(error.value) and contents(args.run_dir) == before


def assert_same_run(args, expected):
    assert metrics(args) == metrics(expected) and torch.equal(weights(args), weights(expected))
    assert read_lines(args, "episodes.jsonl") == read_lines(expected, "episodes.jsonl")


def at_update(monkeypatch, number, action):
    """Call `action` in the middle of that update, counting the warm start's too."""
    calls, step = [], script.optimizer_step

    def optimizer_step(*given):
        norm = step(*given)
        calls.append(1)
        if len(calls) == number:
            action()
        return norm

    monkeypatch.setattr(script, "optimizer_step", optimizer_step)


def kill():
    raise Killed


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def resume(args, *flags):
    return script.main(script.parse_args(["--run-dir", args.run_dir, *flags]))


@pytest.fixture(scope="module")
def unbroken(common_args, tmp_path_factory):
    """The settings of a run that uses all the state there is, after it ran to its end."""
    args = replace(common_args, sft_steps=2, total_steps=4, save_every=2, eval_every=2, kl_coef=0.1, learning_rate=0.01)
    args = replace(args, run_dir=str(tmp_path_factory.mktemp("unbroken")), eval_base=False)
    with pytest.MonkeyPatch.context() as patch:
        toy_task.__wrapped__(patch)
        script.main(args)
    assert metrics(args)[-1]["losses/kl"] > 0
    return args


@pytest.fixture
def finished(unbroken, tmp_path):
    return replace(unbroken, run_dir=str(shutil.copytree(unbroken.run_dir, tmp_path / "finished")))


# --------------------------------------------------------------------------------------------------- Whose folder it is


@pytest.mark.parametrize("name", ["sft/notes.txt", "script.py", "metrics.jsonl", "config.json", ".env"])
def test_a_user_s_folder_is_refused_before_any_model_loads(args, monkeypatch, name):
    monkeypatch.setattr(script, "load_model", None)
    Path(args.run_dir, name).parent.mkdir(parents=True)
    Path(args.run_dir, name).write_text('{"mine": 1}')
    assert_refused(args, "neither empty nor a run")
    assert not Path(args.run_dir, ".lock").exists()


@pytest.mark.parametrize(
    "text", ["// mine", "[]", '{"format_version": 1}', '{"format_version": 9, "args": {"seed": 1}}']
)
def test_a_config_that_is_not_a_run_s_is_refused(args, text):
    Path(args.run_dir).mkdir()
    Path(args.run_dir, "config.json").write_text(text)
    assert_refused(script.parse_args(["--run-dir", args.run_dir]), "neither empty nor a run")


def test_another_script_s_run_is_refused(args):
    Path(args.run_dir).mkdir()
    Path(args.run_dir, "config.json").write_text('{"format_version": 1, "args": {"data": null, "j_weight": 1}}')
    assert_refused(script.parse_args(["--run-dir", args.run_dir]), "nor a run of this script")


@pytest.mark.parametrize("change", [{}, {"eval_only": True, "save": False}])
def test_an_input_model_in_the_run_folder_is_untouched(args, finished, change):
    shutil.copytree(args.model, f"{args.run_dir}/sft")
    assert_refused(replace(args, model=f"{args.run_dir}/sft", **change), "neither empty")
    assert_refused(replace(finished, model=f"{finished.run_dir}/sft", **change), "started with --model")


def test_a_second_command_on_a_folder_in_use_is_refused(args, monkeypatch):
    at_update(monkeypatch, 1, lambda: assert_refused(args, "another command is using"))
    assert script.main(args) == script.main(args)


# ------------------------------------------------------------------------------------------------------- Changed inputs


@pytest.mark.parametrize("change", ["a row of the data", "a row of the database", "the notes"])
def test_changed_data_is_refused(args, db, change):
    notes = db.with_name("notes.txt")
    notes.write_text("Ages are in years.")
    args = replace(args, data=str(write_questions(db.with_name("q.json"))), schema_notes=str(notes), report=False)
    script.main(args)
    if change == "a row of the data":
        write_questions(Path(args.data), QUESTIONS[1:])
    elif change == "the notes":
        notes.write_text("Ages are in months.")
    else:
        with sqlite3.connect(db) as connection:
            connection.execute("UPDATE pet SET age = 4 WHERE id = 1")
    assert_refused(replace(args, total_steps=2), "the data has changed")


def test_a_changed_model_does_not_get_its_old_score(args, finished):
    args = replace(args, model=f"{finished.run_dir}/model", eval_only=True)
    script.main(args)
    shutil.copy(f"{finished.run_dir}/sft/model.safetensors", args.model)
    assert_refused(args, "the model has changed")


def test_changed_flags_are_refused_by_name(finished):
    assert_refused(replace(finished, seed=2), "--seed 1")
    assert_refused(replace(finished, total_steps=3), "has taken 4 steps")


# ------------------------------------------------------------------------------------------------ Stopping and going on


def test_a_run_killed_at_any_write_resumes_to_the_same_end(unbroken, monkeypatch, tmp_path):
    args = replace(unbroken, run_dir=str(tmp_path / "run"))
    assert run_with_failing_writes(script, args, monkeypatch) == 3
    assert_same_run(args, unbroken)


@pytest.mark.parametrize("update", range(1, 7))
@pytest.mark.parametrize("stop", [kill, ctrl_c])
def test_a_run_stopped_at_any_step_resumes_from_its_folder_alone(unbroken, monkeypatch, tmp_path, update, stop):
    args = replace(unbroken, run_dir=str(tmp_path / "run"))
    at_update(monkeypatch, update, stop)
    with pytest.raises(Killed if stop is kill else SystemExit) as error:
        script.main(args)
    if stop is ctrl_c:
        assert f"--run-dir {args.run_dir}" in str(error.value)
        assert torch.load(f"{args.run_dir}/checkpoint.pt")["history"][-1]["step"] == update - 2
        transformers.AutoModelForCausalLM.from_pretrained(f"{args.run_dir}/model")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resume(args)
    assert_same_run(args, unbroken)


def test_a_real_ctrl_c_on_far_too_many_steps_then_the_intended_number(args):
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


def test_a_second_ctrl_c_stops_at_once(args, monkeypatch):
    at_update(monkeypatch, 1, lambda: (ctrl_c(), ctrl_c()))
    with pytest.raises(SystemExit, match="go on with"):
        script.main(args)
    assert metrics(args)[-1]["step"] == 0


def test_it_runs_outside_the_main_thread_as_under_a_sweep_agent(args):
    thread = threading.Thread(target=script.main, args=[args])
    thread.start()
    thread.join()
    assert Path(args.run_dir, "results.json").exists()


def test_a_finished_run_only_prints_its_results(finished, monkeypatch):
    Path(finished.run_dir, "checkpoint.pt").unlink()
    before = contents(finished.run_dir)
    monkeypatch.setattr(script, "rollout", None)
    assert [resume(finished)] == [json.loads(Path(finished.run_dir, "results.json").read_text())]
    assert contents(finished.run_dir) == before


def test_an_extended_run_equals_a_longer_one_and_scores_its_start_once(unbroken, tmp_path, capsys):
    args = replace(unbroken, total_steps=2, run_dir=str(tmp_path / "run"))
    script.main(args)
    Path(args.run_dir, "script.py").write_text("# as it was")
    capsys.readouterr()
    resume(args, "--total-steps=4")
    printed = capsys.readouterr()
    assert "script has changed" in printed.err and "scoring rl" in printed.out and "scoring sft" not in printed.out
    assert_same_run(args, unbroken)


def test_extending_with_no_report_leaves_no_stale_results_and_scores_later(finished):
    assert resume(finished, "--total-steps=5", "--no-report") == {}
    assert not [name for name in os.listdir(finished.run_dir) if name.startswith(("results", "predictions", "gold"))]
    before = read_lines(finished, "metrics.jsonl")
    assert resume(finished)["total_steps"] == 5 and read_lines(finished, "metrics.jsonl") == before


def test_no_step_is_taken_at_a_learning_rate_of_zero(args):
    args = replace(args, decay_steps=1)
    script.main(args)
    assert_refused(replace(args, total_steps=2), "--decay-steps")
    resume(args, "--total-steps=2", "--decay-steps=2")
    assert metrics(args)[-1]["charts/learning_rate"] > 0


def test_a_run_that_ran_out_of_memory_goes_on_in_smaller_batches(args, monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    at_update(monkeypatch, 1, run_out)
    with pytest.raises(SystemExit, match="out of memory.*--run-dir"):
        script.main(args)
    assert resume(args, "--micro-batch-tokens=8", "--rollout-tokens=512", "--activation-checkpointing")["n"] == 1


def test_wandb_gets_each_step_once(args, monkeypatch):
    tracker = MagicMock()
    monkeypatch.setattr(script.wandb, "init", lambda *_, **__: tracker)
    tracker.__exit__.return_value = None
    args = replace(args, track=True, total_steps=5, save_every=0)
    for update in 4, 2:
        at_update(monkeypatch, update, kill)
        with pytest.raises(Killed):
            script.main(args)
    resume(args)
    assert [call.args[0]["step"] for call in tracker.log.call_args_list] == list(range(6))


# ------------------------------------------------------------------------------------------------------------- Failures


@pytest.mark.parametrize("writer", [(torch, "save"), (transformers.PreTrainedModel, "save_pretrained")])
def test_a_full_disk_is_one_line_and_spoils_nothing(finished, monkeypatch, writer):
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


@pytest.mark.parametrize("change", [{"learning_rate": 1e30}, {"sft_steps": 3, "sft_learning_rate": 1e30}])
def test_divergence_is_one_line(args, change):
    with pytest.raises(SystemExit, match="diverged.*learning-rate"):
        script.main(replace(args, total_steps=3, group_size=16, **change))


def test_a_run_folder_as_the_model_is_explained(args, finished):
    assert_refused(replace(args, model=finished.run_dir), "is a run folder; name its model/")


# ----------------------------------------------------------------------------------------------------------------- Keep


@pytest.mark.parametrize(
    "keep, scores, kept", [("best", [3, 5, 5, 4], 2), ("best", [5, 4, 4, 3], 0), ("last", [5, 4, 4, 3], 3)]
)
def test_keep_chooses_on_validation_also_across_a_resume(args, monkeypatch, tmp_path, keep, scores, kept):
    args = replace(args, total_steps=3, eval_every=1, learning_rate=0.01, group_size=16)
    plain = replace(args, total_steps=kept, run_dir=str(tmp_path / "plain"))
    script.main(plain)

    log = script.Run.log
    monkeypatch.setattr(
        script.Run, "log", lambda run, step, row, *rest: log(run, step, row | {"val/score": scores[step]}, *rest)
    )
    at_update(monkeypatch, 3, kill)
    with pytest.raises(Killed):
        script.main(replace(args, keep=keep))
    assert resume(args)["kept_step"] == kept and torch.equal(weights(args), weights(plain))
    assert read_lines(args, "predictions.jsonl") == read_lines(plain, "predictions.jsonl")
    if keep == "best":  # only model/ has those weights
        shutil.rmtree(f"{args.run_dir}/model")
        assert_refused(replace(args, keep=keep, total_steps=4), "model is missing")


# ------------------------------------------------------------------------------------------------------------- Format 1


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Two runs of 2 steps that commit 2d1e3a9 wrote, on a toy task: `sample` on its default data, `lora` on a file."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float(answer.isascii()))


@pytest.mark.parametrize("name", ["sample", "lora"])
def test_a_format_1_folder_opens_reports_and_extends(format_1, name):
    args = script.parse_args(["--run-dir", name])
    results, rows, model = script.main(args), read_lines(args, "metrics.jsonl"), weights(args)
    predictions = read_lines(args, "predictions.jsonl")
    assert results == compare_runs.read_run(Path(name)).results and ask.ask(name, "pets.sql", "Who?").turns

    shutil.rmtree(f"{name}/model")
    for file in "results.json", "scored/step_2.json":
        Path(name, file).unlink()
    assert script.main(args)["scores"] == results["scores"] and read_lines(args, "predictions.jsonl") == predictions
    torch.testing.assert_close(weights(args), model)

    assert resume(args, "--total-steps=3")["n"] == results["n"] and not torch.equal(weights(args), model)
    assert read_lines(args, "metrics.jsonl")[:-1] == rows
    assert {state["step"].item() for state in torch.load(f"{name}/checkpoint.pt")["optimizer"].values()} == {3}


def test_a_format_1_folder_notices_another_reported_split(format_1):
    write_questions(Path("q.json"), [(text, f"{query} LIMIT 1") for text, query in QUESTIONS])
    assert_refused(script.parse_args(["--run-dir=lora", "--total-steps=3"]), "the data has changed")
