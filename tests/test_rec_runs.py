"""grpo_rec.py from end to end, with each of its rewards."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import write_shop
from run_helpers import metrics, read_lines, weights

import grpo_rec as script
from grpo_rec import Args, Row
from tools import train_sasrec

pytestmark = pytest.mark.usefixtures("overlap")
CYCLE = [([n], (n + 5) % 12) for n in range(12)]


@pytest.fixture
def args(tmp_path):
    data = write_shop(tmp_path / "shop", CYCLE)
    rows = f"{data}/train/shop.csv"
    small = dict(layers=1, width=32, sft_steps=0, sft_batch_size=12, total_steps=1, histories_per_step=12, group_size=4)
    small["rl_share"] = 0.0  # no row of the cycle tells of another, so each stage needs them all
    return Args(data, None, rows, rows, run_dir=str(tmp_path / "run"), device="cpu", precision="fp32", **small)


@pytest.mark.parametrize("search", ["beam", "sample"])
@pytest.mark.parametrize("sign", [1, -1])
def test_learns_from_reward_alone_and_not_with_the_sign_flipped(args, monkeypatch, search, sign):
    advantages = script.rewards.group_advantages
    monkeypatch.setattr(script.rewards, "group_advantages", lambda *a, **k: sign * advantages(*a, **k))
    args = replace(args, search=search, total_steps=60, group_size=12, learning_rate=0.005, kl_coef=0.0)
    scores = script.main(args)["scores"]
    assert scores["sft"] < 0.55 and (scores["rl"] > 0.8 if sign == 1 else scores["rl"] < scores["sft"])
    assert max(row["losses/sampler_gap"] for row in metrics(args)[1:]) < 1e-4


def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tmp_path):
    args = replace(args, width=64, sft_steps=150, sft_learning_rate=0.003, total_steps=2, ks=[1, 3, 5, 10, 20])
    results = script.main(args)
    assert results == json.loads((Path(args.run_dir) / "results.json").read_text())
    assert list(results["scores"]) == ["popularity", "markov", "sft", "rl"] and results["n"] == 12
    assert results["scores"]["markov"] == results["scores"]["sft"] == 1 > results["scores"]["popularity"]
    first = read_lines(args, "predictions.jsonl")[0]
    assert (first["input"], first["output"][0], first["reference"]) == (["0"], "5", "5")
    assert metrics(args)[-2]["losses/kl"] < 1e-9 < metrics(args)[-2]["losses/grad_norm"]
    manual = (Path(script.__file__).parent / "docs" / "grpo_rec.md").read_text()
    names = {name.partition("@")[0] for row in read_lines(args, "metrics.jsonl") for name in row}
    assert not {name for name in names if f"`{name}" not in manual}

    again = replace(args, model=f"{args.run_dir}/model", eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["details"]["model"] == results["details"]["rl"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(again.model)
    prompt = tokenizer("A user chose these items:<a_0><b_0> The next item:", return_tensors="pt")
    model, first_codes = (
        transformers.AutoModelForCausalLM.from_pretrained(again.model),
        tokenizer.encode("<a_0><a_1><a_2>"),
    )
    output = model.generate(**prompt, max_new_tokens=1, prefix_allowed_tokens_fn=lambda *_: first_codes)
    assert tokenizer.convert_ids_to_tokens(output[0]) == ["<text>", "<a_0>", "<b_0>", "<text>", "<a_1>"]


def test_a_language_model_in_bf16_on_three_rows_keeps_fp32_weights_and_its_new_tokens(args, tiny_models, tmp_path):
    args = replace(args, data=write_shop(tmp_path / "three"), eval_data=None, val_data=None, model=tiny_models["llama"])
    args = replace(args, precision="bf16", learning_rate=1e-6, warmup_steps=0, group_size=16)
    results = script.main(args)
    assert results["n"] == 1 and weights(args).dtype == torch.float32
    assert 5e-7 < (weights(args) - weights(args, "sft")).abs().max() < 2e-6
    assert all(map(math.isfinite, metrics(args)[1].values())) and metrics(args)[1]["losses/sampler_gap"] < 0.1
    again = replace(args, model=f"{args.run_dir}/model", eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["scores"]["model"] == results["scores"]["rl"]
    with pytest.raises(SystemExit, match="lacks 7 of this data's ID tokens"):
        script.main(replace(again, model=tiny_models["llama"], run_dir=str(tmp_path / "untrained")))


def test_a_model_that_packing_gets_wrong_is_refused(args, tiny_models, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models["llama"])
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=len(tokenizer), hidden_size=16))
    script.save_model(model, tokenizer, tmp_path / "bloom")
    with pytest.raises(SystemExit, match="cannot run on packed rows"):
        script.main(replace(args, model=str(tmp_path / "bloom")))


def test_a_reward_file_and_a_reward_model_are_added_with_their_weights(args, tiny_judges, tmp_path, no_hub_kernels):
    (tmp_path / "mine.py").write_text(
        "def reward(prompts, completions, item_sid, user_id, history_item_id, candidate_title, **_):\n"
        "    assert all(user == 'A' + history[0] for user, history in zip(user_id, history_item_id, strict=True))\n"
        "    assert len(prompts) == len(candidate_title) == 48 and candidate_title[0].startswith('hat')\n"
        "    return [float(a == b) for a, b in zip(completions, item_sid)]\n"
    )
    args = replace(args, reward_file=str(tmp_path / "mine.py"), reward_model=tiny_judges["roberta-cola"])
    script.main(replace(args, reward_type="rule", reward_weights=[1, 2, -0.5], report=False))
    row = metrics(args)[-1]
    assert row["reward/file"] == row["reward/rule"] > 0 and row["reward/model"] != 0
    assert row["charts/reward"] == pytest.approx(3 * row["reward/rule"] - 0.5 * row["reward/model"], abs=1e-5)


def test_a_reward_model_scores_the_history_with_the_candidate(args, tiny_judges):
    args, name = replace(args, reward_model=tiny_judges["roberta-cola"]), tiny_judges["roberta-cola"]
    catalogue = script.load_data(args)[0]
    catalogue.title["3"] = ""
    scores = script.load_reward_model(args, catalogue)([Row(["0", "1"], "2", {})], torch.tensor([[2, 3]]))
    inputs = transformers.AutoTokenizer.from_pretrained(name)("hat 0; hat 1\nNext: hat 2", return_tensors="pt")
    no, yes = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[0].tolist()
    assert scores == [pytest.approx(yes - no, abs=1e-4), None]


def test_the_semantic_reward_from_a_file_or_from_text(args, tiny_judges, tmp_path):
    catalogue, rows, candidates = script.load_data(args)[0], [Row(["5"], "0", {})], torch.tensor([[0, 1, 2, 3, 4]])
    np.save(tmp_path / "e.npy", np.array([[2, 0], [3, 4], [-1, 0], [0, 0]], dtype=np.float16))
    reward = script.load_semantic(replace(args, embeddings=str(tmp_path / "e.npy")), catalogue)
    assert reward(rows, candidates) == [1.0, pytest.approx(0.6), -1.0, None, None]

    catalogue.text |= {"1": "hat 0", "2": "a much longer title"}
    del catalogue.text["3"]
    cosines = script.load_semantic(replace(args, embedding_model=tiny_judges["encoder"]), catalogue)(rows, candidates)
    assert cosines[:2] == pytest.approx([1, 1]) and cosines[2] < 0.99 and cosines[3] is None


def test_a_trained_sasrec_rewards_what_follows_the_history(args, tmp_path, capsys, no_hub_kernels):
    settings = train_sasrec.Settings(tmp_path / "sasrec", args.data, None, args.eval_data, args.val_data, layers=1)
    results = train_sasrec.main(replace(settings, dropout=0.0, learning_rate=0.01, patience=10))
    assert results["test"]["hr@1"] == 1 and "HR@10 1.0000 NDCG@10 1.0000" in capsys.readouterr().out
    args = replace(args, reward_type="sasrec", sasrec=str(settings.output))
    catalogue = script.load_data(args)[0]
    catalogue.items[11] = ["12"]  # never seen in training
    rows = [Row(["12", "0"], "9", {}), Row(["1"], "9", {}), Row(["4"] * 30, "9", {})]
    reward, candidates = script.load_sasrec(args, catalogue), torch.tensor([[5, 6, 11]] * 3)
    logits = reward(rows, candidates)
    assert logits[0] > logits[1] and logits[4] > logits[3] and logits[2] is None
    assert reward(rows[1:2], candidates[:1])[:2] == pytest.approx(logits[3:5], abs=1e-4)
    script.main(args)
    assert math.isfinite(metrics(args)[-1]["reward/sasrec"])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": "nowhere"}, "nowhere needs index/"),
        ({"eval_data": "nowhere.csv"}, "nowhere.csv"),
        ({"reward_weights": [1.0]}, "one number for each of: rule, ranking"),
        ({"reward_type": "sasrec"}, "--sasrec"),
        ({"reward_file": "nowhere.py"}, "--reward-file nowhere.py"),
        ({"reward_type": "semantic", "embeddings": __file__}, "--embeddings"),
        ({"ks": [100]}, "--ks"),
        ({"width": 50}, "--width"),
        ({"eval_only": True}, "--model"),
    ],
)
def test_a_mistake_exits_with_one_line_before_the_policy_loads(args, monkeypatch, change, message):
    monkeypatch.setattr(script, "load_model", None)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(replace(args, **change))
    assert "\n" not in str(error.value) and not Path(args.run_dir).exists()
