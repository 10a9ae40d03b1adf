"""Ask a SASRec, as tools/train_sasrec.py makes it, what follows a history."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from common import tables
from common.rec_tasks import Catalogue, Row


def sasrec_logits(model: PreTrainedModel, tokens: dict[str, int], histories: list[list[str]]) -> Tensor:
    """[histories, tokens]. Token 0 opens each history, and items with no token are passed over."""
    known = [[tokens[item] for item in history if item in tokens] for history in histories]
    sequences = [[0, *ids[1 - model.config.n_positions :]] for ids in known]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True).to(model.device)
    ends = [len(sequence) - 1 for sequence in sequences]
    hidden = model.base_model(ids, attention_mask=torch.ones_like(ids), use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden[range(len(ends)), ends])


def load_reward(folder: str, catalogue: Catalogue, device: torch.device) -> Callable[[list[Row], Tensor], list]:
    """Each candidate's logit after its row's history, or None for an item that the SASRec never saw."""
    tokens = tables.read_object(Path(folder, "items.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    model.to(device).eval().requires_grad_(False)

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        logits = sasrec_logits(model, tokens, [row.history for row in rows]).cpu()
        items, size = [item for _, item in catalogue.pair_up(rows, candidates)], candidates.shape[1]
        return [logits[n // size, tokens[item]].item() if item in tokens else None for n, item in enumerate(items)]

    return reward
