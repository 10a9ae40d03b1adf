"""What the pointer reads of an example: its embeddings, its phrases, its answer's parts, and guesses at its answer."""

import itertools
import re
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from common import icd_cache
from common.icd_tasks import Data, Example, open_image

PHRASES, PARTS = 2048, 512  # how many of the commonest count: of questions' phrases, and of answers' parts
CHUNK = 4096  # rows that a regression holds in double precision at a time


class Index(NamedTuple):
    """The training, validation and reported examples in that order, and what the pointer reads of each."""

    examples: list[Example]
    queries: Tensor  # [examples, size]: the unit vectors of the question and any image, side by side
    answers: Tensor  # [training examples, size]
    guesses: Tensor  # [examples, size]: what a regression expects of each one's answer
    phrases: Tensor  # [examples, vocabulary]: 1 for each word of the question, and each pair of them
    parts: Tensor  # [training examples, vocabulary]: 1 for each part of the answer's structure
    likely_parts: Tensor  # [examples, vocabulary]: a regression's guess at those, from 0 to 1
    bank: int  # how many of the examples are for training, and so can be demonstrations
    metric: str


@torch.no_grad()
def embed(
    name: str, device: torch.device, cache_dir: str, keys: list[str], images: dict[str, Path] | None = None
) -> Tensor:
    """A unit vector for each text, or for each image, whose file `images` gives by its hash."""
    # The model loads only when the cache lacks a vector.
    load_model = cache(partial(transformers.AutoModel.from_pretrained, name, dtype=torch.float32, use_kernels=False))
    load_reader = cache((transformers.AutoImageProcessor if images else transformers.AutoTokenizer).from_pretrained)

    def compute(batch: list[str]) -> list[bytes]:
        model, reader = load_model().to(device), load_reader(name)
        if images:
            inputs = reader([open_image(images[key]) for key in batch], return_tensors="pt").to(model.device)
            vectors = getattr(model, "get_image_features", model)(**inputs).pooler_output.flatten(1)
        else:
            options = {"padding": True, "truncation": True, "split_special_tokens": True, "return_tensors": "pt"}
            inputs = reader(batch, max_length=min(256, reader.model_max_length), **options).to(model.device)
            if hasattr(model, "get_text_features"):  # CLIP
                vectors = model.get_text_features(**inputs).pooler_output
            else:
                vectors = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(dim=1)
        return [vector.tobytes() for vector in nn.functional.normalize(vectors).cpu().numpy()]

    found = icd_cache.remember(cache_dir, ["embedding", icd_cache.identify(name), bool(images)], keys, compute)
    return torch.from_numpy(np.stack([np.frombuffer(value, np.float32) for value in found]))


def question_phrases(example: Example) -> set[str]:
    """Its words and marks, alone and in pairs. Its start and end count as words, and all numbers as one."""
    text = re.sub(r"\d+", "0", example.question.casefold())
    tokens = ["<start>", *re.findall(r"\w+|[^\w\s]", text), "<end>"]
    return {*tokens[1:-1], *map(" ".join, itertools.pairwise(tokens))}


def answer_parts(example: Example) -> set[str]:
    """The answer's structure: the words that it does not copy from the question, alone and in pairs.

    "[alarm [time noon]]" for "Wake me at noon" has "[alarm", "[time" and "[alarm [time". A label is its own one part.
    """
    copied = set(re.findall(r"\w+", example.question.casefold()))
    tokens = re.findall(r"[\[(<]?\w+[=(:]?", example.answer.casefold())  # a bracket or sign marks a name
    own = [token for token in tokens if token not in copied]
    return {*own, *map(" ".join, itertools.pairwise(own))}


def as_bags(sets: list[set[str]], known: int, size: int) -> Tensor:
    """[sets, vocabulary]: 1 where a set has that entry. The vocabulary is the commonest of the first `known` sets."""
    counts = Counter(entry for each in sets[:known] for entry in sorted(each))
    columns = {entry: column for column, (entry, _) in enumerate(counts.most_common(size))}
    bags = np.zeros((len(sets), len(columns)), np.float32)
    for bag, each in zip(bags, sets, strict=True):
        bag[[columns[entry] for entry in each if entry in columns]] = 1
    return torch.from_numpy(bags)


def guess(inputs: Tensor, targets: Tensor) -> Tensor:
    """Ridge regression for every row of `inputs`. The first rows have targets, and each is left out of its own fit."""
    inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
    known = inputs[: len(targets)].split(CHUNK)
    gram = torch.eye(inputs.shape[1], dtype=torch.float64)
    cross = gram.new_zeros(inputs.shape[1], targets.shape[1])
    for rows, wanted in zip(known, targets.split(CHUNK), strict=True):
        gram += rows.double().T @ rows.double()
        cross += rows.double().T @ wanted.double()
    inverse = torch.linalg.inv(gram)
    weights = inverse @ cross
    guesses = torch.cat([rows.double() @ weights for rows in inputs.split(CHUNK)])
    leverage = torch.cat([(rows.double() @ inverse * rows).sum(dim=1, keepdim=True) for rows in known])
    guesses[: len(targets)] = (guesses[: len(targets)] - leverage * targets) / (1 - leverage)
    return guesses.float()


def build(data: Data, text_encoder: str, image_encoder: str, device: torch.device, cache_dir: str) -> Index:
    examples, bank = data.train + data.val + data.test, len(data.train)
    texts = [row.question for row in examples] + [row.answer for row in data.train]
    queries, answers = embed(text_encoder, device, cache_dir, texts).split([len(examples), bank])
    if images := {row.image_hash: row.image for row in examples if row.image}:
        found = embed(image_encoder, device, cache_dir, list(images), images)
        vectors = dict(zip(images, found, strict=True)) | {"": torch.zeros(found.shape[1])}
        queries = torch.cat([queries, torch.stack([vectors[row.image_hash] for row in examples])], dim=1)
    phrases = as_bags([question_phrases(row) for row in examples], bank, PHRASES)
    parts = as_bags([answer_parts(row) for row in data.train], bank, PARTS)
    likely_parts = guess(torch.cat([queries, phrases], dim=1), parts).clamp(0, 1)
    return Index(
        examples,
        queries.to(device),
        answers.to(device),
        guess(queries, answers).to(device),
        phrases.to(device),
        parts.to(device),
        likely_parts.to(device),
        bank,
        data.metric,
    )
