"""Turn raw rewards into advantages: mix them, normalise them within groups, whiten them. Compare two sets."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
import torch

Scale = Literal["group", "batch", "none"]


def mix(rewards: Mapping[str, Sequence[float]], count: int, weights: Sequence[float] | None = None) -> torch.Tensor:
    """The weighted sum of named rewards, each of which must be `count` finite numbers."""
    weights = [1.0] * len(rewards) if weights is None else weights
    if len(weights) != len(rewards):
        raise ValueError(f"{len(weights)} weights for {len(rewards)} rewards ({', '.join(rewards)})")
    total = torch.zeros(count)
    for (name, values), weight in zip(rewards.items(), weights, strict=True):
        try:
            reward = torch.as_tensor(values, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the reward {name} returned something other than numbers: {error}") from None
        if reward.shape != (count,):
            raise ValueError(f"the reward {name} returned values of shape {list(reward.shape)}, not [{count}]")
        if not reward.isfinite().all():
            raise ValueError(f"the reward {name} returned NaN or infinity")
        total += weight * reward
    return total


def group_advantages(rewards: torch.Tensor, *, scale: Scale = "group", clip: float | None = None) -> torch.Tensor:
    """Centre [groups, size] rewards on each group's mean, then divide by the group's or the batch's deviation."""
    if scale not in get_args(Scale):
        raise ValueError(f"unknown scale {scale!r}: choose from {', '.join(get_args(Scale))}")
    rewards = torch.as_tensor(rewards, dtype=torch.float32)
    if rewards.ndim != 2 or not rewards.isfinite().all():
        raise ValueError("rewards must be finite, and of shape [groups, size]")
    shifted = rewards - rewards[:, :1]  # makes equal rewards exactly 0, which their rounded mean would not
    advantages = shifted - shifted.mean(dim=1, keepdim=True)
    if scale != "none" and rewards.shape[1] > 1:
        deviation = shifted.std(dim=1, keepdim=True) if scale == "group" else rewards.std()
        advantages = advantages / (deviation + 1e-6)
    return advantages if clip is None else advantages.clamp(-clip, clip)


def z_score(values: torch.Tensor, clip: float | None = None) -> torch.Tensor:
    return group_advantages(values[None], clip=clip)[0]


def whiten(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Give the values under the mask mean 0 and variance 1. The others become 0."""
    mask = mask.bool()
    whitened = torch.zeros_like(values, dtype=torch.float32)
    if mask.any():
        whitened[mask] = z_score(values[mask])
    return whitened


def paired_gain(before: Sequence[float], after: Sequence[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}
