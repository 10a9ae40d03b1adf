"""grpo_pointer_icd.py's pointer, losses, candidate files and runs. A stand-in answers with the last label shown."""

import copy
import itertools
import json
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from run_helpers import metrics, read_lines, run_with_failing_writes, weights

import grpo_pointer_icd as script
from common import icd_index
from grpo_pointer_icd import Args, Candidate, Example, Group
from tools import icd_classifier

pytestmark = pytest.mark.usefixtures("overlap")
ROWS = [Example(str(n), f"Question {n}", ("ab"[n % 2],)) for n in range(40)]
DATA = script.Data(ROWS[:30], ROWS[30:], [], {row.id for row in ROWS}, "exact")
REAL = [(script, "Frozen", script.Frozen), (icd_index, "embed", icd_index.embed)]


class Parrot:
    sees = False

    def __init__(self, *_):
        pass

    def answer(self, prompts):
        return [rows[-2].answer if len(rows) > 1 else "" for rows in prompts]

    def logprobs(self, prompts):
        return [-1.0 if rows[-2].answer == rows[-1].answer else -4.0 for rows in prompts]


def embed(name, device, cache_dir, texts):
    """A question's label shows in its vector, but noise outweighs it."""
    vectors = torch.zeros(len(texts), 5)
    for vector, text in zip(vectors, texts, strict=True):
        if text in ("a", "b"):
            vector["ab".index(text)] = 1
        else:
            number = int(text.split()[-1])
            vector[2:] = torch.nn.functional.normalize(
                torch.randn(3, generator=torch.Generator().manual_seed(number)), dim=0
            )
            vector[number % 2] = 0.4
    return torch.nn.functional.normalize(vectors)


def make_group(question, pool, lists, values=None, sources=None):
    columns = lists, sources or ["beam"] * len(lists), values or [0.0] * len(lists)
    return Group(question, pool, list(map(Candidate, *columns)))


def write_rows(path, rows):
    path.write_text("\n".join(json.dumps({"question": row.question, "answers": row.answers}) for row in rows))
    return str(path)


@pytest.fixture
def args(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "Frozen", Parrot)
    monkeypatch.setattr(icd_index, "embed", embed)
    monkeypatch.setattr(script.files, "digest_model", str)
    train, held = write_rows(tmp_path / "train.jsonl", ROWS[:30]), write_rows(tmp_path / "held.jsonl", ROWS[30:])
    folders = dict(run_dir=str(tmp_path / "run"), cache_dir=str(tmp_path / "cache"))
    return Args(
        train, held, held, **folders, device="cpu", width=16, sft_size=8, sft_steps=2, rce_epochs=1, total_steps=2
    )


@pytest.fixture
def index(args):
    return script.build_index(args, DATA)


@pytest.fixture
def pointer(args, index):
    pointer = script.load_pointer(args, index, None)
    torch.nn.init.normal_(pointer.output.weight, std=3.0)
    pointer.sharpness.data.fill_(0.1)
    torch.nn.init.normal_(pointer.coverage, std=1e-3)
    return pointer


def one_by_one(args, pointer, index, question, pool, picks, temperature=1.0):
    steps = []
    for count, pick in enumerate(picks):
        logits = pointer(index, [question], torch.tensor([pool]), torch.tensor([[picks[:count]]]).long(), args.shots)
        steps.append((logits[0, 0, -1] / temperature).log_softmax(dim=0)[pick])
    return torch.stack(steps)


def test_the_pointer_is_small_and_starts_at_the_nearest_neighbours(args, index):
    large = script.Pointer({"width": Args().width, "query_size": 2048, "answer_size": 1024})
    assert sum(weight.numel() for weight in large.parameters()) < 1_000_000
    new, nearest = (
        script.select(args, index, 30, how, random.Random(0))
        for how in (script.load_pointer(args, index, None), "nearest")
    )
    torch.testing.assert_close(index.queries[new] @ index.queries[30], index.queries[nearest] @ index.queries[30])


def test_a_low_sharpness_keeps_the_greedy_start_and_explores_the_whole_pool(args, index):
    pool = torch.tensor([script.find_pool(args, index, 30)])
    chances = {}
    for args.sharpness in 1.0, 0.01:
        logits = script.load_pointer(args, index, None)(index, [30], pool, torch.zeros(1, 1, 0).long(), args.shots)
        chances[args.sharpness] = logits.flatten().softmax(dim=0) * (pool >= 0).sum()
    assert chances[0.01].argmax() == chances[1.0].argmax()
    assert chances[0.01].max() < 1.2 < chances[1.0].max()


@pytest.mark.parametrize("seed", range(3))
def test_a_training_question_s_guess_is_fitted_without_it(seed, monkeypatch):
    monkeypatch.setattr(icd_index, "CHUNK", 4)
    torch.manual_seed(seed)
    queries, answers = torch.randn(12, 5), torch.randn(9, 3)
    inputs = torch.cat([queries, torch.ones(12, 1)], dim=1)
    for number, guess in enumerate(icd_index.guess(queries, answers)):
        others = [other for other in range(9) if other != number]
        weights = (inputs[others].T @ inputs[others] + torch.eye(6)).inverse() @ inputs[others].T @ answers[others]
        torch.testing.assert_close(guess, inputs[number] @ weights, atol=1e-4, rtol=1e-4)


def test_an_answer_s_parts_are_what_it_does_not_copy():
    def parts(question, answer):
        return icd_index.answer_parts(Example("0", question, (answer,)))

    assert parts("Set an alarm, time: Noon", "[alarm [time noon]]") == {"[alarm", "[time", "[alarm [time"}
    assert parts("Any item in red?", "stock item=kettle") == {"stock", "item=", "kettle", "stock item=", "item= kettle"}
    assert parts("Who?", "Human") == {"human"}
    assert icd_index.as_bags([{"b", "a"}, {"b"}, {"a", "unseen"}], 2, 9).tolist() == [[1, 1], [1, 0], [0, 1]]
    assert icd_index.as_bags([{"b", "a"}, {"b"}, {"a"}], 2, 1).tolist() == [[1], [1], [0]]


def test_a_question_s_phrases_know_order_and_ends_but_not_which_number():
    phrases = icd_index.question_phrases(Example("0", "At 630?", ()))
    assert phrases == {"at", "0", "?", "<start> at", "at 0", "0 ?", "? <end>"}


def test_held_out_answers_do_not_reach_the_pointer(args, index):
    other = script.build_index(args, DATA._replace(val=[row._replace(answers=("c d",)) for row in DATA.val]))
    assert all(map(torch.equal, index[1:-2], other[1:-2]))


@pytest.mark.parametrize("seed", range(3))
def test_overlaps_count_what_a_pick_adds_and_repeats(seed):
    rng = random.Random(seed)
    wanted, *pool = (set(rng.sample(range(8), rng.randint(1, 5))) for _ in range(6))
    bags = torch.tensor([[float(entry in each) for entry in range(8)] for each in (wanted, *pool, set())])
    picks, size = rng.sample(range(5), 3), sum(map(len, pool)) / 5
    found = script.overlaps(bags[:1], bags[None, 1:], torch.tensor([[picks]]))[0, 0] * size
    for step, place in itertools.product(range(4), range(5)):
        covered = set().union(*(pool[at] for at in picks[:step]))
        good, bad = pool[place] & wanted, pool[place] - wanted
        expected = [len(each) for each in (good - covered, good & covered, bad - covered, bad & covered)]
        assert found[step, place].tolist() == pytest.approx(expected)


def test_beams_samples_and_the_trainer_agree_on_every_list(args, index, pointer):
    args, pool = replace(args, shots=2, temperature=0.7), [3, -1, 8, 5, 6]
    lists = [list(picks) for picks in itertools.permutations([0, 2, 3, 4], 2)]
    expected = torch.stack([one_by_one(args, pointer, index, 0, pool, picks, 0.7) for picks in lists]).detach()
    chances = expected.sum(dim=1).exp()
    assert chances.sum().item() == pytest.approx(1) and chances.max() > 2 * chances.min()
    groups = [make_group(0, pool, lists), make_group(1, list(range(2, 12)), [[9, 1]])]
    torch.testing.assert_close(script.action_logprobs(args, pointer, index, groups, 0.7)[0][:12], expected)

    def draw(source, size):
        return script.rollout(args, pointer, index, [0], torch.tensor([pool]), source, size)[0].tolist()

    assert draw("beam", 5) == [lists[at] for at in chances.argsort(descending=True)[:5]]
    assert all(picks in lists for picks in draw("beam", 30))
    for source, shares in ("sample", chances.tolist()), ("random", [1 / 12] * 12):
        counts = Counter(map(tuple, draw(source, 3000)))
        assert sum(counts[tuple(picks)] for picks in lists) == 3000
        for picks, share in zip(lists, shares, strict=True):
            assert abs(counts[tuple(picks)] - 3000 * share) < 4 * math.sqrt(3000 * share) + 1


def test_advantages_and_dropping_by_hand():
    group = make_group(0, [], [[]] * 4, [0.0, 1.0, 2.0, 1.0], ["beam", "sample", "random", "retrieval"])
    assert script.compute_advantages(Args(), group) == pytest.approx([-1.2247, 0, 0.4899, 0], abs=1e-3)
    outlier = make_group(0, [], [[]] * 60, [6.0] + [0.0] * 59)
    assert [script.compute_advantages(Args(scale_rewards=scale), outlier)[0] for scale in ("group", "none")] == [5, 2]
    cases = [0.1] * 8, [0, 0.09], [2, 2], [1], [0, 0.1], [-9, -8]
    assert [make_group(0, [], [[]] * len(each), each).has_signal for each in cases] == [False] * 4 + [True] * 2


def test_the_kl_s_weight_adapts_outside_its_band():
    chosen = [script.choose_kl_coef(Args(), {"charts/kl_coef": 0.3, "losses/kl": kl}) for kl in (0.5, 2, 4)]
    assert chosen == pytest.approx([0.2, 0.3, 0.45])
    assert script.choose_kl_coef(Args(), {}) == 0.1 and script.choose_kl_coef(Args(), {"charts/kl_coef": 0.3}) == 0.3
    assert script.choose_kl_coef(Args(), {"charts/kl_coef": 100, "losses/kl": 9}) == 100


@pytest.mark.parametrize(
    "advantage, ratio, moves", [(1, 1.1, True), (1, 1.3, False), (1, 0.5, True), (-1, 0.7, False), (-1, 1.5, True)]
)
def test_the_clip_stops_the_gradient_on_the_right_side(advantage, ratio, moves):
    logprobs, zero = torch.tensor([[math.log(ratio)]], requires_grad=True), torch.zeros(1, 1)
    script.grpo_loss(Args(), logprobs, zero, zero, zero + 1, zero + advantage, 0.1, 2)[0].backward()
    assert logprobs.grad.item() == pytest.approx(-advantage * ratio / 2 if moves else 0)


def test_the_three_losses_by_hand(args, index, pointer, monkeypatch):
    args = replace(args, shots=1, update_epochs=1, clip_coef=1e3, kl_coef=0.3, kl_band=[0, 99], learning_rate=0.0)
    group = make_group(0, [4, 5, 6], [[0], [2]], [0.5, 1.5], ["beam", "random"])
    flat = make_group(1, [2, 3], [[0], [1], [1]], [1.0] * 3)
    anchor = copy.deepcopy(pointer)
    anchor.output.weight.data.mul_(-1)
    now, reference = (
        torch.cat([one_by_one(args, each, index, 0, group.pool, [at]) for at in range(3)]) for each in (pointer, anchor)
    )
    assert script.sft_loss(args, pointer, index, [group], None).item() == pytest.approx(-now[2].item())
    share = 1 / (1 + math.exp(1 / 0.5))
    torch.testing.assert_close(
        script.sft_loss(args, pointer, index, [group], 0.5), -share * now[0] - (1 - share) * now[2]
    )
    other = make_group(0, group.pool, [[1], [0], [2]], [2.0, 0.0, 1.0])
    torch.testing.assert_close(script.sft_loss(args, pointer, index, [group, other], None), -(now[2] + now[1]) / 2)

    ratio, kl = (now - now.detach()).exp(), (now.exp() * (now - reference.detach())).sum()
    loss = ((ratio[0] - 0.4 * ratio[2]) * 0.5**0.5 + 2 * 0.3 * kl) / 5
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(pointer.parameters()), materialize_grads=True))
    monkeypatch.setattr(
        script, "load_pointer", lambda args, index, folder: copy.deepcopy(anchor if folder else pointer)
    )
    monkeypatch.setattr(script, "collect", lambda *_: [group, flat])
    script.main(replace(args, sft_steps=0, rce_epochs=0, total_steps=1, report=False))
    found = [metrics(args)[-1][f"losses/{name}"] for name in ("kl", "loss", "grad_norm")]
    assert found == pytest.approx([kl.item(), loss.item(), norm.item()], rel=1e-3) and kl > 0.01


def stored(**change):
    first = {"pointer": [1, 0], "pointer_global": [5, 4], "gen_method": "beam", "vqa_correct": 1, "vqa_acc_score": 0.6}
    others = [
        {"pointer": [0, 2], "gen_method": "retrieval", "vqa_correct": 1, "vqa_acc_score": 1, "vqa_R_total": 0.25},
        {"pointer": [0, 1], "gen_method": "sample", "eval_failed": True},
        {"pointer": [2, 1], "gen_method": "random", "vqa_correct": 0, "vqa_acc_score": 0},
        {"pointer": [0, 3], "gen_method": "beam", "vqa_R_total": 2},  # the question itself
        {"pointer": [0, 4], "gen_method": "beam", "vqa_R_total": 2},  # held out
    ]
    return {"_meta": {}, "7": {"candidate_pool_ids": [4, 5, 6, 7, 35], "pointer_candidates": [first | change, *others]}}


def read(folder, content, **changes):
    (folder / "stored.json").write_text(json.dumps(content))
    return script.read_groups(Args(shots=2, **changes), DATA, folder / "stored.json")


def test_a_file_in_the_published_form(tmp_path, capsys):
    columns = [[1, 0], [0, 2], [2, 1]], [1.6, 0.25, 0], ["beam", "retrieval", "random"]
    assert read(tmp_path, stored()) == [make_group(7, [4, 5, 6, -1, -1], *columns)]
    assert "3 failed, barred or unwanted" in capsys.readouterr().out
    assert read(tmp_path, stored(), source_weights=[1, 1, 0, 1], hard_weight=2)[0].rewards == [2.6, 0.25]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"pointer": [1, 5]}, "a pool of 5"),
        ({"pointer": [1, -1]}, "a pool of 5"),
        ({"pointer": [1, 1]}, "different positions"),
        ({"pointer": [1, 0, 2]}, "--shots is 2"),
        ({"pointer_global": [4, 5]}, "pointer_global"),
        ({"vqa_R_total": math.nan}, "NaN"),
        ({"vqa_acc_score": "high"}, ""),
    ],
)
def test_a_bad_candidate_names_its_query(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"query 7: .*{message}"):
        read(tmp_path, stored(**change))


@pytest.mark.parametrize("sign, reward_type", [(1, "accuracy"), (-1, "accuracy"), (1, "logprob")])
def test_learns_from_reward_alone_and_not_with_the_sign_flipped(args, monkeypatch, sign, reward_type):
    args = replace(args, reward_type=reward_type, keep="last")
    advantages = script.rewards.group_advantages
    monkeypatch.setattr(script.rewards, "group_advantages", lambda *a, **k: sign * advantages(*a, **k))
    args = replace(args, sft_steps=0, rce_epochs=0, total_steps=60, learning_rate=0.01, kl_coef=0.0, eval_every=0)
    scores = script.main(args)["scores"]
    assert scores["sft"] < 0.5 and (scores["rl"] > 0.7 if sign == 1 else scores["rl"] < 0.5)
    rows = metrics(args)[1:]
    start, end = (sum(row["charts/reward"] for row in part) / 5 for part in (rows[:5], rows[-5:]))
    assert sign * (end - start) > 0.2


@pytest.mark.parametrize("harmful", ["sft", "rce"])
def test_a_stage_that_lowers_the_validation_score_is_undone(args, monkeypatch, capsys, harmful):
    def sft_loss(args, pointer, index, groups, tau):
        return pointer.trust * (1 if ("rce" if tau else "sft") == harmful else -1)

    monkeypatch.setattr(script, "sft_loss", sft_loss)
    rates = {"sft_learning_rate": 0.01, "rce_learning_rate": 0.01} | {f"{harmful}_learning_rate": 0.5}
    scores = script.main(replace(args, **rates, rce_epochs=8, total_steps=0))["scores"]
    (undone,) = [line for line in capsys.readouterr().out.splitlines() if "undone" in line]
    assert undone.startswith(harmful) and scores["sft"] > scores["nearest"]


def test_long_answers_get_the_log_probability_and_one_prompt_can_stand_for_all(args, monkeypatch):
    assert not script.icd_tasks.has_long_answers(ROWS)
    assert script.icd_tasks.has_long_answers(script.load_data(Args()).train)
    monkeypatch.setattr(script.icd_tasks, "has_long_answers", lambda rows: True)
    results = script.main(replace(args, last_shot_only=True))
    assert {row["reward"] for row in read_lines(args, "episodes.jsonl")} == {-1, -4}
    assert list(results["details"]["rl"]) == ["score", "too_long"]
    assert script.main(script.parse_args(["--run-dir", args.run_dir])) == results


def test_a_whole_run_writes_its_folder_and_scores_the_same_afresh(args, tmp_path, capsys):
    results = script.main(replace(args, learning_rate=0.05))
    assert "2 supervised steps, then 1 of RCE, then 2 of GRPO" in capsys.readouterr().out
    assert list(results["scores"]) == ["zero_shot", "random", "nearest", "reversed", "sft", "rl"]
    results = icd_classifier.main(Path(args.run_dir))
    assert results == script.main(replace(args, learning_rate=0.05))
    assert (results["scores"]["zero_shot"], results["scores"]["classifier"], results["n"]) == (0, 1, 10)
    for record in read_lines(args, "predictions.jsonl"):
        assert record["output"] == [each["answer"] for each in record["demonstrations"]] and len(record["output"]) == 4
    manual = (Path(script.__file__).parent / "docs" / "grpo_pointer_icd.md").read_text()
    assert not {name for row in read_lines(args, "metrics.jsonl") for name in row if f"`{name}`" not in manual}

    again = replace(args, model=f"{args.run_dir}/model", eval_only=True, width=99, run_dir=str(tmp_path / "again"))
    assert script.main(again)["details"]["model"] == results["details"]["rl"]
    with pytest.raises(SystemExit, match="not a finished run"):
        icd_classifier.main(Path(again.model))
    with pytest.raises(SystemExit, match="text_encoder"):
        script.main(replace(again, text_encoder="another", run_dir=str(tmp_path / "other")))
    config = Path(again.model, "config.json")
    config.write_text(config.read_text().replace("16", "8"))
    with pytest.raises(SystemExit, match="gru.weight_ih_l0"):
        script.main(again)


@pytest.mark.parametrize("from_file", [False, True])
def test_a_stopped_run_resumes_to_the_same_end(args, monkeypatch, tmp_path, from_file):
    args = replace(args, total_steps=4, save_every=2, learning_rate=0.05, questions_per_step=3, clip_coef=1e-3)
    args = replace(args, keep="last")
    script.main(args)
    if from_file:
        first, args = args, replace(args, candidates=f"{args.run_dir}/candidates.json", run_dir=str(tmp_path / "file"))
        script.main(replace(args, update_epochs=1))
        assert torch.equal(weights(args, "sft"), weights(first, "sft"))
        clipped = [row["losses/clip_fraction"] > 0 for row in metrics(args)[-4:]]
        assert clipped[0] == clipped[3] == 0 and any(clipped)  # a pass has three steps, and the old policy is its start
        args = replace(args, update_epochs=1)
    broken = replace(args, run_dir=str(tmp_path / "broken"))
    assert run_with_failing_writes(script, broken, monkeypatch) == 3
    assert metrics(broken) == metrics(args) and torch.equal(weights(broken), weights(args))


def test_a_file_trains_with_no_frozen_model(args, monkeypatch, tmp_path):
    monkeypatch.setattr(script, "Frozen", None)
    (tmp_path / "old.json").write_text(json.dumps(stored()))
    data = write_rows(tmp_path / "all.jsonl", ROWS)
    script.main(replace(args, data=data, candidates=str(tmp_path / "old.json"), frozen_model=None, shots=2))
    assert not torch.equal(weights(args), weights(args, "sft"))


def test_three_rows_are_enough_with_real_models(args, monkeypatch, tiny_models, tiny_judges, tmp_path):
    for module, name, real in REAL:
        monkeypatch.setattr(module, name, real)
    args = replace(args, data=write_rows(tmp_path / "three.jsonl", ROWS[:3]), eval_data=None, val_data=None)
    results = script.main(replace(args, frozen_model=tiny_models["llama"], text_encoder=tiny_judges["encoder"]))
    assert results["n"] == 1 and metrics(args)[-1]["charts/no_signal"] == 1
    assert len(read_lines(args, "predictions.jsonl")[0]["demonstrations"]) == 1


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"metric": "vqa"}, "four or more answers"),
        ({"shots": 5}, "--shot-weights"),
        ({"group": [1, 1]}, "--group needs 3"),
        ({"source_weights": [1, 0, 0, 1]}, "at least 2 candidates"),
        ({"kl_band": [-1, 1]}, "--kl-band"),
        ({"frozen_model": None}, "--candidates"),
        ({"candidates": "nowhere.json"}, "nowhere.json"),
    ],
)
def test_a_mistake_exits_with_one_line_before_any_model_loads(args, monkeypatch, change, message):
    monkeypatch.setattr(script, "Frozen", None)
    with pytest.raises(SystemExit, match=message) as error:
        script.main(replace(args, **change))
    assert "\n" not in str(error.value) and not Path(args.run_dir).exists()
