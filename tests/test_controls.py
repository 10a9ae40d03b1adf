import importlib
import json
from dataclasses import asdict

import pytest
from conftest import write_shop

from benchmark import controls
from benchmark.controls import Settings


def test_the_extra_steps_fill_rl_s_time_and_leave_out_work_that_is_done_once():
    history = [{"time/sft": 100}, {"time/sft": 1}, {"time/sft": 3, "time/val": 50}, {"time/rl": 9}, {"time/rl": 5}]
    assert controls.extra_steps(history) == 7
    with pytest.raises(ValueError, match="at least 2 steps"):
        controls.extra_steps([{"val/score": 0.5}, {"time/rl": 9}])


@pytest.mark.parametrize("name", controls.DEMOS)
def test_saved_arguments_parse_back_to_themselves(name):
    script = importlib.import_module(name)
    args = script.parse_args([*controls.DEMOS[name], "--seed=7"])
    assert script.parse_args(controls.as_flags(json.loads(json.dumps(asdict(args))))) == args


def test_rl_s_lead_is_paired_by_example_and_averaged_over_seeds(tmp_path):
    folders = []
    for number, scores in enumerate([[1, 0], [0.5, 0.5], [0.5, 0], [0.5, 0]]):
        folders.append(tmp_path / str(number))
        controls.write_json(folders[-1] / "results.json", {"scores": {"sft": number, "rl": -number}})
        controls.write_json(folders[-1] / "config.json", {"args": {"sft_steps": 10 * number}})
        lines = [json.dumps({"scores": {"score": score}}) for score in scores]
        (folders[-1] / "predictions.jsonl").write_text("\n".join(lines))
    assert controls.compare(folders[:2], folders[2:]) == {
        "scores": {"sft": [0, 1], "control": [2, 3], "rl": [0, -1]},
        "sft_steps": {"sft": [0, 10], "control": [20, 30]},
        "rl_minus_control": {"mean": 0.25, "low": 0.25, "high": 0.25},
    }


def test_a_demo_gets_a_control_with_more_supervised_steps_and_no_rl(tmp_path, monkeypatch, capsys):
    shop = write_shop(tmp_path / "shop", [([n], n + 1) for n in range(5)])
    flags = [f"--data={shop}", "--sft-steps=3", "--total-steps=3", "--histories-per-step=2", "--device=cpu"]
    flags += ["--rl-share=0.3"]
    monkeypatch.setitem(controls.DEMOS, "grpo_rec", flags)
    monkeypatch.setenv("PYTHONPATH", "")
    controls.main(Settings(("grpo_rec",), (4,), folder=tmp_path, output=tmp_path / "table.json"))
    row = capsys.readouterr().out.splitlines()[-1]

    run, control = tmp_path / "grpo_rec-4", tmp_path / "grpo_rec-4-control"
    steps = 3 + controls.extra_steps(controls.read_lines(run / "metrics.jsonl"))
    assert [line["step"] for line in controls.read_lines(control / "metrics.jsonl")] == list(range(1 - steps, 1))
    changed = {"sft_steps": steps, "total_steps": 0, "rl_share": 0, "run_dir": str(control)}
    before, after = (controls.read_object(folder / "config.json")["args"] for folder in (run, control))
    assert after == before | changed and after["seed"] == 4
    assert controls.read_object(tmp_path / "table.json")["grpo_rec"]["sft_steps"] == {"sft": [3], "control": [steps]}

    controls.main(Settings(runs=(run,), output=tmp_path / "table.json"))
    assert list(controls.read_object(tmp_path / "table.json")) == ["grpo_rec", str(run)]
    assert capsys.readouterr().out.splitlines()[-1] == row.replace("grpo_rec", str(run))
    with pytest.raises(SystemExit, match="not a finished run"):
        controls.main(Settings(runs=(tmp_path,)))


def test_a_run_from_another_s_warm_start_gets_a_control_that_goes_on_from_there(tmp_path, monkeypatch):
    def write_run(name, args, history):
        controls.write_json(tmp_path / name / "config.json", {"args": args})
        controls.write_json(tmp_path / name / "results.json", {})
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, history)))

    write_run("start", {"sft_steps": 3, "sft_batch_size": 32}, [{"time/sft": 9}, {"time/sft": 2}, {"time/rl": 50}])
    args = {"model": str(tmp_path / "start" / "sft"), "sft_steps": 0, "sft_batch_size": 8, "total_steps": 2}
    write_run("rl", args, [{"time/rl": 6}, {"time/rl": 4}])
    monkeypatch.setattr(controls, "train", lambda script, flags, run_dir: flags)
    expected = args | {"sft_steps": 5, "sft_batch_size": 32, "total_steps": 0, "track": False}
    assert controls.train_control(tmp_path / "rl") == controls.as_flags(expected)

    args = {"sft_steps": 10, "sft_size": 8, "total_steps": 3, "questions_per_step": 4, "candidates": None}
    write_run("pointer", args, [{}])
    expected = args | {"sft_steps": 25, "sft_size": 20, "total_steps": 0, "track": False}
    assert controls.train_control(tmp_path / "pointer") == controls.as_flags(expected)
