"""A catalogue's semantic IDs as a tree of tensors, which says what tokens may come next."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from common.rec_tasks import Catalogue


class Trie(NamedTuple):
    """The IDs as a tree. Each level numbers its nodes in sorted order, so a leaf's number is its ID's."""

    vocabulary: Tensor  # the ID tokens, in the tokenizer's numbering
    tokens: Tensor  # [IDs, depth], the same
    paths: Tensor  # [IDs, depth + 1], the node at each level
    branches: list[Tensor]  # for each level [nodes, branches]: where in `vocabulary` each child's token is, or -1
    first: list[Tensor]  # for each level [nodes]: the number of the first child; its siblings follow


def build_trie(catalogue: Catalogue, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> Trie:
    place = {name: index for index, name in enumerate(sorted(set(itertools.chain(*catalogue.sids))))}
    codes = torch.tensor([[place[name] for name in sid] for sid in catalogue.sids])
    paths, branches, first = [torch.zeros(len(codes), dtype=torch.long)], [], []
    for level in codes.T:
        edges, nodes = torch.stack([paths[-1], level], dim=1).unique(dim=0, return_inverse=True)  # (parent, token)
        counts = edges[:, 0].bincount()
        children = list(edges[:, 1].split(counts.tolist()))
        branches.append(torch.nn.utils.rnn.pad_sequence(children, batch_first=True, padding_value=-1).to(device))
        first.append((counts.cumsum(dim=0) - counts).to(device))
        paths.append(nodes)
    vocabulary = torch.tensor(tokenizer.convert_tokens_to_ids(list(place)), device=device)
    return Trie(vocabulary, vocabulary[codes.to(device)], torch.stack(paths, dim=1).to(device), branches, first)


def action_mask(trie: Trie, candidates: Tensor) -> Tensor:
    """[*candidates, depth]. A token that is its node's only child is forced, and not an action."""
    paths = trie.paths[candidates.to(trie.paths.device)]
    children = [(table[paths[..., level]] >= 0).sum(dim=-1) for level, table in enumerate(trie.branches)]
    return torch.stack(children, dim=-1) > 1
