"""ppo_text2sql.py: sampling, GAE, the loss and the update, against slow and obvious versions."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import ppo_detox
import ppo_text2sql as script
from ppo_text2sql import Args, Completion

ARGS = Args(device="cpu", precision="fp32", max_new_tokens=6, group_size=2, max_grad_norm=1e9)
ARGS = replace(ARGS, update_epochs=1, num_minibatches=1, temperature=1.0, gae_lambda=0.95)
PROMPTS = ["A?", "Some more words than that?", "How long is a piece of string? " * 5]


@pytest.fixture(params=["t5", "bart"])
def kit(request, tiny_seq2seq):
    """A model for which a quarter of all tokens end a query, so that its queries differ in length."""
    model, tokenizer = script.load_model(tiny_seq2seq[request.param], torch.device("cpu"), torch.float32)
    model.generation_config.eos_token_id = list(range(3, model.config.vocab_size, 4))
    torch.manual_seed(0)
    prefix = {"t5": [0], "bart": [2, 0]}[request.param]
    return SimpleNamespace(model=model, tokenizer=tokenizer, head=torch.nn.Linear(32, 1), prefix=prefix)


def play(kit, args=ARGS, prompts=PROMPTS, count=2, greedy=False):
    completions = [Completion(kit.tokenizer.encode(prompt)) for prompt in prompts for _ in range(count)]
    script.rollout(args, kit.model, kit.head, kit.tokenizer, completions, None if greedy else random.Random(0))
    return completions


def plain(kit, completion, temperature=1.0):
    """The log-probabilities and values of one completion, from one forward pass of its own."""
    ids = torch.tensor([kit.prefix + completion.actions[:-1]])
    output = kit.model(torch.tensor([completion.source]), decoder_input_ids=ids, output_hidden_states=True)
    count = len(completion.actions)
    logprobs = (output.logits[0, -count:] / temperature).log_softmax(-1)[range(count), completion.actions]
    return logprobs, script.estimate_values(kit.head, output.decoder_hidden_states[-1][0, -count:])


def weights(kit):
    return [*kit.model.parameters(), *kit.head.parameters()]


def update(kit, args, completions, scores, optimizer):
    given = args, kit.model, kit.head, optimizer, kit.prefix, completions
    return script.ppo_update(*given, scores, torch.zeros(len(scores), 1), random.Random(0))


@pytest.mark.parametrize("module", [script, ppo_detox])  # each has an action_logprobs of its own
@pytest.mark.parametrize("changes", [{"temperature": 0.7}, {"rollout_tokens": 20}, {"top_k": 5, "top_p": 0.8}])
def test_sampler_trainer_and_plain_forward_agree(kit, changes, module):
    args = replace(ARGS, **changes)
    completions = play(kit, args, count=4)
    assert len({len(completion.actions) for completion in completions}) > 1
    assert script.decoder_prefix(kit.model, kit.tokenizer) == kit.prefix
    logprobs, hidden, mask = module.action_logprobs(args, kit.model, kit.prefix, completions, args.temperature)
    values = script.estimate_values(kit.head, hidden)
    for row, completion in enumerate(completions):
        keep = mask[row].bool()
        for found in (logprobs[row, keep], values[row, keep]), plain(kit, completion, args.temperature):
            assert found[0].tolist() == pytest.approx(completion.logprobs, abs=1e-4)
            assert found[1].tolist() == pytest.approx(completion.values, abs=1e-4)
    assert script.measure_kl(args, kit.model, kit.prefix, completions).abs().max() < 1e-4


@pytest.mark.parametrize("module", [script, ppo_detox])
def test_the_sampler_records_the_entropy_at_each_action(kit, module):
    args = replace(ARGS, temperature=0.7)
    completions = [Completion(kit.tokenizer.encode(prompt)) for prompt in PROMPTS]
    module.rollout(args, kit.model, kit.head, kit.tokenizer, completions, random.Random(0))
    for completion in completions:
        ids = torch.tensor([kit.prefix + completion.actions[:-1]])
        logits = kit.model(torch.tensor([completion.source]), decoder_input_ids=ids).logits
        expected = torch.distributions.Categorical(logits=logits[0, len(kit.prefix) - 1 :] / 0.7).entropy()
        assert completion.entropies == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_picked_logprobs_and_their_gradient_are_those_of_cross_entropy(seed):
    torch.manual_seed(seed)
    temperature, scale = [0.3, 1.0, 1.7][seed % 3], [1, 1000][seed % 2]  # the larger would overflow a bare exp
    logits = (scale * torch.randn(7, 11)).requires_grad_()
    targets, upstream = torch.randint(11, (7,)), torch.randn(7)
    found = script.PickLogprobs.apply(logits.clone(), targets, temperature)
    expected = -torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, upstream) for each in (found, expected)))


def test_logits_are_made_for_actions_alone(kit):
    rows = []
    kit.model.lm_head.register_forward_hook(lambda *given: rows.append(given[-1].shape[:-1].numel()))
    completions = [Completion([5, 6], [7]), Completion([5, 6], [7, 8, 9, 10])]
    logprobs, _, _ = script.action_logprobs(ARGS, kit.model, kit.prefix, completions, 1.0)
    assert rows == [5] and logprobs[0, 1:].tolist() == [0, 0, 0]
    assert len(plain(kit, completions[1])[0]) == 4  # the model is left as it was


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_sampler_keeps_its_layout_and_follows_the_policy(tiny_seq2seq, kind):
    given = tiny_seq2seq[kind], torch.device("cpu"), torch.float32
    (policy, _), (sampler, _) = script.load_model(*given), script.load_sampler(*given)
    with torch.no_grad():
        for weight in policy.parameters():
            weight.mul_(0.9)
    sampler.load_state_dict(policy.state_dict())
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "decoder_input_ids": torch.tensor([[0, 8]])}
    torch.testing.assert_close(sampler(**inputs).logits, policy(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert sampler.lm_head.weight.T.is_contiguous() and policy.lm_head.weight.is_contiguous()


def test_the_kl_is_against_the_reference(kit):
    completions = play(kit)
    with torch.no_grad():
        kit.model.get_output_embeddings().weight.mul_(0.5)
    kl = script.measure_kl(replace(ARGS, micro_batch_tokens=30), kit.model, kit.prefix, completions)
    expected = [sum(each.logprobs) - plain(kit, each)[0].sum().item() for each in completions]
    assert kl.sum(dim=1).tolist() == pytest.approx(expected, abs=1e-3) and max(map(abs, expected)) > 0.5


def test_the_encoder_runs_once_for_each_input(kit):
    rows = []
    kit.model.get_encoder().register_forward_hook(lambda *given: rows.append(len(given[-1].last_hidden_state)))
    completions = play(kit)
    update(kit, replace(ARGS, num_minibatches=3), completions, torch.rand(6), torch.optim.SGD(weights(kit), lr=0))
    assert rows == [3, 1, 1, 1]


@pytest.mark.parametrize("module", [script, ppo_detox])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_loaded_model_shares_keys_and_values_and_gives_the_plain_models_gradients(tiny_seq2seq, module, kind):
    loaded = module.load_model(tiny_seq2seq[kind], torch.device("cpu"), torch.float32)
    ours = loaded[0] if module is script else loaded
    usual = transformers.AutoModelForSeq2SeqLM.from_config(ours.config, dtype=torch.float32).eval()
    usual.load_state_dict(ours.state_dict())
    sources = [[5, 6, 7, 8], [9, 10], [5, 6, 7, 8], [5, 6, 7, 8], [9, 10]]
    completions = [Completion(source, [20 + row, 30]) for row, source in enumerate(sources)]

    logprobs, flops = [], []
    for model in ours, usual:
        with FlopCounterMode(display=False) as counter:
            logprobs.append(module.action_logprobs(ARGS, model, [0], completions, 1.0)[0])
        flops.append(counter.get_total_flops())
        logprobs[-1].sum().backward()
    torch.testing.assert_close(*logprobs, atol=1e-4, rtol=1e-4)
    for mine, theirs in zip(ours.parameters(), usual.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-3, rtol=1e-3)
    repeated_tokens, projections = 3 * 4, 2 * 2  # three padded rows; keys and values in two layers
    assert flops[1] - flops[0] == repeated_tokens * projections * 2 * 32 * 32


def test_every_end_token_stops_and_is_an_action_and_the_rest_are_cut(kit):
    completions = play(kit, replace(ARGS, max_new_tokens=3), count=8)
    assert len({completion.actions[0] for completion in completions[:8]}) > 2  # the checkpoint asks for top-k 2
    assert 0 < script.describe_completions(completions)["cut"] < 1
    for completion in completions:
        ends = [token % 4 == 3 for token in completion.actions]
        assert ends == [False] * 3 if completion.cut else ends == [False] * (len(ends) - 1) + [True]


def test_greedy_output_does_not_depend_on_neighbours(kit):
    for prompt, together in zip(PROMPTS, play(kit, count=1, greedy=True), strict=True):
        (alone,) = play(kit, prompts=[prompt], count=1, greedy=True)
        assert alone.actions == together.actions
        assert alone.logprobs == pytest.approx(together.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "top_k, top_p, expected",
    [
        (0, 1.0, [1, 4, 2, 3]),
        (2, 1.0, [0, 4, 0, 3]),
        (0, 0.75, [0, 4, 2, 3]),
        (3, 0.75, [0, 4, 0, 3]),
        (9, 0.1, [0, 1]),
    ],
)
def test_sampling_with_top_k_and_top_p(top_k, top_p, expected):
    probs = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 20_000)
    counts = Counter(script.sample(Args(top_k=top_k, top_p=top_p), probs, random.Random(0))[:, 0].tolist())
    for token, share in enumerate(expected):
        assert counts[token] / 20_000 == pytest.approx(share / sum(expected), abs=0.015 if share else 0)


@pytest.mark.parametrize("budget", [20, 4096])
def test_sparse_embeddings_leave_the_gradient_as_it_was(kit, budget):
    args, completions = replace(ARGS, micro_batch_tokens=budget), play(kit)
    gradients = []
    optimizer = torch.optim.SGD(kit.model.parameters(), lr=0)
    optimizer.register_step_pre_hook(lambda *_: gradients.append([each.grad for each in kit.model.parameters()]))
    script.sft_update(args, kit.model, optimizer, kit.prefix, completions)
    script.use_sparse_embeddings(kit.model)
    script.sft_update(args, kit.model, optimizer, kit.prefix, completions)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_gae_by_hand():
    mask = torch.tensor([[1.0, 1, 1], [1, 0, 0]])
    values, penalties = torch.tensor([[0.5, 0.2, 0.4], [0.3, 9, 9]]), torch.tensor([[0.1, 0, 0.2], [0.1, 9, 9]])
    args = Args(gamma=0.5, gae_lambda=0.5)
    advantages, returns = script.compute_gae(args, torch.tensor([1.0, -1]), penalties, values, mask)
    # The first row's deltas: -0.1 + 0.1 - 0.5, then 0.2 - 0.2, then 1 - 0.2 - 0.4.
    assert advantages.flatten().tolist() == pytest.approx([-0.5 + 0.025, 0.1, 0.4, -1.4, 0, 0])
    assert returns.flatten().tolist() == pytest.approx([0.025, 0.3, 0.8, -1.1, 0, 0], abs=1e-6)


def test_with_lambda_one_a_return_is_the_sum_of_what_follows():
    torch.manual_seed(0)
    scores, penalties, values = torch.randn(50), torch.randn(50, 7), torch.randn(50, 7)
    mask = (torch.arange(7) < torch.randint(1, 8, (50, 1))).float()
    _, returns = script.compute_gae(Args(gae_lambda=1.0), scores, penalties, values, mask)
    torch.testing.assert_close(returns, (scores[:, None] - (penalties * mask).flip(1).cumsum(1).flip(1)) * mask)


@pytest.mark.parametrize(
    "ratio, advantage, loss, slope",
    [(1.1, 1, -1.1, -1.1), (1.3, 1, -1.2, 0), (0.5, 1, -0.5, -0.5), (0.75, -1, 0.8, 0), (2.0, -1, 2.0, 2.0)],
)
def test_policy_clipping(ratio, advantage, loss, slope):
    logprobs, zero = torch.tensor([[math.log(ratio), 50.0]], requires_grad=True), torch.zeros(1, 2)
    actual, stats = script.ppo_loss(ARGS, logprobs, zero, zero, zero, zero + advantage, zero, torch.eye(1, 2), 1)
    actual.backward()
    assert (actual.item(), *logprobs.grad[0].tolist()) == pytest.approx((loss, slope, 0))
    assert stats["clip_fraction"] == (slope == 0) and stats["approx_kl"].isfinite()


@pytest.mark.parametrize("value, error, slope", [(0.1, 0.9, -0.9), (0.5, 0.8, 0), (-0.5, 1.5, -1.5)])
def test_value_clipping(value, error, slope):
    values, zero = torch.tensor([[value]], requires_grad=True), torch.zeros(1, 1)
    loss, _ = script.ppo_loss(ARGS, zero, values, zero, zero, zero, zero + 1, zero + 1, 1)
    loss.backward()
    assert (loss.item(), values.grad.item()) == pytest.approx((0.1 * error**2 / 2, 0.1 * slope))


@pytest.mark.parametrize(
    "before, kl, after",
    [(0.5, 3.1, 0.55), (0.5, 3, 0.5), (0.5, 1, 0.5), (0.5, 0.9, 0.45), (1, 9, 1), (0.001, 0, 0.001), (0, 9, 0)],
)
def test_the_kl_coefficient_adapts_within_bounds(before, kl, after):
    assert script.adapt_kl_coef(Args(kl_coef=before, kl_target=2.0), before, kl) == pytest.approx(after)


def test_gradient_is_that_of_one_plain_forward_per_completion(kit):
    args = replace(ARGS, temperature=0.8, gae_lambda=1.0)
    completions, scores = play(kit, args), torch.tensor([1.0, -0.5, 0, 0, 2, -1])
    outputs = [plain(kit, completion, 0.8) for completion in completions]
    logprobs, values = (torch.cat(each) for each in zip(*outputs, strict=True))
    returns = scores.repeat_interleave(torch.tensor([len(completion.actions) for completion in completions]))
    advantages = returns - values.detach()
    advantages = (advantages - advantages.mean()) / advantages.std()
    (-advantages * logprobs + 0.1 * 0.5 * (values - returns) ** 2).mean().backward()
    expected = torch.cat([weight.grad.flatten() for weight in weights(kit)])

    optimizer, seen = torch.optim.SGD(weights(kit), lr=0.0), []
    optimizer.zero_grad()
    optimizer.register_step_pre_hook(lambda *_: seen.append(torch.cat([w.grad.flatten() for w in weights(kit)])))
    for budget in (1, 10_000):
        stats = update(kit, replace(args, micro_batch_tokens=budget), completions, scores, optimizer)
        assert (seen[-1] - expected).norm() < 1e-3 * expected.norm()
        assert stats["losses/clip_fraction"] == 0 and stats["losses/sampler_gap"] < 1e-4


def test_later_updates_are_against_the_policy_that_sampled(kit):
    optimizer = torch.optim.Adam(weights(kit), lr=0.01)
    stats = update(kit, replace(ARGS, update_epochs=3), play(kit), torch.tensor([9.0, -9] * 3), optimizer)
    assert 0.1 < stats["losses/clip_fraction"] <= 2 / 3 and stats["losses/sampler_gap"] < 1e-4


def test_a_step_with_no_signal_changes_nothing(kit):
    kit.head = script.make_value_head(kit.model)
    before = [weight.clone() for weight in weights(kit)]
    stats = update(kit, ARGS, play(kit), torch.zeros(6), torch.optim.Adam(weights(kit)))
    assert all(map(math.isfinite, stats.values())) and all(map(torch.equal, before, weights(kit)))
