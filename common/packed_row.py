"""Lay sequences in one row as a prefix tree, so that what they begin with alike runs once. See docs/speed.md.

"a b c" and "a b d" become the row "a b c d", with the positions 0 1 2 2 and the paths [0, 1, 2] and [0, 1, 3]. A mask
lets each token see only its own sequence's past.
"""

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel


class PackedRow:
    """It lasts over a sampler's passes, with their cache. A pass of one token for each sequence copies no mask."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.config = model.config.get_text_config()
        self.cache = transformers.DynamicCache()
        self.size = 0  # the slots in use; the next two tensors can have room for more
        self.positions = torch.zeros(0, dtype=torch.long, device=model.device)  # [slots]
        self.mask = torch.zeros(0, 0, dtype=dtype, device=model.device)  # [lines, slots]: 0 for its own, else -inf
        self.lines: list[int] = []  # for each sequence: its line of the mask,
        self.fed: list[int] = []  # how many of its tokens the row holds,
        self.tips: list[int] = []  # and the slot of the last of them
        self.left = 0  # sequences that have left since their slots were last freed

    def pack(self, sequences: list[list[int]]) -> tuple[dict, list[list[int]]]:
        """The model's inputs for the tokens that are new, and each sequence's path through them.

        The sequences of the last call come first, in their order. Any after those join the row.
        """
        for line in range(len(self.lines), len(sequences)):
            self.lines.append(line)
            self.fed.append(0)
            self.tips.append(-1)
        start = self.size
        slots: dict[tuple[int, int], int] = {}  # from (the slot before, token) to slot
        nodes: list[tuple[int, int, int]] = []  # for each new slot: its token, its position, and a line that has it
        paths: list[list[int]] = [[] for _ in sequences]
        for index in sorted(range(len(sequences)), key=self.lines.__getitem__):
            for position in range(self.fed[index], len(sequences[index])):
                key = (self.tips[index], sequences[index][position])
                if key not in slots:
                    slots[key] = start + len(nodes)
                    nodes.append((key[1], position, self.lines[index]))
                self.tips[index] = slots[key]
                paths[index].append(slots[key] - start)
            self.fed[index] = len(sequences[index])

        self._make_room(len(sequences), start + len(nodes))
        ids, positions, owners = torch.tensor(nodes, device=self.mask.device).T
        self.positions[start : self.size] = positions
        lines = [line for line, path in zip(self.lines, paths, strict=True) for _ in path]
        self.mask[lines, [start + slot for path in paths for slot in path]] = 0.0
        if len(lines) == len(nodes) == len(sequences):
            mask = self.mask[: len(nodes), : self.size]
        else:
            mask = self.mask[owners, : self.size]
            later = torch.ones(len(nodes), len(nodes), dtype=torch.bool, device=mask.device).triu(1)
            mask[:, start:].masked_fill_(later, -torch.inf)
        masks = self._with_window(mask[None, None], positions)
        return {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": masks}, paths

    def keep(self, indices: list[int]) -> None:
        """The other sequences leave. Freeing their slots copies the cache, so that waits for several."""
        self.left += len(self.lines) - len(indices)
        self.lines, self.fed, self.tips = ([each[i] for i in indices] for each in (self.lines, self.fed, self.tips))
        free = sorted(set(range(len(indices))) - set(self.lines))
        for index, line in enumerate(self.lines):
            if line >= len(indices):
                self.lines[index] = free.pop()
                self.mask[self.lines[index]] = self.mask[line]
        self.mask = self.mask[: len(indices)]
        if self.left > len(indices) // 4:
            self.free_slots()

    def free_slots(self) -> None:
        used = (self.mask[:, : self.size] == 0).any(dim=0).nonzero()[:, 0]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, used], layer.values[:, :, used]  # type: ignore
        self.tips = torch.searchsorted(used, used.new_tensor(self.tips)).tolist()
        self.mask, self.positions, self.size, self.left = self.mask[:, used], self.positions[used], len(used), 0

    def _make_room(self, lines: int, size: int) -> None:
        has_lines, has_slots = self.mask.shape
        if lines > has_lines or size > has_slots:
            spare = size // 4 if self.size else 0  # a row for training is packed only once
            more = max(0, (size + spare + 63) // 64 * 64 - has_slots)  # a GPU's attention wants aligned lines
            self.mask = torch.nn.functional.pad(self.mask, (0, more, 0, lines - has_lines), value=-torch.inf)
            self.positions = torch.nn.functional.pad(self.positions, (0, more))
        self.size = size

    def _with_window(self, mask: Tensor, positions: Tensor) -> Tensor | dict[str, Tensor]:
        """transformers passes a whole mask on as it is, so a sliding window must be in it."""
        window = getattr(self.config, "sliding_window", None)
        kinds = set(getattr(self.config, "layer_types", None) or ["sliding_attention"])
        if not window or max(self.fed) <= window or "sliding_attention" not in kinds:
            return mask
        near = mask.masked_fill(self.positions[: self.size] <= positions[:, None] - window, -torch.inf)
        return {"full_attention": mask, "sliding_attention": near} if len(kinds) > 1 else near


@torch.no_grad()
def check_model(name: str, model: PreTrainedModel) -> None:
    """Refuse a model that a packed row would silently get wrong, such as one with recurrent layers or ALiBi."""
    a, b, c, d = (model.config.get_text_config().vocab_size // 2 + n for n in range(4))  # any ordinary tokens
    plain = model(torch.tensor([[a, b, d]])).logits[0, -1]
    inputs, _ = PackedRow(model, model.dtype).pack([[a, b, c, c], [a, b, d]])
    try:  # a wrong mask or position moves logits by about their whole spread, and rounding by far less
        packed = model(**inputs, logits_to_keep=torch.tensor([4])).logits[0, 0]
        torch.testing.assert_close(packed, plain, atol=0.02 * plain.std().item(), rtol=0)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = "it does not follow a given mask and positions, as happens with ALiBi or recurrent layers"
        raise ValueError(f"--model {name} cannot run on packed rows: {reason}") from error
