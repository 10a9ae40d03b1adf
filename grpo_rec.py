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

import copy
import itertools
import json
import math
import os
import random
import runpy
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers
import torch
import transformers
import tyro
import wandb
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import Cache, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from common import batches, files, rec_ranker, rec_sasrec, rec_tasks, results, rewards, run_folder
from common.model_fit import position_limit, some_logits
from common.rec_ranker import Ranker
from common.rec_tasks import Catalogue, Data, Row
from common.rec_trie import Trie, action_mask, build_trie

PRINTED = ("score", "hr@10", "item_hr@10", "item_ndcg@10")  # the columns of the closing table
DIVERGED = "error: training diverged; start a new run with a lower --learning-rate or --sft-learning-rate"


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
    """the model reads this many of a history's newest items; with no test/ or valid/, it also decides the split"""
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
    """an empty folder for the run, by default a new one in runs/; a run's own folder resumes it, with its flags"""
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
    """rows to validate on, at most (0: no validation, and the last weights are kept)"""
    eval_every: int = 20
    """RL steps between validations (0: only at the end)"""
    sft_eval_every: int = 50
    """the same in the warm start"""
    keep: Literal["best", "last"] = "last"
    """which weights become model/: the last, or the best on validation, where RL's start is a candidate too"""
    save_every: int = 100
    """RL steps between checkpoints; in the warm start, ten times as many (0: only at the end of a stage)"""

    reward_type: Literal["rule", "ranking_only", "ranking", "semantic", "sasrec", "ranker"] = "ranking"
    """a hit; a penalty for each miss by its rank; both; similarity to the target; a SASRec's or a ranker's logit"""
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
    ranker: str | None = None
    """a file from tools/fit_ranker.py, for its reward and --ranker-share; it is also scored as a baseline"""
    ranker_share: float = 0.0
    """in both stages, the share of rows that the ranker invents, so that they cannot be memorised"""

    sft_steps: int = 200
    """supervised steps before RL"""
    sft_batch_size: int = 128
    """rows in a supervised step"""
    sft_learning_rate: float = 3e-3
    """the warm start's peak learning rate, which then falls to 0; a pretrained --model needs about a tenth"""
    sft_weight_decay: float = 0.1
    """of AdamW, in the warm start alone"""
    rl_share: float = 0.3
    """keep this share of the training rows, the file's last, from the warm start, and give RL only those (0: all)"""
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
    """the ratio is clipped this far from 1, which acts from the second of --update-epochs"""
    scale_rewards: rewards.Scale = "group"
    """which standard deviation divides the advantages"""
    kl_coef: float = 0.1
    """weight of the KL term against the model that RL started from"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 2048
    """tokens in one pass, in search too; it bounds memory, and does not change the gradient"""


def check_args(args: Args) -> None:
    positive = """max_history recency layers width sft_batch_size histories_per_step temperature decay_steps
        update_epochs max_grad_norm micro_batch_tokens"""
    unsigned = """crop dropout eval_size val_size eval_every sft_eval_every save_every sft_steps sft_learning_rate
        sft_weight_decay ranker_share rl_share total_steps learning_rate warmup_steps clip_coef kl_coef"""
    for name in positive.split() + unsigned.split():
        value, least = getattr(args, name), "above 0" if name in positive.split() else "0 or more"
        if value is not None and (not 0 <= value < np.inf or (value == 0 and least == "above 0")):
            raise ValueError(f"--{name.replace('_', '-')} must be {least}, not {value}")
    if args.group_size < 2:
        raise ValueError("--group-size must be at least 2, since a candidate is compared with the others of its group")
    if args.width % 32 or max(args.dropout, args.crop, args.rl_share) >= 1:
        raise ValueError("--width must be a multiple of 32, and --dropout, --crop and --rl-share below 1")
    if args.ranker_share > 1 or ((args.ranker_share or args.reward_type == "ranker") and not args.ranker):
        raise ValueError("--ranker-share, at most 1, and --reward-type ranker need --ranker, from tools/fit_ranker.py")
    if not all(1 <= k <= args.eval_beams for k in [10, *args.ks]):
        raise ValueError("--ks must lie between 1 and --eval-beams, which must be at least 10")
    if args.eval_only and not args.model:
        raise ValueError("--eval-only needs a trained --model")
    run_folder.check_flags(asdict(args))
    choose_hardware(args)


# ------------------------------------------------------------------------------------------------------ Data and prompt


def load_data(args: Args) -> Data:
    """The catalogue, and the training, validation and reported rows."""

    def draw(rows: list[Row], size: int) -> list[Row]:
        return rows if size >= len(rows) else random.Random(args.data_seed).sample(rows, size)

    path = Path(args.data or rec_tasks.SAMPLE).resolve()
    data = rec_tasks.load_splits(path, args.category, args.eval_data, args.val_data, args.max_history, args.data_seed)
    return data._replace(val=draw(data.val, args.val_size), test=draw(data.test, args.eval_size or len(data.test)))


def make_prompt(args: Args, catalogue: Catalogue, row: Row) -> str:
    history = "".join(catalogue.id_text[item] for item in row.history[-args.max_history :])
    return f"A user chose these items:{history} The next item:"


def encode_prompts(args: Args, tokenizer: Tokenizer, catalogue: Catalogue, rows: list[Row]) -> list[list[int]]:
    return tokenizer([make_prompt(args, catalogue, row) for row in rows]).input_ids


# --------------------------------------------------------------------------------------------------------------- Reward


# From a rollout's rows, and their candidates as [groups, size] in rank order, to a flat list.
Reward = Callable[[list[Row], Tensor], Sequence[float | None]]


def rule_reward(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> list[float]:
    return catalogue.find_hits(rows, candidates).float().flatten().tolist()


def ranking_reward(catalogue: Catalogue, rows: list[Row], candidates: Tensor) -> list[float]:
    """In a group that holds the target, a miss costs more the higher it ranks. In any other, nothing."""
    hits = catalogue.find_hits(rows, candidates)
    weights = 1 / torch.log2(torch.arange(candidates.shape[1]) + 2)
    return (-weights / weights.sum() * ~hits * hits.any(dim=1, keepdim=True)).flatten().tolist()


def compute_reward(
    args: Args, functions: dict[str, Reward], rows: list[Row], candidates: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the raw rewards, [groups, size], and each of them. None gets its group's lowest value."""
    parts = {}
    for name, function in functions.items():
        given = function(rows, candidates)
        filled = [0.0 if value is None else value for value in given] if isinstance(given, list) else given
        values = rewards.mix({name: filled}, candidates.numel()).view(candidates.shape)  # type: ignore[dict-item]
        unknown = torch.tensor([value is None for value in given]).view(candidates.shape)
        lowest = values.masked_fill(unknown, torch.inf).amin(dim=1, keepdim=True).nan_to_num(posinf=0.0)
        parts[name] = torch.where(unknown, lowest, values)
    flat = {name: values.flatten().tolist() for name, values in parts.items()}
    return rewards.mix(flat, candidates.numel(), args.reward_weights or None).view(candidates.shape), parts


def load_rewards(args: Args, catalogue: Catalogue, ranker: Ranker | None = None) -> dict[str, Reward]:
    names = {"ranking": ["rule", "ranking"], "ranking_only": ["ranking"]}.get(args.reward_type, [args.reward_type])
    names += ["file"] * bool(args.reward_file) + ["model"] * bool(args.reward_model)
    if len(args.reward_weights) not in (0, len(names)) or not all(map(math.isfinite, args.reward_weights)):
        raise ValueError(f"--reward-weights needs one number for each of: {', '.join(names)}")
    for flag, name in ("sasrec", "sasrec"), ("embeddings", "semantic"):
        if getattr(args, flag) and name not in names:
            print(f"warning: --{flag} is not used, as --reward-type is not {name}", file=sys.stderr)
    loaders = {"semantic": load_semantic, "sasrec": load_sasrec, "file": load_reward_file, "model": load_reward_model}
    plain: dict = {"rule": partial(rule_reward, catalogue), "ranking": partial(ranking_reward, catalogue)}
    plain["ranker"] = ranker and ranker.reward
    return {name: plain.get(name) or loaders[name](args, catalogue) for name in names}


def load_reward_file(args: Args, catalogue: Catalogue) -> Reward:
    try:
        function = runpy.run_path(str(args.reward_file))["reward"]
    except Exception as error:
        raise ValueError(f"--reward-file {args.reward_file} gives no function called reward: {error!r}") from error

    def reward(rows: list[Row], candidates: Tensor) -> Sequence[float | None]:
        records = []
        for row, item in catalogue.pair_up(rows, candidates):
            ours = {"prompts": make_prompt(args, catalogue, row), "completions": catalogue.id_text[item]}
            ours |= {"item_sid": catalogue.id_text[row.target], "item_id": row.target}
            ours |= {"candidate_id": item, "candidate_title": catalogue.title[item]}
            records.append(row.columns | ours | {"history_item_id": row.history})
        columns = {name: [record.get(name, "") for record in records] for name in set().union(*records)}
        return function(columns.pop("prompts"), columns.pop("completions"), **columns)

    return reward


def embed(name: str, texts: list[str], device: torch.device) -> Tensor:
    """An encoder's mean state over each text's first 128 tokens, as a unit vector."""
    options = {"truncation": True, "max_length": 128, "split_special_tokens": True}
    encoder = transformers.pipeline("feature-extraction", name, device=device, dtype="float32", tokenize_kwargs=options)
    means = [torch.tensor(encoder(text)).mean(dim=1) for text in tqdm(texts, "embedding", delay=5)]
    return torch.nn.functional.normalize(torch.cat(means))


def load_semantic(args: Args, catalogue: Catalogue) -> Reward:
    vectors = rec_tasks.read_embeddings(Path(args.embeddings)) if args.embeddings else {}
    if catalogue.text and not args.embeddings:
        table = embed(args.embedding_model, list(catalogue.text.values()), choose_hardware(args)[0])
        vectors = dict(zip(catalogue.text, table, strict=True))
    if vectors.keys().isdisjoint(catalogue.number):
        raise ValueError("the semantic reward needs titles in index/NAME.item.json, or --embeddings by item number")

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        cosines = []
        for row, item in catalogue.pair_up(rows, candidates):
            cosines.append(float(vectors[item] @ vectors[row.target]) if {item, row.target} <= vectors.keys() else None)
        return cosines

    return reward


def load_sasrec(args: Args, catalogue: Catalogue) -> Reward:
    if not args.sasrec or not Path(args.sasrec, "items.json").is_file():
        raise ValueError("--reward-type sasrec needs --sasrec, a folder that tools/train_sasrec.py made")
    return rec_sasrec.load_reward(args.sasrec, catalogue, choose_hardware(args)[0])


def load_reward_model(args: Args, catalogue: Catalogue) -> Reward:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, loading = load(args.reward_model, dtype=torch.float32, use_kernels=False, output_loading_info=True)
    if loading["missing_keys"] or model.config.num_labels > 2:
        raise ValueError(f"--reward-model {args.reward_model} is not a trained classifier with one or two labels")
    options = {"truncation_side": "left", "padding_side": "right", "split_special_tokens": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.reward_model, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id, limit = tokenizer.pad_token_id, min(512, tokenizer.model_max_length)
    model.to(choose_hardware(args)[0]).eval().requires_grad_(False)
    shown = catalogue.title if args.reward_model_reads == "titles" else catalogue.id_text
    if not any(shown.values()):
        raise ValueError("--reward-model needs titles in index/NAME.item.json, or --reward-model-reads ids")

    def reward(rows: list[Row], candidates: Tensor) -> list[float | None]:
        pairs, scores = catalogue.pair_up(rows, candidates), []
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


def split_by_tokens(prompts: list[list[int]], budget: int, extra: int) -> list[list[int]]:
    """Batches of indices of like length that fit `budget`, with `extra` tokens after each prompt."""
    parts: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if not parts or (len(parts[-1]) + 1) * (len(prompts[index]) + extra) > budget:
            parts.append([])
        parts[-1].append(index)
    return parts


def pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their positions, and which are real: each [prompts, longest]."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids.clamp(min=0), ((ids >= 0).cumsum(dim=1) - 1).clamp(min=0), ids >= 0


def forward(
    args: Args, model: PreTrainedModel, ids: Tensor, positions: Tensor, visible: Tensor, cache: Cache | None = None
) -> Tensor:
    """Hidden states. Each new token sees itself, and of the slots up to it those `visible`: [rows, new, slots]."""
    new, slots = ids.shape[1], visible.shape[2]
    behind = torch.arange(slots - new, slots, device=ids.device)[:, None] - torch.arange(slots, device=ids.device)
    mask = torch.where((visible & (behind > 0)) | (behind == 0), 0.0, -torch.inf)[:, None]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=choose_hardware(args)[1] == torch.bfloat16):
        return model.base_model(**inputs, cache=cache, use_cache=cache is not None).last_hidden_state


def branch_logprobs(logits: Tensor, branches: Tensor) -> Tensor:
    """Log-probabilities over the children of each node, [rows, candidates, branches]."""
    allowed = logits.expand(*branches.shape[:2], -1).gather(2, branches.clamp(min=0))
    return allowed.masked_fill(branches < 0, -torch.inf).log_softmax(dim=2)


def keep_best(size: int, totals: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Beam search: of all ways to extend a row's candidates, the `size` likeliest, as (which candidate, its branch)."""
    extended = (totals[..., None] + logprobs).flatten(1)  # [rows, candidates * branches]
    best = extended.topk(min(size, int(extended.isfinite().sum(dim=1).min()))).indices
    return best // logprobs.shape[2], best % logprobs.shape[2]


def draw_each(size: int, totals: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Sampling: each of `size` candidates takes a random branch. At the first level they all grow from the root."""
    cdf = logprobs.exp().cumsum(dim=2).expand(-1, size, -1)
    branch = (cdf < (1 - torch.rand(len(cdf), size, 1).to(cdf.device)) * cdf[..., -1:]).sum(dim=2)
    return torch.arange(totals.shape[1], device=cdf.device).expand(len(cdf), size), branch


@torch.no_grad()
def search(
    args: Args, model: PreTrainedModel, trie: Trie, prompts: list[list[int]], temperature: float, choose: Callable
) -> tuple[Tensor, Tensor]:
    """Walk down the trie a level at a time. `choose` is `keep_best` or `draw_each`, with its size.

    A row's candidates are slots after its prompt in one cache, so the history is neither run nor copied again.
    """
    ids, positions, real = pad_left(prompts, model.device)
    cache, rows = transformers.DynamicCache(), torch.arange(len(ids), device=model.device)[:, None]
    seen = real[:, None]  # [rows, candidates, slots]: each candidate's prompt and earlier tokens
    hidden = forward(args, model, ids, positions, seen, cache)[:, -1:]
    nodes = torch.zeros_like(rows)  # [rows, candidates]: at first there is one, at the root
    so_far = torch.zeros(len(ids), 1, 0, device=model.device)  # [rows, candidates, levels]: their log-probabilities
    for level, table in enumerate(trie.branches):  # [nodes, branches]: each child's place in the vocabulary, or -1
        logprobs = branch_logprobs(some_logits(model, hidden, trie.vocabulary) / temperature, table[nodes])
        if logprobs.isnan().any():
            sys.exit(DIVERGED)
        parents, branch = choose(so_far.sum(dim=2), logprobs)
        so_far = torch.cat([so_far[rows, parents], logprobs[rows, parents, branch][..., None]], dim=2)
        tokens = trie.vocabulary[table[nodes[rows, parents], branch]]
        nodes = trie.first[level][nodes[rows, parents]] + branch  # siblings are numbered in a row
        if level + 1 < len(trie.branches):
            itself = torch.eye(nodes.shape[1], dtype=torch.bool, device=model.device).expand(len(ids), -1, -1)
            seen = torch.cat([seen[rows, parents], itself], dim=2)
            hidden = forward(args, model, tokens, (positions[:, -1:] + level + 1).expand_as(tokens), seen, cache)
    order = so_far.sum(dim=2).argsort(dim=1, descending=True, stable=True)
    return nodes[rows, order].cpu(), so_far[rows, order].cpu()


def rollout(
    args: Args, model: PreTrainedModel, trie: Trie, prompts: list[list[int]], size: int, temperature: float, how: str
) -> tuple[Tensor, Tensor]:
    """Candidates by "beam" or "sample" in rank order, [prompts, size], and their log-probabilities at each level."""
    choose = partial(keep_best if how == "beam" else draw_each, size)
    parts, found = split_by_tokens(prompts, args.micro_batch_tokens, size), []
    for indices in tqdm(parts, "ranking", delay=30, leave=False):
        found.append(search(args, model, trie, [prompts[index] for index in indices], temperature, choose))
    order = torch.tensor(list(itertools.chain(*parts))).argsort()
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
    kl = log_ratio.exp() - log_ratio - 1  # Schulman's k3; on beams it is a penalty, and no estimate
    loss = ((torch.max(unclipped, clipped) + args.kl_coef * kl) * mask).sum() / total_tokens
    return loss, {"kl": kl, "clip_fraction": (clipped > unclipped).float()}


def action_logprobs(
    args: Args, model: PreTrainedModel, trie: Trie, prompts: list[list[int]], candidates: Tensor, temperature: float
) -> Tensor:
    """[prompts * size, depth], from one packed row for each prompt: [history | candidate 1 | candidate 2 | ...]."""
    ids, positions, real = pad_left(prompts, model.device)
    candidates, length = candidates.to(model.device), ids.shape[1]
    fed = trie.tokens[candidates, :-1]  # [prompts, size, depth - 1], as an ID's last token predicts nothing
    owners, levels = torch.ones_like(fed[0]).nonzero().T  # each later slot's candidate and level: (0, 0), (0, 1)...
    owners = torch.cat([owners.new_full([length], -1), owners])  # -1 is the history, which every candidate sees
    real = torch.cat([real, real.new_ones(len(real), len(levels))], dim=1)
    visible = real[:, None] & ((owners == -1) | (owners == owners[:, None]))  # [prompts, slots, slots]
    positions = torch.cat([positions, positions[:, -1:] + 1 + levels], dim=1)
    hidden = forward(args, model, torch.cat([ids, fed.flatten(1)], dim=1), positions, visible)
    logits = some_logits(model, hidden[:, length - 1 :], trie.vocabulary) / temperature

    # The history's last slot predicts every candidate's first token, and a candidate's own slots predict the rest.
    by_level = [logits[:, :1], *logits[:, 1:].unflatten(1, fed.shape[1:]).unbind(dim=2)]
    picked, paths = [], trie.paths[candidates]
    for level, table in enumerate(trie.branches):
        logprobs = branch_logprobs(by_level[level], table[paths[..., level]])
        branch = paths[..., level + 1] - trie.first[level][paths[..., level]]
        picked.append(logprobs.gather(2, branch[..., None]))
    return torch.cat(picked, dim=2).flatten(0, 1)


def optimizer_step(args: Args, optimizer: Optimizer, learning_rate: float) -> float:
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    norm = torch.nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm).item()
    if not np.isfinite(norm):
        sys.exit(DIVERGED)
    optimizer.step()
    optimizer.zero_grad()
    return norm


# ----------------------------------------------------------------------------------------------------------- Evaluation


def evaluate(args: Args, model: PreTrainedModel, tokenizer: Tokenizer, data: Data, rows: list[Row]) -> dict:
    """HR and NDCG of the items that beam search ranks first, and a record of each row."""
    prompts = encode_prompts(args, tokenizer, data.catalogue, rows)
    trie = build_trie(data.catalogue, tokenizer, model.device)
    candidates, _ = rollout(args, model, trie, prompts, args.eval_beams, 1.0, "beam")
    best = candidates[:, : max([10, *args.ks])].tolist()
    rankings = ([item for number in numbers for item in data.catalogue.items[number]] for numbers in best)
    return rec_tasks.measure(data.catalogue, rows, rankings, args.ks)


def report(args: Args, run: "Run", data: Data, ranker: Ranker | None) -> dict:
    def score(stage: str) -> dict:
        if stage not in baselines:
            return evaluate(args, *load_model(args, data.catalogue, run.model_of(stage)), data, data.test)
        return rec_tasks.measure(data.catalogue, data.test, baselines[stage](data.test, max([10, *args.ks])), args.ks)

    markov = partial(rec_tasks.rank_by_counts, data.catalogue)  # with no rows to count, it falls back on popularity
    baselines: dict[str, Callable] = {"popularity": partial(markov, []), "markov": partial(markov, data.train)}
    baselines |= {"ranker": ranker.rank} if ranker else {}
    scored = run.score_stages(score, list(baselines))
    results.print_change(scored, lambda record: f"{record['output'][:10]}, where the target is {record['reference']!r}")
    return run.write_results(scored, metric="ndcg@10")


# ----------------------------------------------------------------------------------------------------------- Plumbing


def parse_args(argv: list[str] | None = None) -> Args:
    """Also reads flags as a W&B agent writes them: --track=True, --decay_steps=None, and lists as [1, 2]."""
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
    # A run's own flags stand in for those that are left out, except that --no-report holds for one command.
    run_dir = tyro.cli(Args, args=words, description=__doc__).run_dir
    saved = run_folder.read_config(run_dir).get("args", {}) if run_dir else {}
    known = {name: saved[name] for name in vars(Args()) if name in saved and name != "report"}
    return tyro.cli(Args, args=words, default=Args(**known))


def choose_hardware(args: Args) -> tuple[torch.device, torch.dtype]:
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        device = torch.empty(0, device=args.device or best).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {args.device} is not available here; try {best}") from None
    cpu = torch.cpu.get_capabilities()
    # Despite its name this stays fp32, as only AMX rounds. It picks oneDNN, up to twice as fast on AMD's CPUs.
    if cpu.get("avx512_f") and not cpu.get("amx_bf16"):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    fast |= device.type == "cpu" and cpu.get("avx512_bf16", False)  # without such instructions, bf16 is the slower
    return device, torch.bfloat16 if args.precision == "bf16" or (args.precision == "auto" and fast) else torch.float32


def load_model(args: Args, catalogue: Catalogue, source: str | None) -> tuple[PreTrainedModel, Tokenizer]:
    """A model and its tokenizer, with the ID tokens added. With no source, a new small decoder."""
    torch.manual_seed(args.seed)
    if source:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model: PreTrainedModel = load(source, dtype=torch.float32, use_kernels=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    else:  # it reads each stretch of words as the one token <text>
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<text>": 0}, unk_token="<text>"))
        tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<text>")
    added = tokenizer.add_tokens(sorted(set(itertools.chain(*catalogue.sids)) - tokenizer.get_vocab().keys()))
    if added and args.eval_only:
        raise ValueError(f"--model {source} lacks {added} of this data's ID tokens, so it was not trained on it")
    if not source:
        config: dict = {"vocab_size": len(tokenizer), "num_hidden_layers": args.layers}
        config |= {"hidden_size": args.width, "intermediate_size": 4 * args.width, "hidden_dropout": args.dropout}
        config |= {"num_attention_heads": args.width // 32, "use_parallel_residual": False, "tie_word_embeddings": True}
        # Prompts are short, so positions turn fast and in every dimension.
        config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}}
        config |= {"initializer_range": 0.7 / math.sqrt(args.width)}
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**config, eos_token_id=None))
    elif added:  # spare rows, such as Qwen2.5's, are all alike, so they go first; near-equal rows are slow to part
        model.resize_token_embeddings(len(tokenizer) - added, mean_resizing=False)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model.to(choose_hardware(args)[0]).eval(), tokenizer


@torch.no_grad()
def check_model(args: Args, model: PreTrainedModel, tokenizer: Tokenizer, data: Data) -> None:
    """Refuse a model that a packed row would silently get wrong, such as one with recurrent layers or ALiBi."""
    trie = build_trie(data.catalogue, tokenizer, model.device)
    row = max(data.train + data.val + data.test, key=lambda row: make_prompt(args, data.catalogue, row).count("<"))
    longest = len(encode_prompts(args, tokenizer, data.catalogue, [row])[0])  # each ID token has one "<"
    window = getattr(model.config.get_text_config(), "sliding_window", None) or math.inf
    for limit, reason in position_limit(model.config), (window, "its sliding window ends there"):
        if limit < longest + len(trie.branches):
            raise ValueError(f"--model {args.model} allows {limit} tokens, as {reason}: lower --max-history")
    a, b = trie.vocabulary[:2].tolist()
    tensor = partial(torch.tensor, device=model.device)
    plain = model(tensor([[a, b, a]])).logits[0, -1, trie.vocabulary]
    rounding = 0.02 * plain.std().item()  # a wrong mask or position moves logits by about their whole spread
    try:
        packed = tensor([[a, b, b, a]]), tensor([[0, 1, 1, 2]]), tensor([[[True, True, False, True]]])
        hidden = forward(replace(args, precision="fp32"), model, *packed)
        torch.testing.assert_close(some_logits(model, hidden[0, -1], trie.vocabulary), plain, atol=rounding, rtol=0)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"--model {args.model} cannot run on packed rows, as Llama and Qwen2 models can") from error


def save_model(model: PreTrainedModel, tokenizer: Tokenizer, path: Path) -> None:
    files.write(path, lambda new: (model.save_pretrained(new), tokenizer.save_pretrained(new)))


class Run:
    """The run's checkpoint, log and W&B, as docs/runs.md describes them. It holds no part of the method."""

    def __init__(self, args: Args, cleanup: ExitStack) -> None:
        self.args, self.cleanup, self.stopping = args, cleanup, False
        self.dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
        self.config = run_folder.claim(self.dir, asdict(args), cleanup)

    def load(self, inputs: dict[str, str], references: list) -> None:
        """Read the last checkpoint, if the run may go on from it. `inputs` has fingerprints of the data and models."""
        run_folder.check_inputs(self.dir, self.config, inputs, references)
        self.finished = run_folder.is_finished(self.dir, self.args.total_steps)
        self.saved: dict = {"history": []}
        if not self.finished and run_folder.has_checkpoint(self.dir):
            self.saved = torch.load(self.dir / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
        self.history: list[dict] = self.saved["history"]
        self.step: int = self.history[-1]["step"] if self.history else -1  # the warm start ends at 0
        if not self.finished:
            needs_model = self.kept_step() != self.step and "best" not in self.saved  # a format 1 checkpoint's key
            run_folder.check_resumable(self.dir, self.step, needs_model, self.args.total_steps, self.args.decay_steps)

    def start(self) -> None:
        args, (device, dtype) = self.args, choose_hardware(self.args)
        self.config["hardware"] = {"device": str(device), "threads": torch.get_num_threads(), "dtype": str(dtype)}
        run_folder.rewind(self.dir, self.config, Path(__file__), self.history, self.saved.get("episode_bytes", 0))
        if not args.save:
            self.cleanup.callback(run_folder.remove_models, self.dir)
        with suppress(ValueError):  # only the main thread gets signals
            self.cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self.on_ctrl_c))
        self.tracker = None
        if args.track:
            about: dict = {"dir": self.dir, "id": self.config["id"], "name": self.dir.name, "config": asdict(args)}
            quiet = wandb.Settings(console="off")  # what is printed can quote the data
            self.tracker = wandb.init(args.wandb_entity, args.wandb_project, **about, resume="allow", settings=quiet)
            self.cleanup.enter_context(self.tracker).define_metric("*", step_metric="step")

    def on_ctrl_c(self, *_: object) -> None:
        if self.stopping:
            raise KeyboardInterrupt
        self.stopping = True
        os.write(2, b"\nstopping after this step; Ctrl-C again gives it up\n")

    def log(self, step: int, metrics: dict[str, float], episodes: Sequence[dict] = ()) -> None:
        self.step = step
        self.history.append({"step": step} | metrics)
        files.append_jsonl(self.dir / "episodes.jsonl", [{"step": step} | episode for episode in episodes])
        files.append_jsonl(self.dir / "metrics.jsonl", self.history[-1:])
        if self.tracker and len(self.history) > self.config.get("logged", 0):
            self.tracker.log(self.history[-1])

    def log_samples(self, name: str, step: int, records: list[dict]) -> None:
        if self.tracker and self.args.log_samples:
            columns: list = ["input", "output", "reference", "scores"]
            rows = [[json.dumps(record[column], ensure_ascii=False) for column in columns] for record in records[:50]]
            self.tracker.log({"step": step, name: wandb.Table(columns, rows)})

    def kept_step(self) -> int:
        """The step whose weights are model/. Of steps that tie on validation, the later wins."""
        scores = [(row["val/score"], row["step"]) for row in self.history if "val/score" in row and row["step"] >= 0]
        return max(scores)[1] if self.args.keep == "best" and scores else self.step

    def is_due(self, step: int, every: int, sft_every: int = 0) -> bool:
        """At the end of each stage, and after so many steps of RL, or of the warm start."""
        count, every = (step, every) if step > 0 else (len(self.history) + 1, sft_every)
        may_be_kept = self.stopping and step > 0 and self.args.keep == "best"  # the run may never go on
        return step in (0, self.args.total_steps) or may_be_kept or (every > 0 and count % every == 0)

    def validate(self, step: int, metrics: dict[str, float], evaluate: Callable[[], dict]) -> None:
        start, scored = time.perf_counter(), evaluate()
        metrics |= {f"val/{name}": value for name, value in scored["summary"].items()}
        metrics["time/val"] = time.perf_counter() - start
        self.log_samples("val/samples", step, scored["records"])
        tqdm.write(f"step {step}: validation score {metrics['val/score']:.4f}")

    def must_save(self) -> bool:
        is_best = self.args.keep == "best" and self.step > 0 and self.kept_step() == self.step
        return is_best or self.stopping or self.is_due(self.step, self.args.save_every, 10 * self.args.save_every)

    def save(self, save_model: Callable[[Path], None], **state: dict) -> None:
        """Write the checkpoint, and model/ if this step is the one to keep. After a Ctrl-C, that ends the run."""
        whole = {"history": self.history, "episode_bytes": (self.dir / "episodes.jsonl").stat().st_size} | state
        if self.args.save:
            files.write(self.dir / "checkpoint.pt", partial(torch.save, whole))
        if self.kept_step() == self.step:
            save_model(self.dir / "model")
        if self.stopping:
            raise KeyboardInterrupt

    def model_of(self, stage: str) -> str:
        return {"sft": f"{self.dir}/sft", "rl": f"{self.dir}/model"}.get(stage, str(self.args.model))

    def score_stages(self, score: Callable[[str], dict], baselines: Sequence[str] = ()) -> dict[str, dict]:
        self.stopping = True  # there is no step left to save, so Ctrl-C now acts at once
        return results.score_stages(self.dir, None if self.args.eval_only else self.kept_step(), score, baselines)

    def write_results(self, scored: dict[str, dict], **about: object) -> dict:
        about |= {"total_steps": self.args.total_steps, "kept_step": None if self.args.eval_only else self.kept_step()}
        self.log_samples("results/samples", self.step, results.write(self.dir, scored, self.history, about))
        if self.tracker:
            self.tracker.summary.update({f"results/{stage}": scored[stage]["summary"]["score"] for stage in scored})
        return results.print_table(self.dir, PRINTED)


# ----------------------------------------------------------------------------------------------------------- Training


def draw_rows(args: Args, train: list[Row], step: int, size: int, stage: str, ranker: Ranker | None) -> list[Row]:
    """A step's rows, cropped. An epoch holds each from 1 to --recency times, rising geometrically through the file."""
    copies = np.geomspace(1, args.recency, len(train)).round().astype(int)
    places = batches.draw(range(copies.sum()), step, size, f"{args.seed} {stage}")
    rows, rng = [], random.Random(f"{args.seed} crop {stage} {step}")
    for index in copies.cumsum().searchsorted(places, side="right"):
        row, kept = train[index], 1
        while kept < len(row.history) and rng.random() >= args.crop:
            kept += 1
        rows.append(row._replace(history=row.history[-kept:]))
    invented = round(args.ranker_share * size)
    return ranker.invent(rows[:invented]) + rows[invented:] if ranker else rows


def train_grpo(args: Args, run: Run, data: Data, functions: dict[str, Reward], ranker: Ranker | None) -> None:
    older, newest = rec_tasks.share_out(data.train, args.rl_share)  # RL learns nothing from rows that are memorised
    catalogue, (policy, tokenizer) = data.catalogue, load_model(args, data.catalogue, args.model)
    trie, save_policy = build_trie(catalogue, tokenizer, policy.device), partial(save_model, policy, tokenizer)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=args.sft_weight_decay, fused=True)
    if run.history:
        policy.load_state_dict(run.saved.pop("policy"))
        optimizer.load_state_dict(copy.deepcopy(run.saved.pop("optimizer")))

    def finish_step(step: int, metrics: dict[str, float], episodes: Sequence[dict] = ()) -> None:
        if data.val and run.is_due(step, args.eval_every, args.sft_eval_every):
            run.validate(step, metrics, lambda: evaluate(args, policy, tokenizer, data, data.val))
        run.log(step, metrics, episodes)
        if run.must_save():
            run.save(save_policy, policy=policy.state_dict(), optimizer=optimizer.state_dict())

    # The warm start. Its steps are logged counting up to 0.
    metrics: dict[str, float] = {}
    for number in tqdm(range(len(run.history) + 1, args.sft_steps + 1), "warm start"):
        start = time.perf_counter()
        torch.manual_seed(args.seed * 1_000_003 - number)
        rows = draw_rows(args, older, number, args.sft_batch_size, "sft", ranker)
        prompts = encode_prompts(args, tokenizer, catalogue, rows)
        targets = torch.tensor([[catalogue.number[row.target]] for row in rows])
        weights = torch.ones(targets.shape)
        if ranker and args.ranker_share:
            targets, weights = ranker.teach(rows, round(args.ranker_share * len(rows)))
        metrics = {"losses/sft": 0.0}
        for part in split_by_tokens(prompts, args.micro_batch_tokens, targets.shape[1] * (len(trie.branches) - 1)):
            logprobs = action_logprobs(args, policy.train(), trie, [prompts[n] for n in part], targets[part], 1.0)
            loss = -logprobs.sum(dim=1) @ weights[part].flatten().to(policy.device) / len(rows)
            loss.backward()
            metrics["losses/sft"] += loss.item()
        policy.eval()  # dropout is off everywhere else, or the ratio would be noise
        schedule = min(number / (0.05 * args.sft_steps), 1 - (number - 1) / args.sft_steps)
        metrics["losses/grad_norm"] = optimizer_step(args, optimizer, args.sft_learning_rate * schedule)
        metrics["time/sft"] = time.perf_counter() - start
        if number < args.sft_steps:
            finish_step(number - args.sft_steps, metrics)
    if run.step < 0:
        save_policy(run.dir / "sft")
        optimizer.state.clear()
        optimizer.param_groups[0]["weight_decay"] = 0.0
        finish_step(0, metrics)
    elif run.kept_step() == run.step:  # in case the run was killed between its checkpoint and model/
        save_policy(run.dir / "model")

    reference = load_model(args, catalogue, f"{run.dir}/sft")[0].requires_grad_(False) if args.kl_coef else None
    for step in (bar := tqdm(range(run.step + 1, args.total_steps + 1), "GRPO")):
        # Search for a group of candidates for each history.
        start = time.perf_counter()
        torch.manual_seed(args.seed * 1_000_003 + step)
        rows = draw_rows(args, newest, step, args.histories_per_step, "rl", ranker)
        prompts = encode_prompts(args, tokenizer, catalogue, rows)
        candidates, searched = rollout(args, policy, trie, prompts, args.group_size, args.temperature, args.search)
        sampled = time.perf_counter()

        # Score, and compare each candidate with its group.
        reward, parts = compute_reward(args, functions, rows, candidates)
        advantages = rewards.group_advantages(reward, scale=args.scale_rewards)  # [groups, size]
        scored = time.perf_counter()

        # Update. With no KL term, a group with no advantage has no gradient either.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= 1 - (step - 1) / args.decay_steps
        masks, searched = action_mask(trie, candidates), searched.to(policy.device)  # [groups, size, depth]
        kept = [group for group in range(len(rows)) if advantages[group].any() or args.kl_coef]
        extra = candidates.shape[1] * (len(trie.branches) - 1)
        micro_batches = split_by_tokens([prompts[group] for group in kept], args.micro_batch_tokens, extra)
        old, ref = [], []  # log-probabilities for each micro-batch
        stats = dict.fromkeys(["loss", "kl", "clip_fraction", "sampler_gap", "grad_norm"], 0.0)  # summed over epochs
        for epoch in range(args.update_epochs):
            for n, indices in enumerate(micro_batches):
                groups = [kept[index] for index in indices]
                inputs = trie, [prompts[group] for group in groups], candidates[groups], args.temperature
                logprobs = action_logprobs(args, policy, *inputs)  # [candidates, depth]
                if epoch == 0:  # the weights are still those that searched, so the old policy needs no pass of its own
                    old.append(logprobs.detach())
                    ref.append(action_logprobs(args, reference, *inputs) if reference else old[n])
                mask, advantage = masks[groups].flatten(0, 1), advantages[groups].view(-1, 1).to(policy.device)
                loss, per_token = grpo_loss(args, logprobs, old[n], ref[n], mask, advantage, int(masks.sum()))
                loss.backward()
                stats["loss"] += loss.item()
                per_token["sampler_gap"] = (old[n] - searched[groups].flatten(0, 1)).abs()
                for name, values in per_token.items():
                    stats[name] += ((values * mask).sum() / masks[kept].sum()).item()
            stats["grad_norm"] += optimizer_step(args, optimizer, learning_rate)

        # Log.
        metrics = {
            "charts/reward": reward.mean().item(),
            "charts/hit_rate": catalogue.find_hits(rows, candidates).any(dim=1).float().mean().item(),
            "charts/no_signal": (advantages == 0).all(dim=1).float().mean().item(),
            "charts/distinct": float(np.mean([len(set(group)) for group in candidates.tolist()])),
            "charts/top_probability": searched[:, 0].sum(dim=1).exp().mean().item(),
            "charts/learning_rate": learning_rate,
            "time/sampling": sampled - start,
            "time/reward": scored - sampled,
            "time/update": time.perf_counter() - scored,
            "time/rl": time.perf_counter() - start,
        }
        metrics |= {f"losses/{name}": total / args.update_epochs for name, total in stats.items()}
        metrics |= {f"reward/{name}": values.mean().item() for name, values in parts.items()}
        bar.set_postfix(hit_rate=metrics["charts/hit_rate"], refresh=False)
        pairs = catalogue.pair_up(rows, candidates)
        episodes = [{"input": row.history, "reference": row.target, "output": item} for row, item in pairs]
        finish_step(step, metrics, results.with_rewards(episodes, reward, advantages))
        missed = "no group holds its target: raise --group-size or --sft-steps, or take another --reward-type"
        alike = "the reward does not tell a group's candidates apart: check it, or raise --temperature"
        results.warn_of_no_signal(run.history, alike if metrics["charts/hit_rate"] else missed)


def main(args: Args) -> dict:
    transformers.logging.disable_progress_bar()
    go_on = ""  # what to tell the user if the run stops, once it has begun
    try:
        with ExitStack() as cleanup:
            check_args(args)
            data = load_data(args)  # first, so that a mistake in it shows before any model loads
            ranker = rec_ranker.load(args.ranker, data.catalogue, data.train) if args.ranker else None
            functions = load_rewards(args, data.catalogue, ranker) if args.total_steps and not args.eval_only else {}
            run = Run(args, cleanup)
            print(f"{len(data.catalogue.number)} items and {len(data.train)} training rows, in {run.dir}")
            if longer := sum(len(row.history) > args.max_history for row in data.train + data.val + data.test):
                print(f"{longer} histories are over --max-history: the model reads their newest {args.max_history}")
            check_model(args, *load_model(args, data.catalogue, args.model), data)
            inputs = {"data": rec_tasks.fingerprint(data), "model": files.digest_model(args.model)}
            run.load(inputs, references=[row.target for row in data.test])
            if run.finished:
                return results.print_table(run.dir, PRINTED)

            go_on = run_folder.how_to_go_on(run.dir, args.save, args.report)
            run.start()
            if not args.eval_only:
                rec_tasks.write_catalogue(run.dir / "catalogue.json", data.catalogue)
                train_grpo(args, run, data, functions, ranker)
            return report(args, run, data, ranker) if args.report else {}
    except KeyboardInterrupt:
        sys.exit(f"stopped{go_on}")
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError, wandb.Error) as error:
        if go_on and isinstance(error, ValueError):  # a fault in the code, which needs its traceback
            raise
        sys.exit(f"error: {' '.join(str(error).split())}{go_on}")


def cli() -> None:
    main(parse_args())


if __name__ == "__main__":
    cli()
