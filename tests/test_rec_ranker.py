"""The linear ranker as a baseline, a reward and a teacher, and the rows that grpo_rec.py keeps for RL."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import write_shop
from run_helpers import metrics, read_lines

import grpo_rec as script
from common import rec_ranker, rec_tasks
from common.rec_ranker import FEATURES, Ranker
from common.rec_tasks import Catalogue, Row
from tools import fit_ranker

INDEX = {"a": ["<a_0>", "<b_0>"], "b": ["<a_0>", "<b_1>"], "c": ["<a_1>", "<b_0>"], "d": ["<a_1>", "<b_1>"]}
DETAILS = {"a": {"title": "Red hat", "brand": "X"}, "b": {"title": "sock"}, "d": {"title": "red HAT", "brand": "X"}}
TRAIN = [Row(["a"], "b", {}), Row(["c", "a"], "b", {}), Row(["b"], "c", {})]


@pytest.fixture
def catalogue():
    return Catalogue(INDEX, DETAILS, TRAIN)


def test_the_features_by_hand(catalogue):
    features = Ranker(catalogue, TRAIN, torch.zeros(len(FEATURES))).features([2, 0])
    features[[0, 1, 3, 4]] = features[[0, 1, 3, 4]].expm1()
    features[2] = features[2].square()
    expected = [
        [0, 2, 0, 0],
        [0, 3, 0, 0],
        [0, 2 / math.sqrt(7 * 9) + 0.5 * 2 / math.sqrt(7 * 9), 0, 0],  # a and c have 2 meetings each, and b has 4
        [0, 2, 1, 0],
        [0, 0, 1, 0],
        [1, 0, 0, 1],
        [2 / 3, 0, 0, 2 / 3],
        [1, 0, 0, 1],
    ]
    expected += [[1, 0, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0]]
    torch.testing.assert_close(features, torch.tensor(expected))


def test_it_rewards_ranks_and_invents_by_the_same_logits(catalogue):
    ranker = Ranker(catalogue, TRAIN, torch.eye(len(FEATURES))[0])
    assert ranker.reward(TRAIN[1:], torch.tensor([[1, 2]] * 2)) == pytest.approx([math.log(3), 0, 0, math.log(2)])
    assert ranker.rank(TRAIN, 1) == [["b"], ["b"], ["c"]]
    torch.manual_seed(0)
    after_a = [row.target for row in ranker.invent(TRAIN[:1] * 1000) if row.history == ["a"]]
    assert len(after_a) == pytest.approx(775, abs=40)
    assert after_a.count("b") / len(after_a) == pytest.approx(9 / 12, abs=0.05)


def test_it_teaches_its_best_items_for_invented_rows_and_the_true_one_for_others(catalogue):
    ranker = Ranker(catalogue, TRAIN, torch.eye(len(FEATURES))[0])
    targets, weights = ranker.teach([Row(["a"], "d", {})] * 2, invented=1)
    assert targets[0, 0] == 1 and sorted(targets[0].tolist()) == [0, 1, 2, 3]
    assert targets[1].tolist() == [3] * 4
    torch.testing.assert_close(weights, torch.tensor([[12, 6, 4, 3]] * 2) / 25)


def test_the_rows_that_it_is_fitted_on_are_not_in_its_counts(catalogue):
    """The newest pair was never seen before, so trusting what has followed would be wrong there."""
    weights = fit_ranker.fit(catalogue, [Row(["a"], "b", {})] * 9 + [Row(["a"], "c", {})])
    assert weights[FEATURES.index("follows the last")] < 0


@pytest.fixture
def args(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = write_shop(tmp_path / "shop", [([n % 11, n % 10], n % 10 + 1) for n in range(110)])
    return script.Args(shop, device="cpu", precision="fp32", layers=1, width=32, run_dir="run", group_size=12)


def test_the_tool_s_file_is_a_baseline_and_a_reward_that_teaches(args):
    assert fit_ranker.main(["ranker.json", "--data", args.data])["validation"]["score"] == 1
    args = replace(args, ranker="ranker.json", reward_type="ranker", ranker_share=0.5, sft_steps=0)
    results = script.main(replace(args, total_steps=40, histories_per_step=16, learning_rate=1e-2))
    assert results["scores"]["ranker"] == 1 and results["scores"]["rl"] > results["scores"]["sft"] + 0.2
    assert "reward/ranker" in metrics(args)[-1]
    with pytest.raises(SystemExit, match="exists"):
        fit_ranker.main(["ranker.json", "--data", args.data])


def test_a_missing_or_wrong_file_is_named(args, catalogue):
    with pytest.raises(SystemExit, match="need --ranker"):
        script.main(replace(args, reward_type="ranker"))
    Path("other.json").write_text('{"weights": [1]}')
    with pytest.raises(ValueError, match="other.json is not a file that"):
        rec_ranker.load("other.json", catalogue, TRAIN)


def test_with_a_share_rl_gets_the_last_rows_and_the_warm_start_the_others(args, monkeypatch):
    given, draw = {}, script.draw_rows
    monkeypatch.setattr(script, "draw_rows", lambda *each: given.update({each[4]: each[1]}) or draw(*each))
    script.main(replace(args, sft_steps=1, total_steps=1, rl_share=0.1, report=False))
    train = script.load_data(args).train
    assert given == {"sft": train[:-9], "rl": train[-9:]}
    assert {tuple(line["input"]) for line in read_lines(args, "episodes.jsonl")} == {
        (*row.history,) for row in train[-9:]
    }
    assert rec_tasks.share_out(TRAIN, 0) == (TRAIN, TRAIN) and rec_tasks.share_out(TRAIN, 0.9) == (TRAIN[:1], TRAIN[1:])
