"""A chat model with random weights and a tokenizer of single bytes, for timings that need no download."""

from pathlib import Path

import tokenizers
import torch
import transformers

TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}<|start|>assistant: "
QWEN_500M = {"vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
QWEN_500M |= {"num_attention_heads": 14, "num_key_value_heads": 2}
NO_SIZE = {"vocab_size": 258, "hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1}
NO_SIZE |= {"num_key_value_heads": 1, "intermediate_size": 8}


def save(folder: Path, shape: dict) -> str:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    names = {"eos_token": "<|end|>", "pad_token": "<|end|>", "unk_token": None}
    transformers.TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE, **names).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**shape, tie_word_embeddings=True, eos_token_id=257, pad_token_id=257)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
    return str(folder)
