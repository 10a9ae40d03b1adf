"""Ask a SASRec, as tools/train_sasrec.py makes it, what follows a history."""

import torch
from torch import Tensor
from transformers import PreTrainedModel


def sasrec_logits(model: PreTrainedModel, tokens: dict[str, int], histories: list[list[str]]) -> Tensor:
    """[histories, tokens]. Token 0 opens each history, and items with no token are passed over."""
    known = [[tokens[item] for item in history if item in tokens] for history in histories]
    sequences = [[0, *ids[1 - model.config.n_positions :]] for ids in known]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True).to(model.device)
    ends = [len(sequence) - 1 for sequence in sequences]
    hidden = model.base_model(ids, attention_mask=torch.ones_like(ids), use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden[range(len(ends)), ends])
