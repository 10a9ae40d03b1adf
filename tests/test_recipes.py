"""The recipes in benchmark/: their commands are ones that the scripts and tools accept."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest
import tyro

import grpo_multiturn_sql
import grpo_pointer_icd
import grpo_rec
import ppo_detox
import ppo_text2sql
from benchmark import detox_bars
from common import files, run_folder, tables
from tools import fit_judge, run_grid

BENCHMARK = Path(ppo_detox.__file__).parent / "benchmark"


@pytest.fixture
def commands(tmp_path):
    """What a recipe passes to Python, a list of words for each call. Its paths have spaces."""
    python, data = tmp_path / "echo", tmp_path / "my data"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@" ""')
    python.chmod(0o755)
    (data / "paradetox").mkdir(parents=True)
    (data / "paradetox" / "offensive_tweets.csv.gz").write_bytes(gzip.compress(b"text,label\n"))
    env = {"PATH": os.environ["PATH"], "PYTHON": str(python), "CLEANTUNE_DATA": str(data)}

    def run(recipe, *words):
        printed = subprocess.check_output([BENCHMARK / recipe, *words], cwd=tmp_path, env=env, text=True)
        return [call.splitlines() for call in printed.strip().split("\n\n")]

    return run


def checked(script, command):
    assert command[0] == Path(script.__file__).name
    args = script.parse_args(command[1:])
    script.check_args(args)
    return args


def test_the_main_recipe_keeps_the_splits_of_its_warm_start_and_votes_with_its_own_episodes(commands):
    start, run, control, *votes, no_tool = commands("grpo_multiturn_sql.sh")
    no_tool = checked(grpo_multiturn_sql, no_tool)
    start, run, *votes = (checked(grpo_multiturn_sql, command) for command in (start, run, *votes))
    assert run.model == f"{start.run_dir}/sft" and control[-1] == run.run_dir and not start.report
    for name in "data", "data_seed", "val_size", "schema_style", "system_prompt":
        assert getattr(start, name) == getattr(run, name)
    assert [vote.model for vote in votes] == ["runs/spider/sft", "runs/spider-control/sft", "runs/spider/model"]
    assert len({each.run_dir for each in (*votes, no_tool)}) == 4
    assert (no_tool.model, no_tool.max_turns, no_tool.eval_samples) == ("runs/spider/model", 0, 0)
    for name in "schema_style", "system_prompt", "max_turns", "max_turn_tokens":
        assert {getattr(vote, name) for vote in votes} == {getattr(run, name)}


def test_the_detox_recipe_fits_the_judges_that_it_uses(commands):
    *fits, warm_start, training = commands("ppo_detox.sh", "--no-report")
    fitted = {str(tyro.cli(fit_judge.Settings, args=command[2:]).output) for command in fits}
    args = checked(ppo_detox, training)
    assert fitted == {args.sta_model, args.fl_model, args.audit_model} and len(fitted) == 3
    start = checked(ppo_detox, warm_start)
    assert (args.model, args.report, start.report) == (f"{start.run_dir}/sft", False, False)


def test_the_published_detox_recipe_has_the_published_settings(commands):
    args = checked(ppo_detox, *commands("ppo_detox_published.sh"))
    assert (args.clip_coef, args.learning_rate, args.total_steps, args.alpha) == (0.15, 6e-6, 500, 0.4)
    assert (args.kl_coef, args.kl_target, args.kl_rate) == (0.2, 0.3, 0.1)
    assert ppo_detox.choose_judges(args)["sta"] == "s-nlp/roberta_toxicity_classifier"


@pytest.mark.parametrize("model", ["bart-base", "t5-small"])
def test_the_detox_grid_varies_bleu_and_leaves_the_reported_split_alone(commands, model):
    settings = tyro.cli(run_grid.Settings, args=commands("ppo_detox_grid.sh", model)[-1][2:])
    plans = [run_grid.plan(settings, point) for point in run_grid.make_points(settings.grid)]
    runs = [checked(ppo_detox, command[1:]) for _, command in plans]
    assert [(args.bleu_weight, args.report) for args in runs] == [(0, False), (0.4, False)]
    assert runs[0].data.endswith("my data/paradetox")


def test_the_spider_recipe_goes_on_from_its_warm_start_with_the_same_splits(commands):
    start, ppo = (checked(ppo_text2sql, command) for command in commands("ppo_text2sql.sh", "--reward-type=binary"))
    assert (ppo.model, ppo.reward_type) == (f"{start.run_dir}/sft", "binary")
    assert (ppo.val_size, ppo.data_seed, start.report) == (start.val_size, start.data_seed, False)


def test_the_amazon_recipe_gives_rl_the_real_rows_that_its_warm_start_never_had(commands):
    fit, start, run = commands("grpo_rec.sh")
    start, run = checked(grpo_rec, start), checked(grpo_rec, run)
    assert fit[2] == start.ranker == run.ranker and run.model == f"{start.run_dir}/sft" and not start.report
    assert (start.ranker_share, run.ranker_share, run.reward_type) == (1, 0, grpo_rec.Args.reward_type)


def test_the_top_recipe_scores_the_nearest_neighbours_in_both_orders(commands):
    args = checked(grpo_pointer_icd, *commands("grpo_pointer_icd.sh"))
    assert args.data.endswith("my data/top") and args.baselines == ["nearest", "reversed"]


def test_the_bars_show_the_warm_start_and_each_run_s_last_validation(tmp_path):
    grid = tmp_path / "t5-small"
    records = []
    for weight, scores in (0.0, [0.1, 0.9, 0.2]), (0.4, [0.1, 0.9, 0.3]):
        run = grid / str(weight)
        run.mkdir(parents=True)
        config = {"format_version": run_folder.FORMAT_VERSION, "args": {"bleu_weight": weight}}
        rows = [
            {"step": step} | {f"val/{name}": score for name in detox_bars.SAVED} for step, score in enumerate(scores)
        ]
        files.write_json(run / "config.json", config)
        files.write_lines(run / "metrics.jsonl", map(json.dumps, rows))
        records.append({"run_dir": f"runs/t5-small/{weight}"})  # relative to where the grid ran
    files.write_json(grid / "grid.json", records)

    detox_bars.main([grid], tmp_path / "bars.png", tmp_path / "bars.json")
    saved = tables.read_object(tmp_path / "bars.json")
    assert {name: row["score"] for name, row in saved["t5-small"].items()} == {
        "warm start": 0.1,
        "J": 0.2,
        "J + BLEU": 0.3,
    }
    assert [bar.get_height() for bar in detox_bars.draw(saved).axes[0].patches] == [0.1] * 3 + [0.2] * 3 + [0.3] * 3
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")
