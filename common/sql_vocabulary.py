"""Give a tokenizer the signs that SQL needs. T5's lacks `<` and six more of ASCII's."""

import json
import string
import unicodedata

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase


def load_tokenizer(source: str) -> tuple[PreTrainedTokenizerBase, dict[int, list[int]]]:
    """The tokenizer, and for each token that had to be added, the tokens of its sign's name."""
    tokenizer = AutoTokenizer.from_pretrained(source, clean_up_tokenization_spaces=False, split_special_tokens=True)
    missing = [sign for sign in string.punctuation if tokenizer.unk_token_id in tokenizer.encode(sign)]
    backend = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if not missing or backend["type"] != "Unigram":
        return tokenizer, {}
    # They become pieces of the model itself: with `add_tokens`, `a <= 5` would come back as `a< = 5`.
    scores = dict(backend["vocab"]) | dict.fromkeys(tokenizer.all_special_tokens, -1000.0)  # so that "</s>" stays text
    pieces = [*tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), *missing]
    vocabulary = [(piece, scores.get(piece, -10.0)) for piece in pieces]
    tokenizer.backend_tokenizer.model = tokenizers.models.Unigram(vocabulary, backend["unk_id"], byte_fallback=False)
    names = [tokenizer.encode(unicodedata.name(sign).lower(), add_special_tokens=False) for sign in missing]
    return tokenizer, dict(enumerate(names, len(pieces) - len(missing)))
