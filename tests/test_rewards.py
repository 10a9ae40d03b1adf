import math
import random
import statistics

import pytest
import torch

from common import rewards


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages_equal_plain_arithmetic(scale):
    rng = random.Random(0)
    for _ in range(50):
        size = rng.randint(2, 9)
        groups = [[rng.uniform(-3, 3) for _ in range(size)] for _ in range(3)]
        for group, actual in zip(groups, rewards.group_advantages(torch.tensor(groups), scale=scale), strict=True):
            divisor = {"group": statistics.stdev(group), "batch": statistics.stdev(sum(groups, [])), "none": 1}[scale]
            assert actual.tolist() == pytest.approx([(x - statistics.mean(group)) / divisor for x in group], abs=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_have_exactly_no_advantage(scale, size):
    assert not rewards.group_advantages(torch.full((2, size), 0.1), scale=scale).any()


def test_clip():
    assert rewards.group_advantages(torch.tensor([[0, 0, 0, 8]]), scale="none", clip=3).tolist() == [[-2, -2, -2, 3]]


def test_whiten_ignores_what_is_masked():
    values, mask = torch.tensor([[1.0, 2.0], [3.0, math.nan]]), torch.tensor([[1, 1], [1, 0]])
    assert rewards.whiten(values, mask).flatten().tolist() == pytest.approx([-1, 0, 1, 0], abs=1e-5)
    assert not rewards.whiten(values, torch.zeros(2, 2)).any()
    assert not rewards.whiten(values, torch.tensor([[1, 0], [0, 0]])).any()


def test_mix():
    assert rewards.mix({"a": [1, 0], "b": [2, 4]}, 2, [1.0, 0.5]).tolist() == [2, 2]
    with pytest.raises(ValueError, match="1 weights for 2 rewards"):
        rewards.mix({"a": [1], "b": [2]}, 1, [1.0])


@pytest.mark.parametrize("values", [[1.0], [1.0, math.nan], [math.inf, 1.0], [1.0, None], ["a", "b"], [[1], [2]]])
def test_a_bad_reward_is_named(values):
    with pytest.raises(ValueError, match="the reward mine"):
        rewards.mix({"fine": [0, 0], "mine": values}, 2)
