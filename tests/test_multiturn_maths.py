"""grpo_multiturn_sql.py: sampling, packing, the loss and the update, against slow and obvious versions."""

import math
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from run_helpers import metrics

import grpo_multiturn_sql as script
from common import rewards, sql_scores, sql_tasks
from common.packed_row import PackedRow, check_model
from common.sql_tasks import Task
from grpo_multiturn_sql import Args, Outcome

ARGS = Args(device="cpu", precision="fp32", system_prompt="Be brief.", max_turn_tokens=5, max_grad_norm=1e9)
TASKS = [
    Task(question, Path("db"), "", schema=schema) for schema in ("t(a)", "u(b, c) " * 30) for question in ("A?", "B b?")
]


@pytest.fixture(params=["llama", "qwen2"])
def model(request, tiny_models):
    return script.load_model(tiny_models[request.param], torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def chat(tiny_models):
    return script.Chat(tiny_models["llama"], ARGS.system_prompt)


@pytest.fixture(autouse=True)
def talkative_environment(monkeypatch):
    """Replies to gibberish, so that a random model's episodes have one to three turns and replies of any length."""

    def step(args, db, text, turn):
        return Outcome("row " * (len(text) % 7 + 1)) if turn < 3 and len(text) % 3 else Outcome(answer=text)

    monkeypatch.setattr(script, "env_step", step)


def play(model, chat, args=ARGS, tasks=TASKS, count=3, temperature=1.0):
    episodes = [script.start_episode(args, chat, task) for task in tasks for _ in range(count)]
    torch.manual_seed(0)
    script.rollout(args, model, chat, episodes, temperature)
    return episodes


def plain_logprobs(model, episode, temperature):
    before = torch.tensor(episode.actions) - 1
    logits = model(torch.tensor([episode.ids]), logits_to_keep=before).logits[0]
    return (logits / temperature).log_softmax(-1)[range(len(before)), [episode.ids[at] for at in episode.actions]]


@pytest.fixture
def update(chat, tmp_path_factory, monkeypatch):
    """One step of the script's own loop on given episodes and advantages. Returns its gradients and its metrics."""

    def step(model, args, episodes, advantages, reference=None):
        args = replace(args, sft_steps=0, total_steps=1, warmup_steps=0, group_size=len(episodes), questions_per_step=1)
        args = replace(args, max_refills=0, model=model.name_or_path, run_dir=str(tmp_path_factory.mktemp("run")))
        gradients, load, played = [], script.load_policy, iter(episodes)
        policies = iter([None, None, reference])  # those of the warm start, of RL and of the KL term

        def load_policy(*given):
            policy, optimizer = load(*given)
            grads = lambda *_: gradients.append([p.grad for p in policy.parameters()])  # noqa: E731
            optimizer.register_step_pre_hook(grads)
            return next(policies) or policy, optimizer

        with monkeypatch.context() as patch, ExitStack() as cleanup:
            patch.setattr(script, "load_policy", load_policy)
            patch.setattr(script, "start_episode", lambda *_: replace(next(played)))
            patch.setattr(script, "rollout", lambda *_: 0.0)
            patch.setattr(script, "is_right", lambda *_: False)
            patch.setattr(rewards, "group_advantages", lambda *_, **__: advantages[None])
            run = script.Run(args, cleanup)
            run.load({}, [])
            run.start()
            script.train_grpo(args, run, chat, [], TASKS, [])
        return gradients, metrics(args)[-1]

    return step


@pytest.mark.parametrize("temperature", [0.7, 1.0])
@pytest.mark.parametrize("rollout_tokens", [4096, 300, 20])
def test_sampler_trainer_and_plain_forward_agree(model, chat, temperature, rollout_tokens):
    episodes = play(model, chat, replace(ARGS, rollout_tokens=rollout_tokens), temperature=temperature)
    assert len({len(episode.outcomes) for episode in episodes}) > 1
    logprobs = script.action_logprobs(ARGS, model, episodes, temperature)
    for episode, row in zip(episodes, logprobs, strict=True):
        assert not row[len(episode.actions) :].any()
        assert row[: len(episode.actions)].tolist() == pytest.approx(episode.logprobs, abs=1e-4)
        assert plain_logprobs(model, episode, temperature).tolist() == pytest.approx(episode.logprobs, abs=1e-4)


@pytest.mark.parametrize("reply", [1, 200])
def test_the_cache_stays_within_rollout_tokens_and_one_episode(model, chat, monkeypatch, reply):
    monkeypatch.setattr(script, "env_step", lambda *given: Outcome("row " * reply if given[-1] < 3 else None))
    slots = []
    model.register_forward_pre_hook(
        lambda _, __, given: slots.append(given["attention_mask"].shape[3]), with_kwargs=True
    )
    episodes = play(model, chat, replace(ARGS, rollout_tokens=1024, max_turn_tokens=60 if reply == 1 else 5), count=6)
    assert all(len(episode.outcomes) == 3 for episode in episodes)
    assert 1000 < max(slots) <= 1024 + max(len(episode.ids) for episode in episodes)


def fix_logits(model, rows):
    """Whatever it reads, the model's next passes give these logits, and -10,000 for all other tokens."""

    def hook(_, __, logits):
        row = next(rows)
        logits.fill_(-1e4)[..., list(row)] = torch.tensor(list(row.values()))

    model.get_output_embeddings().register_forward_hook(hook)


def test_sampling_follows_the_whole_tempered_distribution(model, chat, monkeypatch):
    logits = dict.fromkeys(range(100, 160), 0.0) | {100: 1.0, 101: 2.0}
    probs = dict(zip(logits, (torch.tensor(list(logits.values())) / 0.5).softmax(0).tolist(), strict=True))
    fix_logits(model, iter(lambda: logits, None))
    monkeypatch.setattr(script, "env_step", lambda *_: Outcome())
    episodes = play(model, chat, replace(ARGS, max_turn_tokens=50), TASKS[:1], count=40, temperature=0.5)
    counts = Counter(episode.ids[at] for episode in episodes for at in episode.actions)
    assert {token: count / 2000 for token, count in counts.items()} == pytest.approx(probs, abs=0.03)
    first = episodes[0]
    assert first.logprobs == pytest.approx([math.log(probs[first.ids[at]]) for at in first.actions], abs=1e-4)
    assert first.entropy / 50 == pytest.approx(-sum(p * math.log(p) for p in probs.values()), abs=1e-4)


def test_the_checkpoints_generation_settings_are_ignored(model, chat):
    assert model.generation_config.top_k == 2
    assert len({episode.ids[episode.actions[0]] for episode in play(model, chat, tasks=TASKS[:1], count=8)}) > 2


def test_greedy_output_does_not_depend_on_neighbours(model, chat):
    for task, together in zip(TASKS, play(model, chat, count=1, temperature=0.0), strict=True):
        (alone,) = play(model, chat, tasks=[task], count=1, temperature=0.0)
        assert alone.ids == together.ids
        assert alone.logprobs == pytest.approx(together.logprobs, abs=1e-4)


@pytest.mark.parametrize("end", [2, 0], ids=["end of turn and pad", "another end token"])
def test_an_end_token_stops_the_turn_and_is_trained(model, chat, end):
    tokens = iter([*chat.tokenizer.convert_tokens_to_ids(["c", "a", "t"]), end])  # not how "cat" would be encoded
    fix_logits(model, ({token: 0.0} for token in tokens))
    (episode,) = play(model, chat, tasks=TASKS[:1], count=1)
    assert episode.answer == "cat" and not episode.cut
    assert [episode.ids[at] for at in episode.actions] == [*chat.tokenizer.convert_tokens_to_ids(list("cat")), end]
    assert episode.ids[episode.actions[-1] :] == ([2] if end == 2 else [0, 2])


def test_cut_turns_are_closed_marked_and_only_sampled_tokens_are_actions(model, chat):
    episodes = play(model, chat)
    assert sql_scores.describe(episodes)["cut"] == 1
    for episode in episodes:
        assert len(episode.actions) == len(episode.logprobs) == 5 * len(episode.outcomes)
        rest = [token for at, token in enumerate(episode.ids) if at not in episode.actions]
        emptied = [m | {"content": ""} if m["role"] == "assistant" else m for m in episode.messages]
        assert chat.tokenizer.decode(rest) + "\n" == chat.tokenizer.apply_chat_template(emptied, tokenize=False)


def test_the_episode_limit_holds(model, chat):
    for limit in (len(script.start_episode(ARGS, chat, TASKS[0]).ids) + more for more in (2, 8, 22)):
        episodes = play(model, chat, replace(ARGS, max_episode_tokens=limit), TASKS[:1], count=6)
        assert all(episode.cut and episode.actions[-1] < limit for episode in episodes)


def packed_size(sequences):
    return len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})


def test_a_row_holds_each_prefix_once_and_a_token_sees_its_own_past_alone(model):
    """Over several passes, in which sequences grow, leave and join."""
    rng = random.Random(0)
    for _ in range(50):
        row, sequences, tokens = PackedRow(model, torch.float32), [], []
        for number in range(8):
            sequences += [[] for _ in range(rng.randint(not sequences, 3))]
            before, most = list(map(len, sequences)), rng.choice([1, 1, 6])
            sequences = [each + rng.choices([1, 2], k=rng.randint(1, most)) for each in sequences]
            inputs, paths = row.pack(sequences)
            tokens = torch.tensor([*tokens, *inputs["input_ids"][0]])
            assert number or len(tokens) == packed_size(sequences)
            for sequence, start, path in zip(sequences, before, paths, strict=True):
                assert inputs["position_ids"][0, path].tolist() == list(range(start, len(sequence)))
                for end, slot in enumerate(path, start + 1):
                    assert tokens[inputs["attention_mask"][0, 0, slot] == 0].tolist() == sequence[:end]

            held = tokens[None, None, :, None]  # in place of a layer's keys
            row.cache.layers = [SimpleNamespace(keys=held, values=held)]
            stay = [index for index in range(len(sequences)) if rng.random() < 0.85]
            row.keep(stay)
            sequences, tokens = [sequences[index] for index in stay], row.cache.layers[0].keys.flatten()


def test_batches_hold_every_episode_once_and_keep_to_the_budget():
    rng = random.Random(0)
    for _ in range(100):
        sequences, budget = [rng.choices([1, 2], k=rng.randint(1, 10)) for _ in range(6)], rng.randint(1, 20)
        batches = script.split_by_tokens([script.Episode(None, [], ids) for ids in sequences], budget)
        assert [episode.ids for batch in batches for episode in batch] == sorted(sequences)
        assert all(packed_size([each.ids for each in batch]) <= len(batch[0].ids) + budget for batch in batches)


def test_a_prompt_longer_than_the_budget_is_still_shared():
    episodes = [script.Episode(None, [], [1] * 1000 + [number] * 20) for number in range(2, 10)]
    assert script.split_by_tokens(episodes, budget=768) == [episodes]
    assert script.split_by_tokens([], budget=768) == []


@pytest.mark.parametrize("loss_type, kl_coef", [("dapo", 0.0), ("grpo", 0.0), ("dr_grpo", 0.0), ("dapo", 0.3)])
def test_gradient_is_that_of_one_plain_forward_per_episode(model, chat, tiny_models, update, loss_type, kl_coef):
    args = replace(ARGS, loss_type=loss_type, kl_coef=kl_coef, temperature=0.8)
    reference = script.load_model(tiny_models["llama"], torch.device("cpu"), torch.float32).requires_grad_(False)
    reference.model.norm.weight.mul_(0.8)
    episodes = play(model, chat, count=2)
    episodes[1] = episodes[0]
    advantages = torch.tensor([1.0, -0.5, 0, 0, 2, -2, 0.5, -1])
    tokens = sum(len(episode.actions) for episode in episodes)
    for episode, advantage in zip(episodes, advantages, strict=True):
        logprobs = plain_logprobs(model, episode, 0.8)
        log_ratio = plain_logprobs(reference, episode, 0.8) - logprobs
        divisor = {"dapo": tokens, "grpo": 8 * len(logprobs), "dr_grpo": 8 * 5 * (args.max_turns + 1)}[loss_type]
        ((-advantage * logprobs + kl_coef * (log_ratio.exp() - log_ratio - 1)).sum() / divisor).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    for budget, checkpointing in (1, False), (10_000, True):
        args = replace(args, micro_batch_tokens=budget, activation_checkpointing=checkpointing)
        (actual,), _ = update(model, args, episodes, advantages, reference)
        assert (torch.cat([each.flatten() for each in actual]) - expected).norm() < 1e-4 * expected.norm()


def test_more_actions_than_one_chunk_of_logits_holds(model):
    ids = random.Random(0).choices(range(100, 200), k=600)
    episode = script.Episode(None, [], ids, actions=list(range(10, 600)))
    actual = script.action_logprobs(ARGS, model, [episode], 0.9)[0]
    torch.testing.assert_close(actual, plain_logprobs(model, episode, 0.9), atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointing, small, passes", [(False, 0, 1), (True, 2 * 32 * 2, 2), (True, 129, 1)])
def test_activation_checkpointing_runs_a_large_pass_again(tiny_models, monkeypatch, checkpointing, small, passes):
    monkeypatch.setattr(script, "SMALL_PASS", small)
    policy, _ = script.load_policy(replace(ARGS, activation_checkpointing=checkpointing), tiny_models["llama"], {})
    calls = []
    policy.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    script.action_logprobs(ARGS, policy, [script.Episode(None, [], [5, 6, 7], actions=[2])], 1.0).sum().backward()
    assert len(calls) == passes


def test_first_ratio_is_one_and_first_kl_is_zero(model, chat, update):
    args = replace(ARGS, kl_coef=0.1, temperature=0.7, clip_low=1e-4, clip_high=1e-4, micro_batch_tokens=30)
    _, stats = update(model, args, play(model, chat, count=1, temperature=0.7), torch.ones(4))
    assert stats["losses/loss"] == pytest.approx(-1)
    assert stats["losses/kl"] == stats["losses/clip_fraction"] == 0 and stats["losses/sampler_gap"] < 1e-5


@pytest.mark.parametrize(
    "cap, shift, weight", [(0, 0.5, 1), (2, 0.5, math.exp(-0.5)), (2, -0.5, math.exp(0.5)), (2, -3, 2)]
)
def test_the_loss_is_weighted_by_the_truncated_ratio_of_trainer_to_sampler(model, chat, update, cap, shift, weight):
    episodes = play(model, chat, count=1)
    for episode in episodes:
        episode.logprobs = [logprob + shift for logprob in episode.logprobs]
    _, stats = update(model, replace(ARGS, importance_cap=cap), episodes, torch.ones(4))
    assert stats["losses/loss"] == pytest.approx(-weight, rel=1e-3)
    assert stats["losses/importance"] == pytest.approx(weight if cap else math.exp(-shift), rel=1e-3)


def test_later_updates_are_against_the_policy_that_sampled(model, chat, update):
    _, stats = update(model, replace(ARGS, update_epochs=3, learning_rate=0.03), play(model, chat), torch.ones(12))
    assert 0.2 < stats["losses/clip_fraction"] <= 2 / 3 and stats["losses/kl"] == 0


def test_a_step_with_no_signal_changes_nothing(model, chat, update):
    (gradient,), stats = update(model, ARGS, play(model, chat, count=1), torch.zeros(4))
    assert set(gradient) == {None} and {value for name, value in stats.items() if "losses/" in name} == {0}


@pytest.mark.parametrize(
    "ratio, advantage, loss, slope",
    [(1.25, 1, -1.25, -1.25), (1.3, 1, -1.28, 0), (0.5, 1, -0.5, -0.5), (0.75, -1, 0.8, 0), (2.0, -1, 2.0, 2.0)],
)
def test_clipping(ratio, advantage, loss, slope):
    logprobs, zero = torch.tensor([[math.log(ratio), 9.0]], requires_grad=True), torch.zeros(1, 2)
    actual, stats = script.grpo_loss(ARGS, logprobs, zero, zero, torch.tensor([[1, 0]]), zero[:, :1] + advantage, 1, 1)
    actual.backward()
    assert (actual.item(), *logprobs.grad[0].tolist()) == pytest.approx((loss, slope, 0))
    assert stats["clip_fraction"][0, 0] == (slope == 0)


@pytest.mark.parametrize("log_ratio", [50.0, -50.0, 500.0])
def test_kl_stays_finite(log_ratio):
    logprobs, one = torch.zeros(1, 1, requires_grad=True), torch.ones(1, 1)
    loss, _ = script.grpo_loss(replace(ARGS, kl_coef=1.0), logprobs, one * 0, one * log_ratio, one, one * 0, 1, 1)
    loss.backward()
    assert 0 < loss < math.inf and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    "config, message",
    [
        (transformers.BloomConfig(vocab_size=20, hidden_size=8, n_layer=1, n_head=2), "packed rows"),
        (transformers.MambaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, initializer_range=1.0), "packed"),
    ],
    ids=["alibi", "recurrent"],
)
def test_a_model_that_packing_would_get_wrong_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        check_model("name", transformers.AutoModelForCausalLM.from_config(config).eval())


@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0])
def test_the_model_check_tells_rounding_from_a_leak_at_any_size_of_logits(tiny_models, scale):
    """A fine-tuned SmolLM2 has had packed and plain logits 0.012 apart in fp32, from rounding alone."""
    model = script.load_model(tiny_models["llama"], torch.device("cpu"), torch.float32)
    model.model.norm.weight.data *= scale
    rounding = model.model.norm.register_forward_hook(lambda _, __, out: out * 1.002 if out.shape[1] == 5 else out)
    check_model("name", model)
    rounding.remove()

    def leak(_, given, named):
        return given, {name: value for name, value in named.items() if name != "attention_mask"}

    model.register_forward_pre_hook(leak, with_kwargs=True)
    with pytest.raises(ValueError, match="packed rows"):
        check_model("name", model)


def test_each_epoch_draws_every_question_once():
    tasks = [Task(str(n), str(n % 3), "") for n in range(10)]
    drawn = [task for step in range(1, 6) for task in sql_tasks.draw(tasks, step, 4, "seed")]
    assert Counter(drawn[:10]) == Counter(drawn[10:]) == Counter(tasks) and drawn[:10] != drawn[10:]


def test_paired_gain():
    gain = rewards.paired_gain([0, 1] * 200, [1, 1] * 200)
    assert gain == pytest.approx({"mean": 0.5, "low": 0.5 - 1.96 * 0.025, "high": 0.5 + 1.96 * 0.025}, abs=0.004)
    assert rewards.paired_gain([0, 1] * 9, [0, 1] * 9) == {"mean": 0, "low": 0, "high": 0}


def test_fp32_products_on_a_cpu_are_not_rounded_to_bf16():
    script.choose_hardware(ARGS)
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    assert (torch.nn.functional.linear(a, b) - a.double() @ b.double().T).abs().max() < 1e-3  # bf16 is off by 0.1
