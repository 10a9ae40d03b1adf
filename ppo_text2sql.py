"""PPO for single-turn text-to-SQL: an encoder-decoder writes one query, and running it gives the reward.

    python ppo_text2sql.py                      # the bundled sample, on a laptop
    python ppo_text2sql.py --data path/to/spider

1. Warm start: imitate the gold queries.
2. Draw some questions, and sample queries for them. A value head guesses the reward to come at each token.
3. Run each query, and reward it by how near its rows come to the gold rows.
4. Each token pays for its KL from the frozen start, and the last one gets the reward. GAE makes advantages of that.
5. Update on the clipped policy and value losses, in several epochs of minibatches. Adapt the KL's price, and go to 2.

Sources: PPO (arXiv:1707.06347), GAE (arXiv:1506.02438), the KL penalty of Ziegler et al. (arXiv:1909.08593), and
SQL-RL-Gen (github.com/IBM/sql-rl-gen) for the task and its dense reward.
Departures: the warm start; a match must hold on variants of the database too; and a question gets several queries,
whose mean reward is subtracted, since a new value head cannot tell how hard a question is.
"""

import itertools
import json
import os
import platform
import random
import re
import runpy
import shutil
import string
import sys
import time
import unicodedata
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sqlglot
import tokenizers
import torch
import transformers
import tyro
from sqlglot import exp
from torch import Tensor
from tqdm import tqdm
from transformers.modeling_outputs import BaseModelOutput

from common import rewards, sql, sql_rewrite, sql_tasks
from common.sql_tasks import Task

FORMAT_VERSION = 1  # of the run folder
PRINTED = ("score", "guarded", "pass@", "reward")  # the columns of the closing table
TEMPLATES = {
    "words": "Write SQL. Tables: {words}. Question: {question}",
    "names": "Write SQL. Tables: {tables}. Question: {question}",
    "schema": "Write SQL. Schema: {schema} Question: {question}",
    "juierror": "convert question and table into SQL query. tables: {tables}. question: {question}",
}


@dataclass
class Args:
    data: str | None = None
    """Spider's or BIRD's folder, or a JSON, JSONL, CSV or TSV file; by default the bundled sample"""
    eval_data: str | None = None
    """the reported split; by default the data set's dev or test split, else a fifth of --data"""
    val_data: str | None = None
    """the validation split; by default the data set's own, else whole databases held out of training"""
    db_root: str | None = None
    """the folder of databases; by default it is looked for beside each file"""
    db: str | None = None
    """a single database for all questions, which then need no db_id"""
    tables: list[str] = field(default_factory=list)
    """show only these tables in the prompt"""
    schema_notes: str | None = None
    """a text file to show after the schema"""
    schema_values: int = 0
    """example values to show for each column, in a template with {schema}"""
    keep_empty_gold: bool = False
    """also train on questions whose gold result is empty, though any false filter earns their reward"""
    train_size: int = 0
    """training questions to draw (0: all)"""
    template: str = "names"
    """the prompt: words, names, schema, juierror, or your text with {question} and {words}, {tables} or {schema}"""

    model: str = "google/flan-t5-small"
    """a T5 or BART model's Hub name or folder"""
    run_dir: str | None = None
    """where the run is saved, by default a new folder in runs/; the same command and folder resumes"""
    seed: int = 1
    """seeds the order of questions and the sampling"""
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
    """questions to draw from the reported split (0: all)"""
    eval_samples: int = 0
    """queries to sample for each reported question, as in training (0: one, greedily)"""
    val_size: int = 100
    """questions to validate on (0: no validation, and the last model is kept)"""
    sft_eval_every: int = 0
    """supervised steps between validations (0: only at the end)"""
    eval_every: int = 12
    """RL steps between validations, of which the best is kept (0: only at the end)"""
    save_every: int = 12
    """RL steps between checkpoints (0: only at the end)"""

    reward_type: Literal["dense", "binary"] = "dense"
    """dense is compute_reward in this file; binary is 1 for a match, else 0"""
    reward_file: str | None = None
    """a Python file whose compute_reward(task, query) takes the place of either"""
    reward_rule: sql.Rule = "spider_keep_distinct"
    """how the reward compares rows; the reported score uses the data set's own rule"""
    twins: int = sql.DEFAULT_TWINS
    """variants of the database on which a query must match too, for the reward and the guarded score"""
    sql_timeout: float = 30.0
    """seconds that a query may run"""
    sql_workers: int = 4
    """queries that may run at once"""
    max_input_tokens: int = 1024
    """a longer prompt is left out of training, and scores 0"""
    max_new_tokens: int = 160
    """tokens in a query"""

    sft_steps: int = 150
    """supervised steps before RL (0: none, for models that already write SQL)"""
    sft_batch_size: int = 8
    """questions in a supervised step"""
    sft_learning_rate: float = 1e-3
    """the warm start's peak learning rate, which then falls to 0"""
    total_steps: int = 36
    """RL steps, each one rollout and its updates"""
    questions_per_step: int = 12
    """questions in a rollout"""
    group_size: int = 4
    """queries for each question; above 1, their mean reward is subtracted"""
    temperature: float = 1.4
    """of sampling; above 1, since a warm start is so sure that a group's queries would seldom differ"""
    top_k: int = 0
    """sample among this many likeliest tokens (0: all); it makes sampling off-policy"""
    top_p: float = 1.0
    """sample among the likeliest tokens that reach this probability; below 1, it makes sampling off-policy"""
    learning_rate: float = 5e-5
    """of AdamW, in RL"""
    value_learning_rate: float = 2e-4
    """of the value head, which starts from nothing"""
    warmup_steps: int = 3
    """RL steps over which the learning rates rise"""
    decay_steps: int | None = None
    """RL steps over which the learning rates fall to 0; by default they stay constant"""
    update_epochs: int = 1
    """passes over each rollout; more pay when sampling or the reward is slow"""
    num_minibatches: int = 2
    """updates in each pass"""
    clip_coef: float = 0.2
    """the ratio is clipped to within this of 1"""
    value_clip_coef: float = 0.2
    """a value is clipped to within this of the one at sampling"""
    vf_coef: float = 0.1
    """weight of the value loss"""
    gamma: float = 1.0
    """discount for each token"""
    gae_lambda: float = 1.0
    """GAE's lambda: 1 trusts the reward alone, 0 the value head"""
    kl_coef: float = 0.02
    """the first price of a token's KL from the model that RL started from (0: no KL term, and no reference model)"""
    kl_target: float = 1.0
    """the KL summed over a query that the price adapts to"""
    kl_rate: float = 0.1
    """the share by which the price changes in a step (0: it stays)"""
    kl_coef_min: float = 0.001
    """the price adapts no lower"""
    kl_coef_max: float = 1.0
    """the price adapts no higher"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 4096
    """tokens in one training pass, with padding; it bounds memory, and does not change the gradient"""
    rollout_tokens: int = 16384
    """prompt tokens that the sampler holds at once, with padding"""


def check_args(args: Args) -> None:
    positive = {"max_input_tokens", "max_new_tokens", "sql_timeout", "sql_workers", "sft_batch_size", "group_size"}
    positive |= {"questions_per_step", "temperature", "top_p", "decay_steps", "update_epochs", "num_minibatches"}
    positive |= {"max_grad_norm", "micro_batch_tokens", "rollout_tokens"}
    for name, value in asdict(args).items():
        if type(value) in (int, float) and (not 0 <= value < float("inf") or (value == 0 and name in positive)):
            raise ValueError(f"{flag(name)} must be {'above 0' if name in positive else '0 or more'}, not {value}")
        if name in ("top_p", "gamma", "gae_lambda", "kl_rate") and value > 1:
            raise ValueError(f"{flag(name)} must be at most 1, not {value}")
    if args.num_minibatches > args.questions_per_step:
        raise ValueError(
            "--num-minibatches must be at most --questions-per-step, as a question's queries stay together"
        )
    if args.kl_coef and not args.kl_coef_min <= args.kl_coef <= args.kl_coef_max:
        raise ValueError("--kl-coef must be 0, or lie between --kl-coef-min and --kl-coef-max")


# ---------------------------------------------------------------------------------------------------- Data and prompt


def schema_style(args: Args) -> str:
    """The template's field for the schema, which is also its style in `sql.schema_text`."""
    fields = set(re.findall(r"\{(\w+)\}", TEMPLATES.get(args.template, args.template)))
    for style in "words", "tables", "schema":
        if fields == {"question", style}:
            return style
    own = "{question} and one of {words}, {tables} and {schema}"
    raise ValueError(f"--template must be {', '.join(TEMPLATES)}, or hold {own}")


def load_data(args: Args) -> list[list[Task]]:
    """The training, validation and reported questions."""
    style = schema_style(args)
    train, val, test = sql_tasks.load_splits(args)
    if 0 < args.train_size < len(train):
        train = random.Random(args.data_seed).sample(train, args.train_size)
    return sql_tasks.add_schemas([train, val, test], args.tables, args.schema_values, args.schema_notes, style)


def make_prompt(args: Args, task: Task) -> str:
    question = f"{task.question} Hint: {task.evidence}" if task.evidence else task.question
    template = TEMPLATES.get(args.template, args.template)
    return re.sub(r"\{\w+\}", lambda found: question if found[0] == "{question}" else task.schema, template)


def encode_prompt(args: Args, tokenizer: Any, task: Task) -> list[int]:
    return tokenizer.encode(make_prompt(args, task), verbose=False)  # T5's warns above 512 tokens, which T5 can read


# ------------------------------------------------------------------------------------------------------------- Reward

LEVELS = {"match": 1.0, "some_rows": 0.2, "wrong_rows": 0.0, "unknown_name": -0.3, "syntax_error": -0.6, "write": -1.0}
CLAUSES = (exp.Join, exp.Where, exp.Group, exp.Having, exp.Order, exp.Limit, exp.Distinct, exp.SetOperation)
WRITE = r"(?i)(^|;) ?(insert|replace|update|delete|drop|create|alter|attach|detach|vacuum|reindex)\b"


def compute_reward(
    task: Task, query: str, rule: sql.Rule = "spider_keep_distinct", twins: int = 3, timeout: float = 30.0
) -> tuple[float, dict[str, float]]:
    """A reward from -1 to 1, and its parts. The levels lie so far apart that no other part can change their order."""
    result = sql.execute(task.db, query, timeout=timeout)
    wanted, got = count_rows(sql.execute(task.db, task.gold, timeout=timeout)), count_rows(result)
    shared = (wanted & got).total()
    rows = {
        "overlap": shared / max(1, (wanted | got).total()),
        "precision": shared / max(1, got.total()),
        "recall": shared / max(1, wanted.total()),
        "f1": 2 * shared / max(1, wanted.total() + got.total()),
    }
    missing = len(find_clauses(task.gold) - find_clauses(query))

    if not result.error:
        matches = sql.match(task.db, task.gold, query, rule=rule, twins=twins, timeout=timeout)
        level = "match" if matches else "some_rows" if shared else "wrong_rows"
    elif result.error == "not authorized" or re.search(WRITE, re.sub(sql.QUOTED, "", sql.clean(query))):
        level = "write"  # the sandbox has refused it already; the words only tell which kind of failure this was
    elif result.error.startswith(("no such table", "no such column", "ambiguous column")):
        level = "unknown_name"
    else:
        level = "syntax_error"

    reward = LEVELS[level]
    if level not in ("match", "write"):
        reward += 0.5 * sum(rows.values()) / len(rows) - 0.02 * missing
    return reward, rows | {"missing_clauses": float(missing)} | {name: float(name == level) for name in LEVELS}


def count_rows(result: sql.Result) -> Counter:
    """A multiset of rows, in which the order of columns does not count."""
    return Counter(frozenset(Counter(row).items()) for row in result.rows)


def find_clauses(query: str) -> set[type]:
    try:
        tree = sqlglot.parse_one(sql.clean(query), read="sqlite")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return set()
    return {clause for clause in CLAUSES if tree.find(clause)}


Reward = Callable[[Task, str], tuple[float, dict[str, float]]]


def choose_reward(args: Args) -> Reward:
    dense = partial(compute_reward, rule=args.reward_rule, twins=args.twins, timeout=args.sql_timeout)

    def binary(task: Task, query: str) -> tuple[float, dict[str, float]]:
        _, parts = dense(task, query)
        return parts["match"], parts

    if not args.reward_file:
        return dense if args.reward_type == "dense" else binary
    try:
        return runpy.run_path(args.reward_file)["compute_reward"]
    except Exception as error:
        raise ValueError(f"--reward-file {args.reward_file} gives no compute_reward: {error!r}") from error


def score_queries(
    args: Args, reward: Reward, tasks: list[Task], queries: list[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each query's reward and the parts of it, checked, since the function may be anyone's."""
    with ThreadPoolExecutor(args.sql_workers) as pool:
        results = list(pool.map(reward, tasks, queries))
    for result in results:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ValueError(f"compute_reward must return a number and a dict, not {result!r}")
        if result[1].keys() != results[0][1].keys():
            raise ValueError(f"compute_reward must always give the same keys, not {results[0][1]} and {result[1]}")
    values, parts = zip(*results, strict=True)
    columns = {key: rewards.mix({f"part {key!r}": [part[key] for part in parts]}, len(tasks)) for key in parts[0]}
    return rewards.mix({"compute_reward": values}, len(tasks)), columns


# ------------------------------------------------------------------------------------------------------------ Rollout


@dataclass
class Completion:
    source: list[int]  # the encoder's input
    actions: list[int] = field(default_factory=list)  # the tokens that the model chose, with its end token
    logprobs: list[float] = field(default_factory=list)  # this and the next two are the sampler's, for each action
    values: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut: bool = False  # by the token limit


def decoder_prefix(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that every output starts with, such as BART's `<s>`. They are given, so they are not actions."""
    opening = [token for token in tokenizer(text_target="").input_ids[:-1] if token in tokenizer.all_special_ids]
    return [model.generation_config.decoder_start_token_id, *opening]


def split_by_tokens(completions: Sequence[Completion], budget: int) -> list[list[int]]:
    """Batches of indices whose padded sources and outputs fit in `budget` tokens. A longer completion goes alone."""
    sources = [completion.source for completion in completions]
    batches: list[list[int]] = []
    for index in sorted(range(len(sources)), key=lambda index: (len(sources[index]), sources[index])):
        joined = [*batches[-1], index] if batches else [index]
        width = len(sources[index]) + max(len(completions[each].actions) for each in joined)
        if not batches or len(joined) * width > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def encode(model: Any, completions: list[Completion]) -> tuple[Tensor, Tensor]:
    """The encoder's states and their mask, a row for each completion. Each distinct source runs once."""
    sources: dict[tuple[int, ...], int] = {}
    rows = [sources.setdefault(tuple(completion.source), len(sources)) for completion in completions]
    ids, mask = pad(list(sources), model.device), pad([[1] * len(source) for source in sources], model.device)
    distinct = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
    states = distinct[rows]
    states.repeats = distinct, torch.tensor(rows, device=model.device)
    return states, mask[rows]


class SharingLinear(torch.nn.Linear):
    """Given `encode`'s states, it makes the cross-attention keys or values of each distinct source once."""

    def forward(self, states: Any) -> Tensor:
        if not hasattr(states, "repeats"):
            return super().forward(states)
        distinct, rows = states.repeats
        return super().forward(distinct).index_select(0, rows)


def decode(model: Any, states: Tensor, mask: Tensor, ids: Tensor, **options: Any) -> Any:
    source = {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask}
    return model(**source, decoder_input_ids=ids, output_hidden_states=True, **options)


def sample(args: Args, probs: Tensor, rng: random.Random) -> Tensor:
    """A token for each row, by the inverse CDF, which takes one random number where torch.multinomial takes many."""
    order = None
    if args.top_k or args.top_p < 1:
        probs, order = probs.topk(min(args.top_k or probs.shape[1], probs.shape[1]))
        probs *= probs.cumsum(dim=1) - probs < args.top_p * probs.sum(dim=1, keepdim=True)
    cdf = probs.cumsum(dim=1)
    draws = 1 - torch.rand(len(cdf), 1, generator=torch.Generator().manual_seed(rng.getrandbits(63)))
    picks = torch.searchsorted(cdf, draws.to(cdf.device) * cdf[:, -1:])
    return picks if order is None else order.gather(1, picks)


@torch.inference_mode()
def rollout(
    args: Args, model: Any, value_head: Any, tokenizer: Any, completions: list[Completion], rng: random.Random | None
) -> list[str]:
    """Write the completions in place, greedily if there is no `rng`, and return their text."""
    stops = {tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id)}
    todo = [completion for completion in completions if len(completion.source) <= args.max_input_tokens]
    for indices in tqdm(split_by_tokens(todo, args.rollout_tokens), "sampling", delay=30, leave=False):
        batch = [todo[index] for index in indices]
        states, mask = encode(model, batch)
        ids = torch.tensor([decoder_prefix(model, tokenizer)] * len(batch), device=model.device)
        cache = None
        running = list(range(len(batch)))
        for _ in range(args.max_new_tokens):
            output = decode(model, states, mask, ids, cache=cache, use_cache=True)
            logprobs = output.logits[:, -1].float().div_(args.temperature if rng else 1.0).log_softmax(dim=1)
            probs = logprobs.exp()
            ids, cache = sample(args, probs, rng) if rng else logprobs.argmax(dim=1, keepdim=True), output.cache
            tokens, chosen = ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist()
            entropies = (-probs.mul_(logprobs).sum(dim=1)).tolist()
            values = estimate_values(value_head, output.decoder_hidden_states[-1][:, -1]).tolist()
            for row in running:
                batch[row].actions.append(tokens[row])
                batch[row].logprobs.append(chosen[row])
                batch[row].values.append(values[row])
                batch[row].entropies.append(entropies[row])
            running = [row for row in running if tokens[row] not in stops]
            if not running:
                break
            if len(running) <= 0.75 * len(batch):  # dropping finished rows copies the cache, so wait for several
                cache.batch_select_indices(torch.tensor(running, device=model.device))
                batch, states, mask, ids = [batch[row] for row in running], states[running], mask[running], ids[running]
                running = list(range(len(batch)))
        for row in running:
            batch[row].cut = True
    outputs = [completion.actions if completion.cut else completion.actions[:-1] for completion in completions]
    return [tokenizer.decode(output, skip_special_tokens=True).strip() for output in outputs]


def make_value_head(model: Any) -> torch.nn.Linear:
    head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
    torch.nn.init.zeros_(head.weight)
    torch.nn.init.zeros_(head.bias)
    return head


def estimate_values(value_head: Any, hidden: Tensor) -> Tensor:
    """The states are normalised, since their scale differs a great deal between models."""
    return value_head(torch.nn.functional.layer_norm(hidden.float(), hidden.shape[-1:]))[..., 0]


# --------------------------------------------------------------------------------------------------------------- Loss


def compute_gae(args: Args, scores: Tensor, penalties: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Advantages and returns. `scores` has a reward for each completion; the rest are [completions, tokens]."""
    token_rewards, values = -penalties * mask, values * mask
    token_rewards[torch.arange(len(scores)), mask.sum(dim=1).long() - 1] += scores
    advantages = torch.zeros_like(values)
    next_value = next_advantage = torch.zeros_like(scores)
    for t in reversed(range(values.shape[1])):
        delta = token_rewards[:, t] + args.gamma * next_value - values[:, t]
        advantages[:, t] = delta + args.gamma * args.gae_lambda * next_advantage
        next_value, next_advantage = values[:, t], advantages[:, t]
    return advantages, advantages + values


def ppo_loss(
    args: Args,
    logprobs: Tensor,  # [completions, tokens], like the next six
    values: Tensor,
    old_logprobs: Tensor,
    old_values: Tensor,
    advantages: Tensor,
    returns: Tensor,
    mask: Tensor,
    total_tokens: int,  # the whole minibatch's, so that the losses of its micro-batches add up
) -> tuple[Tensor, dict[str, Tensor]]:
    log_ratio = (logprobs - old_logprobs).clamp(max=20)
    unclipped = -advantages * log_ratio.exp()
    clipped = -advantages * log_ratio.exp().clamp(1 - args.clip_coef, 1 + args.clip_coef)
    clipped_values = old_values + (values - old_values).clamp(-args.value_clip_coef, args.value_clip_coef)
    per_token = {
        "policy_loss": torch.max(unclipped, clipped),
        "value_loss": 0.5 * torch.max((values - returns) ** 2, (clipped_values - returns) ** 2),
        "clip_fraction": (clipped > unclipped).float(),
        "approx_kl": log_ratio.exp() - log_ratio - 1,  # from the policy that sampled; Schulman's k3 estimate
    }
    means = {name: (each * mask).sum() / total_tokens for name, each in per_token.items()}
    return means["policy_loss"] + args.vf_coef * means["value_loss"], means


def adapt_kl_coef(args: Args, kl_coef: float, kl: float) -> float:
    if kl > 1.5 * args.kl_target:
        kl_coef *= 1 + args.kl_rate
    elif kl < 0.5 * args.kl_target:
        kl_coef *= 1 - args.kl_rate
    return min(max(kl_coef, args.kl_coef_min), args.kl_coef_max) if args.kl_coef else 0.0


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


class PickLogprobs(torch.autograd.Function):
    """`-cross_entropy(logits / temperature, targets)`, but in the logits' own memory, which spares five copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperature)
        chosen = logits.gather(1, targets[:, None])
        totals = logits.exp_().sum(dim=1, keepdim=True)
        ctx.save_for_backward(logits, totals, targets[:, None])
        ctx.temperature = temperature
        return (chosen - totals.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        exponentials, totals, targets = ctx.saved_tensors
        gradient = gradient[:, None] / ctx.temperature  # times (1 at the target, less the probabilities)
        return exponentials.mul_(-gradient / totals).scatter_add_(1, targets, gradient), None, None


def action_logprobs(
    args: Args, model: Any, prefix: list[int], completions: list[Completion], temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The actions' log-probabilities, the decoder's states before them, and a mask: [completions, tokens, ...]."""
    ids = pad([prefix + completion.actions for completion in completions], model.device)
    mask = pad([[1.0] * len(completion.actions) for completion in completions], model.device)
    first, real = len(prefix) - 1, mask.bool()
    _, dtype = choose_hardware(args)
    with (
        torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16),
        model.lm_head.register_forward_pre_hook(lambda _, given: given[0][:, first:][real]),  # no logits for padding
    ):
        output = decode(model, *encode(model, completions), ids[:, :-1], use_cache=False)
    logprobs = PickLogprobs.apply(output.logits.float(), ids[:, len(prefix) :][real], temperature)
    return mask.masked_scatter(real, logprobs), output.decoder_hidden_states[-1][:, first:], mask


def optimizer_step(args: Args, optimizer: torch.optim.Optimizer) -> float:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def sft_update(args: Args, policy: Any, optimizer: Any, prefix: list[int], golds: list[Completion]) -> dict[str, float]:
    total_tokens = sum(len(gold.actions) for gold in golds)
    total_loss = 0.0
    for indices in split_by_tokens(golds, args.micro_batch_tokens):
        logprobs, _, _ = action_logprobs(args, policy, prefix, [golds[index] for index in indices], temperature=1.0)
        loss = -logprobs.sum() / total_tokens
        loss.backward()
        total_loss += loss.item()
    return {"losses/sft": total_loss, "losses/grad_norm": optimizer_step(args, optimizer)}


@torch.no_grad()
def measure_kl(args: Args, reference: Any, prefix: list[int], completions: list[Completion]) -> Tensor:
    """Each action's log-probability under the policy that sampled it, less that under the reference."""
    kl = pad([completion.logprobs for completion in completions], reference.device)
    for indices in split_by_tokens(completions, args.micro_batch_tokens):
        logprobs, _, _ = action_logprobs(args, reference, prefix, [completions[i] for i in indices], args.temperature)
        kl[indices, : logprobs.shape[1]] -= logprobs
    return kl


def ppo_update(
    args: Args,
    policy: Any,
    value_head: Any,
    optimizer: Any,
    prefix: list[int],
    completions: list[Completion],
    scores: Tensor,  # [completions]
    penalties: Tensor,  # [completions, tokens]
    rng: random.Random,
) -> dict[str, float]:
    """All the updates on one rollout. Returns the mean of their statistics."""
    # The sampler recorded its log-probabilities and values, so the old policy needs no pass of its own.
    old_logprobs = pad([completion.logprobs for completion in completions], policy.device)
    old_values = pad([completion.values for completion in completions], policy.device)
    mask = pad([[1.0] * len(completion.actions) for completion in completions], policy.device)
    advantages, returns = compute_gae(args, scores.to(mask.device), penalties.to(mask.device), old_values, mask)
    fixed = old_logprobs, old_values, rewards.whiten(advantages, mask), returns, mask

    groups = np.arange(len(completions)).reshape(-1, args.group_size).tolist()  # a group shares its encoder pass
    updates: list[Counter] = []
    for _, start in itertools.product(range(args.update_epochs), range(args.num_minibatches)):
        if start == 0:
            rng.shuffle(groups)
        minibatch = list(itertools.chain(*groups[start :: args.num_minibatches]))
        total_tokens = int(mask[minibatch].sum())
        stats: Any = Counter()  # which also adds floats
        for indices in split_by_tokens([completions[row] for row in minibatch], args.micro_batch_tokens):
            rows = [minibatch[index] for index in indices]
            batch = [completions[row] for row in rows]
            logprobs, hidden, _ = action_logprobs(args, policy, prefix, batch, args.temperature)
            old = [tensor[rows, : logprobs.shape[1]] for tensor in fixed]
            loss, means = ppo_loss(args, logprobs, estimate_values(value_head, hidden), *old, total_tokens)  # type: ignore
            loss.backward()
            stats.update({name: mean.item() for name, mean in means.items()})
            stats["sampler_gap"] += (logprobs - old[0]).abs().sum().item() / total_tokens
        stats.update({"grad_norm": optimizer_step(args, optimizer)})
        updates.append(stats)

    metrics = {f"losses/{name}": sum(stats[name] for stats in updates) / len(updates) for name in updates[0]}
    metrics["losses/sampler_gap"] = updates[0]["sampler_gap"]  # only the first update has the weights that sampled
    unexplained = advantages[mask.bool()].var(correction=0) / (returns[mask.bool()].var(correction=0) + 1e-8)
    return metrics | {"losses/explained_variance": 1 - unexplained.item()}


# --------------------------------------------------------------------------------------------------------- Evaluation


def describe_completions(completions: list[Completion]) -> dict[str, float]:
    entropies = [entropy for completion in completions for entropy in completion.entropies]
    return {
        "cut": float(np.mean([completion.cut for completion in completions])),
        "length": len(entropies) / len(completions),
        "entropy": sum(entropies) / max(1, len(entropies)),
    }


def evaluate(
    args: Args, model: Any, tokenizer: Any, reward: Reward, tasks: list[Task], samples: int = 0
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """A summary, and a record of each question. With no `samples` there is one greedy query for each."""

    def matches(task: Task, query: str, twins: int = 0) -> bool:
        return sql.match(task.db, task.gold, query, rule=task.rule, twins=twins, timeout=args.sql_timeout)

    size = samples or 1
    asked = [task for task in tasks for _ in range(size)]
    completions = [Completion(encode_prompt(args, tokenizer, task)) for task in asked]
    rng = random.Random(f"{args.seed} eval") if samples else None
    queries = rollout(args, model, make_value_head(model), tokenizer, completions, rng)
    values, parts = score_queries(args, reward, asked, queries)
    with ThreadPoolExecutor(args.sql_workers) as pool:
        scores: dict[str, list] = {"score": list(pool.map(matches, asked, queries))}
        scores["guarded"] = list(pool.map(partial(matches, twins=args.twins), asked, queries))
    scores["reward"] = values.tolist()

    records = []
    for number, task in enumerate(tasks):
        written: list[dict[str, Any]] = []
        for row in range(number * size, (number + 1) * size):
            written.append({"answer": queries[row], "cut": completions[row].cut})
            written[-1]["rows"] = sql.fingerprint(task.db, queries[row], args.sql_timeout)
            written[-1] |= {name: column[row] for name, column in scores.items()}
            written[-1]["reward_parts"] = {key: column[row].item() for key, column in parts.items()}
        means = {name: float(np.mean([each[name] for each in written])) for name in scores}
        record: dict[str, Any] = {"question": task.question, "db_id": task.db.stem, "difficulty": task.difficulty}
        record |= {"input": make_prompt(args, task), "output": written, "reference": task.gold}
        records.append(record | {"scores": means | {f"pass@{size}": float(means["score"] > 0)}})
    summary = {name: float(np.mean([record["scores"][name] for record in records])) for name in records[0]["scores"]}
    too_long = sum(not completion.actions for completion in completions) // size
    return summary | describe_completions(completions) | {"too_long": too_long}, records


def paired_gain(before: list[float], after: list[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}


def best_step(history: list[dict[str, float]]) -> int:
    """The RL step with the best validation score, the later of equals. With none validated, it is the last step."""
    validated = [(row["val/score"], row["step"]) for row in history if row["step"] > 0 and "val/score" in row]
    return int(max(validated)[1] if validated else history[-1]["step"])


def report(args: Args, reward: Reward, tasks: list[Task], run_dir: Path, history: list, tracker: Any) -> dict[str, Any]:
    """Score each stage on the reported split, once all training is over, and write the results."""
    stages = {"model": (args.model, "model")}
    if not args.eval_only:
        stages = {"sft": (str(run_dir / "sft"), "step_0"), "rl": (str(run_dir / "model"), f"step_{best_step(history)}")}
    scored = {}
    for stage, (source, name) in stages.items():
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():  # so each set of weights meets the reported split once, also when a run is extended
            print(f"scoring {stage} on {len(tasks)} held-out questions")
            start = time.perf_counter()
            model, tokenizer = load_sampler(source, *choose_hardware(args))
            summary, records = evaluate(args, model, tokenizer, reward, tasks, args.eval_samples)
            write_json(file, {"summary": summary, "records": records, "seconds": time.perf_counter() - start})
        scored[stage] = read_json(file)

    records = scored[stage]["records"]
    write_lines(run_dir / "predictions.jsonl", map(json.dumps, records))
    sql_tasks.write_for_spider(run_dir, tasks, [record["output"][0]["answer"] for record in records])
    results: dict[str, Any] = {"metric": "execution_accuracy", "rule": tasks[0].rule, "n": len(tasks)}
    results["scores"] = {stage: scored[stage]["summary"]["score"] for stage in scored}
    if not args.eval_only:
        before, after = ([record["scores"]["score"] for record in scored[stage]["records"]] for stage in ("sft", "rl"))
        results |= {"gain": paired_gain(before, after), "best_step": best_step(history)}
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


# ----------------------------------------------------------------------------------------------------------- Plumbing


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


def load_tokenizer(source: str) -> tuple[Any, list[str]]:
    """The tokenizer, and the characters that were added because it could not write them, such as T5's `<`."""
    options = {"clean_up_tokenization_spaces": False, "split_special_tokens": True}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **options)
    missing = [character for character in string.punctuation if tokenizer.unk_token_id in tokenizer.encode(character)]
    backend = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if not missing or backend["type"] != "Unigram":
        return tokenizer, []
    # They become pieces of the model itself: with `add_tokens`, `a <= 5` would come back as `a< = 5`.
    scores = dict(backend["vocab"]) | dict.fromkeys(tokenizer.all_special_tokens, -1000.0)  # so that "</s>" stays text
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer))) + missing
    vocabulary = [(piece, scores.get(piece, -10.0)) for piece in pieces]
    tokenizer.backend_tokenizer.model = tokenizers.models.Unigram(vocabulary, backend["unk_id"], byte_fallback=False)
    return tokenizer, missing


@torch.no_grad()
def add_embeddings(model: Any, tokenizer: Any, characters: list[str]) -> None:
    """Start each new character from the words of its name, such as "less-than sign"."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for character, table in itertools.product(characters, [model.get_input_embeddings(), model.lm_head]):
        words = tokenizer.encode(unicodedata.name(character).lower(), add_special_tokens=False)
        table.weight[tokenizer.convert_tokens_to_ids(character)] = table.weight[words].mean(dim=0)


def load_model(source: str | Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer, able to write all of ASCII's punctuation."""
    tokenizer, added = load_tokenizer(str(source))
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=dtype)
    add_embeddings(model, tokenizer, added)
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = SharingLinear
        if isinstance(getattr(module, "act", None), transformers.activations.NewGELUActivation):
            module.act = torch.nn.GELU("tanh")  # Flan-T5's own function, in one pass rather than eight
    return model.to(device).eval(), tokenizer  # dropout stays off in training too, or the ratio would be noise


def use_sparse_embeddings(model: Any) -> None:
    """Otherwise the encoder and the decoder each fill a gradient for the whole vocabulary, in every pass."""
    for part in model.get_encoder(), model.get_decoder():
        part.embed_tokens.sparse = True
        part.embed_tokens.weight.register_post_accumulate_grad_hook(
            lambda weight: setattr(weight, "grad", weight.grad.to_dense())  # as AdamW needs it
        )


def load_sampler(source: str | Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """A model that is not trained. A CPU multiplies a few rows in fp32 faster when the weights are stored by column."""
    model, tokenizer = load_model(source, device, dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and (device.type, dtype) == ("cpu", torch.float32):
            module.weight.data = module.weight.data.T.contiguous().T
    return model, tokenizer


def check_model(args: Args, source: str) -> None:
    config = transformers.AutoConfig.from_pretrained(source)
    if not config.is_encoder_decoder:
        raise ValueError(f"--model {source} is not an encoder-decoder, such as T5 or BART")
    limit = getattr(config, "max_position_embeddings", None)
    if limit and limit < max(args.max_input_tokens, args.max_new_tokens + 1):
        raise ValueError(f"--model {source} has {limit} positions: lower --max-input-tokens or --max-new-tokens")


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


# ----------------------------------------------------------------------------------------------------------- Training


def draw_tasks(tasks: list[Task], step: int, size: int, seed: str, run: int) -> list[Task]:
    """The questions of a step, counted from 1. Each epoch has its own order, with `run` of one database in a row."""
    drawn = []
    for epoch, indices in itertools.groupby(range((step - 1) * size, step * size), lambda index: index // len(tasks)):
        rng = random.Random(f"{seed} {epoch}")
        order = sorted(rng.sample(tasks, len(tasks)), key=lambda task: str(task.db))
        runs = [order[start : start + run] for start in range(0, len(order), run)]
        rng.shuffle(runs)
        order = list(itertools.chain(*runs))
        drawn += [order[index % len(order)] for index in indices]
    return drawn


def teach(args: Args, tokenizer: Any, tasks: list[Task]) -> dict[Task, Completion]:
    """The warm start's targets. A gold query that the tokenizer cannot write is left out."""
    golds = {}
    for task in tqdm(tasks, "warm-start targets", delay=5):
        gold = sql_rewrite.tidy(task.db, task.gold, sql.columns(task.db))
        if schema_style(args) == "words":  # T5 has one token for "select", and three for "SELECT"
            gold = sql.lower(gold)
        ids = tokenizer.encode(gold, add_special_tokens=False)
        if tokenizer.decode(ids, skip_special_tokens=True) == gold and len(ids) < args.max_new_tokens:
            golds[task] = Completion(encode_prompt(args, tokenizer, task), [*ids, tokenizer.eos_token_id])
    if not golds:
        raise ValueError(f"--model {args.model} can write no gold query within --max-new-tokens")
    print(f"gold queries left out as too long, or as the tokenizer changes them: {len(set(tasks)) - len(golds)}")
    return golds


def main(args: Args) -> dict[str, Any]:
    run_dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
    transformers.logging.disable_progress_bar()
    try:  # Set up, with the data first, so that a mistake in it shows before any model loads.
        check_args(args)
        device, dtype = choose_hardware(args)
        sql.configure(args.sql_workers)
        reward = choose_reward(args)
        loaded, val, test = load_data(args)
        check_model(args, args.model)
        tokenizer, _ = load_tokenizer(args.model)
        train = [task for task in loaded if len(encode_prompt(args, tokenizer, task)) <= args.max_input_tokens]
        if loaded and not train:
            raise ValueError("every training prompt is longer than --max-input-tokens; raise it, or choose --tables")
        score_queries(args, reward, test[:1] * 2, [test[0].gold, ""])  # a faulty reward shows before the warm start
        golds = teach(args, tokenizer, train) if train and args.sft_steps else {}
        config = open_run(args, run_dir)
        results_file = run_dir / "results.json"
        if results_file.exists() and read_json(results_file)["total_steps"] == args.total_steps:
            return print_results(run_dir)
        policy, _ = load_model(args.model, device, torch.float32)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"{len(train)} training questions ({len(loaded) - len(train)} more are too long), {len(val)} for validation")
    tracker = start_tracking(args, run_dir, config["id"]) if args.track else None
    if args.eval_only:
        results = report(args, reward, test, run_dir, [], tracker)
        close_run(args, run_dir, tracker)
        return results

    if device.type == "cpu":
        use_sparse_embeddings(policy)
    sampler, _ = load_sampler(args.model, device, dtype)
    value_head, prefix = make_value_head(policy), decoder_prefix(policy, tokenizer)
    groups = [{"params": policy.parameters()}, {"params": value_head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    history: list[dict[str, float]] = []
    best: dict[str, Tensor] = {}  # the weights of `best_step`
    kl_coef = args.kl_coef

    def log(step: int, metrics: dict[str, float]) -> None:
        history.append({"step": step} | metrics)
        with open(run_dir / "metrics.jsonl", "a") as file:
            print(json.dumps(history[-1]), file=file)
        if tracker:
            tracker.log(history[-1])

    def validate(step: int) -> dict[str, float]:
        start = time.perf_counter()
        sampler.load_state_dict(policy.state_dict())
        summary, records = evaluate(args, sampler, tokenizer, reward, val)
        log_samples(args, tracker, "val/samples", step, records)
        tqdm.write(f"step {step}: validation score {summary['score']:.3f}")
        return {f"val/{name}": value for name, value in summary.items()} | {"time/val": time.perf_counter() - start}

    def save() -> None:
        state = {"history": history, "policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
        state |= {"value_head": value_head.state_dict(), "best": best, "kl_coef": kl_coef}
        if args.save:
            write_file(run_dir / "checkpoint.pt", lambda new: torch.save(state, new))

    if (run_dir / "checkpoint.pt").exists():
        state = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
        history, best, kl_coef = state["history"], state.pop("best"), state["kl_coef"]
        policy.load_state_dict(state.pop("policy"))
        value_head.load_state_dict(state["value_head"])
        optimizer.load_state_dict(state.pop("optimizer"))
    write_lines(run_dir / "metrics.jsonl", map(json.dumps, history))

    if not history:  # Warm start. Its steps are logged counting up to 0, so that RL's are 1, 2, 3 and so on.
        metrics: dict[str, float] = {}
        for step in tqdm(range(1, args.sft_steps + 1), "warm start"):
            start = time.perf_counter()
            tasks = draw_tasks(list(golds), step, args.sft_batch_size, f"{args.seed} sft", run=1)
            schedule = min(step / (0.05 * args.sft_steps), 1 - (step - 1) / args.sft_steps)
            optimizer.param_groups[0]["lr"] = args.sft_learning_rate * schedule
            metrics = sft_update(args, policy, optimizer, prefix, [golds[task] for task in tasks])
            metrics["time/sft"] = time.perf_counter() - start
            if step < args.sft_steps:
                due = val and args.sft_eval_every and step % args.sft_eval_every == 0
                log(step - args.sft_steps, metrics | (validate(step - args.sft_steps) if due else {}))
        save_model(run_dir / "sft", policy, tokenizer)
        log(0, metrics | (validate(0) if val else {}))
        optimizer.state.clear()
        save()

    reference = load_model(run_dir / "sft", device, dtype)[0] if args.kl_coef else None
    done = int(history[-1]["step"])
    for step in (bar := tqdm(range(done + 1, args.total_steps + 1), "PPO", initial=done, total=args.total_steps)):
        # Sample.
        start = time.perf_counter()
        rng = random.Random(f"{args.seed} rl {step}")
        sampler.load_state_dict(policy.state_dict())
        tasks = draw_tasks(train, step, args.questions_per_step, f"{args.seed} rl", run=1)
        asked = [task for task in tasks for _ in range(args.group_size)]
        completions = [Completion(encode_prompt(args, tokenizer, task)) for task in asked]
        queries = rollout(args, sampler, value_head, tokenizer, completions, rng)
        sampled = time.perf_counter()

        # Score.
        raw, parts = score_queries(args, reward, asked, queries)
        scores = raw
        if args.group_size > 1:
            scores = rewards.group_advantages(raw.view(-1, args.group_size), scale="none").flatten()
        scored = time.perf_counter()

        # Update, with each token paying for its KL from the start.
        kl = measure_kl(args, reference, prefix, completions) if reference else torch.zeros(len(asked), 1)
        schedule = min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            schedule *= max(0.0, 1 - (step - 1) / args.decay_steps)
        optimizer.param_groups[0]["lr"] = args.learning_rate * schedule
        optimizer.param_groups[1]["lr"] = args.value_learning_rate * schedule
        metrics = ppo_update(args, policy, value_head, optimizer, prefix, completions, scores, kl_coef * kl, rng)
        metrics |= {"losses/kl": kl.sum(dim=1).mean().item(), "charts/kl_coef": kl_coef}
        kl_coef = adapt_kl_coef(args, kl_coef, metrics["losses/kl"])
        updated = time.perf_counter()

        # Log.
        metrics |= {f"charts/{name}": value for name, value in describe_completions(completions).items()}
        metrics |= {f"reward/{key}": column.mean().item() for key, column in parts.items()}
        metrics |= {
            "charts/reward": raw.mean().item(),
            "charts/learning_rate": args.learning_rate * schedule,
            "time/sampling": sampled - start,
            "time/sql": scored - sampled,
            "time/update": updated - scored,
            "time/rl": updated - start,
        }
        bar.set_postfix(reward=metrics["charts/reward"], kl=metrics["losses/kl"])
        last = step == args.total_steps
        if val and (last or (args.eval_every and step % args.eval_every == 0)):
            metrics |= validate(step)
        log(step, metrics)
        if "val/score" in metrics and best_step(history) == step:
            best = {name: tensor.to("cpu", copy=True) for name, tensor in policy.state_dict().items()}
        if last or (args.save_every and step % args.save_every == 0):
            save()

    policy.load_state_dict(best or policy.state_dict())
    save_model(run_dir / "model", policy, tokenizer)
    results = report(args, reward, test, run_dir, history, tracker) if args.report else {}
    close_run(args, run_dir, tracker)
    return results


def cli() -> None:
    main(parse_args())


if __name__ == "__main__":
    cli()
