"""The pointer's environment: a frozen model's greedy answers, and its log-probabilities of the right ones."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from common import icd_cache
from common.icd_tasks import Example, open_image

PACKABLE = ("llama", "qwen2", "idefics3")  # architectures tested on packed rows; others use a plain `generate`
BATCH_ROWS = 6  # a batch that is being answered holds the keys and values of this many full rows


@cache
def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern:
    controls = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(controls) or "(?!)")


def as_text(reader: PreTrainedTokenizerBase | ProcessorMixin, text: str) -> str:
    """For a prompt. A space spoils a control token, and a line break would end an answer."""
    controls = _control_tokens(getattr(reader, "tokenizer", reader))
    return " ".join(controls.sub(lambda token: " ".join(token[0]), text).split())


class Job(NamedTuple):
    text: str
    images: list[Path]
    target: int = 0  # how many of its last tokens are the right answer


class Read(NamedTuple):
    """A prompt that the model has read."""

    number: int  # of its job
    hidden: Tensor  # of its last token
    states: Tensor  # [tokens, layers, keys and values, heads, width]


class Frozen:
    """The model that answers. It is loaded when an answer is first missing from the cache."""

    def __init__(
        self,
        name: str,
        make_prompt: Callable[[Any, list[Example], Example], str],  # from its reader, demonstrations and a question
        device: torch.device,
        dtype: torch.dtype,
        cache_dir: str,
        max_prompt_tokens: int,
        max_new_tokens: int,
        row_tokens: int,  # a packed row takes no more prompts once it is this long
    ) -> None:
        self.name, self.make_prompt, self.device, self.dtype = name, make_prompt, device, dtype
        self.cache_dir, self.max_new_tokens, self.row_tokens = cache_dir, max_new_tokens, row_tokens
        self.config = transformers.AutoConfig.from_pretrained(name)
        self.sees, self.packs = hasattr(self.config, "vision_config"), self.config.model_type in PACKABLE
        reader: Any = transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
        self.reader = reader.from_pretrained(name)
        self.tokenizer = getattr(self.reader, "tokenizer", self.reader)
        if self.sees:  # one tile an image; with five images in a prompt, more would fill the context
            self.reader.image_processor.do_image_splitting = False
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", sys.maxsize)
        self.limit = min(max_prompt_tokens, limit - max_new_tokens)
        self.context = [icd_cache.identify(name), device.type, str(dtype), max_new_tokens, self.limit]
        self.model: Any = None
        self.image_inputs = lru_cache(maxsize=2048)(self.encode_image)

    def answer(self, prompts: list[list[Example]]) -> list[str | None]:
        """The output after each list of demonstrations and a last, open question. None if that is too long."""
        texts = [self.make_prompt(self.reader, rows[:-1], rows[-1]) for rows in prompts]
        return self.remember("answer", self.generate_packed if self.packs else self.generate_plain, prompts, texts)

    def logprobs(self, prompts: list[list[Example]]) -> list[float | None]:
        """In the same way, the log-probability of writing the question's own answer and then stopping."""
        texts, targets = [], []
        for *shown, question in prompts:
            prompt = self.make_prompt(self.reader, shown, question)
            texts.append(prompt + " " * (not prompt[-1].isspace()) + as_text(self.reader, question.answer))
            targets.append(len(self.tokenizer.encode(texts[-1])) - len(self.tokenizer.encode(prompt)))
        return self.remember("logprob", self.score_packed if self.packs else self.score_plain, prompts, texts, targets)

    def remember(
        self, kind: str, run: Callable, prompts: list[list[Example]], texts: list[str], targets: list[int] | None = None
    ) -> list:
        """`run` gets the jobs that the cache lacks."""
        keys, jobs = [], {}
        for number, (text, rows) in enumerate(zip(texts, prompts, strict=True)):
            target = [targets[number]] if targets else []
            keys.append(json.dumps([text, [row.image_hash for row in rows], *target]))
            jobs[keys[-1]] = Job(text, [row.image for row in rows if row.image], *target)

        def compute(batch: list[str]) -> list[bytes]:
            self.load()
            with torch.no_grad():
                return [json.dumps(output).encode() for output in run([jobs[key] for key in batch])]

        return list(map(json.loads, icd_cache.remember(self.cache_dir, [kind, *self.context], keys, compute)))

    def load(self) -> None:
        if self.model is None:
            kind: Any = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
            self.model = kind.from_pretrained(self.name, dtype=self.dtype, use_kernels=False).to(self.device).eval()
            pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
            ends = [self.tokenizer.eos_token_id, *np.ravel(self.model.generation_config.eos_token_id).tolist()]
            self.stops = {token for token, piece in enumerate(pieces) if "\n" in piece} | set(ends) - {None}
            greedy = {"max_new_tokens": self.max_new_tokens, "eos_token_id": sorted(self.stops), "pad_token_id": 0}
            self.model.generation_config = transformers.GenerationConfig(**greedy)

    def logprob_of(self, logits: Tensor, target: list[int]) -> float:
        """`logits` has a row before each token of the target, and one after the last, where any stop will do."""
        logprobs = logits.float().log_softmax(dim=1)
        return (logprobs[range(len(target)), target].sum() + logprobs[-1, sorted(self.stops)].logsumexp(dim=0)).item()

    def encode_plain(self, job: Job) -> Any:
        images = {"images": list(map(open_image, job.images))} if job.images else {}
        inputs = self.reader(text=job.text, **images, add_special_tokens=not self.sees, return_tensors="pt")
        return inputs.to(self.model.device) if inputs["input_ids"].shape[1] - job.target <= self.limit else None

    def generate_plain(self, jobs: list[Job]) -> list[str | None]:
        outputs: list[str | None] = [None] * len(jobs)
        for number, job in enumerate(jobs):
            if inputs := self.encode_plain(job):
                written = self.model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
                outputs[number] = self.tokenizer.decode(written, skip_special_tokens=True)
        return outputs

    def score_plain(self, jobs: list[Job]) -> list[float | None]:
        values: list[float | None] = [None] * len(jobs)
        for number, job in enumerate(jobs):
            if inputs := self.encode_plain(job):
                start = inputs["input_ids"].shape[1] - job.target
                logits = self.model(**inputs).logits[0, start - 1 :]
                values[number] = self.logprob_of(logits, inputs["input_ids"][0, start:].tolist())
        return values

    def encode_image(self, file: Path) -> Tensor:
        """The input embeddings that take the place of the image token."""
        inputs = self.reader(text=self.reader.image_token, images=[open_image(file)], add_special_tokens=False)
        ids = torch.tensor(np.array(inputs["input_ids"])).to(self.model.device)
        pixels = torch.tensor(np.array(inputs["pixel_values"])).to(self.model.device)
        embeddings = self.model.get_input_embeddings()(ids[0])
        embeddings[ids[0] == self.reader.image_token_id] = self.model.get_image_features(pixels).pooler_output[0]
        return embeddings

    def pack(self, jobs: list[Job]) -> Iterator[tuple[list, dict[int, list[int]]]]:
        """Rows that hold the jobs as prefix trees: a row's tokens, and the path of each job through its slots.

        A token is a number, or a row of an image's embeddings. A job that is too long is in no row.
        """
        trees: list[dict[tuple, int]] = [{}]  # from (parent's slot, token) to slot
        paths: list[dict[int, list[int]]] = [{}]
        for number, job in enumerate(jobs):
            tokens, images = [], iter(job.images)
            for token in self.tokenizer.encode(job.text, add_special_tokens=not self.sees):
                if self.sees and token == self.reader.image_token_id:
                    file = next(images)
                    tokens += [(file, row) for row in range(len(self.image_inputs(file)))]
                else:
                    tokens.append(token)
            if len(tokens) - job.target > self.limit:
                continue
            # Attention grows with the square of a row, so only a prompt that shares its start may make a long one.
            slot: int | None = -1
            for token in tokens[: len(tokens) // 4]:
                slot = trees[-1].get((slot, token))
            if len(trees[-1]) >= self.row_tokens / (4 if slot is None else 1):
                trees.append({})
                paths.append({})
            path = [-1]
            for token in tokens:
                path.append(trees[-1].setdefault((path[-1], token), len(trees[-1])))
            paths[-1][number] = path[1:]
        return (([token for _, token in tree], batch) for tree, batch in zip(trees, paths, strict=True) if batch)

    def forward(self, inputs: Tensor, visible: Tensor, past: transformers.DynamicCache) -> Tensor:
        """Hidden states, from embeddings [rows, new, size] and the slots that each of them sees, [rows, new, slots]."""
        mask = torch.where(visible, 0.0, -torch.inf).to(inputs.dtype)[:, None]
        layout = {"attention_mask": mask, "position_ids": visible.sum(dim=2) - 1}
        return self.model.base_model(inputs_embeds=inputs, **layout, cache=past, use_cache=True)[0]

    def read_row(self, tokens: list, paths: list[list[int]], past: transformers.DynamicCache) -> Tensor:
        """The hidden state of each slot of a packed row."""
        table = self.model.get_input_embeddings().weight
        inputs = torch.stack([table[t] if isinstance(t, int) else self.image_inputs(t[0])[t[1]] for t in tokens])
        seen = torch.zeros(len(paths), len(tokens), dtype=torch.bool, device=table.device)
        for number, path in enumerate(paths):
            seen[number, path] = True
        visible = seen[seen.int().argmax(dim=0)].tril()  # a slot sees the earlier ones of any path through it
        return self.forward(inputs[None], visible[None], past)[0]

    def score_packed(self, jobs: list[Job]) -> list[float | None]:
        values: list[float | None] = [None] * len(jobs)
        for tokens, paths in self.pack(jobs):
            hidden = self.read_row(tokens, list(paths.values()), transformers.DynamicCache())
            for number, path in paths.items():
                start = len(path) - jobs[number].target
                logits = self.model.get_output_embeddings()(hidden[path[start - 1 :]])
                values[number] = self.logprob_of(logits, [tokens[slot] for slot in path[start:]])
        return values

    def generate_packed(self, jobs: list[Job]) -> list[str | None]:
        """Prompts are read in packed rows, and answered in batches, where a pass over the weights serves many."""
        outputs: dict[int, str] = {}
        waiting: list[Read] = []
        for tokens, paths in self.pack(jobs):
            past: Any = transformers.DynamicCache()
            hidden = self.read_row(tokens, list(paths.values()), past)
            states = torch.stack([torch.cat([layer.keys, layer.values]) for layer in past.layers]).movedim(3, 0)
            for number, path in paths.items():
                waiting.append(Read(number, hidden[path[-1]], states[path]))
                if len(waiting) * max(len(each.states) for each in waiting) >= BATCH_ROWS * self.row_tokens:
                    outputs |= self.decode(waiting)
                    waiting = []
        outputs |= self.decode(waiting) if waiting else {}
        return [outputs.get(number) for number in range(len(jobs))]

    def decode(self, prompts: list[Read]) -> dict[int, str]:
        """The greedy answer to each, by its job's number."""
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        hidden, past = torch.stack([each.hidden for each in prompts]), transformers.DynamicCache()
        visible = pad([hidden.new_ones(len(each.states), dtype=torch.bool) for each in prompts])
        for layer in range(prompts[0].states.shape[1]):
            keys, values = pad([each.states[:, layer] for each in prompts]).permute(2, 0, 3, 1, 4)
            past.update(keys, values, layer)
        written: dict[int, list[int]] = {each.number: [] for each in prompts}
        running = list(written)
        while True:
            chosen = self.model.get_output_embeddings()(hidden).argmax(dim=1)
            for number, token in zip(running, chosen.tolist(), strict=True):
                written[number].append(token)
            going = [row for row, number in enumerate(running) if written[number][-1] not in self.stops]
            if not going or len(written[running[0]]) == self.max_new_tokens:
                return {number: self.tokenizer.decode(ids, skip_special_tokens=True) for number, ids in written.items()}
            if len(going) < len(running):
                past.batch_select_indices(torch.tensor(going, device=hidden.device))
            running, visible = [running[row] for row in going], torch.nn.functional.pad(visible[going], (0, 1), value=1)
            hidden = self.forward(self.model.get_input_embeddings()(chosen[going, None]), visible[:, None], past)[:, 0]
