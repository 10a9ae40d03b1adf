"""GRPO for generative recommendation: a language model reads a user's history and writes the next item's ID.

    python grpo_rec.py                                # the bundled sample, on a laptop
    python grpo_rec.py --data path/to/Amazon

1. Each item has a semantic ID of a few tokens, and a trie holds the model to IDs that exist.
2. Warm start: cross-entropy on the ID that followed each history.
3. Draw some histories, and find a group of candidates for each, by beam search or by sampling.
4. Reward each candidate: by default 1 for the target, and a penalty for a miss that grows with its rank.
5. Normalise the summed rewards within each group, update on the clipped policy-gradient loss, and go back to 3.

Sources: MiniOneRec (arXiv:2510.24431) for the method, TIGER (arXiv:2305.05065) for the IDs, GRPO (arXiv:2402.03300).
Departures: the default model is small and trained from nothing; there are no side tasks that align IDs with titles;
probabilities are normalised over the tokens that the trie allows; beam search never samples.
"""

import itertools
import json
import math
import os
import platform
import random
import re
import runpy
import shutil
import sys
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
import tyro
from torch import Tensor
from tqdm import tqdm

from common import rewards, tables

FORMAT_VERSION = 1  # of the run folder
PRINTED = ("score", "hr@10", "item_hr@10", "item_ndcg@10")  # the columns of the closing table
SAMPLE = Path(rewards.__file__).parent / "samples" / "rec"
FILLER = "<id_end>"  # brings a short ID to the length of the others


@dataclass
class Args:
    data: str | None = None
    """a folder in MiniOneRec's layout, or a training file inside one; by default the bundled sample"""
    category: str | None = None
    """which data set to read, where the folder holds several"""
    eval_data: str | None = None
    """the reported rows; by default those in test/, else a tenth of the training histories"""
    val_data: str | None = None
    """the validation rows; by default those in valid/, else a tenth of the training histories"""
    max_history: int = 10
    """the model reads this many of a history's newest items"""
    recency: int = 1
    """for a training file in time order: both stages draw its last row this many times as often as its first"""
    crop: float = 0.0
    """in both stages, the chance that a history ends before each older item; it teaches what follows one item"""

    model: str | None = None
    """a causal language model's Hub name or folder; by default a small one, trained from nothing"""
    layers: int = 2
    """of the small model"""
    width: int = 64
    """of the small model, a multiple of 32"""
    dropout: float = 0.1
    """of the small model, in the warm start alone"""
    run_dir: str | None = None
    """where the run is saved, by default a new folder in runs/; the same command and folder resumes"""
    seed: int = 1
    """seeds the new weights, the order of rows and the sampling"""
    data_seed: int = 0
    """seeds the splits and their samples"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """of the forward passes (master weights are always fp32); auto takes bf16 where the hardware has it"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project: str = "cleantune"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    log_samples: bool = False
    """with --track, also send tables of inputs and outputs; without it no text of your data is sent"""
    save: bool = True
    """turn it off in a sweep: no checkpoint is written, and the models are deleted when the run ends"""

    eval_only: bool = False
    """score --model on the reported split, without training"""
    report: bool = True
    """score the reported split at the end; turn it off while you tune, and on again for the run that you keep"""
    eval_size: int = 0
    """rows to draw from the reported split (0: all)"""
    eval_beams: int = 50
    """beams that rank the items, in validation too"""
    ks: list[int] = field(default_factory=lambda: [1, 3, 5, 10, 20])
    """where HR and NDCG are cut off; the score is always NDCG@10"""
    val_size: int = 5000
    """rows to validate on, at most (0: no validation)"""
    eval_every: int = 20
    """RL steps between validations (0: only at the end)"""
    sft_eval_every: int = 50
    """the same in the warm start"""
    save_every: int = 100
    """RL steps between checkpoints (0: only at the end)"""

    reward_type: Literal["rule", "ranking_only", "ranking", "semantic", "sasrec"] = "ranking"
    """a hit; a penalty for each miss by its rank; both; similarity to the target; a frozen SASRec's logit"""
    reward_file: str | None = None
    """a Python file whose reward(prompts, completions, **columns) is added"""
    reward_model: str | None = None
    """a sequence classifier whose score is added"""
    reward_model_reads: Literal["titles", "ids"] = "titles"
    """how that classifier is shown the history and the candidate"""
    reward_weights: list[float] = field(default_factory=list)
    """one for each reward: those of --reward-type, then the file's, then the model's; by default all 1"""
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """embeds the items' text for the semantic reward"""
    embeddings: str | None = None
    """a .npy file with a row for each item number, in place of that model"""
    sasrec: str | None = None
    """a folder from tools/train_sasrec.py, for the sasrec reward"""

    sft_steps: int = 200
    """supervised steps before RL"""
    sft_batch_size: int = 128
    """rows in a supervised step"""
    sft_learning_rate: float = 3e-3
    """the warm start's peak learning rate, which then falls to 0"""
    sft_weight_decay: float = 0.1
    """of AdamW, in the warm start alone"""
    total_steps: int = 80
    """RL steps, each one rollout and its updates"""
    histories_per_step: int = 128
    """groups in a rollout"""
    group_size: int = 16
    """candidates for each history"""
    search: Literal["beam", "sample"] = "beam"
    """beams are distinct, but off-policy; samples can repeat, and are ranked by their probability"""
    temperature: float = 1.0
    """of the policy in RL; evaluation is at 1"""
    learning_rate: float = 1e-4
    """of AdamW, in RL"""
    warmup_steps: int = 10
    """RL steps over which the learning rate rises"""
    decay_steps: int | None = None
    """RL steps over which the learning rate falls to 0; by default it stays constant"""
    update_epochs: int = 1
    """updates on each rollout"""
    clip_coef: float = 0.2
    """the ratio is clipped this far from 1"""
    scale_rewards: rewards.Scale = "group"
    """which standard deviation divides the advantages"""
    kl_coef: float = 0.1
    """weight of the KL term against the model that RL started from"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 2048
    """tokens in one pass, in search too; it bounds memory, and does not change the gradient"""


def check_args(args: Args) -> None:
    positive = {"max_history", "layers", "width", "sft_batch_size", "histories_per_step", "temperature", "decay_steps"}
    positive |= {"recency", "update_epochs", "max_grad_norm", "micro_batch_tokens"}
    for name, value in asdict(args).items():
        if type(value) in (int, float) and (not 0 <= value < float("inf") or (value == 0 and name in positive)):
            raise ValueError(f"{flag(name)} must be {'above 0' if name in positive else '0 or more'}, not {value}")
    if args.group_size < 2:
        raise ValueError("--group-size must be at least 2, since a candidate is compared with the others of its group")
    if args.width % 32 or max(args.dropout, args.crop) >= 1:
        raise ValueError("--width must be a multiple of 32, and --dropout and --crop below 1")
    if not all(1 <= k <= args.eval_beams for k in [10, *args.ks]):
        raise ValueError("--ks must lie between 1 and --eval-beams, which must be at least 10")
    if args.eval_only and not args.model:
        raise ValueError("--eval-only needs a trained --model")


# ------------------------------------------------------------------------------------------------------ Data and prompt


class Row(NamedTuple):
    history: list[str]  # items, oldest first
    target: str
    columns: dict[str, str]  # as the file has them, for a user's reward


class Catalogue:
    """The items, and their distinct semantic IDs. A candidate is a number: an index into `sids`."""

    def __init__(self, index: dict[str, list[str]], details: dict[str, dict], train: list[Row]) -> None:
        counts, depth = Counter(row.target for row in train), max(map(len, index.values()))
        filled = {item: (*sid, *[FILLER] * (depth - len(sid))) for item, sid in index.items()}
        self.sids = sorted(set(filled.values()))
        numbers = {sid: number for number, sid in enumerate(self.sids)}
        self.number = {item: numbers[sid] for item, sid in filled.items()}
        self.popular = sorted(index, key=lambda item: -counts[item])
        self.items: list[list[str]] = [[] for _ in self.sids]  # those that share each ID, the more popular first
        for item in self.popular:
            self.items[self.number[item]].append(item)
        self.id_text = {item: "".join(sid) for item, sid in index.items()}
        self.title = {item: str(details.get(item, {}).get("title") or "") for item in index}
        self.description = {item: str(details.get(item, {}).get("description") or "") for item in index}


def read_index(path: Path) -> tuple[dict[str, list[str]], dict[str, dict]]:
    """Each item's ID, and its details if there is a file of them."""
    index, item_file = tables.read_object(path), path.with_name(path.name[: -len("index.json")] + "item.json")
    for item, sid in index.items():
        if not (isinstance(sid, list) and 0 < len(sid) <= 16 and all(re.fullmatch(r"<\w+>", str(t)) for t in sid)):
            raise ValueError(f"{path}: item {item} needs a list of 1 to 16 tokens, such as <a_12>")
    if len(set(map(tuple, index.values()))) < 2:
        raise ValueError(f"{path}: needs at least two different IDs")
    details = tables.read_object(item_file) if item_file.exists() else {}
    if not all(isinstance(value, dict) for value in details.values()):
        raise ValueError(f"{item_file}: each item needs an object, with its title")
    return index, details


def read_rows(path: Path, index: dict[str, list[str]]) -> list[Row]:
    wanted, rows = {"history_item_id", "item_id"}, []
    for where, columns in tables.read_table(path, wanted.issubset, "`history_item_id` and `item_id`"):
        history = [item.strip(" '\"") for item in columns.get("history_item_id", "").strip(" []").split(",")]
        target = columns.get("item_id", "").strip()
        for item in *history, target:
            if item not in index:
                problem = f"item {item!r} is not in the index" if item else "an item is missing"
                raise ValueError(f"{where}: {problem}")
        if columns.get("item_sid", "").strip() not in ("", "".join(index[target])):
            raise ValueError(f"{where}: item_sid is not the ID that the index gives item {target}")
        rows.append(Row(history, target, columns))
    if not rows:
        raise ValueError(f"{path}: no rows below the header")
    return rows


def load_data(args: Args) -> tuple[Catalogue, list[Row], list[Row], list[Row]]:
    """The catalogue, and the training, validation and reported rows."""
    path = Path(args.data or SAMPLE).resolve()
    folder = path.parent.parent if path.is_file() else path

    def find(part: str, name: str) -> Path | None:
        files = [file for file in sorted(folder.glob(f"{part}/[!.]*")) if re.fullmatch(name, file.name, re.IGNORECASE)]
        if len(files) > 1:
            raise ValueError(f"{folder / part} holds {', '.join(file.name for file in files)}; choose with --category")
        return files[0] if files else None

    category = re.escape(args.category) + r"(_\d.*)?" if args.category else ".*"
    table = category + r"\.(csv|tsv)(\.gz)?"
    index_file = find("index", category + r"\.index\.json")
    train_file = path if path.is_file() else find("train", table)
    if not index_file or not train_file:
        name = args.category or "NAME"
        raise ValueError(f"{folder} needs index/{name}.index.json and train/{name}.csv; see tools/prepare_rec.py")
    index, details = read_index(index_file)
    train = read_rows(train_file, index)

    def seen_as(row: Row) -> tuple:
        return tuple(token for item in row.history[-args.max_history :] for token in index[item])

    held, rng = [], random.Random(args.data_seed)
    for given, part in (args.eval_data, "test"), (args.val_data, "valid"):
        if file := given or find(part, table):
            held.append(read_rows(Path(file), index))
            continue
        histories = sorted(set(map(seen_as, train)))
        chosen = set(rng.sample(histories, math.ceil(len(histories) / 10)))
        held.append([row for row in train if seen_as(row) in chosen])
        train = [row for row in train if seen_as(row) not in chosen]
    if not train:
        raise ValueError(f"{train_file}: too few histories to hold some out; pass --eval-data and --val-data")
    test, val = (
        rows if size >= len(rows) else random.Random(args.data_seed).sample(rows, size)
        for rows, size in zip(held, [args.eval_size or sys.maxsize, args.val_size], strict=True)
    )
    return Catalogue(index, details, train), train, val, test


def make_prompt(args: Args, catalogue: Catalogue, row: Row) -> str:
    history = "".join(catalogue.id_text[item] for item in row.history[-args.max_history :])
    return f"A user chose these items:{history} The next item:"


def encode_prompts(args: Args, tokenizer: Any, catalogue: Catalogue, rows: list[Row]) -> list[list[int]]:
    return tokenizer([make_prompt(args, catalogue, row) for row in rows]).input_ids


# --------------------------------------------------------------------------------------------------------------- Reward


# From a rollout's rows, and their candidates as [groups, size] in rank order, to a flat list. None means unknown.
Reward = Callable[[list[Row], Tensor], Sequence[float | None]]


def find_hits(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> Tensor:
    return candidates == torch.tensor([catalogue.number[row.target] for row in rows])[:, None]


def rule_reward(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> list[float]:
    return find_hits(catalogue, rows, candidates).float().flatten().tolist()


def ranking_reward(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> list[float]:
    """In a group that holds the target, a miss costs more the higher it ranks. In any other, nothing."""
    hits = find_hits(catalogue, rows, candidates)
    weights = 1 / torch.log2(torch.arange(candidates.shape[1]) + 2)
    return (-weights / weights.sum() * ~hits * hits.any(dim=1, keepdim=True)).flatten().tolist()


def compute_reward(
    args: Args, functions: dict[str, Reward], rows: list[Row], candidates: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the raw rewards, [groups, size], and each of them."""
    parts = {}
    for name, function in functions.items():
        given = function(rows, candidates)
        known = [0.0 if value is None else value for value in given] if isinstance(given, list) else given
        values = rewards.mix({name: known}, candidates.numel()).view(candidates.shape)  # type: ignore[dict-item]
        unknown = torch.tensor([value is None for value in given]).view(candidates.shape)
        lowest = values.masked_fill(unknown, torch.inf).amin(dim=1, keepdim=True).nan_to_num(posinf=0.0)
        parts[name] = torch.where(unknown, lowest, values)
    flat = {name: values.flatten().tolist() for name, values in parts.items()}
    return rewards.mix(flat, candidates.numel(), args.reward_weights or None).view(candidates.shape), parts


def load_rewards(args: Args, catalogue: Catalogue) -> dict[str, Reward]:
    names = {"ranking": ["rule", "ranking"], "ranking_only": ["ranking"]}.get(args.reward_type, [args.reward_type])
    names += ["file"] * bool(args.reward_file) + ["model"] * bool(args.reward_model)
    if len(args.reward_weights) not in (0, len(names)) or not all(map(math.isfinite, args.reward_weights)):
        raise ValueError(f"--reward-weights needs one number for each of: {', '.join(names)}")
    loaders = {"semantic": load_semantic, "sasrec": load_sasrec, "file": load_reward_file, "model": load_reward_model}
    plain = {"rule": partial(rule_reward, catalogue), "ranking": partial(ranking_reward, catalogue)}
    return {name: plain.get(name) or loaders[name](args, catalogue) for name in names}


def pair_up(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> list[tuple[Row, str]]:
    """Each candidate as its row and its item. A shared ID stands for the most popular of its items."""
    groups = zip(rows, candidates.tolist(), strict=True)
    return [(row, catalogue.items[number][0]) for row, group in groups for number in group]


def load_reward_file(args: Args, catalogue: Catalogue) -> Reward:
    try:
        function = runpy.run_path(str(args.reward_file))["reward"]
    except Exception as error:
        raise ValueError(f"--reward-file {args.reward_file} gives no function called reward: {error!r}") from error

    def reward(rows: list[Row], candidates: Tensor) -> Sequence[float | None]:
        records = []
        for row, item in pair_up(catalogue, rows, candidates):
            ours = {"prompts": make_prompt(args, catalogue, row), "completions": catalogue.id_text[item]}
            ours |= {"item_sid": catalogue.id_text[row.target], "item_id": row.target}
            ours |= {"candidate_id": item, "candidate_title": catalogue.title[item]}
            records.append(row.columns | ours | {"history_item_id": row.history})
        columns = {name: [record.get(name, "") for record in records] for name in set().union(*records)}
        return function(columns.pop("prompts"), columns.pop("completions"), **columns)

    return reward


@torch.no_grad()
def embed(name: str, texts: list[str], device: torch.device) -> Tensor:
    """An encoder's mean state over each text's first 128 tokens, as a unit vector."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(device).eval()
    sums = []
    for start in tqdm(range(0, len(texts), 32), "embedding", delay=5):
        batch = texts[start : start + 32]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt")
        sums.append((model(**inputs.to(device))[0] * inputs.attention_mask[..., None]).sum(dim=1).cpu())
    return torch.nn.functional.normalize(torch.cat(sums))


def embed_items(args: Args, catalogue: Catalogue) -> dict[str, Tensor]:
    texts = {item: f"{title} {catalogue.description[item]}".strip() for item, title in catalogue.title.items()}
    items = sorted(filter(texts.get, texts), key=lambda item: len(texts[item]))
    device, _ = choose_hardware(args)
    embedded = embed(args.embedding_model, [texts[item] for item in items], device) if items else torch.zeros(0)
    return dict(zip(items, embedded, strict=True))


def load_semantic(args: Args, catalogue: Catalogue) -> Reward:
    if args.embeddings:
        with open(args.embeddings, "rb") as file:
            try:
                table = torch.from_numpy(np.lib.format.read_array(file).astype(np.float32))
            except ValueError as error:
                raise ValueError(f"--embeddings {args.embeddings} is not a .npy file of numbers: {error}") from None
        if table.ndim != 2 or not table.isfinite().all():
            raise ValueError(f"--embeddings {args.embeddings} must be finite, with a row for each item")
        vectors = {str(item): row for item, row in enumerate(torch.nn.functional.normalize(table)) if row.any()}
    else:
        vectors = embed_items(args, catalogue)
    if vectors.keys().isdisjoint(catalogue.number):
        raise ValueError("the semantic reward needs titles in index/NAME.item.json, or --embeddings by item number")

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        cosines = []
        for row, item in pair_up(catalogue, rows, candidates):
            item = row.target if catalogue.number[item] == catalogue.number[row.target] else item  # a hit is a hit
            cosines.append(float(vectors[item] @ vectors[row.target]) if {item, row.target} <= vectors.keys() else None)
        return cosines

    return reward


def sasrec_logits(model: Any, tokens: dict[str, int], histories: list[list[str]]) -> Tensor:
    """[histories, tokens]. Token 0 opens each history, and items with no token are passed over."""
    known = [[tokens[item] for item in history if item in tokens] for history in histories]
    sequences = [[0, *ids[1 - model.config.n_positions :]] for ids in known]
    ids, ends = pad(sequences, model.device), [len(sequence) - 1 for sequence in sequences]
    hidden = model.base_model(ids, attention_mask=torch.ones_like(ids), use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden[range(len(ends)), ends])


def load_sasrec(args: Args, catalogue: Catalogue) -> Reward:
    if not args.sasrec or not Path(args.sasrec, "items.json").is_file():
        raise ValueError("--reward-type sasrec needs --sasrec, a folder that tools/train_sasrec.py made")
    tokens = read_json(Path(args.sasrec, "items.json"))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.sasrec, dtype=torch.float32)
    model.to(choose_hardware(args)[0]).eval().requires_grad_(False)

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        logits, size = sasrec_logits(model, tokens, [row.history for row in rows]).cpu().numpy(), candidates.shape[1]
        items = enumerate(item for _, item in pair_up(catalogue, rows, candidates))
        return [float(logits[index // size, tokens[item]]) if item in tokens else None for index, item in items]

    return reward


def load_reward_model(args: Args, catalogue: Catalogue) -> Reward:
    classifier: Any = transformers.AutoModelForSequenceClassification
    model, loading = classifier.from_pretrained(args.reward_model, dtype=torch.float32, output_loading_info=True)
    if loading["missing_keys"] or model.config.num_labels > 2:
        raise ValueError(f"--reward-model {args.reward_model} is not a trained classifier with one or two labels")
    options = {"truncation_side": "left", "padding_side": "right", "split_special_tokens": True}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.reward_model, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id, limit = tokenizer.pad_token_id, min(512, tokenizer.model_max_length)
    model.to(choose_hardware(args)[0]).eval().requires_grad_(False)
    shown = catalogue.title if args.reward_model_reads == "titles" else catalogue.id_text
    if not any(shown.values()):
        raise ValueError("--reward-model needs titles in index/NAME.item.json, or --reward-model-reads ids")

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        pairs, scores = pair_up(catalogue, rows, candidates), []
        texts = [make_prompt(args, catalogue, row) + shown[item] for row, item in pairs]
        if args.reward_model_reads == "titles":
            texts = [f"{'; '.join(map(shown.__getitem__, row.history))}\nNext: {shown[item]}" for row, item in pairs]
        for start in range(0, len(texts), 32):
            batch = texts[start : start + 32]
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=limit, return_tensors="pt")
            logits = model(**inputs.to(model.device)).logits
            scores += (logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]).tolist()
        return [score if shown[item] else None for score, (_, item) in zip(scores, pairs, strict=True)]

    return reward


# -------------------------------------------------------------------------------------------------------------- Rollout


class Trie(NamedTuple):
    """The IDs as a tree. Each level numbers its nodes in sorted order, so a leaf's number is its ID's."""

    vocabulary: Tensor  # the ID tokens, in the tokenizer's numbering
    tokens: Tensor  # [IDs, depth], the same
    paths: Tensor  # [IDs, depth + 1], the node at each level
    branches: list[Tensor]  # for each level [nodes, branches]: where in `vocabulary` each child's token is, or -1
    first: list[Tensor]  # for each level [nodes]: the number of the first child; its siblings follow


def build_trie(catalogue: Catalogue, tokenizer: Any, device: torch.device) -> Trie:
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


def split_by_tokens(prompts: list[list[int]], budget: int, extra: int) -> list[list[int]]:
    """Batches of indices of like length that fit `budget`, with `extra` tokens after each prompt."""
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if not batches or (len(batches[-1]) + 1) * (len(prompts[index]) + extra) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their positions, and which are real: each [prompts, longest]."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids.clamp(min=0), ((ids >= 0).cumsum(dim=1) - 1).clamp(min=0), ids >= 0


def forward(args: Args, model: Any, ids: Tensor, positions: Tensor, visible: Tensor, cache: Any = None) -> Tensor:
    """Hidden states. Each new token sees itself, and of the slots up to it those `visible`: [rows, new, slots]."""
    new, slots = ids.shape[1], visible.shape[2]
    behind = torch.arange(slots - new, slots, device=ids.device)[:, None] - torch.arange(slots, device=ids.device)
    mask = torch.where((visible & (behind > 0)) | (behind == 0), 0.0, -torch.inf)[:, None]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=choose_hardware(args)[1] == torch.bfloat16):
        return model.base_model(**inputs, cache=cache, use_cache=cache is not None).last_hidden_state


def id_logits(model: Any, trie: Trie, hidden: Tensor) -> Tensor:
    """The logits of the ID tokens alone, in fp32."""
    head = model.get_output_embeddings()
    bias = None if head.bias is None else head.bias[trie.vocabulary]
    return torch.nn.functional.linear(hidden.float(), head.weight[trie.vocabulary], bias)


def branch_logprobs(logits: Tensor, branches: Tensor) -> Tensor:
    """Log-probabilities over the children of each node, [rows, candidates, branches]."""
    allowed = logits.expand(*branches.shape[:2], -1).gather(2, branches.clamp(min=0))
    return allowed.masked_fill(branches < 0, -torch.inf).log_softmax(dim=2)


@torch.no_grad()
def search(
    args: Args, model: Any, trie: Trie, prompts: list[list[int]], size: int, temperature: float, draws: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The best `size` IDs by beam search, or with `draws` ([rows, size, depth], uniform) as many samples.

    A row's candidates are slots after its prompt in one cache, so the history is neither run nor copied again.
    """
    ids, positions, real = pad_left(prompts, model.device)
    cache, rows = transformers.DynamicCache(), torch.arange(len(ids), device=model.device)[:, None]
    seen = real[:, None]  # [rows, candidates, slots]: each candidate's prompt and earlier tokens
    hidden = forward(args, model, ids, positions, seen, cache)[:, -1:]
    nodes, chosen = torch.zeros_like(rows), hidden.new_zeros(len(ids), 1, 0, dtype=torch.float32)
    for level, table in enumerate(trie.branches):
        logprobs = branch_logprobs(id_logits(model, trie, hidden) / temperature, table[nodes])
        if draws is None:
            totals = (chosen.sum(dim=2, keepdim=True) + logprobs).flatten(1)
            best = totals.topk(min(size, int(trie.paths[-1, level + 1]) + 1)).indices  # no more than the level has
            parents, branch = best // table.shape[1], best % table.shape[1]
        else:
            parents = torch.arange(size, device=model.device).expand(len(ids), -1) % nodes.shape[1]
            cdf = logprobs[rows, parents].exp().cumsum(dim=2)
            branch = (cdf < (1 - draws[..., level, None].to(cdf.device)) * cdf[..., -1:]).sum(dim=2)
        chosen = torch.cat([chosen[rows, parents], logprobs[rows, parents, branch][..., None]], dim=2)
        tokens = trie.vocabulary[table[nodes[rows, parents], branch]]
        nodes = trie.first[level][nodes[rows, parents]] + branch
        if level + 1 < len(trie.branches):
            itself = torch.eye(nodes.shape[1], dtype=torch.bool, device=model.device).expand(len(ids), -1, -1)
            seen = torch.cat([seen[rows, parents], itself], dim=2)
            hidden = forward(args, model, tokens, (positions[:, -1:] + level + 1).expand_as(tokens), seen, cache)
    order = chosen.sum(dim=2).argsort(dim=1, descending=True, stable=True)
    return nodes[rows, order].cpu(), chosen[rows, order].cpu()


def rollout(
    args: Args, model: Any, trie: Trie, prompts: list[list[int]], size: int, temperature: float, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    """Candidates in rank order, [prompts, size], and their tokens' log-probabilities. With a seed they are sampled."""
    draws = None
    if seed is not None:
        draws = torch.rand(len(prompts), size, len(trie.branches), generator=torch.Generator().manual_seed(seed))
    batches, found = split_by_tokens(prompts, args.micro_batch_tokens, size), []
    for indices in tqdm(batches, "ranking", delay=30, leave=False):
        batch = [prompts[index] for index in indices]
        found.append(search(args, model, trie, batch, size, temperature, None if draws is None else draws[indices]))
    order = torch.tensor(list(itertools.chain(*batches))).argsort()
    candidates, logprobs = zip(*found, strict=True)
    return torch.cat(candidates)[order], torch.cat(logprobs)[order]


# ----------------------------------------------------------------------------------------------------------------- Loss


def grpo_loss(
    args: Args,
    logprobs: Tensor,  # [candidates, tokens], like the next three
    old_logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [candidates, 1]
    total_tokens: int,  # the whole rollout's, so that the losses of its micro-batches add up
) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)
    kl = log_ratio.exp() - log_ratio - 1  # Schulman's k3 estimate
    loss = ((torch.max(unclipped, clipped) + args.kl_coef * kl) * mask).sum() / total_tokens
    return loss, {"kl": kl, "clip_fraction": (clipped > unclipped).float()}


def action_mask(trie: Trie, candidates: Tensor) -> Tensor:
    """[*candidates, depth]. A token that is its node's only child is forced, and not an action."""
    paths = trie.paths[candidates.to(trie.paths.device)]
    children = [(table[paths[..., level]] >= 0).sum(dim=-1) for level, table in enumerate(trie.branches)]
    return torch.stack(children, dim=-1) > 1


def action_logprobs(
    args: Args, model: Any, trie: Trie, prompts: list[list[int]], candidates: Tensor, temperature: float
) -> Tensor:
    """[prompts * size, depth], from one packed row for each prompt: [history | candidate 1 | candidate 2 | ...]."""
    ids, positions, real = pad_left(prompts, model.device)
    candidates = candidates.to(model.device)
    (count, size), length, fed = candidates.shape, ids.shape[1], len(trie.branches) - 1  # a last token predicts nothing
    arange = partial(torch.arange, device=model.device)
    owner = torch.cat([ids.new_full([length], -1), arange(size).repeat_interleave(fed)])  # -1: the prompt
    real = torch.cat([real, real.new_ones(count, size * fed)], dim=1)
    visible = real[:, None] & ((owner == -1) | (owner == owner[:, None]))
    ids = torch.cat([ids, trie.tokens[candidates, :fed].flatten(1)], dim=1)
    positions = torch.cat([positions, positions[:, -1:] + 1 + arange(fed).repeat(size)], dim=1)
    logits = id_logits(model, trie, forward(args, model, ids, positions, visible)[:, length - 1 :]) / temperature

    picked, paths = [], trie.paths[candidates]
    for level, table in enumerate(trie.branches):
        logprobs = branch_logprobs(logits[:, level::fed] if level else logits[:, :1], table[paths[..., level]])
        branch = paths[..., level + 1] - trie.first[level][paths[..., level]]
        picked.append(logprobs.gather(2, branch[..., None]))
    return torch.cat(picked, dim=2).flatten(0, 1)


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def optimizer_step(args: Args, optimizer: torch.optim.Optimizer) -> float:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def sft_update(
    args: Args, policy: Any, optimizer: Any, trie: Trie, prompts: list[list[int]], targets: Tensor
) -> dict[str, float]:
    total_loss = 0.0
    for indices in split_by_tokens(prompts, args.micro_batch_tokens, len(trie.branches) - 1):
        batch = [prompts[index] for index in indices]
        logprobs = action_logprobs(args, policy, trie, batch, targets[indices, None], temperature=1.0)
        loss = -logprobs.sum() / len(prompts)
        loss.backward()
        total_loss += loss.item()
    return {"losses/sft": total_loss, "losses/grad_norm": optimizer_step(args, optimizer)}


class Groups(NamedTuple):
    prompts: list[list[int]]
    candidates: Tensor  # [groups, size]
    logprobs: Tensor  # [groups, size, depth], as the search saw them
    advantages: Tensor  # [groups, size]


def grpo_update(
    args: Args, policy: Any, reference: Any, optimizer: Any, trie: Trie, groups: Groups
) -> dict[str, float]:
    """All the updates on one rollout. Returns the mean of their statistics."""
    masks = action_mask(trie, groups.candidates)
    total_tokens = int(masks.sum())
    # With no KL term, a group with no advantage has no gradient either.
    kept = [index for index, signal in enumerate(groups.advantages.any(dim=1)) if signal or args.kl_coef]
    extra = groups.candidates.shape[1] * (len(trie.branches) - 1)
    batches = split_by_tokens([groups.prompts[index] for index in kept], args.micro_batch_tokens, extra)
    stats = dict.fromkeys(["loss", "kl", "clip_fraction", "sampler_gap", "grad_norm"], 0.0)
    old, ref, trained_tokens = {}, {}, int(masks[kept].sum())
    for epoch in range(args.update_epochs):
        for number, batch in enumerate(batches):
            indices = [kept[index] for index in batch]
            inputs = trie, [groups.prompts[index] for index in indices], groups.candidates[indices], args.temperature
            logprobs, mask = action_logprobs(args, policy, *inputs), masks[indices].flatten(0, 1)
            if epoch == 0:  # the weights are still those that searched, so the old policy needs no pass of its own
                old[number] = logprobs.detach()
                ref[number] = action_logprobs(args, reference, *inputs) if args.kl_coef else old[number]
            advantages = groups.advantages[indices].view(-1, 1).to(mask.device)
            loss, per_token = grpo_loss(args, logprobs, old[number], ref[number], mask, advantages, total_tokens)
            loss.backward()
            stats["loss"] += loss.item()
            per_token["sampler_gap"] = (old[number] - groups.logprobs[indices].flatten(0, 1).to(mask.device)).abs()
            for name, values in per_token.items():
                stats[name] += (values * mask).sum().item() / trained_tokens
        stats["grad_norm"] += optimizer_step(args, optimizer)
    return {f"losses/{name}": total / args.update_epochs for name, total in stats.items()}


# ----------------------------------------------------------------------------------------------------------- Evaluation


def measure(
    args: Args, catalogue: Catalogue, rows: list[Row], rankings: Iterable[list[str]]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """A summary, and a record of each row, from its ranked items. Ranks count from 1, and are None for a miss."""

    def rank(ranking: list[str], target: str) -> int | None:
        return ranking.index(target) + 1 if target in ranking else None

    def ndcg(rank: int | None, k: int) -> float:
        return 1 / math.log2(rank + 1) if rank and rank <= k else 0.0

    records: list[dict[str, Any]] = []
    for row, items in zip(rows, rankings, strict=True):
        sids, target = list(dict.fromkeys(map(catalogue.id_text.__getitem__, items))), catalogue.id_text[row.target]
        scores = {
            "score": ndcg(rank(sids, target), 10),
            "rank": rank(sids, target),
            "item_rank": rank(items, row.target),
        }
        records.append({"input": row.history, "output": items, "reference": row.target, "scores": scores})
    summary = {"score": float(np.mean([record["scores"]["score"] for record in records]))}
    for prefix, k in itertools.product(["", "item_"], sorted({10, *args.ks})):
        gains = np.array([ndcg(record["scores"][prefix + "rank"], k) for record in records])
        summary |= {f"{prefix}hr@{k}": float((gains > 0).mean()), f"{prefix}ndcg@{k}": float(gains.mean())}
    return summary, records


def evaluate(
    args: Args, model: Any, tokenizer: Any, catalogue: Catalogue, rows: list[Row]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    prompts = encode_prompts(args, tokenizer, catalogue, rows)
    candidates, _ = rollout(args, model, build_trie(catalogue, tokenizer, model.device), prompts, args.eval_beams, 1.0)
    best = candidates[:, : max([10, *args.ks])].tolist()
    return measure(args, catalogue, rows, ([item for sid in sids for item in catalogue.items[sid]] for sids in best))


def rank_by_counts(
    args: Args, catalogue: Catalogue, train: list[Row], rows: list[Row], markov: bool
) -> list[list[str]]:
    """The baselines: items by how often they were the target, and for Markov first by how often after the last item."""
    followers: dict[str, Counter] = defaultdict(Counter)
    for row in train if markov else []:
        followers[row.history[-1]][row.target] += 1
    place, rankings = {item: index for index, item in enumerate(catalogue.popular)}, {}
    for last in {row.history[-1] for row in rows}:
        items, sids = {}, set[int]()
        for item in itertools.chain(sorted(followers[last], key=lambda i: (-followers[last][i], place[i])), place):
            if len(sids) == max([10, *args.ks]):
                break
            items[item] = True
            sids.add(catalogue.number[item])
        rankings[last] = list(items)
    return [rankings[row.history[-1]] for row in rows]


def paired_gain(before: list[float], after: list[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}


def report(
    args: Args, catalogue: Catalogue, train: list[Row], rows: list[Row], run_dir: Path, history: list, tracker: Any
) -> dict[str, Any]:
    """Score each stage on the reported split, once all training is over, and write the results."""
    stages = {"model": str(args.model)} if args.eval_only else {"sft": f"{run_dir}/sft", "rl": f"{run_dir}/model"}
    scored = {}
    for stage in "popularity", "markov", *stages:
        name = {"sft": "step_0", "rl": f"step_{args.total_steps}"}.get(stage, stage)
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():  # so each set of weights meets the reported split once, also when a run is extended
            print(f"scoring {stage} on {len(rows)} held-out rows")
            start = time.perf_counter()
            if stage in stages:
                summary, records = evaluate(args, *load_model(args, catalogue, stages[stage]), catalogue, rows)
            else:
                rankings = rank_by_counts(args, catalogue, train, rows, markov=stage == "markov")
                summary, records = measure(args, catalogue, rows, rankings)
            write_json(file, {"summary": summary, "records": records, "seconds": time.perf_counter() - start})
        scored[stage] = read_json(file)

    write_lines(run_dir / "predictions.jsonl", map(json.dumps, scored[stage]["records"]))
    results: dict[str, Any] = {"metric": "ndcg@10", "n": len(rows)}
    results["scores"] = {stage: scored[stage]["summary"]["score"] for stage in scored}
    if not args.eval_only:
        before, after = ([record["scores"]["score"] for record in scored[stage]["records"]] for stage in ("sft", "rl"))
        results["gain"] = paired_gain(before, after)
    results["seconds"] = {part: sum(row.get(f"time/{part}", 0) for row in history) for part in ("sft", "rl", "val")}
    results["seconds"]["eval"] = sum(scored[stage]["seconds"] for stage in scored)
    results["details"] = {stage: scored[stage]["summary"] for stage in scored}
    write_json(run_dir / "results.json", results | {"total_steps": args.total_steps})
    if tracker:
        tracker.summary.update({f"results/{stage}": score for stage, score in results["scores"].items()})
    log_samples(args, tracker, "results/samples", args.total_steps, scored[stage]["records"])
    return print_results(run_dir)


def print_results(run_dir: Path) -> dict[str, Any]:
    results = read_json(run_dir / "results.json")
    names = [name for name in next(iter(results["details"].values())) if name.startswith(PRINTED)]
    print(f"\n{results['metric']} on {results['n']} held-out examples, in {run_dir}")
    print(" " * 10 + "".join(f"{name:>13}" for name in names))
    for stage, summary in results["details"].items():
        print(f"{stage:<10}" + "".join(f"{summary[name]:>13.4f}" for name in names))
    if "gain" in results:
        print("gain{mean:>+19.4f}  (95% interval {low:+.4f} to {high:+.4f})".format(**results["gain"]))
    return results


# ------------------------------------------------------------------------------------------------------------- Plumbing


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_args(argv: list[str] | None = None) -> Args:
    """Also reads flags as a W&B agent writes them: --track=True, --sql_rate=None, --tables=['a', 'b']."""
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        for part in word.split("=", 1) if word.startswith("--") else [word]:
            default = vars(Args()).get(words[-1][2:].replace("-", "_")) if words and words[-1][:2] == "--" else None
            if isinstance(default, bool) and part.lower() in ("true", "false"):
                words[-1] = words[-1] if part.lower() == "true" else "--no-" + words[-1][2:]
            elif isinstance(default, list) and part.startswith("["):
                words += [item.strip(" '\"") for item in part[1:-1].split(",") if item]
            else:
                words.append(part)
    return tyro.cli(Args, args=words, description=__doc__)


def choose_hardware(args: Args) -> tuple[torch.device, torch.dtype]:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=args.device or best).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {args.device} is not available here; try {best}") from None
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without its own instructions, bf16 is slower than fp32
        fast = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return device, torch.bfloat16 if args.precision == "bf16" or (args.precision == "auto" and fast) else torch.float32


def load_model(args: Args, catalogue: Catalogue, source: str | None) -> tuple[Any, Any]:
    """A model and its tokenizer, with the ID tokens added. With no source, a new small decoder."""
    torch.manual_seed(args.seed)
    if source:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    else:  # it reads each stretch of words as the one token <text>
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<text>": 0}, unk_token="<text>"))
        tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<text>")
    added = tokenizer.add_tokens(sorted(set(itertools.chain(*catalogue.sids)) - tokenizer.get_vocab().keys()))
    if added and args.eval_only:
        raise ValueError(f"--model {source} lacks {added} of this data's ID tokens, so it was not trained on it")
    if not source:
        config: dict[str, Any] = {"vocab_size": len(tokenizer), "num_hidden_layers": args.layers}
        config |= {"hidden_size": args.width, "intermediate_size": 4 * args.width, "hidden_dropout": args.dropout}
        config |= {"num_attention_heads": args.width // 32, "use_parallel_residual": False, "tie_word_embeddings": True}
        # Prompts are short, so positions turn fast and in every dimension.
        config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}}
        config |= {"initializer_range": 0.7 / math.sqrt(args.width)}
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**config, eos_token_id=None))
    elif len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)  # near-equal rows would be slow to part
    return model.to(choose_hardware(args)[0]).eval(), tokenizer


@torch.no_grad()
def check_model(args: Args, model: Any, trie: Trie, longest: int) -> None:
    """Refuse a model that a packed row would silently get wrong, such as one with recurrent layers or ALiBi."""
    for name in ("max_position_embeddings", "sliding_window"):
        if (limit := getattr(model.config, name, None)) and limit < longest + len(trie.branches):
            raise ValueError(f"--model {args.model} has a {name} of {limit}: lower --max-history")
    a, b = trie.vocabulary[:2].tolist()
    tensor = partial(torch.tensor, device=model.device)
    plain = model(tensor([[a, b, a]])).logits[0, -1, trie.vocabulary]
    rounding = 0.02 * plain.std().item()  # a wrong mask or position moves logits by about their whole spread
    try:
        packed = tensor([[a, b, b, a]]), tensor([[0, 1, 1, 2]]), tensor([[[True, True, False, True]]])
        hidden = forward(Args(device=args.device, precision="fp32"), model, *packed)
        torch.testing.assert_close(id_logits(model, trie, hidden[0, -1]), plain, atol=rounding, rtol=0)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"--model {args.model} cannot run on packed rows, as Llama and Qwen2 models can") from error


def write_file(path: Path, write: Callable[[Path], Any]) -> None:
    """Write a file or folder under another name and swap it in, so that a failed write spoils nothing."""
    new = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    write(new)
    if path.is_dir():
        shutil.rmtree(path)
    os.replace(new, path)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    text = "".join(line + "\n" for line in lines)
    write_file(path, lambda new: new.write_text(text, encoding="utf-8", errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [json.dumps(value, indent=2)])


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def save_model(path: Path, model: Any, tokenizer: Any) -> None:
    write_file(path, lambda new: (model.save_pretrained(new), tokenizer.save_pretrained(new)))


def open_run(args: Args, run_dir: Path) -> dict[str, Any]:
    """Start a run folder, or check that this command may continue the run in it."""
    source = Path(__file__).read_text(encoding="utf-8")
    device, dtype = choose_hardware(args)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    saved = read_json(run_dir / "config.json") if (run_dir / "config.json").exists() else {}
    has_results = any((run_dir / name).exists() for name in ("checkpoint.pt", "scored", "model", "results.json"))
    if (saved or has_results) and saved.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"--run-dir {run_dir} holds files that this release did not write; choose another")
    if has_results:
        free = {"run_dir", "device", "track", "wandb_project", "wandb_entity", "log_samples", "report"}
        free |= {name for name in asdict(args) if name.endswith("_every")}
        before = asdict(Args()) | saved["args"]
        before["total_steps"] = max(before["total_steps"], args.total_steps)  # a run can be extended
        if changed := [f"{flag(k)} {before[k]!r}" for k, v in asdict(args).items() if k not in free and v != before[k]]:
            raise ValueError(f"{run_dir} was started with {', '.join(changed)}; keep that, or use a new --run-dir")
        if (run_dir / "script.py").read_text(encoding="utf-8") != source:
            print(f"warning: the script has changed since {run_dir / 'script.py'} was saved", file=sys.stderr)
    config = {
        "format_version": FORMAT_VERSION,
        "id": saved.get("id", uuid.uuid4().hex),
        "args": asdict(args),
        "versions": {package: version(package) for package in ("torch", "transformers", "numpy", "sqlglot")},
        "hardware": {"device": str(device), "name": name, "threads": torch.get_num_threads(), "dtype": str(dtype)},
    }
    write_json(run_dir / "config.json", config)
    if not has_results:
        write_lines(run_dir / "script.py", source.splitlines())
    print(json.dumps(config))
    return config


def start_tracking(args: Args, run_dir: Path, run_id: str) -> Any:
    import wandb

    run: dict[str, Any] = {"dir": run_dir, "id": run_id, "name": run_dir.name, "config": asdict(args)}
    settings = wandb.Settings(console="off")  # what is printed can quote the data
    tracker = wandb.init(args.wandb_entity, args.wandb_project, **run, resume="allow", settings=settings)
    tracker.define_metric("*", step_metric="step")
    return tracker


def log_samples(args: Args, tracker: Any, name: str, step: int, records: list[dict[str, Any]]) -> None:
    if tracker and args.log_samples:
        import wandb

        columns: list[Any] = ["input", "output", "reference", "scores"]
        rows = [[json.dumps(record[column], ensure_ascii=False) for column in columns] for record in records[:50]]
        tracker.log({"step": step, name: wandb.Table(columns, rows)})


def close_run(args: Args, run_dir: Path, tracker: Any) -> None:
    if tracker:
        tracker.finish()
    if not args.save:
        shutil.rmtree(run_dir / "sft", ignore_errors=True)
        shutil.rmtree(run_dir / "model", ignore_errors=True)


# ------------------------------------------------------------------------------------------------------------- Training


def draw_indices(count: int, step: int, size: int, seed: str) -> list[int]:
    """Which of `count` examples a step gets, counted from 1. Each epoch has its own order."""
    drawn = []
    for epoch, indices in itertools.groupby(range((step - 1) * size, step * size), lambda index: index // count):
        order = np.random.default_rng(random.Random(f"{seed} {epoch}").getrandbits(63)).permutation(count)
        drawn += [int(order[index % count]) for index in indices]
    return drawn


def draw_rows(args: Args, train: list[Row], step: int, size: int, stage: str) -> list[Row]:
    """A step's rows, cropped. An epoch holds each from 1 to --recency times, rising geometrically through the file."""
    copies = np.geomspace(1, args.recency, len(train)).round().astype(int)
    places = draw_indices(int(copies.sum()), step, size, f"{args.seed} {stage}")
    rows, rng = [], random.Random(f"{args.seed} crop {stage} {step}")
    for index in copies.cumsum().searchsorted(places, side="right"):
        row, kept = train[index], 1
        while kept < len(row.history) and rng.random() >= args.crop:
            kept += 1
        rows.append(row._replace(history=row.history[-kept:]))
    return rows


def main(args: Args) -> dict[str, Any]:
    run_dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
    transformers.logging.disable_progress_bar()
    try:  # Set up, with the data first, so that a mistake in it shows before any model loads.
        check_args(args)
        device, _ = choose_hardware(args)
        catalogue, train, val, test = load_data(args)
        functions = load_rewards(args, catalogue) if args.total_steps and not args.eval_only else {}
        policy, tokenizer = load_model(args, catalogue, args.model)
        trie = build_trie(catalogue, tokenizer, device)
        prompts = encode_prompts(args, tokenizer, catalogue, train + val + test)
        check_model(args, policy, trie, max(map(len, prompts)))
        config = open_run(args, run_dir)
        results_file = run_dir / "results.json"
        if results_file.exists() and read_json(results_file)["total_steps"] == args.total_steps:
            return print_results(run_dir)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"{len(catalogue.number)} items, {len(train)} training rows, {len(val)} for validation")
    if longer := sum(len(row.history) > args.max_history for row in train + val + test):
        print(f"{longer} histories are longer than --max-history: the model reads their newest {args.max_history}")
    tracker = start_tracking(args, run_dir, config["id"]) if args.track else None
    if args.eval_only:
        results = report(args, catalogue, train, test, run_dir, [], tracker)
        close_run(args, run_dir, tracker)
        return results

    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=args.sft_weight_decay, fused=True)
    history: list[dict[str, float]] = []

    def log(step: int, metrics: dict[str, float]) -> None:
        history.append({"step": step} | metrics)
        with open(run_dir / "metrics.jsonl", "a") as file:
            print(json.dumps(history[-1]), file=file)
        if tracker:
            tracker.log(history[-1])

    def validate(step: int) -> dict[str, float]:
        start = time.perf_counter()
        summary, records = evaluate(args, policy, tokenizer, catalogue, val)
        log_samples(args, tracker, "val/samples", step, records)
        tqdm.write(f"step {step}: validation NDCG@10 {summary['score']:.4f}, HR@10 {summary['hr@10']:.4f}")
        return {f"val/{name}": value for name, value in summary.items()} | {"time/val": time.perf_counter() - start}

    def save() -> None:
        state = {"history": history, "policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
        if args.save:
            write_file(run_dir / "checkpoint.pt", lambda new: torch.save(state, new))

    if (run_dir / "checkpoint.pt").exists():
        state = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
        history += state["history"]
        policy.load_state_dict(state.pop("policy"))
        optimizer.load_state_dict(state.pop("optimizer"))
    write_lines(run_dir / "metrics.jsonl", map(json.dumps, history))

    if not history:  # Warm start. Its steps are logged counting up to 0, so that RL's are 1, 2, 3 and so on.
        metrics: dict[str, float] = {}
        for step in tqdm(range(1, args.sft_steps + 1), "warm start"):
            start = time.perf_counter()
            rows = draw_rows(args, train, step, args.sft_batch_size, "sft")
            prompts = encode_prompts(args, tokenizer, catalogue, rows)
            targets = torch.tensor([catalogue.number[row.target] for row in rows])
            schedule = min(step / (0.05 * args.sft_steps), 1 - (step - 1) / args.sft_steps)
            optimizer.param_groups[0]["lr"] = args.sft_learning_rate * schedule
            metrics = sft_update(args, policy.train(), optimizer, trie, prompts, targets)
            policy.eval()  # dropout is off everywhere else, or the ratio would be noise
            metrics["time/sft"] = time.perf_counter() - start
            if step < args.sft_steps:
                due = val and args.sft_eval_every and step % args.sft_eval_every == 0
                log(step - args.sft_steps, metrics | (validate(step - args.sft_steps) if due else {}))
        save_model(run_dir / "sft", policy, tokenizer)
        log(0, metrics | (validate(0) if val else {}))
        optimizer.state.clear()
        optimizer.param_groups[0]["weight_decay"] = 0.0
        save()

    reference = load_model(args, catalogue, f"{run_dir}/sft")[0].requires_grad_(False) if args.kl_coef else None
    done = int(history[-1]["step"])
    for step in (bar := tqdm(range(done + 1, args.total_steps + 1), "GRPO", initial=done, total=args.total_steps)):
        # Search.
        start = time.perf_counter()
        rows = draw_rows(args, train, step, args.histories_per_step, "rl")
        prompts = encode_prompts(args, tokenizer, catalogue, rows)
        seed = random.Random(f"{args.seed} rl {step}").getrandbits(63) if args.search == "sample" else None
        candidates, logprobs = rollout(args, policy, trie, prompts, args.group_size, args.temperature, seed)
        sampled = time.perf_counter()

        # Score, and compare each candidate with its group.
        reward, parts = compute_reward(args, functions, rows, candidates)
        advantages = rewards.group_advantages(reward, scale=args.scale_rewards)
        scored = time.perf_counter()

        # Update.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= max(0.0, 1 - (step - 1) / args.decay_steps)
        optimizer.param_groups[0]["lr"] = learning_rate
        groups = Groups(prompts, candidates, logprobs, advantages)
        metrics = grpo_update(args, policy, reference, optimizer, trie, groups)
        updated = time.perf_counter()

        # Log.
        metrics |= {f"reward/{name}": values.mean().item() for name, values in parts.items()}
        metrics |= {
            "charts/reward": reward.mean().item(),
            "charts/hit_rate": find_hits(catalogue, rows, candidates).any(dim=1).float().mean().item(),
            "charts/no_signal": (advantages == 0).all(dim=1).float().mean().item(),
            "charts/distinct": float(np.mean([len(set(group)) for group in candidates.tolist()])),
            "charts/top_probability": logprobs[:, 0].sum(dim=1).exp().mean().item(),
            "charts/learning_rate": learning_rate,
            "time/sampling": sampled - start,
            "time/reward": scored - sampled,
            "time/update": updated - scored,
            "time/rl": updated - start,
        }
        bar.set_postfix(hit_rate=metrics["charts/hit_rate"], refresh=False)
        last = step == args.total_steps
        if val and (last or (args.eval_every and step % args.eval_every == 0)):
            metrics |= validate(step)
        log(step, metrics)
        if last or (args.save_every and step % args.save_every == 0):
            save()

    save_model(run_dir / "model", policy, tokenizer)
    results = report(args, catalogue, train, test, run_dir, history, tracker) if args.report else {}
    close_run(args, run_dir, tracker)
    return results


def cli() -> None:
    main(parse_args())


if __name__ == "__main__":
    cli()
