"""grpo_rec.py's search, log-probabilities, rewards and loss, against slow and obvious versions."""

import copy
import math
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from run_helpers import metrics, weights

import grpo_rec as script
from benchmark.rec_ranking import generate
from common import rec_tasks, rewards
from grpo_rec import Args, Catalogue, Row

ARGS = Args(device="cpu", precision="fp32", layers=2, width=32, dropout=0.5)


def random_index(seed, count=40, depths=(2, 3, 3, 3)):
    rng = random.Random(seed)
    return {str(n): [f"<{c}_{rng.randrange(4)}>" for c in "abc"[: rng.choice(depths)]] for n in range(count)}


def set_up(source=None, seed=0, **options):
    catalogue = Catalogue(random_index(seed, **options), {}, [])
    model, tokenizer = script.load_model(ARGS, catalogue, source)
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(std=0.2)
    rng = random.Random(seed)
    rows = [Row(rng.choices(catalogue.popular, k=length), "0", {}) for length in (3, 1, 6, 1, 2)]
    prompts = tokenizer([script.make_prompt(ARGS, catalogue, row) for row in rows]).input_ids
    return model, script.build_trie(catalogue, tokenizer, model.device), prompts


@pytest.fixture(params=["small", "llama", "qwen2"])
def setup(request, tiny_models):
    return set_up(tiny_models.get(request.param))


def plain_logprobs(model, trie, prompt, number, temperature=1.0):
    sids = trie.tokens.tolist()
    sid = sids[number]
    logits = model(torch.tensor([prompt + sid])).logits[0, len(prompt) - 1 :] / temperature
    picked = []
    for level, token in enumerate(sid):
        allowed = sorted({other[level] for other in sids if other[:level] == sid[:level]})
        picked.append(logits[level, allowed].log_softmax(dim=0)[allowed.index(token)])
    return torch.stack(picked)


def gradient(model):
    flat = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("temperature, how", [(1.0, "beam"), (0.7, "beam"), (0.7, "sample")])
def test_search_and_trainer_give_the_plain_log_probabilities(setup, temperature, how):
    model, trie, prompts = setup
    candidates, searched = script.rollout(ARGS, model, trie, prompts, 12, temperature, how)
    packed = script.action_logprobs(ARGS, model, trie, prompts, candidates, temperature)
    pairs = [(prompt, number) for prompt, group in zip(prompts, candidates.tolist(), strict=True) for number in group]
    plain = torch.stack([plain_logprobs(model, trie, *pair, temperature) for pair in pairs])
    torch.testing.assert_close(packed, plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(searched.flatten(0, 1), plain.detach(), atol=1e-4, rtol=0)
    assert (searched.sum(dim=2).diff(dim=1) <= 0).all()
    assert torch.equal(script.action_mask(trie, candidates).flatten(0, 1), plain != 0) and (plain == 0).any()

    upstream = torch.randn(plain.shape, generator=torch.Generator().manual_seed(0))
    (packed * upstream).sum().backward()
    ours = gradient(model)
    (plain * upstream).sum().backward()
    torch.testing.assert_close(ours, gradient(model), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("seed, depths", [(0, (1,)), (1, (2,)), (2, (1, 2, 3)), (3, (3,))])
def test_enough_beams_rank_every_id_once_and_their_probabilities_sum_to_one(seed, depths):
    model, trie, prompts = set_up(seed=seed, depths=depths)
    candidates, logprobs = script.rollout(ARGS, model, trie, prompts, 100, 1.0, "beam")
    assert all(sorted(group) == list(range(len(trie.tokens))) for group in candidates.tolist())
    torch.testing.assert_close(logprobs.sum(dim=2).exp().sum(dim=1), torch.ones(len(prompts)))
    packed = script.action_logprobs(ARGS, model, trie, prompts, candidates, 1.0)
    torch.testing.assert_close(packed, logprobs.flatten(0, 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("beams", [3, 10])
def test_beam_search_gives_the_lists_of_generate_whatever_the_batch(beams):
    model, trie, prompts = set_up()
    args = replace(ARGS, eval_beams=beams)
    expected = generate(args, model, trie, prompts, budget=100)
    for budget in 1, 40, 2048:
        candidates, _ = script.rollout(
            replace(args, micro_batch_tokens=budget), model, trie, prompts, beams, 1.0, "beam"
        )
        assert torch.equal(candidates, expected)


def test_the_history_runs_once_for_a_group():
    model, trie, prompts = set_up()
    fed = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    candidates, _ = script.rollout(ARGS, model, trie, prompts[:1], 16, 1.0, "sample")
    script.action_logprobs(ARGS, model, trie, prompts[:1], candidates, 1.0)
    assert fed == [len(prompts[0]), 16, 16, len(prompts[0]) + 32]


def test_samples_follow_the_policy_at_its_temperature():
    model, trie, prompts = set_up()
    everything, logprobs = script.rollout(ARGS, model, trie, prompts[:1], 100, 0.5, "beam")
    counts = Counter(script.rollout(ARGS, model, trie, prompts[:1] * 400, 16, 0.5, "sample")[0].flatten().tolist())
    for number, chance in zip(everything[0].tolist(), logprobs[0].sum(dim=1).exp().tolist(), strict=True):
        assert abs(counts[number] - 6400 * chance) <= 4 * math.sqrt(6400 * chance) + 1


def test_rule_and_ranking_rewards_by_hand_with_equal_histories():
    catalogue = Catalogue({str(n): [f"<a_{n}>"] for n in range(5)}, {}, [])
    rows = [Row(["0"], target, {}) for target in "142"]
    candidates = torch.tensor([[0, 1, 2], [0, 1, 2], [2, 2, 0]])
    functions = script.load_rewards(ARGS, catalogue)
    total, parts = script.compute_reward(replace(ARGS, reward_weights=[2, 0.5]), functions, rows, candidates)
    whole = 1 + 1 / math.log2(3) + 0.5
    assert parts["rule"].tolist() == [[0, 1, 0], [0, 0, 0], [1, 1, 0]]
    torch.testing.assert_close(parts["ranking"], torch.tensor([[-1, 0, -0.5], [0, 0, 0], [0, 0, -0.5]]) / whole)
    torch.testing.assert_close(total, 2 * parts["rule"] + 0.5 * parts["ranking"])
    assert list(script.load_rewards(replace(ARGS, reward_type="ranking_only"), catalogue)) == ["ranking"]
    assert list(script.load_rewards(replace(ARGS, reward_type="rule"), catalogue)) == ["rule"]


def test_an_unknown_item_gets_the_lowest_value_of_its_own_group():
    functions = {"mine": lambda *_: [3, None, 5, None, -1, 4, None, None, None]}
    total, _ = script.compute_reward(ARGS, functions, [], torch.zeros(3, 3))
    assert total.tolist() == [[3, 3, 5], [-1, -1, 4], [0, 0, 0]]


@pytest.mark.parametrize("values", [[1.0], [1.0, math.nan], [math.inf, None], ["a", "b"], None, 3.0])
def test_a_bad_reward_stops_the_run_with_its_name(values):
    with pytest.raises(ValueError, match="the reward mine"):
        script.compute_reward(ARGS, {"mine": lambda *_: values}, [], torch.zeros(1, 2))


@pytest.mark.parametrize(
    "advantage, ratio, moves", [(1, 1.1, True), (1, 1.3, False), (1, 0.5, True), (-1, 0.7, False), (-1, 1.5, True)]
)
def test_the_clip_stops_the_gradient_on_the_right_side(advantage, ratio, moves):
    logprobs, zero = torch.tensor([[math.log(ratio)]], requires_grad=True), torch.zeros(1, 1)
    script.grpo_loss(replace(ARGS, kl_coef=0), logprobs, zero, zero, zero + 1, zero + advantage, 2)[0].backward()
    assert logprobs.grad.item() == pytest.approx(-advantage * ratio / 2 if moves else 0)


def test_the_kl_term_by_hand_and_finite_far_out():
    zero, ref = torch.zeros(1, 3), torch.tensor([[1.0, 50.0, -50.0]])
    loss, parts = script.grpo_loss(replace(ARGS, kl_coef=0.5), zero, zero, ref, torch.eye(1, 3), torch.zeros(1, 1), 1)
    assert loss.item() == pytest.approx(0.5 * (math.e - 2)) and parts["kl"].isfinite().all()


@pytest.fixture
def one_step(tmp_path, monkeypatch):
    """Train `model` for a step, in which the reward is `values`. Returns the settings and the rollout."""

    def run(model, reference, prompts, values, **changes):
        catalogue, found = Catalogue(random_index(0), {}, []), []
        tokenizer, rollout = script.load_model(ARGS, catalogue, None)[1], script.rollout
        monkeypatch.setattr(script, "load_model", lambda args, _, source: (reference if source else model, tokenizer))
        monkeypatch.setattr(script, "encode_prompts", lambda *_: prompts)
        monkeypatch.setattr(script, "rollout", lambda *given: found.append(rollout(*given)) or found[-1])
        args = replace(ARGS, run_dir=str(tmp_path), sft_steps=0, total_steps=1, histories_per_step=5, group_size=4)
        args, data = replace(args, warmup_steps=0, **changes), script.Data(catalogue, [Row(["0"], "0", {})], [], [])
        with ExitStack() as cleanup:
            folder = script.Run(args, cleanup)
            folder.load({}, [])
            folder.start()
            script.train_grpo(args, folder, data, {"given": lambda *_: values.flatten().tolist()}, None)
        return args, found[0][0]

    return run


@pytest.mark.parametrize("budget", [1, 50, 2048])
@pytest.mark.parametrize("kl_coef", [0.0, 0.3])
def test_a_step_has_the_plain_gradient_whatever_the_micro_batch(one_step, monkeypatch, kl_coef, budget):
    model, trie, prompts = set_up()
    reference = copy.deepcopy(model).requires_grad_(False)
    reference.get_input_embeddings().weight.mul_(0.8)
    monkeypatch.setattr(script, "optimizer_step", lambda *_: 0.0)
    values = torch.eye(5, 4)  # the last group has no signal
    _, candidates = one_step(model, reference, prompts, values, micro_batch_tokens=budget, kl_coef=kl_coef)
    found, total, actions = gradient(model), 0, 0
    for prompt, group, advantages in zip(prompts, candidates.tolist(), rewards.group_advantages(values), strict=True):
        for number, advantage in zip(group, advantages, strict=True):
            ours, theirs = (plain_logprobs(each, trie, prompt, number) for each in (model, reference))
            total += (-advantage * ours + kl_coef * ((theirs - ours).exp() - (theirs - ours) - 1)).sum()
            actions += int((ours != 0).sum())
    (total / actions).backward()
    torch.testing.assert_close(found, gradient(model), atol=1e-5, rtol=1e-3)


def test_later_updates_are_against_the_policy_that_searched(one_step):
    model, _, prompts = set_up()
    args, _ = one_step(model, None, prompts, torch.eye(5, 4), kl_coef=0.0, update_epochs=3, learning_rate=0.02)
    assert metrics(args)[-1]["losses/clip_fraction"] > 0.1 and metrics(args)[-1]["losses/sampler_gap"] < 1e-5


def test_a_step_with_no_signal_changes_nothing(one_step):
    model, _, prompts = set_up()
    args, _ = one_step(model, None, prompts, torch.ones(5, 4), kl_coef=0.0, learning_rate=0.02)
    assert torch.equal(weights(args), weights(args, "sft")) and metrics(args)[-1]["losses/grad_norm"] == 0


def test_metrics_by_hand_with_a_shared_id():
    index = {"x": ["<a_0>"], "rare": ["<a_1>"], "usual": ["<a_1>"], "y": ["<a_2>"], "z": ["<a_3>"]}
    catalogue = Catalogue(index, {}, [Row(["x"], "usual", {})])
    assert catalogue.items == [["x"], ["usual", "rare"], ["y"], ["z"]]
    rows = [Row(["x"], target, {}) for target in ("rare", "y", "z")]
    summary, records = rec_tasks.measure(catalogue, rows, [["usual", "rare", "x", "y"]] * 3, ARGS.ks).values()
    assert [(r["scores"]["rank"], r["scores"]["item_rank"]) for r in records] == [(1, 2), (3, 4), (None, None)]
    assert (summary["hr@1"], summary["hr@3"], summary["item_hr@1"], summary["item_hr@3"]) == (1 / 3, 2 / 3, 0, 1 / 3)
    assert summary["score"] == summary["ndcg@10"] == pytest.approx((1 + 0.5) / 3)
    assert summary["item_ndcg@5"] == pytest.approx((1 / math.log2(3) + 1 / math.log2(5)) / 3)


def test_a_shared_id_stands_for_the_target_or_else_for_its_most_popular_item():
    catalogue = Catalogue({"x": ["<a_0>"], "rare": ["<a_1>"], "usual": ["<a_1>"]}, {}, [Row(["x"], "usual", {})])
    pairs = catalogue.pair_up([Row(["x"], "rare", {}), Row(["x"], "x", {})], torch.tensor([[1], [1]]))
    assert [item for _, item in pairs] == ["rare", "usual"]


def test_an_epoch_holds_later_rows_more_often_as_recency_says():
    train = [script.Row(["a", "b"], str(number), {}) for number in range(4)]
    drawn = script.draw_rows(script.Args(recency=8), train, 1, 15, "sft", None)
    assert Counter(map(train.index, drawn)) == {0: 1, 1: 2, 2: 4, 3: 8}


def test_a_cropped_history_keeps_its_newest_items():
    drawn = script.draw_rows(script.Args(crop=0.5), [script.Row(["a", "b", "c"], "d", {})], 1, 2000, "rl", None)
    shares = {text: count / 2000 for text, count in Counter("".join(row.history) for row in drawn).items()}
    assert shares == pytest.approx({"c": 0.5, "bc": 0.25, "abc": 0.25}, abs=0.04)
