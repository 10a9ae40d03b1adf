"""Masked attention as plain matrix products. On a CPU in bf16, PyTorch's fused kernel takes several times as long."""

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import eager_mask

NAME = "cleantune_cpu"
BLOCK = 128  # queries at a time; a block skips the keys that come after it


def attend(
    _: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, scaling: float = 0.0, **__: object
) -> tuple[Tensor, None]:
    """The three are [batch, heads, slots, width]. The mask is added to the scores, and hides every later key."""
    batch, heads, length, width = query.shape
    query, key = (query * (scaling or width**-0.5)).to(value.dtype), key.to(value.dtype).contiguous()
    blocks = []
    for number, queries in enumerate(query.split(BLOCK, dim=2)):
        start, rows = number * BLOCK, queries.shape[2]
        end = key.shape[2] - length + start + rows
        grouped = queries.reshape(batch, key.shape[1], -1, width)  # the heads that share a key head, as one
        scores = (grouped @ key[:, :, :end].mT).view(batch, heads, rows, end)
        weights = (scores + attention_mask[:, :, start : start + rows, :end]).softmax(dim=-1).to(value.dtype)
        mixed = weights.view(batch, key.shape[1], -1, end) @ value[:, :, :end]
        blocks.append(mixed.view(batch, heads, rows, -1))
    return torch.cat(blocks, dim=2).transpose(1, 2).contiguous(), None


def use_if_faster(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """`dtype` is that of its forward passes. A model that needs more than PyTorch's attention keeps its own."""
    if model.device.type == "cpu" and dtype == torch.bfloat16 and model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(NAME, attend)
        transformers.AttentionMaskInterface.register(NAME, eager_mask)
        model.set_attn_implementation(NAME)
    return model
