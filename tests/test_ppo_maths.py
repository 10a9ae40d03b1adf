"""PPO's sampling, GAE, loss and update, against slow and obvious versions. Both scripts have the same code for them."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import toy_jobs
import transformers
from run_helpers import metrics, read_lines, weights

import ppo_text2sql as script
from common.completions import Completion, describe, split_by_tokens
from ppo_text2sql import Args

ARGS = Args(device="cpu", precision="fp32", max_new_tokens=6, temperature=1.0)
PROMPTS = ["A?", "Some more words than that?", "How long is a piece of string? " * 5]


def roughen(agent):
    """Give it values, and have a quarter of all tokens end a query, so that its queries differ in length."""
    agent.policy.generation_config.eos_token_id = list(range(3, agent.policy.config.vocab_size, 4))
    torch.nn.init.normal_(agent.value_head.weight, std=0.2, generator=torch.Generator().manual_seed(0))
    return agent


@pytest.fixture(params=["t5", "bart"])
def agent(request, tiny_seq2seq):
    agent = roughen(script.load_agent(ARGS, tiny_seq2seq[request.param]))
    assert agent.prefix == {"t5": [0], "bart": [2, 0]}[request.param]
    return agent


def play(agent, args=ARGS, prompts=PROMPTS, count=2, greedy=False):
    completions = [Completion(agent.tokenizer.encode(prompt)) for prompt in prompts for _ in range(count)]
    torch.manual_seed(0)
    script.rollout(args, agent, completions, 0 if greedy else args.temperature)
    return completions


def plain(agent, completion, temperature=1.0):
    """The log-probabilities, values and entropies of one completion, from one forward pass of its own."""
    ids, count = torch.tensor([agent.prefix + completion.actions[:-1]]), len(completion.actions)
    output = agent.policy(torch.tensor([completion.source]), decoder_input_ids=ids, output_hidden_states=True)
    policy = torch.distributions.Categorical(logits=output.logits[0, -count:] / temperature)
    hidden = output.decoder_hidden_states[-1][0, -count:]
    values = agent.value_head(torch.nn.functional.layer_norm(hidden, hidden.shape[-1:]))[:, 0]
    return policy.log_prob(torch.tensor(completion.actions)), values, policy.entropy()


@pytest.mark.parametrize("changes", [{"temperature": 0.7}, {"rollout_tokens": 20}, {"top_k": 5, "top_p": 0.8}])
def test_sampler_trainer_and_plain_forward_agree(agent, changes):
    args = replace(ARGS, **changes)
    completions = play(agent, args, count=4)
    assert len({len(completion.actions) for completion in completions}) > 1
    logprobs, values = script.action_logprobs(agent, completions, args.temperature)
    for row, completion in enumerate(completions):
        count, alone = len(completion.actions), plain(agent, completion, args.temperature)
        for found in (logprobs[row, :count], values[row, :count]), alone:
            assert found[0].tolist() == pytest.approx(completion.logprobs, abs=1e-4)
            assert found[1].tolist() == pytest.approx(completion.values, abs=1e-4)
        assert alone[2].tolist() == pytest.approx(completion.entropies, abs=1e-3)
        assert not logprobs[row, count:].any()


def test_a_loaded_model_gives_the_logits_of_an_untouched_one(agent):
    usual = transformers.AutoModelForSeq2SeqLM.from_config(agent.policy.config, dtype=torch.float32).eval()
    usual.load_state_dict(agent.policy.state_dict())
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "decoder_input_ids": torch.tensor([[0, 8]])}
    torch.testing.assert_close(agent.policy(**inputs).logits, usual(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_the_encoder_runs_once_for_each_input(agent):
    rows = []
    agent.policy.get_encoder().register_forward_hook(lambda *given: rows.append(len(given[-1].last_hidden_state)))
    script.action_logprobs(agent, play(agent), 1.0)
    assert rows == [3, 3]


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_each_row_once_and_fit_their_budget(seed):
    rng = random.Random(seed)
    completions = [Completion([1] * rng.randint(1, 30), [2] * rng.randint(0, 20)) for _ in range(30)]
    rows, budget = rng.sample(range(30), 20), rng.randint(1, 200)
    batches = split_by_tokens(completions, rows, budget)
    assert sorted(row for batch in batches for row in batch) == sorted(rows)
    for batch in batches:
        width = max(len(completions[row].source) for row in batch) + max(len(completions[row].actions) for row in batch)
        assert len(batch) == 1 or len(batch) * width <= budget


def test_every_end_token_stops_and_is_an_action_and_the_rest_are_cut(agent):
    completions = play(agent, replace(ARGS, max_new_tokens=3), count=8)
    assert len({completion.actions[0] for completion in completions[:8]}) > 2  # the checkpoint asks for top-k 2
    assert 0 < describe(completions)["cut"] < 1
    for completion in completions:
        ends = [token % 4 == 3 for token in completion.actions]
        assert ends == [False] * 3 if completion.cut else ends == [False] * (len(ends) - 1) + [True]


def test_greedy_output_does_not_depend_on_neighbours(agent):
    for prompt, together in zip(PROMPTS, play(agent, count=1, greedy=True), strict=True):
        (alone,) = play(agent, prompts=[prompt], count=1, greedy=True)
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
    torch.manual_seed(0)
    counts = Counter(script.sample(Args(top_k=top_k, top_p=top_p), probs)[:, 0].tolist())
    for token, share in enumerate(expected):
        assert counts[token] / 20_000 == pytest.approx(share / sum(expected), abs=0.015 if share else 0)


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
    assert script.choose_kl_coef(
        Args(kl_coef=before, kl_target=2.0), {"charts/kl_coef": before, "losses/kl": kl}
    ) == pytest.approx(after)


@pytest.fixture(params=["ppo_text2sql", "ppo_detox"])
def job(request, tmp_path, monkeypatch):
    """A toy run of one step, whose reference differs from its policy. It keeps the completions and the gradients."""
    module = toy_jobs.set_up(request.param, tmp_path, monkeypatch)
    flags = "--run-dir=run --no-report --val-size=0 --num-minibatches=1 --temperature=0.8 --gae-lambda=1"
    job = SimpleNamespace(script=module, args=toy_jobs.make_args(module, *flags.split()), completions=[], gradients=[])
    load, rollout, step = module.load_agent, module.rollout, module.optimizer_step

    def load_agent(args, source):
        agent = roughen(load(args, source))
        agent.policy.lm_head.weight.data *= 0.5 if source.endswith("/sft") else 1
        return agent

    def optimizer_step(args, optimizer, rates):
        job.gradients.append([weight.grad.clone() for group in optimizer.param_groups for weight in group["params"]])
        return step(args, optimizer, rates)

    monkeypatch.setattr(module, "load_agent", load_agent)
    monkeypatch.setattr(module, "optimizer_step", optimizer_step)
    monkeypatch.setattr(module, "rollout", lambda *given: job.completions.extend(given[2]) or rollout(*given))
    return job


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_has_the_gradient_of_one_plain_forward_for_each_completion(job, budget):
    job.script.main(replace(job.args, micro_batch_tokens=budget))
    agent, reference = (job.script.load_agent(job.args, source) for source in (job.args.model, "run/sft"))
    raw = torch.tensor([line["reward"] for line in read_lines(job.args, "episodes.jsonl")]).view(-1, 4)
    columns, kls = [], []
    for completion, score in zip(job.completions, (raw - raw.mean(dim=1, keepdim=True)).flatten(), strict=True):
        logprobs, values, _ = plain(agent, completion, 0.8)
        kls.append((logprobs - plain(reference, completion, 0.8)[0]).detach())
        columns.append((logprobs, values, score - 0.1 * kls[-1].flip(0).cumsum(0).flip(0)))
    logprobs, values, returns = map(torch.cat, zip(*columns, strict=True))
    advantages = returns - values.detach()
    advantages = (advantages - advantages.mean()) / advantages.std()
    (-advantages * logprobs + 0.1 * 0.5 * (values - returns) ** 2).mean().backward()

    torch.testing.assert_close(job.gradients[0], [each.grad for each in agent.parameters()], atol=1e-4, rtol=1e-3)
    row = metrics(job.args)[-1]
    assert row["losses/clip_fraction"] == 0 and row["losses/sampler_gap"] < 1e-4 and raw.std() > 0
    assert 0.1 < row["losses/kl"] == pytest.approx(torch.cat(kls).sum().item() / len(kls), abs=1e-3)


def test_later_updates_are_against_the_policy_that_sampled(job):
    job.script.main(replace(job.args, update_epochs=3, learning_rate=0.1, warmup_steps=0))
    row = metrics(job.args)[-1]
    assert 0.1 < row["losses/clip_fraction"] <= 2 / 3 and row["losses/sampler_gap"] < 1e-4


@pytest.mark.parametrize("name", ["ppo_text2sql", "ppo_detox"])
def test_a_step_with_no_signal_changes_nothing(name, tmp_path, monkeypatch):
    module = toy_jobs.set_up(name, tmp_path, monkeypatch)
    monkeypatch.setattr(module.rewards, "mix", lambda named, count, *_: torch.ones(count))
    args = toy_jobs.make_args(module, "--run-dir=run", "--kl-coef=0", "--no-report")
    module.main(args)
    assert all(map(math.isfinite, metrics(args)[-1].values())) and torch.equal(weights(args), weights(args, "sft"))
