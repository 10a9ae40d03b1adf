"""PPO for single-turn text-to-SQL: an encoder-decoder writes one query, and running it gives the reward.

    python ppo_text2sql.py                      # the bundled sample, on a laptop
    python ppo_text2sql.py --data path/to/spider

1. Warm start: imitate the gold queries.
2. Draw some questions, and sample queries for them. A value head guesses, at each token, the lead over the group.
3. Run each query, and reward it by how near its rows come to the gold rows.
4. Each token pays for its KL from the frozen start, and the last one gets the reward. GAE makes advantages of that.
5. Update on the clipped policy and value losses, in several epochs of minibatches. Adapt the KL's price, and go to 2.

Sources: PPO (arXiv:1707.06347), GAE (arXiv:1506.02438), the KL penalty of Ziegler et al. (arXiv:1909.08593), and
SQL-RL-Gen (github.com/IBM/sql-rl-gen) for the task and its dense reward.
Departures: the warm start; a match must not be copied (see docs/sql.md); and a question gets several queries,
whose mean reward is subtracted, since a new value head cannot tell how hard a question is.
"""

import copy
import json
import os
import random
import re
import runpy
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import transformers
import tyro
import wandb
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from common import files, results, rewards, run_folder, sql, sql_rewrite, sql_scores, sql_tasks, sql_vocabulary
from common.completions import Completion, describe, explain_ties, split_by_tokens
from common.sql_tasks import Task

PRINTED = ("score", "guarded", "pass@", "vote", "reward")  # the columns of the closing table
SAMPLE = sql_tasks.SAMPLE.with_name("results")
TEMPLATES = {  # the last is the prompt of the model juierror/flan-t5-text2sql-with-schema-v2
    "words": "Write SQL. Tables: {words}. Question: {question}",
    "names": "Write SQL. Tables: {tables}. Question: {question}",
    "schema": "Write SQL. Schema: {schema} Question: {question}",
    "juierror": "convert question and table into SQL query. tables: {tables}. question: {question}",
}
DIVERGED = "error: training diverged; start a new run with a lower --learning-rate or --sft-learning-rate"


@dataclass
class Args:
    data: str | None = None
    """Spider's or BIRD's folder, or a JSON, CSV, TSV, Parquet or .xlsx file; by default the bundled sample"""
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
    """an empty folder for the run, by default a new one in runs/; a run's own folder resumes it, with its flags"""
    seed: int = 1
    """seeds the order of questions and the sampling"""
    data_seed: int = 0
    """seeds the splits and their samples"""
    split_by: sql_tasks.SplitBy = "query"
    """where a split is drawn from --data, paraphrases of one query stay on one side, or only copies of a question"""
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
    """questions to validate on (0: no validation, and the last weights are kept)"""
    sft_eval_every: int = 0
    """supervised steps between validations (0: only at the end)"""
    eval_every: int = 12
    """RL steps between validations (0: only at the end)"""
    keep: Literal["best", "last"] = "best"
    """which weights become model/: the last, or the best on validation, where RL's start is a candidate too"""
    save_every: int = 12
    """RL steps between checkpoints; in the warm start, ten times as many (0: only at the end of a stage)"""

    reward_type: Literal["dense", "binary"] = "dense"
    """dense is compute_reward in this file; binary is 1 for a match, else 0"""
    reward_file: str | None = None
    """a Python file whose compute_reward(task, query) takes the place of either"""
    reward_rule: sql.Rule = "sound"
    """how the reward compares rows"""
    score_rule: sql_tasks.ScoreRule = "auto"
    """how scores compare rows; auto is Spider's or BIRD's own rule on their data, and sound on any other"""
    twins: int = sql.DEFAULT_TWINS
    """changed versions of each table that expose a copied answer, for the reward and the guarded score (0: none)"""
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
    positive = """max_input_tokens max_new_tokens sql_timeout sql_workers sft_batch_size group_size questions_per_step
        temperature top_p decay_steps update_epochs num_minibatches max_grad_norm micro_batch_tokens rollout_tokens"""
    unsigned = """schema_values train_size eval_size eval_samples val_size sft_eval_every eval_every save_every twins
        sft_steps sft_learning_rate total_steps top_k learning_rate value_learning_rate warmup_steps clip_coef
        value_clip_coef vf_coef gamma gae_lambda kl_coef kl_target kl_rate kl_coef_min kl_coef_max"""
    for name in positive.split() + unsigned.split():
        value, least = getattr(args, name), "above 0" if name in positive.split() else "0 or more"
        if value is not None and (not 0 <= value < np.inf or (value == 0 and least == "above 0")):
            raise ValueError(f"--{name.replace('_', '-')} must be {least}, not {value}")
    if max(args.top_p, args.gamma, args.gae_lambda, args.kl_rate) > 1:
        raise ValueError("--top-p, --gamma, --gae-lambda and --kl-rate must be at most 1")
    if args.num_minibatches > args.questions_per_step:
        raise ValueError("--num-minibatches must be at most --questions-per-step, as a group stays together")
    if args.kl_coef and not args.kl_coef_min <= args.kl_coef <= args.kl_coef_max:
        raise ValueError("--kl-coef must be 0, or lie between --kl-coef-min and --kl-coef-max")
    run_folder.check_flags(asdict(args))
    choose_hardware(args)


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
    sources = sql_tasks.Sources(args.data, args.eval_data, args.val_data, args.db_root, args.db, args.split_by, SAMPLE)
    splits = sql_tasks.load_splits(sources, args.val_size, args.eval_size, args.data_seed, args.eval_only)
    train, val, test = sql_tasks.check_splits(splits, args.sql_timeout, args.keep_empty_gold, args.score_rule)
    if 0 < args.train_size < len(train):
        train = random.Random(args.data_seed).sample(train, args.train_size)
    return sql_tasks.add_schemas([train, val, test], args.tables, args.schema_values, args.schema_notes, style)


def make_prompt(args: Args, task: Task) -> str:
    question = f"{task.question} Hint: {task.evidence}" if task.evidence else task.question
    template = TEMPLATES.get(args.template, args.template)
    return re.sub(r"\{\w+\}", lambda found: question if found[0] == "{question}" else task.schema, template)


def encode_prompt(args: Args, tokenizer: PreTrainedTokenizerBase, task: Task) -> list[int]:
    return tokenizer.encode(make_prompt(args, task), verbose=False)  # T5's warns above 512 tokens, which T5 can read


# ------------------------------------------------------------------------------------------------------------- Reward

LEVELS = {"match": 1.0, "some_rows": 0.2, "wrong_rows": 0.0, "unknown_name": -0.3, "syntax_error": -0.6, "write": -1.0}
WRITE = r"(?i)(^|;) ?(insert|replace|update|delete|drop|create|alter|attach|detach|vacuum|reindex)\b"


def compute_reward(
    task: Task, query: str, rule: sql.Rule = "sound", twins: int = sql.DEFAULT_TWINS, timeout: float = 30.0
) -> tuple[float, dict[str, float]]:
    """A reward from -1 to 1, and its parts. The levels lie so far apart that no other part can change their order."""
    result = sql.execute(task.db, query, timeout=timeout).checked()
    wanted, got = count_rows(sql.execute(task.db, task.gold, timeout=timeout)), count_rows(result)
    shared = (wanted & got).total() if sql.tables_of(query, result) else 0  # a constant shares no row
    rows = {
        "overlap": shared / max(1, (wanted | got).total()),
        "precision": shared / max(1, got.total()),
        "recall": shared / max(1, wanted.total()),
        "f1": 2 * shared / max(1, wanted.total() + got.total()),
    }
    missing = len(sql_rewrite.find_clauses(task.gold) - sql_rewrite.find_clauses(query))

    if not result.error:
        matches = sql.match(task.db, task.gold, query, rule=rule, twins=twins, timeout=timeout)
        level = "match" if matches else "some_rows" if shared else "wrong_rows"
    elif result.error == "not authorized" or re.search(WRITE, re.sub(sql.QUOTED, "", sql.clean(query))):
        level = "write"  # the sandbox has refused it already; the words only tell which kind of failure this was
    elif result.error.startswith(("no such table", "no such column", "ambiguous column")):
        level = "unknown_name"
    else:
        level = "syntax_error"  # or any other failure, such as a timeout

    reward = LEVELS[level]
    if level not in ("match", "write"):
        reward += 0.5 * sum(rows.values()) / len(rows) - 0.02 * missing  # of 8 clauses, so under the gap of 0.2
    return reward, rows | {"missing_clauses": float(missing)} | {name: float(name == level) for name in LEVELS}


def count_rows(result: sql.Result) -> Counter:
    """A multiset of rows, in which the order of columns does not count."""
    return Counter(frozenset(Counter(row).items()) for row in result.rows)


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


def score_queries(args: Args, reward: Reward, tasks: list[Task], queries: list[str]) -> tuple[Tensor, dict]:
    """Each query's reward and the parts of it, checked, since the function may be anyone's."""
    with ThreadPoolExecutor(args.sql_workers) as pool:
        returned = list(pool.map(reward, tasks, queries))
    for result in returned:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ValueError(f"compute_reward must return a number and a dict, not {result!r}")
        if result[1].keys() != returned[0][1].keys():
            raise ValueError(f"compute_reward must always give the same keys, not {returned[0][1]} and {result[1]}")
    values, parts = zip(*returned, strict=True)
    columns = {key: rewards.mix({f"part {key!r}": [part[key] for part in parts]}, len(tasks)) for key in parts[0]}
    return rewards.mix({"compute_reward": values}, len(tasks)), columns


# ------------------------------------------------------------------------------------------------------------ Rollout


class Agent(torch.nn.Module):
    """The policy, with its tokenizer and a value head on its decoder."""

    def __init__(self, policy: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype) -> None:
        super().__init__()
        self.policy, self.tokenizer, self.device = policy, tokenizer, policy.device
        self.autocast = partial(torch.autocast, policy.device.type, torch.bfloat16, dtype == torch.bfloat16)
        self.value_head = torch.nn.Linear(policy.get_output_embeddings().in_features, 1, device=policy.device)
        for weight in self.value_head.parameters():
            torch.nn.init.zeros_(weight)
        # Every output starts with these, such as BART's `<s>`. They are given, so they are not actions.
        opening = [token for token in tokenizer(text_target="").input_ids[:-1] if token in tokenizer.all_special_ids]
        self.prefix = [policy.generation_config.decoder_start_token_id, *opening]

    def encode(self, completions: list[Completion]) -> tuple[Tensor, Tensor, EncoderDecoderCache]:
        """The encoder's states, their mask and a decoder's cache, a row for each completion. A source runs once."""
        sources: dict[tuple[int, ...], int] = {}
        rows = [sources.setdefault(tuple(completion.source), len(sources)) for completion in completions]
        ids, mask = pad(list(sources), self.device), pad([[1] * len(source) for source in sources], self.device)
        states = self.policy.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        # One token through the decoder gives its keys and values of each source, so a group shares those too.
        given = {"encoder_hidden_states": states, "encoder_attention_mask": mask, "use_cache": True}
        shared = self.policy.get_decoder()(input_ids=ids[:, :1], **given).cache.cross_attention_cache
        shared.batch_select_indices(torch.tensor(rows, device=self.device))
        return states[rows], mask[rows], EncoderDecoderCache(DynamicCache(), shared)

    def decode(self, states: Tensor, mask: Tensor, cache: object, ids: Tensor) -> tuple[ModelOutput, Tensor]:
        """The model's output after each of `ids`, and the values there: [completions, tokens]."""
        source = {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask}
        output = self.policy(**source, decoder_input_ids=ids, output_hidden_states=True, cache=cache, use_cache=True)
        hidden = output.decoder_hidden_states[-1].float()  # normalised next, as its scale differs between models
        with torch.autocast(self.device.type, enabled=False):
            return output, self.value_head(torch.nn.functional.layer_norm(hidden, hidden.shape[-1:]))[..., 0]

    def save(self, path: Path) -> None:
        files.write(path, lambda new: (self.policy.save_pretrained(new), self.tokenizer.save_pretrained(new)))


def sample(args: Args, probs: Tensor) -> Tensor:
    """A token for each row, [rows, 1], by the inverse CDF: one random number a row, where multinomial takes many."""
    tokens = None
    if args.top_k or args.top_p < 1:
        probs, tokens = probs.topk(min(args.top_k or probs.shape[1], probs.shape[1]))
        probs *= probs.cumsum(dim=1) - probs < args.top_p * probs.sum(dim=1, keepdim=True)
    cdf = probs.cumsum(dim=1)
    picks = torch.searchsorted(cdf, (1 - torch.rand(len(cdf), 1).to(cdf.device)) * cdf[:, -1:])
    return picks if tokens is None else tokens.gather(1, picks)


@torch.no_grad()
def rollout(args: Args, agent: Agent, completions: list[Completion], temperature: float) -> list[str]:
    """Write the completions in place, greedily at temperature 0, and return their text."""
    stops = {agent.tokenizer.eos_token_id, *np.ravel(agent.policy.generation_config.eos_token_id)}
    fit = [row for row, completion in enumerate(completions) if len(completion.source) <= args.max_input_tokens]
    for rows in tqdm(split_by_tokens(completions, fit, args.rollout_tokens), "sampling", delay=30, leave=False):
        batch, running = [completions[row] for row in rows], list(range(len(rows)))
        ids = torch.tensor([agent.prefix] * len(batch), device=agent.device)
        with agent.autocast():
            states, mask, cache = agent.encode(batch)
            while running:
                output, values = agent.decode(states, mask, cache, ids)
                logprobs = (output["logits"][:, -1].float() / (temperature or 1.0)).log_softmax(dim=1)
                probs = logprobs.exp()
                entropies = -(probs * logprobs).sum(dim=1)
                if entropies.isnan().any():
                    sys.exit(DIVERGED)
                ids = sample(args, probs) if temperature else probs.argmax(dim=1, keepdim=True)
                tokens, chosen = ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist()
                for row in running:
                    batch[row].actions.append(tokens[row])
                    batch[row].logprobs.append(chosen[row])
                    batch[row].values.append(values[row, -1].item())
                    batch[row].entropies.append(entropies[row].item())
                    batch[row].cut = tokens[row] not in stops and len(batch[row].actions) == args.max_new_tokens
                running = [row for row in running if tokens[row] not in stops and not batch[row].cut]
                if 0 < len(running) <= 0.75 * len(batch):  # dropping rows copies the cache, so wait for several
                    cache.batch_select_indices(torch.tensor(running, device=agent.device))
                    states, mask, ids = states[running], mask[running], ids[running]
                    batch, running = [batch[row] for row in running], list(range(len(running)))
    outputs = [completion.actions if completion.cut else completion.actions[:-1] for completion in completions]
    return [str(agent.tokenizer.decode(output, skip_special_tokens=True)).strip() for output in outputs]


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


def choose_kl_coef(args: Args, last: dict[str, float]) -> float:
    """The price of KL in a step, adapted from the metrics of the step before."""
    if not args.kl_coef or "losses/kl" not in last:
        return args.kl_coef
    kl_coef = last["charts/kl_coef"]
    if last["losses/kl"] > 1.5 * args.kl_target:
        kl_coef *= 1 + args.kl_rate
    elif last["losses/kl"] < 0.5 * args.kl_target:
        kl_coef *= 1 - args.kl_rate
    return min(max(kl_coef, args.kl_coef_min), args.kl_coef_max)


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def action_logprobs(agent: Agent, batch: list[Completion], temperature: float) -> tuple[Tensor, Tensor]:
    """The actions' log-probabilities, padded with 0, and the values before them: each [completions, tokens]."""
    ids = pad([agent.prefix + completion.actions for completion in batch], agent.device)
    real = pad([[True] * len(completion.actions) for completion in batch], agent.device)
    with agent.autocast():
        output, values = agent.decode(*agent.encode(batch), ids[:, :-1])
    first = len(agent.prefix) - 1  # the position that predicts the first action
    rows = zip(output["logits"], ids[:, 1:, None], strict=True)  # a row at a time, or the softmax waits for memory
    picked = [(logits.float() / temperature).log_softmax(dim=1).gather(1, tokens) for logits, tokens in rows]
    logprobs = torch.stack(picked)[:, first:, 0]
    return logprobs * real, values[:, first:]


def optimizer_step(args: Args, optimizer: Optimizer, learning_rates: list[float]) -> float:
    """With one rate for the policy and one for the value head."""
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        group["lr"] = learning_rate
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm).item()
    if not np.isfinite(norm):
        sys.exit(DIVERGED)
    optimizer.step()
    optimizer.zero_grad()
    return norm


# --------------------------------------------------------------------------------------------------------- Evaluation


def evaluate(args: Args, agent: Agent, reward: Reward, tasks: list[Task], samples: int = 0) -> dict:
    """Write `samples` queries for each question, or with none one greedily. Returns a summary and the records."""
    size = samples or 1
    asked = [task for task in tasks for _ in range(size)]
    completions = [Completion(encode_prompt(args, agent.tokenizer, task)) for task in asked]
    torch.manual_seed(args.seed)
    queries = rollout(args, agent, completions, args.temperature if samples else 0)
    values, parts = score_queries(args, reward, asked, queries)
    with ThreadPoolExecutor(args.sql_workers) as pool:
        written = list(pool.map(partial(sql_scores.judge_query, args.twins, args.sql_timeout), asked, queries))
    for row, each in enumerate(written):
        each |= {"answer": queries[row], "cut": completions[row].cut, "reward": values[row].item()}
        each["reward_parts"] = {name: column[row].item() for name, column in parts.items()}
    records = []
    for number, task in enumerate(tasks):
        group = written[number * size : (number + 1) * size]
        records.append(sql_scores.make_record(task, make_prompt(args, task), group, ["score", "guarded", "reward"]))
    too_long = sum(not completion.actions for completion in completions) // size
    return results.summarise(records, **describe(completions), too_long=too_long)


def report(args: Args, run: "Run", reward: Reward, tasks: list[Task]) -> dict:
    def score(stage: str) -> dict:
        return evaluate(args, load_agent(args, run.model_of(stage)), reward, tasks, args.eval_samples)

    scored = run.score_stages(score)
    records = scored["model" if args.eval_only else "rl"]["records"]
    sql_tasks.write_for_spider(run.dir, tasks, [record["output"][0]["answer"] for record in records])
    results.print_change(scored, lambda record: record["output"][0]["answer"])
    about = {} if args.eval_only else {"best_step": run.kept_step()}
    return run.write_results(scored, metric="execution_accuracy", rule=tasks[0].rule, **about)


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


def load_agent(args: Args, source: str) -> Agent:
    """With a vocabulary that can write all of ASCII's punctuation, which T5's own cannot."""
    device, dtype = choose_hardware(args)
    tokenizer, added = sql_vocabulary.load_tokenizer(source)
    policy = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    if len(tokenizer) > policy.get_input_embeddings().num_embeddings:
        policy.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in policy.get_input_embeddings(), policy.get_output_embeddings():
        for token, words in added.items():  # a new sign starts from the words of its name, such as "less-than sign"
            table.weight.data[token] = table.weight.data[words].mean(dim=0)
    return Agent(policy.to(device), tokenizer, dtype).eval()  # dropout stays off, or the ratio would be noise


def check_model(args: Args, source: str) -> None:
    config = transformers.AutoConfig.from_pretrained(source)
    if not config.is_encoder_decoder:
        raise ValueError(f"--model {source} is not an encoder-decoder, such as T5 or BART")
    limit = getattr(config, "max_position_embeddings", None)
    if limit and limit < max(args.max_input_tokens, args.max_new_tokens + 1):
        raise ValueError(f"--model {source} has {limit} positions: lower --max-input-tokens or --max-new-tokens")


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


def make_targets(args: Args, tokenizer: PreTrainedTokenizerBase, tasks: list[Task]) -> dict[Task, Completion]:
    """The warm start's targets. A gold query that the tokenizer cannot write is left out."""
    golds, tasks = {}, sql_tasks.with_queries(tasks, args.sql_timeout)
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


def warm_start(args: Args, run: Run, agent: Agent, optimizer: Optimizer, golds: dict, finish_step: Callable) -> None:
    """Supervised steps, saved to sft/. They are logged counting up to step 0."""
    metrics, steps = {}, args.sft_steps if golds else 0
    for number in tqdm(range(len(run.history) + 1, steps + 1), "warm start"):
        start = time.perf_counter()
        tasks = sql_tasks.draw(list(golds), number, args.sft_batch_size, f"{args.seed} sft")
        batch = [golds[task] for task in tasks]
        total_tokens = sum(len(gold.actions) for gold in batch)
        metrics = {"losses/sft": 0.0}
        for rows in split_by_tokens(batch, range(len(batch)), args.micro_batch_tokens):
            logprobs, _ = action_logprobs(agent, [batch[row] for row in rows], temperature=1.0)
            loss = -logprobs.sum() / total_tokens
            loss.backward()
            metrics["losses/sft"] += loss.item()
        schedule = min(number / (0.05 * steps), 1 - (number - 1) / steps)
        metrics["losses/grad_norm"] = optimizer_step(args, optimizer, [args.sft_learning_rate * schedule, 0.0])
        metrics["time/sft"] = time.perf_counter() - start
        if number < steps:
            finish_step(number - steps, metrics)
    agent.save(run.dir / "sft")
    optimizer.state.clear()
    finish_step(0, metrics)


def train_ppo(args: Args, run: Run, reward_of: Reward, golds: dict, train: list[Task], val: list[Task]) -> None:
    agent = load_agent(args, args.model)
    groups = [{"params": agent.policy.parameters()}, {"params": agent.value_head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    if "best" in run.saved and run.kept_step() != run.step:  # a folder of format 1 may not have its model/ yet
        kept = load_agent(args, f"{run.dir}/sft")
        kept.policy.load_state_dict(run.saved.pop("best") if run.kept_step() else {}, strict=False)  # 0 is sft/
        kept.save(run.dir / "model")
    if run.history:
        agent.policy.load_state_dict(run.saved.pop("policy"))
        agent.value_head.load_state_dict(run.saved.pop("value_head"))
        optimizer.load_state_dict(copy.deepcopy(run.saved.pop("optimizer")))

    def finish_step(step: int, metrics: dict[str, float], episodes: Sequence[dict] = ()) -> None:
        if val and run.is_due(step, args.eval_every, args.sft_eval_every):
            run.validate(step, metrics, lambda: evaluate(args, agent, reward_of, val))
        run.log(step, metrics, episodes)
        if run.must_save():
            weights = {"policy": agent.policy.state_dict(), "value_head": agent.value_head.state_dict()}
            run.save(agent.save, **weights, optimizer=optimizer.state_dict())

    if run.step < 0:
        warm_start(args, run, agent, optimizer, golds, finish_step)
    elif run.kept_step() == run.step:  # in case the run was killed between its checkpoint and model/
        agent.save(run.dir / "model")
    reference = load_agent(args, f"{run.dir}/sft").requires_grad_(False) if args.kl_coef else None

    for step in (bar := tqdm(range(run.step + 1, args.total_steps + 1), "PPO")):
        # Sample a group of queries for each question.
        start = time.perf_counter()
        torch.manual_seed(args.seed * 1_000_003 + step)
        drawn = sql_tasks.draw(train, step, args.questions_per_step, f"{args.seed} rl")
        tasks = [task for task in drawn for _ in range(args.group_size)]
        completions = [Completion(encode_prompt(args, agent.tokenizer, task)) for task in tasks]
        texts = rollout(args, agent, completions, args.temperature)
        sampled = time.perf_counter()

        # Score, and compare each with its group.
        reward, parts = score_queries(args, reward_of, tasks, texts)
        centred = rewards.group_advantages(reward.view(-1, args.group_size), scale="none").flatten()
        centred = centred if args.group_size > 1 else reward
        scored = time.perf_counter()

        # Each token pays for its KL from the start. The sampler's own record serves as the old policy.
        old_logprobs = pad([completion.logprobs for completion in completions], agent.device)  # [completions, tokens]
        old_values = pad([completion.values for completion in completions], agent.device)
        mask = pad([[1.0] * len(completion.actions) for completion in completions], agent.device)
        kl, kl_coef = torch.zeros_like(mask), choose_kl_coef(args, run.history[-1])
        if reference:
            for rows in split_by_tokens(completions, range(len(completions)), args.micro_batch_tokens):
                ref_logprobs, _ = action_logprobs(reference, [completions[row] for row in rows], args.temperature)
                cells = rows, slice(ref_logprobs.shape[1])  # these rows, up to their longest output
                kl[cells] = old_logprobs[cells] - ref_logprobs
        advantages, returns = compute_gae(args, centred.to(agent.device), kl_coef * kl, old_values, mask)
        value_errors, targets = advantages[mask.bool()], returns[mask.bool()]  # for the value head's metric
        advantages = rewards.whiten(advantages, mask) * bool(centred.any())  # with all tied, it would scale up noise

        # Update. A group stays in one minibatch, where it shares its encoder pass.
        schedule = min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            schedule *= 1 - (step - 1) / args.decay_steps
        learning_rates = [args.learning_rate * schedule, args.value_learning_rate * schedule]
        stats: list[dict[str, float]] = []  # of each update
        for _ in range(args.update_epochs):
            shuffled = torch.arange(len(completions)).view(-1, args.group_size)[torch.randperm(len(drawn))]
            for minibatch in shuffled.tensor_split(args.num_minibatches):
                stats.append(defaultdict(float))
                total_tokens = int(mask[minibatch].sum())
                for rows in split_by_tokens(completions, minibatch.flatten().tolist(), args.micro_batch_tokens):
                    logprobs, values = action_logprobs(agent, [completions[row] for row in rows], args.temperature)
                    cells = rows, slice(logprobs.shape[1])
                    fixed = old_logprobs[cells], old_values[cells], advantages[cells], returns[cells], mask[cells]
                    loss, means = ppo_loss(args, logprobs, values, *fixed, total_tokens)
                    loss.backward()
                    means["sampler_gap"] = (logprobs - old_logprobs[cells]).abs().sum() / total_tokens
                    for name, mean in means.items():
                        stats[-1][name] += mean.item()
                stats[-1]["grad_norm"] = optimizer_step(args, optimizer, learning_rates)

        # Log.
        compared = reward.view(-1, args.group_size) if args.group_size > 1 else reward[None]
        metrics = (
            {f"losses/{name}": fmean(update[name] for update in stats) for name in stats[0]}
            | {
                "losses/sampler_gap": stats[0]["sampler_gap"],  # only the first update has the weights that sampled
                "losses/explained_variance": 1
                - float(value_errors.var(correction=0) / (targets.var(correction=0) + 1e-8)),
                "losses/kl": kl.sum(dim=1).mean().item(),
                "charts/reward": reward.mean().item(),
                "charts/no_signal": (compared == compared[:, :1]).all(dim=1).float().mean().item(),
                "charts/kl_coef": kl_coef,
                "charts/learning_rate": learning_rates[0],
                "time/sampling": sampled - start,
                "time/sql": scored - sampled,
                "time/update": time.perf_counter() - scored,
                "time/rl": time.perf_counter() - start,
            }
        )
        metrics |= {f"charts/{name}": value for name, value in describe(completions).items()}
        metrics |= {f"reward/{name}": column.mean().item() for name, column in parts.items()}
        bar.set_postfix(reward=metrics["charts/reward"], kl=metrics["losses/kl"])
        episodes = [{"question": task.question, "answer": text} for task, text in zip(tasks, texts, strict=True)]
        finish_step(step, metrics, results.with_rewards(episodes, reward, centred))
        results.warn_of_no_signal(run.history, explain_ties(metrics))


def main(args: Args) -> dict:
    transformers.logging.disable_progress_bar()
    go_on = ""  # what to tell the user if the run stops, once it has begun
    try:
        with ExitStack() as cleanup:
            check_args(args)
            sql.configure(args.sql_workers)
            reward = choose_reward(args)
            loaded, val, test = load_data(args)  # first, so that a mistake in it shows before any model loads
            check_model(args, args.model)
            tokenizer, _ = sql_vocabulary.load_tokenizer(args.model)
            train = [task for task in loaded if len(encode_prompt(args, tokenizer, task)) <= args.max_input_tokens]
            if loaded and not train:
                raise ValueError("every training prompt is over --max-input-tokens; raise it, or choose --tables")
            score_queries(args, reward, test[:1] * 2, [test[0].gold, ""])  # so that a faulty reward shows now
            golds = make_targets(args, tokenizer, train) if train and args.sft_steps else {}
            run = Run(args, cleanup)
            print(f"{len(train)} training questions ({len(loaded) - len(train)} more are too long), in {run.dir}")
            inputs = {"data": sql_tasks.fingerprint([loaded, val, test]), "model": files.digest_model(args.model)}
            run.load(inputs, references=[task.gold for task in test])
            if run.finished:
                return results.print_table(run.dir, PRINTED)

            go_on = run_folder.how_to_go_on(run.dir, args.save, args.report)
            run.start()
            if not args.eval_only:
                train_ppo(args, run, reward, golds, train, val)
            return report(args, run, reward, test) if args.report else {}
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
