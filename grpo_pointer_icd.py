"""GRPO for in-context demonstrations: a small pointer network learns which examples help a frozen model.

    python grpo_pointer_icd.py                        # the bundled sample, on a laptop
    python grpo_pointer_icd.py --data path/to/top

1. A question's pool is its nearest training examples. The pointer picks some of them, one after another.
2. A group of such candidates comes from beam search, sampling and random picks.
3. The frozen model reads each candidate's first 1, 2, 3 and 4 demonstrations. The reward is its answer's accuracy, or
   for long answers such as parses, the log-probability that it gives the right one.
4. Warm start, on one stored set of groups: imitate the best candidate, then all, weighted by their rewards (RCE).
5. GRPO: score new groups, normalise the rewards within each, and update on the clipped ratio with an adaptive KL term.

Sources: Lever-Plus (github.com/yunsoft2019/Lever-Plus) for the method, GRPO (arXiv:2402.03300), VQA (arXiv:1505.00468),
EPR (arXiv:2112.08633) for the log-probability.
Departures: GRPO scores fresh candidates, unless --candidates names a file; the KL is exact, not estimated; the pointer
is a small GRU that starts at the nearest neighbours, and may learn to trust linear guesses at the answer; the learning
rates are higher; a stage that makes the pointer worse on validation is undone.
"""

import copy
import itertools
import json
import math
import os
import random
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import safetensors.torch
import torch
import transformers
import tyro
import wandb
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from common import files, icd_candidates, icd_index, icd_tasks, results, rewards, run_folder, tables
from common.icd_candidates import Candidate, Group
from common.icd_frozen import Frozen, as_text
from common.icd_index import Index
from common.icd_tasks import Data, Example

PRINTED = ("score", "shots_")  # the columns of the closing table
Baseline = Literal["zero_shot", "random", "nearest", "reversed"]
SOURCES = ["beam", "sample", "random"]  # of candidates
DIVERGED = "error: training diverged; start a new run with a lower --learning-rate, or its sft or rce form"


@dataclass
class Args:
    data: str | None = None
    """a JSONL file or a table, or a folder with train and optionally val and test files; by default the sample"""
    eval_data: str | None = None
    """the reported split; by default the folder's test file, else a tenth of --data"""
    val_data: str | None = None
    """the validation split; by default the folder's val file, else up to a tenth of --data"""
    metric: Literal["auto", "vqa", "exact"] = "auto"
    """auto takes VQA accuracy when every question has four or more answers, and exact match when none has"""
    candidates: str | None = None
    """train on this file of candidates, such as a run's candidates.json, with the rewards that it has stored"""
    cache_dir: str = "runs/cache"
    """keeps embeddings and the frozen model's answers; parallel runs may share it"""

    model: str | None = None
    """a saved pointer network; by default a new one"""
    width: int = 128
    """of a new pointer"""
    sharpness: float = 1.0
    """a new pointer's weight on similarity; near 0 it explores its whole pool, and soon leaves unhelpful neighbours"""
    structure: bool = True
    """a new pointer also sees the phrases and the answers' parts that a pick would add to earlier ones, or repeat"""
    frozen_model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """the causal or vision-language model that answers; with None and --candidates, nothing is evaluated"""
    instruction: str = ""
    """opens the frozen model's prompt"""
    max_new_tokens: int = 64
    """of an answer, which also ends at a line break"""
    max_prompt_tokens: int = 2048
    """a longer prompt is not run: it scores 0 in evaluation, and its candidate is not trained on"""
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """embeds questions and answers; a CLIP model works"""
    image_encoder: str = "facebook/dinov2-small"
    """embeds images, if there are any; a CLIP model works"""
    run_dir: str | None = None
    """an empty folder for the run, by default a new one in runs/; a run's own folder resumes it, with its flags"""
    seed: int = 1
    """seeds the new weights, the order of questions and the sampling"""
    data_seed: int = 0
    """seeds the splits, their samples and the random baseline"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """of the frozen model (the pointer is always fp32); auto takes bf16 where the hardware has it"""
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
    """questions to draw from the reported split (0: all)"""
    baselines: list[Baseline] = field(default_factory=lambda: ["zero_shot", "random", "nearest", "reversed"])
    """to score beside the pointer; reversed is the nearest neighbours, with the nearest next to the question"""
    val_size: int = 100
    """questions to validate on (0: no validation, and the last weights are kept)"""
    eval_every: int = 20
    """RL steps between validations (0: only at the end of a stage)"""
    keep: Literal["best", "last"] = "best"
    """which weights become model/: the last, or the best on validation, where RL's start is a candidate too"""
    save_every: int = 10
    """RL steps between checkpoints; in the warm start, ten times as many (0: only at the end of a stage)"""

    pool_size: int = 64
    """nearest training examples to pick from"""
    shots: int = 4
    """demonstrations to pick"""
    group: list[int] = field(default_factory=lambda: [1, 2, 1])
    """candidates in a group from beam search, from sampling, and at random"""
    source_weights: list[float] = field(default_factory=lambda: [1.0, 0.7, 0.4, 0.5])
    """of the advantages of beam, sampled, random and any other candidates; 0 leaves a source out"""
    temperature: float = 1.0
    """of sampling, and of the policy in GRPO"""
    reward_type: Literal["auto", "accuracy", "logprob"] = "auto"
    """auto takes the right answer's log-probability where answers average over 3 words, and otherwise the accuracy"""
    hard_weight: float = 1.0
    """of the accuracy reward's part that is 1 when the accuracy is above 0"""
    soft_weight: float = 1.0
    """of the accuracy itself"""
    shot_weights: list[float] = field(default_factory=lambda: [0.2, 0.3, 0.2, 0.3])
    """of the reward after 1, 2, 3... demonstrations; with fewer --shots the first ones are scaled to the same sum"""
    last_shot_only: bool | None = None
    """reward and score only the prompt with all --shots, which is faster; by default True where answers are long"""

    sft_size: int = 64
    """questions whose groups are scored for the warm start (0: all)"""
    sft_steps: int = 30
    """supervised steps on each group's best candidate"""
    sft_batch_size: int = 16
    """groups in a supervised or RCE step"""
    sft_learning_rate: float = 1e-3
    """of AdamW, in the supervised steps"""
    rce_epochs: int = 5
    """passes of reward-weighted cross-entropy, while tau falls from 2 to 0.5"""
    rce_learning_rate: float = 1e-3
    """of AdamW, in RCE"""
    total_steps: int = 20
    """GRPO steps, each one rollout and its updates"""
    questions_per_step: int = 8
    """groups in a rollout"""
    learning_rate: float = 1e-4
    """of AdamW, in GRPO"""
    warmup_steps: int = 3
    """RL steps over which the learning rate rises"""
    decay_steps: int | None = None
    """RL steps over which the learning rate falls to 0; by default it stays constant"""
    update_epochs: int = 2
    """updates on each rollout"""
    clip_coef: float = 0.2
    """the ratio is clipped this far from 1"""
    scale_rewards: Literal["group", "none"] = "group"
    """advantages are a z-score clipped at 5, or only centred and clipped at 2"""
    kl_coef: float = 0.1
    """the first weight of the KL term against the pointer after RCE"""
    kl_band: list[float] = field(default_factory=lambda: [1.0, 3.0])
    """that weight falls by 1.5 when a pick's KL is below this band, and rises above it; so wide, it only brakes"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    rollout_tokens: int = 1024
    """prompt tokens in one pass of the frozen model"""


def check_args(args: Args) -> None:
    positive = """width sharpness max_new_tokens max_prompt_tokens pool_size shots temperature sft_batch_size
        questions_per_step decay_steps update_epochs max_grad_norm rollout_tokens"""
    unsigned = """eval_size val_size eval_every save_every hard_weight soft_weight sft_size sft_steps sft_learning_rate
        rce_epochs rce_learning_rate total_steps learning_rate warmup_steps clip_coef kl_coef"""
    for name in positive.split() + unsigned.split():
        value, least = getattr(args, name), "above 0" if name in positive.split() else "0 or more"
        if value is not None and (not 0 <= value < np.inf or (value == 0 and least == "above 0")):
            raise ValueError(f"--{name.replace('_', '-')} must be {least}, not {value}")
    for name, length in ("group", 3), ("source_weights", 4), ("kl_band", 2), ("shot_weights", len(args.shot_weights)):
        if len(getattr(args, name)) != length or not all(0 <= value < np.inf for value in getattr(args, name)):
            raise ValueError(f"--{name.replace('_', '-')} needs {length} numbers, each 0 or more")
    if not args.candidates and sum(n for n, weight in zip(args.group, args.source_weights, strict=False) if weight) < 2:
        raise ValueError("--group must give at least 2 candidates from sources whose --source-weights are above 0")
    if args.shots > min(args.pool_size, len(args.shot_weights)) or not any(args.shot_weights[: args.shots]):
        raise ValueError("--shots needs as many --shot-weights, not all 0, and a --pool-size at least as large")
    if not args.candidates and (args.hard_weight + args.soft_weight) * sum(args.shot_weights) < 0.1:
        raise ValueError("a group needs a reward of 0.1, so raise --hard-weight, --soft-weight or --shot-weights")
    if not args.frozen_model and (args.eval_only or not args.candidates):
        raise ValueError("--frozen-model None can only train, and needs --candidates")
    if args.eval_only and not args.model:
        raise ValueError("--eval-only needs a saved pointer as --model")
    run_folder.check_flags(asdict(args))
    choose_hardware(args)


# ------------------------------------------------------------------------------------------------------ Data and prompt


def load_data(args: Args) -> Data:
    given = Path(args.data or icd_tasks.SAMPLE), args.eval_data, args.val_data
    return icd_tasks.load_splits(*given, args.val_size, args.eval_size, args.metric, args.data_seed)


def follow_data(args: Args, data: Data) -> Args:
    """Settle the flags that were left to the length of the answers."""
    long = icd_tasks.has_long_answers(data.train)
    if args.reward_type == "auto":
        args = replace(args, reward_type="logprob" if long else "accuracy")
    return replace(args, last_shot_only=long) if args.last_shot_only is None else args


def build_index(args: Args, data: Data) -> Index:
    return icd_index.build(data, args.text_encoder, args.image_encoder, choose_hardware(args)[0], args.cache_dir)


def first_allowed(index: Index, question: int, order: Iterable[int], count: int) -> list[int]:
    """The first `count` demonstrations that do not give the question away. Where they run out, -1 stands for none."""
    allowed = (n for n in order if not icd_tasks.gives_away(index.examples[question], index.examples[n]))
    return list(itertools.islice(itertools.chain(allowed, itertools.repeat(-1)), count))


def find_pool(args: Args, index: Index, question: int) -> list[int]:
    order = (index.queries[: index.bank] @ index.queries[question]).argsort(descending=True, stable=True)
    return first_allowed(index, question, order.tolist(), args.pool_size)


def make_prompt(
    args: Args, reader: PreTrainedTokenizerBase | ProcessorMixin, demonstrations: list[Example], question: Example
) -> str:
    """`reader` is the frozen model's tokenizer or processor. A vision-language model gets a chat, and others text."""
    plain = partial(as_text, reader)
    opening = f"{args.instruction}\n\n" if args.instruction else ""
    if not isinstance(reader, ProcessorMixin):
        shown = "".join(f"Question: {plain(row.question)}\nAnswer: {plain(row.answer)}\n\n" for row in demonstrations)
        return f"{opening}{shown}Question: {plain(question.question)}\nAnswer:"
    messages: list = []
    for row in *demonstrations, question:
        content = [{"type": "image"}] * bool(row.image) + [{"type": "text", "text": opening + plain(row.question)}]
        messages += [{"role": "user", "content": content}]
        messages += [{"role": "assistant", "content": [{"type": "text", "text": plain(row.answer)}]}]
    return reader.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)


# --------------------------------------------------------------------------------------------------------------- Reward


def compute_reward(args: Args, scores: list[float]) -> tuple[float, list[float]]:
    """From the accuracy or log-probability after 1, 2, 3... demonstrations: the raw reward, and its value at each."""
    if args.reward_type != "logprob":
        scores = [args.hard_weight * (soft > 0) + args.soft_weight * soft for soft in scores]
    weights = None if args.last_shot_only else args.shot_weights[: len(scores)]
    return float(np.average(scores, weights=weights)) * sum(args.shot_weights), scores


def make_prompts(args: Args, index: Index, question: int, picked: list[int]) -> list[list[Example]]:
    """The question after the first 1, 2, 3... of its demonstrations."""
    counts = range(1, len(picked) + 1) if picked and not args.last_shot_only else [len(picked)]
    return [[index.examples[n] for n in [*picked[:count], question] if n >= 0] for count in counts]


def ask(frozen: Frozen, index: Index, prompts: list[list[list[Example]]], logprob: bool = False) -> list[list[dict]]:
    """For each list of prompts: the outputs and their accuracies, or the right answer's log-probabilities."""
    flat = list(itertools.chain(*prompts))
    replies: list[dict] = []
    if logprob:
        replies = [{"score": value or 0.0, "too_long": value is None} for value in frozen.logprobs(flat)]
    else:
        for rows, text in zip(flat, frozen.answer(flat), strict=True):
            accuracy = icd_tasks.accuracy(index.metric, text, rows[-1].answers)
            replies.append({"score": accuracy, "too_long": text is None, "output": text})
    remaining = iter(replies)
    return [list(itertools.islice(remaining, len(each))) for each in prompts]


# -------------------------------------------------------------------------------------------------------------- Rollout


def overlaps(wanted: Tensor, has: Tensor, picks: Tensor) -> Tensor:
    """[Q, C, S + 1, P, 4]: the wanted and the unwanted entries that each place would add to the picks, and repeat.

    `wanted` is [Q, V] and `has` is [Q, P, V], over a vocabulary of V. Counts are in units of the pool's mean size.
    """
    picked = has[torch.arange(len(has), device=has.device)[:, None, None], picks]  # [Q, C, S, V]
    covered = nn.functional.pad(picked.cumsum(dim=2), (0, 0, 1, 0)).clamp(max=1)  # before each step
    wanted = wanted[:, None, None]
    kinds = [want * cover for want in (wanted, 1 - wanted) for cover in (1 - covered, covered)]
    size = has.sum(dim=(1, 2), keepdim=True) / has.any(dim=2, keepdim=True).sum(dim=1, keepdim=True).clamp(min=1)
    return torch.einsum("kqcsv,qpv->qcspk", torch.stack(kinds), has / size.clamp(min=1))


class Pointer(nn.Module):
    """A GRU reads the question, a summary of its pool and the picks so far. Its state points at the next pick."""

    # Cosines lie close together, and each has one weight. These let that weight move the logits as fast as a layer.
    SIMILARITY_SCALE, AGREEMENT_SCALE = 10, 500

    def __init__(self, config: dict, sharpness: float = 1.0) -> None:
        super().__init__()
        self.config, width = config, config["width"]
        self.query = nn.Linear(config["query_size"], width)
        self.key = nn.Linear(config["query_size"], width)
        self.answer = nn.Linear(config["answer_size"], width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, 2 * width)
        self.sharpness = nn.Parameter(torch.tensor(float(sharpness)))
        self.trust = nn.Parameter(torch.tensor(0.0))
        self.coverage = nn.Parameter(torch.zeros(8)) if config.get("structure") else None
        nn.init.zeros_(self.output.weight)  # so a new pointer follows the similarity alone
        nn.init.zeros_(self.output.bias)

    def forward(self, index: Index, questions: list[int], pools: Tensor, picks: Tensor, shots: int) -> Tensor:
        """Logits [Q, C, S + 1, P] before each pick and after the last, from `pools` [Q, P] and `picks` [Q, C, S].

        There are Q questions, each with P places in its pool and C candidates of S picks so far.
        """
        real, unit = pools >= 0, math.sqrt(index.answers.shape[1])  # times `unit`, an embedding's entries are near 1
        members, places = pools.clamp(min=0).unique(return_inverse=True)  # each demonstration is projected once
        query = index.queries[questions]
        keys = self.key(index.queries[members] * unit)[places] * real[..., None]  # [Q, P, width], like `answers`
        answers = self.answer(index.answers[members] * unit)[places] * real[..., None]

        # A prior over the pool, [Q, P]: how near each question is, and how near its answer is to the guess.
        cosines = (query @ index.queries[members].T).gather(1, places).masked_fill(~real, -1.0)
        agreement = (index.guesses[questions] @ index.answers[members].T).gather(1, places) * real
        similarity = cosines * self.SIMILARITY_SCALE * self.sharpness
        prior = similarity + agreement * self.AGREEMENT_SCALE * self.trust

        # The GRU starts from the question and its neighbours' answers, and then reads each pick.
        attention = similarity.masked_fill(~real, -1e9).softmax(dim=1)
        start = (self.query(query * unit) + (attention[..., None] * answers).sum(dim=1))[:, None, None]
        picked = (keys + answers)[torch.arange(len(pools), device=pools.device)[:, None, None], picks]
        inputs = torch.cat([start.expand(-1, picks.shape[1], 1, -1), picked], dim=2)  # [Q, C, S + 1, width]
        states = self.gru(inputs.flatten(0, 1))[0].view(inputs.shape) + start
        logits = torch.einsum("qcsw,qpw->qcsp", self.output(states), torch.cat([keys, answers], dim=2))
        logits = logits / keys.shape[2] + prior[:, None, None]

        if self.coverage is not None:
            parts = overlaps(index.likely_parts[questions], index.parts[pools] * real[..., None], picks)
            phrases = overlaps(index.phrases[questions], index.phrases[pools] * real[..., None], picks)
            logits = logits + torch.cat([parts, phrases], dim=4) @ self.coverage * self.AGREEMENT_SCALE

        allowed = real | ((~real).cumsum(dim=1) <= shots - real.sum(dim=1, keepdim=True))  # "none" fills a short pool
        # [Q, C, S + 1, P]: which places were picked before each step.
        taken = nn.functional.pad(nn.functional.one_hot(picks, pools.shape[1]).cumsum(dim=2), (0, 0, 1, 0)) > 0
        return logits.masked_fill(taken | ~allowed[:, None, None], -1e9)


@torch.no_grad()
def rollout(
    args: Args, pointer: Pointer, index: Index, questions: list[int], pools: Tensor, source: str, size: int
) -> Tensor:
    """Positions in the pools, [questions, size, shots], by "beam", "sample" or "random"."""
    rows = torch.arange(len(pools), device=pools.device)[:, None]
    picks = pools.new_zeros(len(pools), 1 if source == "beam" else size, 0)
    totals = torch.zeros(len(pools), 1, device=pools.device)
    for _ in range(args.shots):
        logprobs = (pointer(index, questions, pools, picks, args.shots)[:, :, -1] / args.temperature).log_softmax(dim=2)
        if logprobs.isnan().any():
            sys.exit(DIVERGED)
        if source == "beam":
            scores = (totals[..., None] + logprobs).flatten(1)
            totals, best = scores.topk(min(size, scores.shape[1]))
            best = torch.where(totals > -1e6, best, best[:, :1])  # a small pool has fewer lists than beams
            picks, chosen = picks[rows, best // pools.shape[1]], best % pools.shape[1]
        else:
            chances = logprobs.exp() if source == "sample" else (logprobs > -1e6).float()
            chosen = chances.flatten(0, 1).cpu().multinomial(1).view(-1, size).to(pools.device)
        picks = torch.cat([picks, chosen[..., None]], dim=2)
    return picks


def collect(args: Args, pointer: Pointer, frozen: Frozen, index: Index, questions: list[int]) -> list[Group]:
    """A scored group for each question."""
    groups = [Group(question, find_pool(args, index, question), []) for question in questions]
    pools = torch.tensor([group.pool for group in groups], device=index.queries.device)
    picked: list[tuple[Group, str, list[int]]] = []
    for source, size in zip(SOURCES, args.group, strict=True):
        if size and source_weight(args, source):
            found = rollout(args, pointer, index, questions, pools, source, size).tolist()
            picked += [(group, source, picks) for group, each in zip(groups, found, strict=True) for picks in each]
    picked.sort(key=lambda each: each[0].question)  # so that a question's prompts share a packed row
    prompts = [make_prompts(args, index, group.question, [group.pool[n] for n in picks]) for group, _, picks in picked]
    answered = ask(frozen, index, prompts, args.reward_type == "logprob")
    for (group, source, picks), answers in zip(picked, answered, strict=True):
        reward, by_shots = compute_reward(args, [answer["score"] for answer in answers])
        reward, last = rewards.mix({"compute_reward": [reward]}, 1).item(), answers[-1]  # it refuses NaN, and rounds
        accuracy = last["score"] if "output" in last else None
        group.candidates.append(Candidate(picks, source, reward, last["too_long"], accuracy, by_shots))
    return groups


def source_weight(args: Args, source: str) -> float:
    return args.source_weights[SOURCES.index(source) if source in SOURCES else -1]


def drop_unusable(args: Args, groups: list[Group]) -> tuple[list[Group], int]:
    """Without the candidates that failed or whose source has no weight, and how many those were."""
    kept, left_out = [], 0
    for group in groups:
        usable = [each for each in group.candidates if not each.failed and source_weight(args, each.source)]
        kept += [group._replace(candidates=usable)] if usable else []
        left_out += len(group.candidates) - len(usable)
    return kept, left_out


# ----------------------------------------------------------------------------------------------------------------- Loss


def grpo_loss(
    args: Args,
    logprobs: Tensor,  # [candidates, picks], like the next three
    old_logprobs: Tensor,
    kl: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [candidates, 1]
    kl_coef: float,
    total_picks: int,  # the whole rollout's, before any group was dropped
) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    loss = ((torch.max(unclipped, clipped) + kl_coef * kl) * mask).sum() / total_picks
    return loss, {"kl": kl, "clip_fraction": (clipped > unclipped).float()}


def choose_kl_coef(args: Args, last: dict[str, float]) -> float:
    """The KL's weight, adapted from the metrics of the step before. It stays within a factor of 1,000 of its first."""
    kl_coef, (low, high) = last.get("charts/kl_coef", args.kl_coef), args.kl_band
    if "losses/kl" in last:
        kl_coef *= 1.5 if last["losses/kl"] > high else 1 / 1.5 if last["losses/kl"] < low else 1.0
    return min(max(kl_coef, args.kl_coef / 1000), args.kl_coef * 1000)


def compute_advantages(args: Args, group: Group) -> list[float]:
    clip = 5.0 if args.scale_rewards == "group" else 2.0
    normalised = rewards.group_advantages(torch.tensor([group.rewards]), scale=args.scale_rewards, clip=clip)
    return (normalised[0] * torch.tensor([source_weight(args, each.source) for each in group.candidates])).tolist()


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def action_logprobs(
    args: Args, pointer: Pointer, index: Index, groups: list[Group], temperature: float
) -> tuple[Tensor, Tensor]:
    """Of each pick, [candidates, picks], and of the whole pool at each. A small group repeats its first candidate."""
    lists = [[candidate.picks for candidate in group.candidates] for group in groups]
    size, longest = max(map(len, lists)), max(len(group.pool) for group in groups)
    tensor = partial(torch.tensor, device=index.queries.device)
    picks = tensor([each + each[:1] * (size - len(each)) for each in lists])
    pools = tensor([group.pool + [-1] * (longest - len(group.pool)) for group in groups])
    logits = pointer(index, [group.question for group in groups], pools, picks[..., :-1], args.shots)
    pool_logprobs = (logits / temperature).log_softmax(dim=3).flatten(0, 1)
    return pool_logprobs.gather(2, picks.flatten(0, 1)[..., None])[..., 0], pool_logprobs


def sft_loss(args: Args, pointer: Pointer, index: Index, groups: list[Group], tau: float | None) -> Tensor:
    """Cross-entropy on each group's best candidate, or with a `tau` (RCE) on all, weighted by their raw rewards."""
    raw = [torch.tensor(group.rewards) for group in groups]
    shares = [(each / tau).softmax(dim=0) if tau else torch.eye(len(each))[each.argmax()] for each in raw]
    logprobs, _ = action_logprobs(args, pointer, index, groups, 1.0)
    weights = pad([each.tolist() for each in shares], logprobs.device).flatten()
    return -(logprobs.mean(dim=1) * weights).sum() / len(groups)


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


def select(args: Args, index: Index, question: int, how: Pointer | str, rng: random.Random) -> list[int]:
    """A question's demonstrations: a pointer's greedy picks, or a baseline's."""
    if how == "random":
        order = rng.sample(range(index.bank), min(index.bank, args.pool_size))
        return first_allowed(index, question, order, args.shots)
    pool = find_pool(args, index, question)
    if isinstance(how, str):
        return {"zero_shot": [], "nearest": pool[: args.shots], "reversed": pool[: args.shots][::-1]}[how]
    picks = rollout(args, how, index, [question], torch.tensor([pool], device=index.queries.device), "beam", 1)
    return [pool[at] for at in picks[0, 0]]


def evaluate(args: Args, how: Pointer | str, frozen: Frozen, index: Index, questions: range) -> dict:
    """A summary, and a record of each question."""
    rng, records = random.Random(args.data_seed), []
    lists = [select(args, index, question, how, rng) for question in questions]
    answered = ask(frozen, index, [make_prompts(args, index, *each) for each in zip(questions, lists, strict=True)])
    for question, picked, answers in zip(questions, lists, answered, strict=True):
        row, shown = index.examples[question], [index.examples[number] for number in picked if number >= 0]
        counts = range(0 if args.last_shot_only else args.shots)
        scores = {f"shots_{k + 1}": answers[min(k, len(answers) - 1)]["score"] for k in counts}
        scores = {"score": answers[-1]["score"], **scores, "too_long": float(answers[-1]["too_long"])}
        record: dict = {"id": row.id, "input": row.question, "image": row.image and str(row.image)}
        record["demonstrations"] = [{"id": each.id, "question": each.question, "answer": each.answer} for each in shown]
        record |= {"output": [each["output"] for each in answers], "reference": row.answers, "scores": scores}
        records.append(record)
    return results.summarise(records)


def report(args: Args, run: "Run", frozen: Frozen, index: Index, data: Data) -> dict:
    def score(stage: str) -> dict:
        how = stage if stage in args.baselines else load_pointer(args, index, run.model_of(stage))
        return evaluate(args, how, frozen, index, range(index.bank + len(data.val), len(index.examples)))

    scored = run.score_stages(score, args.baselines)
    results.print_change(scored, lambda record: f"{record['output'][-1]!r}, after {record['demonstrations']}")
    return run.write_results(scored, metric=f"{index.metric}_accuracy", shots=args.shots)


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


def load_frozen(args: Args, name: str) -> Frozen:
    limits = args.max_prompt_tokens, args.max_new_tokens, args.rollout_tokens
    return Frozen(name, partial(make_prompt, args), *choose_hardware(args), args.cache_dir, *limits)


def load_pointer(args: Args, index: Index, folder: str | None) -> Pointer:
    """A saved pointer, in the shape that its own config gives, or with no folder a new one."""
    reads: dict = {"query_size": index.queries.shape[1], "answer_size": index.answers.shape[1]}
    reads |= {"text_encoder": args.text_encoder}
    reads |= {"image_encoder": args.image_encoder if reads["query_size"] > reads["answer_size"] else None}
    shape = {"width": args.width, "structure": args.structure}
    config = tables.read_object(Path(folder, "config.json")) if folder else reads | shape
    wrong = [f"{key} {config.get(key)!r}, not {value!r}" for key, value in reads.items() if config.get(key) != value]
    if wrong:
        raise ValueError(f"--model {folder} is no pointer for these embeddings: it has {'; '.join(wrong)}")
    torch.manual_seed(args.seed)
    try:
        pointer = Pointer(config, args.sharpness)
        if folder:
            pointer.load_state_dict(safetensors.torch.load_file(Path(folder, "model.safetensors")), strict=True)
    except (KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"--model {folder} does not fit its config.json: {error}") from None
    return pointer.to(index.queries.device)


def save_pointer(pointer: Pointer, path: Path) -> None:
    def write(new: Path) -> None:
        files.write_json(new / "config.json", pointer.config)
        weights = {name: weight.cpu().clone() for name, weight in pointer.state_dict().items()}
        safetensors.torch.save_file(weights, new / "model.safetensors")

    files.write(path, write)


def fingerprint(args: Args, data: Data) -> dict[str, str]:
    inputs = {"data": icd_tasks.fingerprint(data), "model": files.digest_model(args.model)}
    inputs["candidates file"] = files.digest([Path(args.candidates)] if args.candidates else [])
    models = {"text encoder": args.text_encoder, "frozen model": args.frozen_model}
    models["image encoder"] = args.image_encoder if any(row.image for row in data.train) else None
    return inputs | {role: files.digest_model(name) for role, name in models.items() if name}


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


def draw_batch(items: Sequence, step: int, size: int, seed: str) -> list:
    """The items of a step, counted from 1. Each pass has its own order, and no step spans two passes."""
    number, place = divmod(step - 1, math.ceil(len(items) / size))
    return random.Random(f"{seed} {number}").sample(items, len(items))[place * size : (place + 1) * size]


def read_groups(args: Args, data: Data, file: Path) -> list[Group]:
    stored = icd_candidates.read(file, data, args.shots, args.hard_weight, args.soft_weight)
    groups, left_out = drop_unusable(args, stored)
    print(f"{file}: {len(groups)} groups; {left_out} failed, barred or unwanted candidates left out")
    return groups


def train_grpo(args: Args, run: Run, frozen: Frozen | None, index: Index, data: Data, stored: list[Group]) -> None:
    policy, old_policy = load_pointer(args, index, args.model), load_pointer(args, index, args.model)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.0, fused=True)
    if run.history:
        policy.load_state_dict(run.saved["policy"])
        old_policy.load_state_dict(run.saved["old"])
        optimizer.load_state_dict(copy.deepcopy(run.saved["optimizer"]))

    def validate(pointer: Pointer) -> dict:
        assert frozen
        return evaluate(args, pointer, frozen, index, range(index.bank, index.bank + len(data.val)))

    def finish_step(step: int, metrics: dict[str, float], episodes: Sequence[dict] = ()) -> None:
        if frozen and data.val and run.is_due(step, args.eval_every):
            run.validate(step, metrics, partial(validate, policy))
        run.log(step, metrics, episodes)
        if run.must_save():
            weights = {"policy": policy.state_dict(), "old": old_policy.state_dict()}
            run.save(partial(save_pointer, policy), **weights, optimizer=optimizer.state_dict())

    if run.step < 0:  # The warm start, on one set of groups. Its steps are logged counting up to 0.
        start, groups = time.perf_counter(), stored
        if frozen and not stored and (args.sft_steps or args.rce_epochs):
            if not run.history:
                questions = draw_batch(range(index.bank), 1, args.sft_size or index.bank, f"{args.seed} candidates")
                found = collect(args, policy, frozen, index, questions)
                icd_candidates.write(run.dir / "candidates.json", data.train, found)
            groups = read_groups(args, data, run.dir / "candidates.json")
        useful = [group for group in groups if group.has_signal]
        sft_steps = args.sft_steps if useful else 0
        taus = np.linspace(2, 0.5, args.rce_epochs * math.ceil(len(useful) / args.sft_batch_size)).tolist()
        print(f"{len(groups) - len(useful)} of {len(groups)} groups dropped: their rewards are equal, or all near 0")
        print(f"{sft_steps} supervised steps, then {len(taus)} of RCE, then {args.total_steps} of GRPO")
        # Each step's number within its stage, and its tau, which is None in the supervised stage.
        plan: list[tuple[int, float | None]] = [*enumerate([None] * sft_steps, 1), *enumerate(taus, 1)]
        metrics: dict[str, float] = {}
        for number, tau in tqdm(plan[len(run.history) :], "warm start"):
            stage, rate = ("rce", args.rce_learning_rate) if tau else ("sft", args.sft_learning_rate)
            batch = draw_batch(useful, number, args.sft_batch_size, f"{args.seed} {stage}")
            loss = sft_loss(args, policy, index, batch, tau)
            loss.backward()
            metrics = {f"losses/{stage}": loss.item(), "losses/grad_norm": optimizer_step(args, optimizer, rate)}
            metrics["time/sft"] = time.perf_counter() - start
            if frozen and data.val and number == (len(taus) if tau else sft_steps):  # old_policy began this stage
                before, after = (validate(each)["summary"]["score"] for each in (old_policy, policy))
                tqdm.write(
                    f"{stage}: {before:.4f} to {after:.4f} on validation{', so it is undone' * (after < before)}"
                )
                if after < before:
                    policy.load_state_dict(old_policy.state_dict())
                old_policy.load_state_dict(policy.state_dict())
            start = time.perf_counter()
            if len(run.history) + 1 < len(plan):
                finish_step(len(run.history) + 1 - len(plan), metrics)
        save_pointer(policy, run.dir / "sft")
        optimizer.state.clear()
        finish_step(0, metrics)
    elif run.kept_step() == run.step:  # in case the run was killed between its checkpoint and model/
        save_pointer(policy, run.dir / "model")

    reference = load_pointer(args, index, f"{run.dir}/sft").requires_grad_(False)
    for step in (bar := tqdm(range(run.step + 1, args.total_steps + 1), "GRPO")):
        # Sample and score, or take stored groups. The old policy is the one at the start of a pass over them.
        start, left_out = time.perf_counter(), 0
        torch.manual_seed(args.seed * 1_000_003 + step)
        if not stored or (step - 1) % math.ceil(len(stored) / args.questions_per_step) == 0:
            old_policy.load_state_dict(policy.state_dict())
        if stored or not frozen:
            groups = draw_batch(stored, step, args.questions_per_step, f"{args.seed} rl")
        else:
            questions = draw_batch(range(index.bank), step, args.questions_per_step, f"{args.seed} rl")
            groups, left_out = drop_unusable(args, collect(args, policy, frozen, index, questions))
        scored = time.perf_counter()

        # Update on the groups that have signal.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= 1 - (step - 1) / args.decay_steps
        kl_coef = choose_kl_coef(args, run.history[-1])
        total_picks = args.shots * sum(len(group.candidates) for group in groups)
        stats: dict[str, list[float]] = defaultdict(list)
        if useful := [group for group in groups if group.has_signal]:
            with torch.no_grad():
                old_logprobs, _ = action_logprobs(args, old_policy, index, useful, args.temperature)
                _, ref_pool_logprobs = action_logprobs(args, reference, index, useful, args.temperature)
            device = old_logprobs.device
            advantages = pad([compute_advantages(args, group) for group in useful], device).view(-1, 1)
            mask = pad([[1.0] * len(group.candidates) for group in useful], device).view(-1, 1).expand(-1, args.shots)
            for _ in range(args.update_epochs):
                logprobs, pool_logprobs = action_logprobs(args, policy, index, useful, args.temperature)
                kl = (pool_logprobs.exp() * (pool_logprobs - ref_pool_logprobs)).sum(dim=2)  # exact
                loss, per_pick = grpo_loss(args, logprobs, old_logprobs, kl, mask, advantages, kl_coef, total_picks)
                loss.backward()
                stats["loss"].append(loss.item())
                for name, values in per_pick.items():
                    stats[name].append(values[mask.bool()].mean().item())
                stats["grad_norm"].append(optimizer_step(args, optimizer, learning_rate))

        # Log.
        metrics = {f"losses/{name}": fmean(seen) for name, seen in stats.items()} | {
            "charts/reward": fmean([reward for group in groups for reward in group.rewards] or [0]),
            "charts/no_signal": 1 - len(useful) / max(1, len(groups)),
            "charts/too_long": left_out,
            "charts/kl_coef": kl_coef,
            "charts/learning_rate": learning_rate,
            "time/sampling": scored - start,
            "time/update": time.perf_counter() - scored,
            "time/rl": time.perf_counter() - start,
        }
        bar.set_postfix(reward=metrics["charts/reward"], refresh=False)
        finish_step(step, metrics, icd_candidates.as_episodes(data.train, groups))
        results.warn_of_no_signal(run.history, icd_candidates.explain_ties(metrics))


def main(args: Args) -> dict:
    transformers.logging.disable_progress_bar()
    go_on = ""  # what to tell the user if the run stops, once it has begun
    try:
        with ExitStack() as cleanup:
            check_args(args)
            data = load_data(args)  # first, so that a mistake in it shows before any model loads
            args = follow_data(args, data)
            stored = read_groups(args, data, Path(args.candidates)) if args.candidates else []
            if args.candidates and not any(group.has_signal for group in stored):
                raise ValueError(f"{args.candidates}: no group has rewards that differ and reach 0.1")
            frozen = load_frozen(args, args.frozen_model) if args.frozen_model else None
            if frozen and not frozen.sees and any(row.image for row in data.train + data.val + data.test):
                raise ValueError(f"the data has images, but --frozen-model {args.frozen_model} reads text alone")
            run = Run(args, cleanup)
            print(f"{len(data.train)} training questions, scored by {data.metric} accuracy, in {run.dir}")
            index = build_index(args, data)
            load_pointer(args, index, args.model)  # so that one which does not fit is refused now
            run.load(fingerprint(args, data), references=[row.answers for row in data.test])
            if run.finished:
                return results.print_table(run.dir, PRINTED)

            go_on = run_folder.how_to_go_on(run.dir, args.save, args.report)
            run.start()
            if not args.eval_only:
                icd_tasks.write_examples(run.dir / "demonstrations.jsonl", data.train)
                train_grpo(args, run, frozen, index, data, stored)
            return report(args, run, frozen, index, data) if args.report and frozen else {}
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
