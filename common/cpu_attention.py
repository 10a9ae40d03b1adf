"""Masked attention as plain matrix products. On a CPU, PyTorch's fused kernel takes two to several times as long."""

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import eager_mask

NAME = "cleantune_cpu"
BLOCK = 128  # queries at a time


def attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """In a packed row, most keys are hidden from a whole block of queries. Those are left out."""
    seen = (mask.amax(dim=(0, 1, 2)) == 0).nonzero()[:, 0]
    if 0 < len(seen) < 0.7 * key.shape[2]:  # else copying the others costs more than it saves
        key, value, mask = key.index_select(2, seen), value.index_select(2, seen), mask.index_select(3, seen)
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])  # the heads that share a key head, as one
    scores = (grouped @ key.mT).view(*query.shape[:3], -1)
    weights = (scores + mask).softmax(dim=-1).to(value.dtype)
    return (weights.view(*grouped.shape[:3], -1) @ value).view(*query.shape[:3], -1)


def attend(
    _: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, scaling: float = 0.0, **__: object
) -> tuple[Tensor, None]:
    """The three are [batch, heads, slots, width]. The mask is added to the scores, and hides every later key."""
    query, key = (query * (scaling or query.shape[3] ** -0.5)).to(value.dtype), key.to(value.dtype).contiguous()
    blocks, end = [], key.shape[2] - query.shape[2]
    for queries, mask in zip(query.split(BLOCK, dim=2), attention_mask.split(BLOCK, dim=2), strict=True):
        end += queries.shape[2]
        blocks.append(attend_block(queries, key[:, :, :end], value[:, :, :end], mask[..., :end]))
    return torch.cat(blocks, dim=2).transpose(1, 2).contiguous(), None


def use_if_faster(model: PreTrainedModel) -> PreTrainedModel:
    """A model that needs more than PyTorch's attention keeps its own."""
    if model.device.type == "cpu" and model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(NAME, attend)
        transformers.AttentionMaskInterface.register(NAME, eager_mask)
        model.set_attn_implementation(NAME)
    return model
