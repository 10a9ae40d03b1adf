"""Tiny random models of the common families, each with a chat template and a tokenizer that has its kind's habits."""

import string

import tokenizers
import torch
import transformers

CALL = "{% set call = m.tool_calls[0].function if m.tool_calls else none %}"
CHATML = """
{% if tools or messages[0].role == 'system' %}<|im_start|>system~
    {{ messages[0].content if messages[0].role == 'system' }}
    {% if tools %}~<tools>{{ tools | tojson }}</tools>{% endif %}
    <|im_end|>~
{% endif %}
{% for m in messages if m.role != 'system' %}@CALL<|im_start|>{{ m.role }}~@THOUGHT{{ m.content }}
    {% if call %}<tool_call>~{{ call | tojson }}~</tool_call>{% endif %}<|im_end|>~
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant~{% endif %}"""
GEMMA = """{{ bos_token }}{% set has_system = messages[0].role == 'system' %}@SYSTEM
{% for m in messages if m.role != 'system' %}<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}~
    {% if loop.first and has_system %}{{ messages[0].content }}~~{% endif %}{{ m.content | trim }}<end_of_turn>~
{% endfor %}{% if add_generation_prompt %}<start_of_turn>model~{% endif %}"""
TEMPLATES = {  # ~ is a line break, and real ones are dropped with their indents
    "llama3": """{{ bos_token }}<|start_header_id|>system<|end_header_id|>~~Today: {{ strftime_now('%d %b %Y') }}~
        {{ messages[0].content if messages[0].role == 'system' }}<|eot_id|>
        {% for m in messages if m.role != 'system' %}@CALL<|start_header_id|>{{ m.role }}<|end_header_id|>~~
            {% if loop.first and tools %}Functions: {{ tools | tojson }}~~{% endif %}{{ m.content | trim }}
            {% if call %}{{ {'name': call.name, 'parameters': call.arguments} | tojson }}{% endif %}<|eot_id|>
        {% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>~~{% endif %}""",
    "qwen2.5": CHATML.replace("@THOUGHT", ""),
    "qwen3": CHATML.replace("@THOUGHT", "{% if loop.last and m.role != 'user' %}<think>~~</think>~~{% endif %}"),
    "gemma2": GEMMA.replace("@SYSTEM", "{{ raise_exception('no system role') if has_system }}"),
    "gemma3": GEMMA.replace("@SYSTEM", ""),
    "gemma3 with vision": GEMMA.replace("@SYSTEM", ""),
    "granite": """{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>~{% endif %}
        {% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>~{% endfor %}
        {% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}""",
    "mistral": """{{ bos_token }}{% for m in messages if m.role != 'system' %}@CALL
        {% if m.role == 'user' %}
            {% if loop.last and tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST]
            {{ ' ' }}{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}~~{% endif %}
            {{ m.content }}[/INST]
        {% elif call %}[TOOL_CALLS] {{ [call] | tojson }}</s>{% else %} {{ m.content }}</s>{% endif %}{% endfor %}""",
    "phi3": """{% for m in messages %}<|{{ m.role }}|>~{{ m.content }}<|end|>~{% endfor %}
        {% if add_generation_prompt %}<|assistant|>~{% endif %}""",
}
CONTROLS = """<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn>
    <end_of_turn> <|start_of_role|> <|end_of_role|> <|end_of_text|> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
    [TOOL_CALLS] <|system|> <|user|> <|assistant|> <|end|>"""
LAYERS = ["sliding_attention", "full_attention"]
CONFIGS = {
    "llama3": ("llama", {}),
    "qwen2.5": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {"sliding_window": 9, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None}),
    "gemma3": ("gemma3_text", {"sliding_window": 9, "layer_types": LAYERS}),
    "granite": ("granite", {"logits_scaling": 8.0, "embedding_multiplier": 3.0}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "phi3": ("phi3", {"sliding_window": 9}),
}
CONFIGS["gemma3 with vision"] = CONFIGS["gemma3"]


def make_tokenizer(family):
    """Of single characters. With SentencePiece a text gets a leading space, and Phi-3's controls eat the next ones."""
    is_sentencepiece = family in ("phi3", "mistral")
    letters = ["<unk>", "Ġ", "Ċ", "▁", *string.printable[:-1]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(letters)}, []))
    if is_sentencepiece:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([tokenizers.AddedToken(each, rstrip=family == "phi3") for each in CONTROLS.split()])
    lines = TEMPLATES[family].replace("@CALL", CALL).splitlines()
    template = "".join(line.strip() for line in lines).replace("~", "{{ '\\n' }}")
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)


def make_config(family, **changes):
    kind, own = CONFIGS[family]
    sizes = dict(vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=8)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192, initializer_range=0.2)
    config = transformers.AutoConfig.for_model(kind, **sizes | own | changes, pad_token_id=0, eos_token_id=104)
    if family != "gemma3 with vision":
        return config
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    return transformers.Gemma3Config(text_config=config, vision_config=vision, mm_tokens_per_image=4)


def save(family, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(make_config(family)).save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return str(folder)
