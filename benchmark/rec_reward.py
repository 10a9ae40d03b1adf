"""A --reward-file for grpo_rec.py: prefer items that read like the history's last one, and that sold well of late.

python -m benchmark.rec_reward embeddings.npy --data path/to/Amazon    # embeds the items, which must be numbered
REC_DATA=path/to/Amazon EMBEDDINGS=embeddings.npy python grpo_rec.py --reward-file benchmark/rec_reward.py ...
"""

import os
import sys
from functools import cache
from typing import Any

import numpy as np

import grpo_rec as script


@cache
def load_items() -> tuple[np.ndarray, np.ndarray]:
    """Each item's unit vector, and how often it is the target in the last fifth of the training rows."""
    embeddings, train = np.load(os.environ["EMBEDDINGS"]), script.load_data(script.Args(os.environ["REC_DATA"]))[1]
    recent = [int(row.target) for row in train[len(train) * 4 // 5 :]]
    return embeddings, np.bincount(recent, minlength=len(embeddings))


def reward(prompts: list, completions: list, candidate_id: list, history_item_id: list, **_: Any) -> list[float]:
    embeddings, sales = load_items()
    candidates, last_items = [int(item) for item in candidate_id], [int(history[-1]) for history in history_item_id]
    cosines = (embeddings[candidates] * embeddings[last_items]).sum(axis=1)
    return (cosines + 0.15 * np.log1p(sales[candidates])).tolist()


if __name__ == "__main__":
    args = script.parse_args(sys.argv[2:])
    texts = script.load_data(args).catalogue.text
    vectors = script.embed(args.embedding_model, list(texts.values()), script.choose_hardware(args)[0])
    table = np.zeros((max(map(int, texts)) + 1, vectors.shape[1]), np.float32)
    table[list(map(int, texts))] = vectors.numpy()
    np.save(sys.argv[1], table)
