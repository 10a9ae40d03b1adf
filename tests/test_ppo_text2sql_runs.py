"""ppo_text2sql.py from end to end: learning, the run folder, resuming and the command line."""

import functools
import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from conftest import QUESTIONS, make_db, write_questions
from run_helpers import metrics, read_lines, weights

import ppo_text2sql as script
from ppo_text2sql import Args

pytestmark = pytest.mark.usefixtures("overlap")
ROOT = Path(script.__file__).parent
load_tokenizer = functools.cache(script.sql_vocabulary.load_tokenizer)


@pytest.fixture(autouse=True)
def load_each_tokenizer_once(monkeypatch):
    monkeypatch.setattr(script.sql_vocabulary, "load_tokenizer", load_tokenizer)


@pytest.fixture
def args(tiny_seq2seq, tmp_path):
    """Its reward is a toy: a query is right if it holds an "e"."""
    make_db(tmp_path / "pets.sqlite")
    (tmp_path / "toy.py").write_text("def compute_reward(task, query):\n    return 'e' in query, {'n': len(query)}\n")
    return Args(
        data=str(write_questions(tmp_path / "questions.json")),
        reward_file=str(tmp_path / "toy.py"),
        run_dir=str(tmp_path / "run"),
        model=tiny_seq2seq["t5"],
        device="cpu",
        precision="fp32",
        sft_steps=0,
        sft_batch_size=2,
        total_steps=1,
        questions_per_step=2,
        max_new_tokens=2,
        update_epochs=2,
        gae_lambda=0.95,
        keep="last",
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_learns_from_reward_alone_and_not_with_the_sign_flipped(args, toy_seq2seq, monkeypatch, sign):
    whiten = script.rewards.whiten
    monkeypatch.setattr(script.rewards, "whiten", lambda *given: sign * whiten(*given))
    args = replace(args, model=toy_seq2seq, total_steps=20, group_size=16, max_new_tokens=1, val_size=0)
    args = replace(args, learning_rate=0.01, kl_coef=0.0, update_epochs=1, num_minibatches=1, report=False)
    script.main(args)
    rows = metrics(args)[1:]
    start, end = (sum(row["charts/reward"] for row in part) / 3 for part in (rows[:3], rows[-3:]))
    assert 0.3 < start < 0.7
    assert end > 0.9 if sign == 1 else end < 0.1
    assert max(row["losses/sampler_gap"] for row in rows) < 1e-4  # so the sampler had each step's new weights


def test_the_value_head_learns(args):
    Path(args.reward_file).write_text("def compute_reward(task, query):\n    return 0.7, {}\n")
    args = replace(args, group_size=1, total_steps=15, learning_rate=0.0, value_learning_rate=0.01, report=False)
    script.main(replace(args, questions_per_step=8))
    losses = [row["losses/value_loss"] for row in metrics(args)[1:]]
    assert losses[-1] < 0.2 * losses[0]


def test_bf16_keeps_fp32_master_weights_and_logs_the_gap(args):
    args = replace(args, precision="bf16", learning_rate=1e-6, warmup_steps=0, update_epochs=1, num_minibatches=1)
    script.main(args)
    change = (weights(args) - weights(args, "sft")).abs().max()
    assert weights(args).dtype == torch.float32 and 5e-7 < change < 2e-6
    assert 0 < metrics(args)[1]["losses/sampler_gap"] < 0.2


def test_equal_prompts_keep_their_own_targets(args, tmp_path):
    Path(args.reward_file).write_text("def compute_reward(task, query):\n    return int(task.gold[-1]), {}\n")
    data = str(write_questions(tmp_path / "q.json", [("Same?", "SELECT 1"), ("Same?", "SELECT 2")]))
    script.main(replace(args, data=data, eval_data=data, val_size=0, kl_coef=0.0))
    assert (metrics(args)[1]["charts/reward"], metrics(args)[1]["losses/grad_norm"]) == (1.5, 0)


def test_three_rows_are_enough(args, tmp_path):
    data = str(write_questions(tmp_path / "q.json", QUESTIONS[:3]))
    assert script.main(replace(args, data=data, sft_steps=1, max_new_tokens=20))["n"] == 1
    assert {"val/score", "reward/n"} <= metrics(args)[1].keys()


def test_a_long_prompt_is_skipped_in_training_and_scores_zero(args, tmp_path, capsys):
    gold = "SELECT id FROM pet"
    data = str(write_questions(tmp_path / "q.json", [("Short?", gold), ("Long? " * 99, gold)]))
    args = replace(args, data=data, eval_data=data, val_size=0, max_input_tokens=99, max_new_tokens=12, total_steps=0)
    results = script.main(replace(args, sft_steps=30, sft_learning_rate=0.03))
    assert "1 training questions (1 more are too long)" in capsys.readouterr().out
    assert (results["n"], results["scores"]["rl"], results["details"]["rl"]["too_long"]) == (2, 0.5, 1)


def test_sampled_evaluation_and_the_guarded_score(args, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "rollout", lambda *_: ["SELECT count(*) FROM pet", "SELECT 6", "SELECT 0", ""])
    data = str(write_questions(tmp_path / "q.json", QUESTIONS[:1]))
    results = script.main(replace(args, eval_data=data, eval_only=True, eval_samples=4))
    assert results["scores"] == {"model": 0.5} and "gain" not in results
    assert (results["details"]["model"]["guarded"], results["details"]["model"]["pass@4"]) == (0.25, 1)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tiny_seq2seq, tmp_path, name):
    data = str(write_questions(tmp_path / "q.json", [("Young pets?", "SELECT id FROM pet WHERE age <= 3")]))
    args = replace(args, model=tiny_seq2seq[name], data=data, eval_data=data, val_data=data, reward_file=None)
    args = replace(args, sft_steps=60, sft_eval_every=30, sft_learning_rate=0.02, total_steps=2, max_new_tokens=20)
    results = script.main(args)
    run = Path(args.run_dir)
    assert results == json.loads((run / "results.json").read_text()) and results["scores"] == {"sft": 1, "rl": 1}
    assert json.loads((run / "config.json").read_text())["args"] == asdict(args)
    assert [row["step"] for row in metrics(args) if "val/score" in row] == [-30, 0, 2]
    manual = (ROOT / "docs" / "ppo_text2sql.md").read_text()
    assert not {name for row in read_lines(args, "metrics.jsonl") for name in row if f"`{name}`" not in manual}
    (written,) = read_lines(args, "predictions.jsonl")[0]["output"]
    assert "<=" in written["answer"] and written["reward"] == written["reward_parts"]["f1"] == 1

    again = replace(args, model=str(run / "model"), eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["scores"] == {"model": 1}
    assert read_lines(again, "predictions.jsonl") == read_lines(args, "predictions.jsonl")


def test_the_price_of_kl_adapts_and_by_default_the_best_step_is_kept(args, monkeypatch):
    evaluate, scores = script.evaluate, iter([0.4, 0.1, 0.5, 0.2, 0.3, 0])
    monkeypatch.setattr(script, "evaluate", lambda *given: evaluate(*given) | {"summary": {"score": next(scores, 0)}})
    args = replace(args, total_steps=4, eval_every=1, learning_rate=0.01, kl_target=1e-3, keep=Args.keep)
    assert script.main(args)["best_step"] == 2
    rows = metrics(args)
    assert abs(rows[1]["losses/kl"]) < 1e-4 and len({row["charts/kl_coef"] for row in rows[1:]}) > 2


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": "nowhere.json"}, "nowhere.json: no such file"),
        ({"reward_file": "nowhere.py"}, "--reward-file nowhere.py"),
        ({"reward_file": str(ROOT / "common" / "__init__.py")}, "gives no compute_reward"),
        ({"template": "{question} {table}"}, "--template"),
        ({"top_p": 1.5}, "--top-p"),
        ({"num_minibatches": 3}, "--num-minibatches"),
        ({"kl_coef": 2.0}, "--kl-coef-max"),
        ({"max_input_tokens": 5}, "--max-input-tokens"),
        ({"sft_steps": 1}, "--max-new-tokens"),
        ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "not an encoder-decoder"),
        ({"model": "facebook/bart-base", "max_input_tokens": 2000}, "1024 positions"),
    ],
)
def test_a_mistake_exits_with_one_line_before_any_model_loads(args, monkeypatch, change, message):
    monkeypatch.setattr(script, "load_agent", None)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(replace(args, **change))
    assert "\n" not in str(error.value) and not Path(args.run_dir).exists()


def test_the_published_recipes_flags_run(args):
    recipe = (ROOT / "benchmark" / "ppo_text2sql_juierror.sh").read_text().split("ppo_text2sql.py")[-1]
    published = script.parse_args([word for word in shlex.split(recipe) if word not in ("\n", "$@")])
    assert (published.sft_steps, published.temperature, published.top_k, published.top_p) == (0, 0.8, 100, 0.85)
    small = {name: getattr(args, name) for name in ("model", "data", "run_dir", "total_steps", "max_new_tokens")}
    assert script.main(replace(published, **small))["scores"].keys() == {"sft", "rl"}
