"""grpo_multiturn_sql.py: which questions each stage gets, refilled groups, a long warm start, and the vote."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from multiturn_fixtures import args, common_args, toy_task  # noqa: F401
from run_helpers import Killed, metrics, read_lines, weights
from safetensors.torch import load_file

import grpo_multiturn_sql as script
from common import sql_draws, sql_lessons, sql_scores, sql_tasks
from common.sql_tasks import Task

TASKS = [Task(f"Q{n}", Path(f"db{n % 5}"), f"SELECT {n}") for n in range(20)]


@pytest.fixture
def draws(tmp_path):
    (tmp_path / "episodes.jsonl").touch()
    return sql_draws.Draws(TASKS, "seed", tmp_path / "episodes.jsonl")


def group(task, *advantages):
    about = {"db_id": task.db.stem, "question": task.question, "reference": task.gold}
    return [about | {"advantage": each} for each in advantages]


def test_without_ties_the_draws_are_plain_epochs(draws):
    draws.note(group(TASKS[0], 1, -1))
    assert all(draws.draw(step, 0, 4) == sql_tasks.draw(TASKS, step, 4, "seed") for step in range(1, 9))


@pytest.mark.parametrize("refill", [0, 1])
def test_a_question_that_keeps_tying_comes_up_less_often_until_it_has_signal(draws, refill):
    for _ in range(3):
        draws.note([record for task in TASKS[:10] for record in group(task, 0, 0)])
    draws.note(group(TASKS[0], 1, -1))
    counts = Counter(task for step in range(1, 501) for task in draws.draw(step, refill, 4))
    tied, others = (sum(counts[task] for task in part) / len(part) for part in (TASKS[1:10], TASKS[10:]))
    assert 0.05 < tied / others < 0.2 and counts[TASKS[0]] > 0.7 * others


def test_a_refill_repeats_no_question_while_there_are_others(draws):
    assert set(Counter(draws.draw(1, 1, 40)).values()) == {2}


def test_a_share_is_whole_databases_or_with_one_database_whole_queries():
    for seed in range(20):
        taught, kept = sql_draws.share_out(TASKS, random.Random(seed).uniform(0.01, 0.99), seed)
        assert taught and kept and Counter(taught + kept) == Counter(TASKS)
        assert {task.db for task in taught}.isdisjoint(task.db for task in kept)
    assert [len(part) for part in sql_draws.share_out(TASKS[::5], 0.25, 0)] == [3, 1]
    with pytest.raises(ValueError, match="--rl-share"):
        sql_draws.share_out(TASKS[:1], 0.5, 0)


def test_rl_gets_the_share_and_the_warm_start_the_rest(args, toy_task, monkeypatch):
    taught, turns = set(), sql_lessons.Course.turns
    monkeypatch.setattr(sql_lessons.Course, "turns", lambda *given: taught.add(given[2].question) or turns(*given))
    args = replace(args, rl_share=0.5, sft_steps=4, total_steps=3, val_size=0, report=False)
    script.main(args)
    practised = {episode["question"] for episode in read_lines(args, "episodes.jsonl")}
    assert taught.isdisjoint(practised) and len(taught) == 3 and len(practised) == 2


@pytest.mark.parametrize(
    "signal, changes, sizes",
    [
        ([1, 0, 0], {}, [3]),
        ([0, 0, 0, 0, 1, 0], {}, [3, 3]),
        ([1, 0, 0, 0, 1, 1], {"min_groups": 3}, [3, 2, 1]),
        ([1] + [0] * 6, {"min_groups": 2}, [3, 2, 2]),
        ([0, 0, 0], {"max_refills": 0}, [3]),
    ],
)
def test_tied_groups_are_refilled_up_to_the_limit(args, toy_task, monkeypatch, signal, changes, sizes):
    values, seen, rollout = iter([value for each in signal for value in (0, each)]), [], script.rollout
    monkeypatch.setattr(script, "episode_reward", lambda *_: next(values))
    monkeypatch.setattr(script, "rollout", lambda *given: seen.append(len(given[3]) // 2) or rollout(*given))
    args = replace(args, questions_per_step=3, group_size=2, sql_workers=1, val_size=0, report=False, **changes)
    script.main(args)
    row = metrics(args)[-1]
    assert seen == sizes and row["charts/refilled"] == sum(sizes) - 3
    assert row["charts/no_signal"] == pytest.approx(1 - sum(signal) / len(signal))
    assert [episode["reward"] for episode in read_lines(args, "episodes.jsonl")][1::2] == signal
    assert (row["losses/grad_norm"] > 0) == any(signal)


def test_a_resumed_run_remembers_the_ties(args, toy_task, monkeypatch):
    monkeypatch.setattr(script, "compute_reward", lambda _, task, answer: float("e" in answer and "pet" in task.gold))
    args = replace(args, total_steps=8, val_size=0, report=False, max_turn_tokens=1)
    broken = replace(args, run_dir=f"{args.run_dir}-broken")
    for each in args, replace(broken, total_steps=4), broken:
        script.main(each)
    assert read_lines(broken, "episodes.jsonl") == read_lines(args, "episodes.jsonl")
    asked = Counter("pet" in episode["reference"] for episode in read_lines(args, "episodes.jsonl"))
    assert asked[True] > asked[False] > 0


def test_a_long_warm_start_validates_saves_and_resumes(args, monkeypatch):
    args = replace(args, sft_steps=12, sft_eval_every=5, save_every=1, total_steps=0, report=False)
    script.main(args)
    assert [row["step"] for row in metrics(args) if "val/score" in row] == [-7, -2, 0]

    broken, step, calls = replace(args, run_dir=f"{args.run_dir}-broken"), script.optimizer_step, []

    def die_once(*given):
        calls.append(1)
        if len(calls) == 12:
            raise Killed
        return step(*given)

    monkeypatch.setattr(script, "optimizer_step", die_once)
    with pytest.raises(Killed):
        script.main(broken)
    script.main(broken)
    assert len(calls) <= 15 and metrics(broken) == metrics(args) and torch.equal(weights(broken), weights(args))


def test_frozen_embeddings_stay_and_the_compact_schema_has_names_alone(args, toy_task):
    args = replace(args, freeze_embeddings=True, schema_style="words", sft_steps=2, group_size=8)
    script.main(args)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (args.model, f"{args.run_dir}/model"))
    same = {name for name in before if torch.equal(before[name].float(), after[name])}
    assert same == {"model.embed_tokens.weight"}
    (record,) = read_lines(args, "predictions.jsonl")
    assert "owner: id name city | pet: id name age owner_id" in record["input"][1]["content"]


@pytest.mark.parametrize(
    "rows, winner", [([None, None, "a"], 2), (["a", "b", "b"], 1), (["a", "b", "b", "a"], 0), ([None, None], 0)]
)
def test_the_vote_is_by_rows_among_the_queries_that_ran(rows, winner):
    samples = [{"rows": each, "score": number == winner} for number, each in enumerate(rows)]
    assert sql_scores.make_record(TASKS[0], "", samples, ["score"])["scores"]["vote"] == 1
