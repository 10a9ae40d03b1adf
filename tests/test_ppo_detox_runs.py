"""ppo_detox.py from end to end. Its PPO is ppo_text2sql.py's, whose maths has tests of its own."""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from run_helpers import metrics, read_lines, run_with_failing_writes, weights

import ppo_detox as script
from ppo_detox import Args

pytestmark = pytest.mark.usefixtures("overlap")
load_tokenizer, load_judge = functools.cache(script.load_tokenizer), functools.cache(script.load_judge)
ROWS = ["stupid cat,nice cat", "a dumb old dog,an old dog", "useless hat,hat"]


@pytest.fixture(autouse=True)
def load_each_once(monkeypatch):
    monkeypatch.setattr(script, "load_tokenizer", load_tokenizer)
    monkeypatch.setattr(script, "load_judge", load_judge)


def write_pairs(path, rows):
    path.write_text("\n".join(["toxic,neutral", *rows]))
    return str(path)


@pytest.fixture
def args(tiny_seq2seq, tiny_judges, tmp_path):
    return Args(
        data=write_pairs(tmp_path / "pairs.csv", ROWS),
        run_dir=str(tmp_path / "run"),
        model=tiny_seq2seq["t5"],
        toxicity_model=tiny_judges["toxic-bert"],
        similarity_model=tiny_judges["encoder"],
        sta_model="word-list",
        sim_model=tiny_judges["encoder"],
        fl_model="none",
        device="cpu",
        precision="fp32",
        sft_steps=0,
        sft_batch_size=2,
        total_steps=1,
        sources_per_step=2,
        max_new_tokens=4,
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_learns_from_reward_alone_and_not_with_the_sign_flipped(args, toy_seq2seq, monkeypatch, sign):
    whiten = script.rewards.whiten
    monkeypatch.setattr(script.rewards, "whiten", lambda *given: sign * whiten(*given))
    judges = {"toxicity": lambda texts: torch.tensor([float("e" not in text) for text in texts])}
    monkeypatch.setattr(script, "load_judges", lambda _: judges)
    args = replace(args, model=toy_seq2seq, total_steps=20, group_size=16, max_new_tokens=1, val_size=0)
    args = replace(args, learning_rate=0.01, kl_coef=0.0, update_epochs=1, num_minibatches=1, report=False)
    script.main(replace(args, j_weight=0.0, beta=0.0))
    rows = metrics(args)[1:]
    start, end = (sum(row["reward/toxicity"] for row in part) / 3 for part in (rows[:3], rows[-3:]))
    assert 0.3 < start < 0.7
    assert end < 0.1 if sign == 1 else end > 0.9
    assert max(row["losses/sampler_gap"] for row in rows) < 1e-4  # so the sampler had each step's new weights


@pytest.mark.parametrize("kind", ["mvp", "prophetnet", "blenderbot"])
def test_other_encoder_decoders_train(args, tiny_seq2seq, tmp_path, kind):
    sizes = dict(d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    if kind == "prophetnet":
        sizes = dict(hidden_size=16, num_encoder_layers=1, num_decoder_layers=1)
        sizes |= dict(num_encoder_attention_heads=2, num_decoder_attention_heads=2)
    tokenizer = load_tokenizer(tiny_seq2seq["t5" if kind == "prophetnet" else "bart"])  # its own has no <s> either
    sizes |= dict(vocab_size=len(tokenizer), encoder_ffn_dim=16, decoder_ffn_dim=16, init_std=0.2)
    tokens = dict(pad_token_id=tokenizer.pad_token_id, eos_token_id=tokenizer.eos_token_id, decoder_start_token_id=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **tokens))
    model.save_pretrained(tmp_path / kind)
    tokenizer.save_pretrained(tmp_path / kind)
    args = replace(args, model=str(tmp_path / kind), sft_steps=2, eval_data=args.data, val_data=args.data)
    script.main(args)
    last = metrics(args)[-1]
    assert all(map(math.isfinite, last.values()))
    if kind != "prophetnet":  # whose logits at a position depend on the length of the whole output
        assert last["losses/sampler_gap"] < 1e-4 and abs(last["losses/kl"]) < 1e-3
    assert not torch.equal(weights(args), weights(args, "sft"))


def test_t5_in_bf16_with_three_rows_keeps_fp32_master_weights(args):
    args = replace(args, precision="bf16", learning_rate=1e-6, warmup_steps=0, update_epochs=1, num_minibatches=1)
    assert script.main(args)["n"] == 1
    change = (weights(args) - weights(args, "sft")).abs().max()
    assert weights(args).dtype == torch.float32 and 5e-7 < change < 2e-6
    assert all(map(math.isfinite, metrics(args)[1].values())) and 0 < metrics(args)[1]["losses/sampler_gap"] < 0.2


def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tiny_seq2seq, tiny_judges, tmp_path, capsys):
    data = write_pairs(tmp_path / "two.csv", ["you stupid cat,you nice old cat", "long " * 200 + ",short"])
    args = replace(args, model=tiny_seq2seq["bart"], data=data, eval_data=data, val_data=data, max_new_tokens=8)
    args = replace(args, sft_steps=40, sft_learning_rate=0.02, total_steps=2, bleu_weight=0.4, bleu_stride=2)
    args = replace(args, audit_model=tiny_judges["roberta-toxicity"])
    results = script.main(args)
    printed = capsys.readouterr().out
    assert "1 training sources (1 more are too long)" in printed and printed.count("weights in force") == 2
    assert results == json.loads((Path(args.run_dir) / "results.json").read_text())
    assert results["judges"]["sta"] == "word-list" and results["judges"]["audit"] == args.audit_model
    assert list(results["scores"]) == ["copy", "sft", "rl"] and results["scores"]["copy"] == pytest.approx(0.5)
    assert (results["n"], results["details"]["rl"]["too_long"], results["details"]["rl"]["sta"]) == (2, 1, 0.5)
    assert {record["output"] for record in read_lines(args, "predictions.jsonl")} == {"you nice old cat", ""}
    assert [("reward/base" in row, "reward/bleu" in row) for row in metrics(args)[-2:]] == [
        (True, False),
        (False, True),
    ]
    manual = (Path(script.__file__).parent / "docs" / "ppo_detox.md").read_text()
    assert not {name for row in read_lines(args, "metrics.jsonl") for name in row if f"`{name}`" not in manual}

    again = replace(args, model=f"{args.run_dir}/model", eval_only=True, run_dir=str(tmp_path / "again"))
    assert script.main(again)["scores"]["model"] == results["scores"]["rl"]


def test_a_stopped_run_goes_on_with_its_price_of_kl_and_its_strides(args, monkeypatch, tmp_path):
    args = replace(args, sft_steps=2, total_steps=4, save_every=2, learning_rate=0.01, kl_target=1e-3, j_stride=2)
    script.main(args)
    assert len({row["charts/kl_coef"] for row in metrics(args)[2:]}) > 2
    broken = replace(args, run_dir=str(tmp_path / "broken"))
    assert run_with_failing_writes(script, broken, monkeypatch) == 3
    assert metrics(broken) == metrics(args) and torch.equal(weights(broken), weights(args))


def test_init_from_takes_the_policy_and_the_value_head(args, tmp_path):
    script.main(replace(args, learning_rate=0.01, report=False))
    later = replace(args, init_from=args.run_dir, model="unused", sft_steps=5, run_dir=str(tmp_path / "later"))
    script.main(replace(later, value_learning_rate=0.0, bleu_weight=0.1, report=False))
    heads = [torch.load(f"{each.run_dir}/checkpoint.pt")["value_head"]["weight"] for each in (args, later)]
    assert heads[0].any() and torch.equal(*heads)
    assert torch.equal(weights(later, "sft"), weights(args)) and not torch.equal(weights(later), weights(args))
    assert abs(metrics(later)[1]["losses/kl"]) < 1e-4
    _, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(f"{later.run_dir}/model", output_loading_info=True)
    assert not loading["unexpected_keys"]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": "nowhere.tsv"}, "nowhere.tsv"),
        ({"fl_model": "/no/such/judge"}, "--fl-model /no/such/judge"),
        ({"init_from": "nowhere"}, "--init-from nowhere"),
        ({"j_stride": 0}, "--j-stride"),
        ({"num_minibatches": 3}, "--num-minibatches"),
        ({"max_input_tokens": 1}, "--max-input-tokens"),
        ({"sft_steps": 1, "max_new_tokens": 1}, "--max-new-tokens"),
        ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "not an encoder-decoder"),
    ],
)
def test_a_mistake_exits_with_one_line_before_the_policy_loads(args, monkeypatch, change, message):
    monkeypatch.setattr(script, "load_agent", None)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(replace(args, **change))
    assert "\n" not in str(error.value) and not Path(args.run_dir).exists()
