import json
from dataclasses import replace
from pathlib import Path

import pytest

import grpo_multiturn_sql
import ppo_detox
import ppo_text2sql
from tools import run_grid
from tools.run_grid import Settings

STAND_IN = """
import json, pathlib, sys
flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
here, run = pathlib.Path(__file__).parent, pathlib.Path(flags["run-dir"])
print(flags["size"], flags["name"], file=open(here / "calls", "a"))
if flags["size"] == "2" and not (here / "mended").exists():
    sys.exit("error: size 2 is broken")
(run / "metrics.jsonl").write_text('{"val/score": 0.9}\\n{"val/score": 0.25}\\n{"step": 3}\\n')
(run / "results.json").write_text(json.dumps({"scores": {"rl": int(flags["size"]) / 10}, "gain": {"mean": 0.5}}))
"""


def test_a_failed_run_is_passed_over_and_finished_ones_are_skipped(tmp_path, capsys):
    (tmp_path / "script.py").write_text(STAND_IN)
    settings = Settings(tmp_path / "script.py", ["size 1 2 3", "--name '../a b;$c'"], folder=tmp_path / "grid")
    with pytest.raises(SystemExit, match="1 of 3 runs failed"):
        run_grid.main(settings)
    records = json.loads((tmp_path / "grid" / "grid.json").read_text())
    assert [record["error"] for record in records] == [None, "exit status 1: error: size 2 is broken", None]
    assert all(Path(record["run_dir"]).parent == settings.folder for record in records)
    assert capsys.readouterr().out.splitlines()[-1].split()[-4:] == ["0.250", "0.300", "0.500", "done"]

    (tmp_path / "mended").touch()
    run_grid.main(settings)
    run_grid.main(replace(settings, grid=["size 1", "name x"], flags="--other=1"))
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == [f"{size} ../a b;$c" for size in (1, 2, 3, 2)] + ["1 x"]


@pytest.mark.parametrize("script", [grpo_multiturn_sql, ppo_text2sql, ppo_detox])
def test_every_script_reads_the_commands(script):
    settings = Settings(Path(script.__file__), ["learning_rate 1e-5 2e-5", "report False"], flags="--total-steps 3")
    run_dir, command = run_grid.plan(settings, run_grid.make_points(settings.grid)[1])
    assert script.parse_args(command[2:]) == script.Args(
        learning_rate=2e-5, report=False, total_steps=3, run_dir=str(run_dir)
    )


@pytest.mark.parametrize("grid", [["seed"], [""], ["seed 1", "seed 2"], ["run_dir a"], [f"{n} 1 2" for n in range(99)]])
def test_a_bad_grid(grid):
    with pytest.raises(ValueError, match="--grid"):
        run_grid.make_points(grid)


def test_the_table_ends_with_the_means_over_the_seeds_that_finished(capsys):
    runs = [("a", "1", 0.2, None), ("a", "2", 0.4, None), ("b", "1", 0.9, None), ("b", "2", 0.0, "failed")]
    records = [
        {"flags": {"lr": lr, "seed": seed}, "scores": {"rl": score, "gain low": 0}, "error": error, "log": ""}
        for lr, seed, score, error in runs
    ]
    run_grid.print_table(records)
    means = [line.split()[:6] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert means == [["a", "mean", "0.300", "-", "of", "2"], ["b", "mean", "0.900", "-", "of", "1"]]
