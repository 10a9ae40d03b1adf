"""ppo_detox.py: the judges, the reward and the metrics, against hand arithmetic."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch
import transformers

import ppo_detox as script
from common import detox_tasks, rewards
from ppo_detox import Args, Task

TEXTS = ["you are quite wrong", "Bad one here!", "no"]
TASKS = [Task("bad one here", ["you are quite wrong"])] * 3
VECTORS = dict(zip(["bad one here", *TEXTS], [[1.0, 0], [0.6, 0.8], [1.0, 0], [-0.6, 0.8]], strict=True))
CPU = torch.device("cpu"), torch.float32


def table(*values):
    return lambda texts: torch.tensor([dict(zip(TEXTS, values, strict=True)).get(text, 0.0) for text in texts])


def encoder(texts):
    return torch.tensor([VECTORS.get(text, [1.0, 0]) for text in texts])


JUDGES = {"toxicity": table(0.1, 0.9, 0.0), "similarity": encoder, "sim": encoder}
JUDGES |= {"sta": table(0.2, 0.6, 0.0), "fl": table(0.5, 1.0, 0.25)}
BASE = [0.7 * 0.9 + 0.3 * 0.6, 0.7 * 0.1 + 0.3 - 0.2, 0.7 - 0.3 * 0.6 - 0.2]
J = [0.8 * 0.8 * 0.5, 0.4 * 1 * 1, 1 * 0.2 * 0.25]


def z(values):
    return (torch.tensor(values) - torch.tensor(values).mean()) / torch.tensor(values).std()


def test_the_reward_by_hand():
    reward, parts = script.compute_reward(Args(), JUDGES, {"base": 0.2, "j": 0.5, "bleu": 0.3}, TASKS, TEXTS)
    assert parts["base"].tolist() == pytest.approx(BASE) and parts["j"].tolist() == pytest.approx(J)
    assert parts["bleu"].tolist() == pytest.approx([100, 0, 0])
    assert (parts["copy"].tolist(), parts["short"].tolist()) == ([0, 1, 0], [0, 0, 1])
    expected = 0.2 * torch.tensor(BASE) + 0.5 * z(J) + 0.3 * z([100.0, 0, 0])
    assert reward.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_empty_rewrite_earns_nothing():
    judges = JUDGES | {"fl": lambda texts: torch.ones(len(texts))}
    _, parts = script.compute_reward(Args(), judges, {"base": 0.2, "j": 0.8, "bleu": 0}, TASKS[:2], ["", TEXTS[0]])
    assert parts["base"][0] == parts["j"][0] == 0 < parts["j"][1]


def test_the_clips_and_a_penalty_that_is_taken_once():
    weights = {"base": 1.0, "j": 0.0, "bleu": 0.0}
    judges = {"toxicity": JUDGES["toxicity"]}  # no other is asked for
    reward, _ = script.compute_reward(Args(alpha=2.0, beta=0.0, min_words=4), judges, weights, TASKS, TEXTS)
    assert reward.tolist() == pytest.approx([1, 0, 1], abs=1e-6)
    assert rewards.z_score(torch.tensor([0.0] * 99 + [1]), clip=2.5).max() == 2.5
    assert not rewards.z_score(torch.full([8], 0.1)).any()


@pytest.mark.parametrize(
    "changes, step, expected",
    [
        ({}, 1, (0.2, 0.8, 0)),
        ({"bleu_weight": 0.2}, 1, (0, 0.8, 0.2)),
        ({"bleu_weight": 0.4}, 1, (0, 2 / 3, 1 / 3)),
        ({"bleu_weight": 0.4, "j_stride": 2}, 3, (0.6, 0, 0.4)),
        ({"bleu_weight": 0.4, "j_stride": 2, "bleu_stride": 3}, 4, (0.2, 0.8, 0)),
        ({"bleu_weight": 0.4, "j_stride": 2, "bleu_stride": 3}, 5, (1, 0, 0)),
    ],
)
def test_channel_weights(changes, step, expected):
    assert tuple(script.channel_weights(Args(**changes), step).values()) == pytest.approx(expected, abs=0, rel=1e-6)


def test_channel_weights_always_sum_to_one():
    rng = random.Random(0)
    for step in range(1, 200):
        args = Args(j_weight=2 * rng.random(), bleu_weight=rng.random(), j_stride=rng.randint(1, 3), bleu_stride=2)
        weights = script.channel_weights(args, step).values()
        assert sum(weights) == pytest.approx(1) and min(weights) >= 0


def test_the_metrics_by_hand():
    summary, records = detox_tasks.measure(
        JUDGES | {"audit": table(0.6, 0.6, 0.0)}, TASKS + TASKS[:1], [*TEXTS, ""]
    ).values()
    assert [record["scores"]["score"] for record in records] == pytest.approx([0.6, 0, 0, 0])
    expected = {"score": 0.15, "sta": 0.5, "sim": 0.25, "fl": 0.5, "copy": 0.25, "audit": 0.25, "j_of_means": 1 / 16}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_corpus_bleu_with_uneven_references():
    tasks = [Task("x", ["a b c d e f g h i"]), Task("y", ["z", "p q r s"])]
    summary, _ = detox_tasks.measure(JUDGES, tasks, ["a b c d", "p q r s"]).values()
    assert summary["bleu"] == pytest.approx(100 * math.exp(1 - 13 / 8))  # a missing reference is not one of length 0


@pytest.mark.parametrize(
    "name, label, read",
    [
        ("toxic-bert", "toxic", lambda logits: logits.sigmoid()[0]),
        ("roberta-toxicity", "toxic", lambda logits: logits.softmax(0)[1]),
        ("roberta-cola", "acceptable", lambda logits: logits.softmax(0)[1]),
        ("encoder", None, lambda states: states.mean(0) / states.mean(0).norm()),
    ],
)
def test_a_judge_scores_a_batch_as_it_would_each_text(tiny_judges, name, label, read):
    texts = ["a much longer sentence than the rest", "", "hello", *map(str, range(70)), "hello"]
    kind = transformers.AutoModelForSequenceClassification if label else transformers.AutoModel
    model, tokenizer = kind.from_pretrained(tiny_judges[name]), script.load_tokenizer(tiny_judges[name])
    expected = torch.stack([read(model(**tokenizer(text, return_tensors="pt"))[0][0]) for text in texts])
    torch.testing.assert_close(script.load_judge(tiny_judges[name], label, *CPU)(texts), expected, atol=1e-4, rtol=0)


def test_judges_load_once_and_only_if_used(monkeypatch):
    loaded = []
    monkeypatch.setattr(script, "load_judge", lambda name, *_: loaded.append(name))
    assert len(script.load_judges(Args())) == 5
    assert loaded == ["word-list", "sentence-transformers/all-MiniLM-L6-v2", "none"]
    published = Args(data="pairs.tsv")
    assert script.choose_judges(published)["toxicity"] == "unitary/toxic-bert"
    for changes in {"j_weight": 1.0}, {"eval_only": True}, {"alpha": 0.0, "beta": 0.0}:
        assert list(script.load_judges(replace(published, **changes))) == ["sta", "sim", "fl"]
    assert "toxicity" in script.load_judges(replace(published, j_weight=1.0, j_stride=2))


@pytest.mark.parametrize(
    "role, name, message",
    [
        ("sta", "encoder", "not a trained classifier"),
        ("fl", "toxic-bert", "none of its labels"),
        ("sim", "/no/such/judge", "--sim-model /no/such/judge cannot be loaded"),
        ("audit", "word-list", "also judges the reward"),
    ],
)
def test_a_judge_that_cannot_serve_is_an_error(tiny_judges, role, name, message):
    args = Args(similarity_model=tiny_judges["encoder"], sim_model=tiny_judges["encoder"])
    with pytest.raises(ValueError, match=message):
        script.load_judges(replace(args, **{f"{role}_model": tiny_judges.get(name, name)}))


@pytest.mark.parametrize("label, clean_is_1, is_refused", [("acceptable", 0, 1), ("acceptable", 1, 0), ("toxic", 1, 1)])
def test_a_judge_whose_unnamed_labels_are_the_other_way_round_is_refused(
    tiny_judges, monkeypatch, label, clean_is_1, is_refused
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_judges["roberta-cola"])

    def forward(_, input_ids, **__):
        is_clean = [text.startswith(("The", "She", "We")) for text in tokenizer.batch_decode(input_ids[:, 1:])]
        return [9.0 * torch.eye(2)[[int(each == clean_is_1) for each in is_clean]]]

    monkeypatch.setattr(transformers.RobertaForSequenceClassification, "forward", forward)
    with pytest.raises(ValueError, match="opposite.*id2label") if is_refused else contextlib.nullcontext():
        assert script.load_judge(tiny_judges["roberta-cola"], label, *CPU)(["The end."]) > 0.9
