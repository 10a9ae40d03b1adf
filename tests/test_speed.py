import sys

import pytest

from benchmark import speed, speed_grpo, speed_ppo


def test_the_ratio_is_the_median_over_steps_against_the_fastest_peer():
    sides = {"cleantune": [1, 2, 10], "trl a": [9, 9, 9], "trl b": [3, 8, 20]}
    assert speed.compare({side: {"seconds": seconds} for side, seconds in sides.items()}) == ("trl b", 3)


@pytest.mark.parametrize("row", ["grpo", "ppo"])
def test_our_side_takes_its_turns(row, tiny_models, tiny_seq2seq):
    side, model = (speed_grpo, tiny_models["llama"]) if row == "grpo" else (speed_ppo, tiny_seq2seq["t5"])
    result = speed.race(row, {"cleantune": sys.executable}, side.make_job(model, 4, 3), steps=2)["cleantune"]
    assert len(result["seconds"]) == 2 and result["peak_gb"] > 0


def test_the_ppo_row_asks_for_its_environment():
    with pytest.raises(SystemExit, match="--ppo-python"):
        speed.main(speed.Settings(rows=("ppo",)))
