import sys
from types import SimpleNamespace

import pytest
import torch

import grpo_multiturn_sql as script
from benchmark import random_model, sampler_pass, speed, speed_grpo, speed_plain, speed_study
from common import tables


def test_the_ratio_is_the_median_over_steps_against_the_fastest_peer():
    times = {"cleantune": [1, 2, 10], "trl a": [9, 9, 9], "trl b": [3, 8, 20]}
    sides = {side: {"seconds": seconds} for side, seconds in times.items()}
    assert speed.compare(sides) == ("trl b", 3)
    assert speed.compare(sides, "trl a") == ("trl b", 8 / 9)


@pytest.mark.parametrize("row", ["multiturn", "real", "ppo"])
def test_our_side_takes_its_turns(row, tiny_models, tiny_seq2seq):
    module, make_job = speed.ROWS[row]
    job = make_job(tiny_seq2seq["t5"] if row == "ppo" else tiny_models["llama"], 4, 3)
    job["args"] |= {"max_turn_tokens": 2} if row == "real" else {}
    result = speed.race(module, {"cleantune": sys.executable}, job, steps=2)["cleantune"]
    assert len(result["seconds"]) == 2 and result["peak_gb"] > 0


def test_the_ppo_row_asks_for_its_environment():
    with pytest.raises(SystemExit, match="--ppo-python"):
        speed.main(speed.Settings(rows=("ppo",)))


def test_the_peer_s_rollout_trains_on_what_it_wrote_and_not_on_the_tool_s_replies(tiny_models):
    job = speed_grpo.make_job(tiny_models["llama"], 1, new_tokens=6, turns=3)
    trainer = SimpleNamespace(_generate_single_turn=lambda prompts, *_: ([[70, 71] for _ in prompts], None, None))
    played = speed_grpo.play_turns(job)(job["prompts"], trainer)
    assert [len(ids) for ids in played["prompt_ids"]] == job["prompt_tokens"]
    tokenizer = script.Chat(tiny_models["llama"], "").tokenizer
    for ids, mask in zip(played["completion_ids"], played["env_mask"], strict=True):
        assert [token for token, trained in zip(ids, mask, strict=True) if trained] == [70, 71] * 3
        assert tokenizer.decode(ids).count("<tool_response>") == 2 and "Error" not in tokenizer.decode(ids)


@pytest.mark.parametrize("part", ["packing in the update", "reusing the update's pass"])
def test_a_plain_stand_in_gives_the_same_gradient(tiny_models, part):
    args = script.Args(precision="fp32", device="cpu")
    rows = [[5, 6, 7, 8, 9], [5, 6, 7, 9, 9, 4], [5, 3, 2, 8]]
    episodes = [script.Episode(None, [], ids, actions=[2, len(ids) - 1]) for ids in rows]

    def gradient():
        policy, _ = script.load_policy(args, tiny_models["llama"], {})
        script.action_logprobs(args, policy, episodes, 1.0).sum().backward()
        return [weight.grad for weight in policy.parameters()]

    fast = gradient()
    with speed_plain.stand_in(part):
        torch.testing.assert_close(gradient(), fast, atol=1e-4, rtol=1e-4)


def test_a_pass_of_the_sampler_can_be_timed(capsys):
    sampler_pass.main(groups=2, prompt_tokens=(20,))
    assert float(capsys.readouterr().out.split()[-2]) > 0


def test_the_study_runs_a_case_and_refuses_an_unknown_one(tmp_path):
    model = random_model.save(tmp_path / "model", random_model.NO_SIZE | {"vocab_size": 300, "num_hidden_layers": 1})
    speed_study.main(speed_study.Settings(("without the shared sampler",), model, 1, 2, tmp_path))
    saved = tables.read_object(tmp_path / f"speed_study_{speed.PRECISION}.json")
    assert len(saved["without the shared sampler"]["seconds"]) == 1
    with pytest.raises(SystemExit, match="groups of 32"):
        speed_study.main(speed_study.Settings(("groups of 33",)))
