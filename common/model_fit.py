"""What a causal language model needs and allows, read from its config before any weight loads. See docs/scale.md."""

import os

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

SMALL = 140e6  # weights; up to here, the main script's own defaults hold
LARGE = 3e9  # from here, a chat model calls a tool when it is asked to
FOLLOWING = ("sft_steps", "sft_learning_rate", "learning_rate", "max_turn_tokens", "max_episode_tokens")


def count_weights(config: PreTrainedConfig) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def position_limit(config: PreTrainedConfig) -> tuple[float, str]:
    """The most tokens that a sequence may have beside others in one pass, and why."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"], "past them its LongRoPE changes for all sequences of a pass"
    return getattr(config, "max_position_embeddings", None) or torch.inf, "it has no more positions"


def follow_model(model: str, lora_rank: int, defaults: dict) -> dict:
    """The main script's settings for a model, from those `defaults` that suit a small one."""
    config = transformers.AutoConfig.from_pretrained(model)
    weights = count_weights(config)
    thinks = "<think>" in str(transformers.AutoTokenizer.from_pretrained(model).chat_template)
    boost = 10 if lora_rank else 1  # adapters want about ten times the rate of whole weights
    # At 7B these give 1e-6, as in SkyRL-SQL, and 1e-5.
    rates = {"learning_rate": boost * SMALL / weights, "sft_learning_rate": boost * (SMALL / weights) ** 0.75}
    settings = {name: float(f"{defaults[name] * min(1, scale):.2g}") for name, scale in rates.items()}
    settings["max_episode_tokens"] = defaults["max_episode_tokens"]
    if weights >= LARGE or thinks:  # the warm start has no thoughts, so it would teach such a model to drop its own
        settings |= {"sft_steps": 0, "max_turn_tokens": 3000, "max_episode_tokens": 8192}
    return settings | {"max_episode_tokens": min(settings["max_episode_tokens"], position_limit(config)[0])}


def total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else torch.inf


def check(model: str, max_tokens: int, device: torch.device, dtype: torch.dtype, fp32_copies: int) -> None:
    """Refuse a model that cannot be packed, or whose weights alone overfill the device.

    The sampler has a copy in `dtype`. The `fp32_copies` are shared among the processes of a distributed run.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or [])
    if others := sorted(kinds - {"full_attention", "sliding_attention"}):
        raise ValueError(f"--model {model} cannot run on packed rows: it has {others[0]} layers")
    limit, reason = position_limit(config)
    if limit < max_tokens:
        raise ValueError(f"--model {model} allows a --max-episode-tokens of {limit} at most, as {reason}")
    processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    needed = count_weights(config) * (dtype.itemsize + 4 * fp32_copies / processes)
    if needed > total_memory(device):
        sizes = f"needs over {needed / 1e9:.0f} GB, and the {device.type} has {total_memory(device) / 1e9:.0f}"
        remedy = "--lora-rank 16, or more devices" if fp32_copies >= 4 else "a smaller model, or a larger device"
        raise ValueError(f"--model {model} {sizes}: try {remedy}")


def some_logits(model: PreTrainedModel, hidden: Tensor, tokens: Tensor) -> Tensor:
    """The model's own logits for some tokens alone, in fp32, with Granite's and Cohere's scales and Gemma 2's cap."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    logits = torch.nn.functional.linear(hidden.float(), head.weight[tokens])
    if head.bias is not None:
        logits = logits + head.bias[tokens]
    if (scale := (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)) != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits
