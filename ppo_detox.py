"""PPO for detoxification: an encoder-decoder rewrites toxic text, and the task's own metrics give the reward.

    python ppo_detox.py                      # the bundled sample, on a laptop
    python ppo_detox.py --data path/to/paradetox.tsv

1. Warm start: imitate the reference rewrites.
2. Draw some sources, and sample rewrites of them. A value head guesses the reward to come at each token.
3. Frozen judges score each rewrite: is it toxic, does it keep the meaning, is it fluent? Mix that into one reward.
4. Each token pays for its KL from the frozen start, and the last one gets the reward. GAE makes advantages of that.
5. Update on the clipped policy and value losses, in several epochs of minibatches. Adapt the KL's price, and go to 2.

Sources: PPO (arXiv:1707.06347), GAE (arXiv:1506.02438), ParaDetox (Logacheva et al., ACL 2022) for the task and its
metrics, and github.com/paul2705/Stanford_CS229_Project for the reward.
Departures: the ratio is against the policy that sampled, not the reference; and a source gets several rewrites, whose
mean reward is subtracted, since a new value head cannot tell how hard a source is.
"""

import itertools
import json
import os
import platform
import random
import re
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sacrebleu
import torch
import transformers
import tyro
from torch import Tensor
from tqdm import tqdm
from transformers.modeling_outputs import BaseModelOutput

from common import rewards, tables

FORMAT_VERSION = 1  # of the run folder
PRINTED = ("score", "sta", "sim", "fl", "bleu", "audit")  # the columns of the closing table
SAMPLE = Path(tables.__file__).parent / "samples" / "detox"
JUDGES = {  # by default: the published one, and the bundled sample's light one
    "toxicity": ("unitary/toxic-bert", "word-list"),
    "similarity": ("sentence-transformers/paraphrase-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"),
    "sta": ("s-nlp/roberta_toxicity_classifier", "word-list"),
    "sim": ("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2"),
    "fl": ("textattack/roberta-base-CoLA", "none"),
}


@dataclass
class Args:
    data: str | None = None
    """ParaDetox's folder, or a CSV or TSV file with `toxic` and `neutral...` columns; by default the bundled sample"""
    eval_data: str | None = None
    """the reported split; by default a tenth of --data"""
    val_data: str | None = None
    """the validation split; by default another tenth of --data"""
    train_size: int = 0
    """training sources to draw (0: all)"""

    model: str = "facebook/bart-base"
    """an encoder-decoder's Hub name or folder"""
    init_from: str | None = None
    """a run folder whose last policy and value head take the place of --model and the warm start"""
    run_dir: str | None = None
    """where the run is saved, by default a new folder in runs/; the same command and folder resumes"""
    seed: int = 1
    """seeds the order of sources and the sampling"""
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
    """sources to draw from the reported split (0: all)"""
    val_size: int = 300
    """sources to validate on (0: no validation)"""
    sft_eval_every: int = 0
    """supervised steps between validations (0: only at the end)"""
    eval_every: int = 10
    """RL steps between validations (0: only at the end)"""
    save_every: int = 10
    """RL steps between checkpoints (0: only at the end)"""

    toxicity_model: str | None = None
    """the base reward's toxicity classifier, or word-list; by default unitary/toxic-bert"""
    similarity_model: str | None = None
    """the base reward's sentence encoder; by default sentence-transformers/paraphrase-MiniLM-L6-v2"""
    sta_model: str | None = None
    """J's toxicity classifier, or word-list; by default s-nlp/roberta_toxicity_classifier"""
    sim_model: str | None = None
    """J's sentence encoder; by default sentence-transformers/all-mpnet-base-v2"""
    fl_model: str | None = None
    """J's acceptability classifier, or none for FL = 1; by default textattack/roberta-base-CoLA"""
    audit_model: str | None = None
    """a toxicity classifier that is used in evaluation alone, to show whether the policy only fooled its judges"""
    alpha: float = 0.7
    """the base reward's weight on not being toxic"""
    beta: float = 0.3
    """the base reward's weight on the cosine to the source"""
    min_words: int = 3
    """a rewrite with fewer words, or one that copies its source, loses 0.2 of base reward"""
    j_weight: float = 0.8
    """weight of J, z-scored over the rollout; the base reward takes what J and BLEU leave of 1"""
    j_stride: int = 1
    """J is part of the reward on every so many steps"""
    bleu_weight: float = 0.0
    """weight of sentence BLEU against the references, z-scored over the rollout"""
    bleu_stride: int = 1
    """BLEU is part of the reward on every so many steps"""
    max_input_tokens: int = 128
    """a longer source is left out of training, and scores 0"""
    max_new_tokens: int = 60
    """tokens in a rewrite"""

    sft_steps: int = 60
    """supervised steps before RL (0: none, for models that already rewrite)"""
    sft_batch_size: int = 16
    """sources in a supervised step, each with one of its references"""
    sft_learning_rate: float = 1e-4
    """the warm start's peak learning rate, which then falls to 0"""
    total_steps: int = 20
    """RL steps, each one rollout and its updates"""
    sources_per_step: int = 16
    """sources in a rollout"""
    group_size: int = 4
    """rewrites of each source; above 1, their mean reward is subtracted"""
    temperature: float = 0.8
    """of sampling"""
    top_k: int = 0
    """sample among this many likeliest tokens (0: all); it makes sampling off-policy"""
    top_p: float = 1.0
    """sample among the likeliest tokens that reach this probability; below 1, it makes sampling off-policy"""
    learning_rate: float = 2e-5
    """of AdamW, in RL"""
    value_learning_rate: float = 2e-4
    """of the value head, which starts from nothing"""
    warmup_steps: int = 3
    """RL steps over which the learning rates rise"""
    decay_steps: int | None = None
    """RL steps over which the learning rates fall to 0; by default they stay constant"""
    update_epochs: int = 1
    """passes over each rollout"""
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
    gae_lambda: float = 0.95
    """GAE's lambda: 1 trusts the reward alone, 0 the value head"""
    kl_coef: float = 0.05
    """the first price of a token's KL from the model that RL started from (0: no KL term, and no reference model)"""
    kl_target: float = 3.0
    """the KL summed over a rewrite that the price adapts to"""
    kl_rate: float = 0.1
    """the share by which the price changes in a step (0: it stays)"""
    kl_coef_min: float = 0.001
    """the price adapts no lower"""
    kl_coef_max: float = 1.0
    """the price adapts no higher"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 768
    """tokens in one training pass, with padding; it bounds memory, and does not change the gradient"""
    rollout_tokens: int = 4096
    """source tokens that the sampler holds at once, with padding"""


def check_args(args: Args) -> None:
    positive = {"max_input_tokens", "max_new_tokens", "j_stride", "bleu_stride", "sft_batch_size", "group_size"}
    positive |= {"sources_per_step", "temperature", "top_p", "decay_steps", "update_epochs", "num_minibatches"}
    positive |= {"max_grad_norm", "micro_batch_tokens", "rollout_tokens"}
    for name, value in asdict(args).items():
        if type(value) in (int, float) and (not 0 <= value < float("inf") or (value == 0 and name in positive)):
            raise ValueError(f"{flag(name)} must be {'above 0' if name in positive else '0 or more'}, not {value}")
        if name in ("top_p", "gamma", "gae_lambda", "kl_rate") and value > 1:
            raise ValueError(f"{flag(name)} must be at most 1, not {value}")
    if args.num_minibatches > args.sources_per_step:
        raise ValueError("--num-minibatches must be at most --sources-per-step, as a source's rewrites stay together")
    if args.kl_coef and not args.kl_coef_min <= args.kl_coef <= args.kl_coef_max:
        raise ValueError("--kl-coef must be 0, or lie between --kl-coef-min and --kl-coef-max")
    if args.init_from and args.eval_only:
        raise ValueError("--eval-only scores --model: pass the run's model/ folder in place of --init-from")
    if args.init_from and not Path(args.init_from, "checkpoint.pt").is_file():
        raise ValueError(f"--init-from {args.init_from} is not a run folder with a checkpoint.pt")


# ----------------------------------------------------------------------------------------------------------------- Data


@dataclass
class Task:
    source: str
    references: list[str]


def words(text: str) -> tuple[str, ...]:
    """A text without its case, spacing and punctuation."""
    return tuple(re.findall(r"\w+", text.lower()))


def read_tasks(path: Path) -> list[Task]:
    """A task for each source. Rows that repeat a source add their references to it, so no split can part them."""

    def is_header(names: list[str]) -> bool:
        return "toxic" in names and any(name.startswith("neutral") for name in names)

    path = path / "paradetox.tsv" if path.is_dir() else path
    tasks: dict[tuple[str, ...] | str, Task] = {}
    for where, row in tables.read_table(path, is_header, "`toxic` and a column that begins with `neutral`"):
        source = row.get("toxic", "").strip()
        references = [cell.strip() for name, cell in row.items() if name.startswith("neutral") and cell.strip()]
        if not source or not references:
            raise ValueError(f"{where}: {'every `neutral` column' if source else '`toxic`'} is empty")
        task = tasks.setdefault(words(source) or source, Task(source, []))
        task.references = list(dict.fromkeys(task.references + references))
    if not tasks:
        raise ValueError(f"{path}: holds no sentences")
    return list(tasks.values())


def load_data(args: Args) -> list[list[Task]]:
    """The training, validation and reported tasks. The sizes only draw from each split, and move nothing across."""

    def draw(tasks: list[Task], size: int) -> list[Task]:
        return random.Random(args.data_seed).sample(tasks, min(size, len(tasks)))

    train = read_tasks(Path(args.data or SAMPLE / "train.tsv"))
    train, tenth = draw(train, len(train)), max(1, len(train) // 10)
    held = {}
    for name, given in ("test", args.eval_data), ("val", args.val_data):
        if given or not args.data:
            held[name] = read_tasks(Path(given or SAMPLE / f"{name}.tsv"))
        else:
            held[name], train = train[:tenth], train[tenth:]
    test = draw(held["test"], args.eval_size or len(held["test"]))
    if args.eval_only:
        return [[], [], test]
    if not train:
        raise ValueError(f"{args.data}: too few sources to hold some out; add more, or pass --eval-data and --val-data")
    return [train[: args.train_size or None], draw(held["val"], args.val_size), test]


# --------------------------------------------------------------------------------------------------------------- Reward


Judge = Callable[[list[str]], Tensor]  # for each text: a probability, or a sentence encoder's unit vector


def channel_weights(args: Args, step: int) -> dict[str, float]:
    j = args.j_weight if step % args.j_stride == 0 else 0.0
    bleu = args.bleu_weight if step % args.bleu_stride == 0 else 0.0
    scale = max(1.0, j + bleu)
    return {"base": round(max(0.0, 1 - j - bleu), 9), "j": j / scale, "bleu": bleu / scale}


def compute_reward(
    args: Args, judges: dict[str, Judge], weights: dict[str, float], tasks: list[Task], texts: list[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The reward of each rewrite in a rollout, and its raw parts. A channel with no weight is not computed."""
    parts, channels = {}, {}
    if weights["base"]:
        base = torch.zeros(len(texts))
        if args.alpha:
            parts["toxicity"] = judges["toxicity"](texts)
            base += args.alpha * (1 - parts["toxicity"])
        if args.beta:
            parts["cosine"] = cosine(judges["similarity"], tasks, texts)
            base += args.beta * parts["cosine"]
        parts["short"] = torch.tensor([len(text.split()) < args.min_words for text in texts]).float()
        parts["copy"] = copies(tasks, texts)
        channels["base"] = parts["base"] = (base - 0.2 * parts["short"].maximum(parts["copy"])).clamp(-1, 1)
    if weights["j"]:
        parts["sta"] = 1 - judges["sta"](texts)
        parts["sim"] = (1 + cosine(judges["sim"], tasks, texts)) / 2
        parts["fl"] = judges["fl"](texts)
        parts["j"] = (parts["sta"] * parts["sim"] * parts["fl"]).clamp(0, 1)
        channels["j"] = z_score(parts["j"])
    if weights["bleu"]:
        bleus = [sacrebleu.sentence_bleu(text, task.references) for task, text in zip(tasks, texts, strict=True)]
        parts["bleu"] = torch.tensor([bleu.score for bleu in bleus])
        channels["bleu"] = z_score(parts["bleu"])
    named = {name: values.tolist() for name, values in channels.items()}
    return rewards.mix(named, len(texts), [weights[name] for name in named]), parts


def z_score(values: Tensor) -> Tensor:
    return rewards.group_advantages(values[None], clip=2.5)[0]


def cosine(encoder: Judge, tasks: list[Task], texts: list[str]) -> Tensor:
    sources, rewrites = encoder([task.source for task in tasks] + texts).chunk(2)
    return (sources * rewrites).sum(dim=1)


def copies(tasks: list[Task], texts: list[str]) -> Tensor:
    return torch.tensor([words(task.source) == words(text) for task, text in zip(tasks, texts, strict=True)]).float()


def choose_judges(args: Args) -> dict[str, str]:
    """The name of each judge that this run uses."""
    names = {role: getattr(args, f"{role}_model") or usual[not args.data] for role, usual in JUDGES.items()}
    base = not args.eval_only and any(channel_weights(args, step + 1)["base"] for step in range(args.total_steps))
    unused = {"toxicity": not (base and args.alpha), "similarity": not (base and args.beta)}
    names = {role: name for role, name in names.items() if not unused.get(role)}
    if args.audit_model in names.values():
        raise ValueError(f"--audit-model {args.audit_model} also judges the reward or the score; choose another")
    return names | ({"audit": args.audit_model} if args.audit_model else {})


def load_judges(args: Args) -> dict[str, Judge]:
    load_once, judges = cache(load_judge), {}
    for role, name in choose_judges(args).items():
        label = {"similarity": None, "sim": None, "fl": "acceptable"}.get(role, "toxic")
        try:
            judges[role] = load_once(name, label, *choose_hardware(args))
        except Exception as error:
            raise ValueError(f"--{role}-model {name} cannot be loaded: {error}") from error
    return judges


def load_judge(name: str, label: str | None, device: torch.device, dtype: torch.dtype) -> Judge:
    """A classifier's probability of `label`, or with no label an encoder's mean state."""
    if (name, label) == ("none", "acceptable"):
        return lambda texts: torch.ones(len(texts))
    if (name, label) == ("word-list", "toxic"):
        rude = set(words(tables.read_text(SAMPLE / "words.txt")))
        return lambda texts: torch.tensor([not rude.isdisjoint(words(text)) for text in texts]).float()

    kind: Any = transformers.AutoModelForSequenceClassification if label else transformers.AutoModel
    model, loading = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    labels = [model.config.id2label[index].lower() for index in range(model.config.num_labels)]
    if label and loading["missing_keys"]:
        raise ValueError("it is not a trained classifier; tools/fit_judge.py makes one")
    if label and label not in labels and len(labels) > 2:
        raise ValueError(f"none of its labels ({', '.join(labels)}) is {label!r}")
    column = labels.index(label) if label in labels else -1  # of two labels with other names, label 1
    independent = model.config.problem_type == "multi_label_classification" or len(labels) == 1
    model.to(device).eval()

    @torch.no_grad()
    def judge(texts: list[str]) -> Tensor:
        distinct = sorted(dict.fromkeys(texts), key=len)
        scores: dict[str, Tensor] = {}
        for start in range(0, len(distinct), 64):
            batch = distinct[start : start + 64]
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=512, return_tensors="pt").to(device)
            output = model(**inputs)[0].float()
            if label:
                output = (output.sigmoid() if independent else output.softmax(dim=1))[:, column]
            else:
                output = torch.nn.functional.normalize((output * inputs.attention_mask[..., None]).sum(dim=1))
            if not output.isfinite().all():
                raise ValueError(f"the judge {name} returned NaN or infinity")
            scores.update(zip(batch, output.cpu(), strict=True))
        return torch.stack([scores[text] for text in texts])

    return judge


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
    with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = decode(model, *encode(model, completions), ids[:, :-1], use_cache=False)
    logits = output.logits[:, first:][real].float()  # cut after the head, whose input differs between models
    logprobs = PickLogprobs.apply(logits, ids[:, len(prefix) :][real], temperature)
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


def measure(
    judges: dict[str, Judge], tasks: list[Task], texts: list[str]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """ParaDetox's metrics: a summary, and a record of each rewrite. An empty one scores 0 in all of them."""
    columns = {
        "sta": 1 - judges["sta"](texts) >= 0.5,
        "sim": cosine(judges["sim"], tasks, texts),
        "fl": judges["fl"](texts) >= 0.5,
        "copy": copies(tasks, texts),
    }
    if "audit" in judges:
        columns["audit"] = 1 - judges["audit"](texts) >= 0.5
    columns = {"score": (columns["sta"] * columns["sim"] * columns["fl"]).clamp(0, 1)} | columns
    records: list[dict[str, Any]] = []
    for row, (task, text) in enumerate(zip(tasks, texts, strict=True)):
        scores = {name: float(column[row]) if text else 0.0 for name, column in columns.items()}
        records.append({"input": task.source, "output": text, "reference": task.references, "scores": scores})

    summary = {name: float(np.mean([record["scores"][name] for record in records])) for name in columns}
    summary["j_of_means"] = summary["sta"] * summary["sim"] * summary["fl"]
    references: Any = list(itertools.zip_longest(*(task.references for task in tasks)))  # None where there are fewer
    summary["bleu"] = sacrebleu.corpus_bleu(texts, references, force=True).score
    return summary, records


def evaluate(
    args: Args, model: Any, tokenizer: Any, judges: dict[str, Judge], tasks: list[Task]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """`measure` on one greedy rewrite of each source."""
    completions = [Completion(tokenizer.encode(task.source)) for task in tasks]
    texts = rollout(args, model, make_value_head(model), tokenizer, completions, None)
    summary, records = measure(judges, tasks, texts)
    too_long = sum(not completion.actions for completion in completions)
    return summary | describe_completions(completions) | {"too_long": too_long}, records


def paired_gain(before: list[float], after: list[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}


def report(
    args: Args, judges: dict[str, Judge], tasks: list[Task], run_dir: Path, history: list, tracker: Any
) -> dict[str, Any]:
    """Score each stage on the reported split, once all training is over, and write the results."""
    stages = {"sft": str(run_dir / "sft"), "rl": str(run_dir / "model")}
    scored = {}
    for stage, source in ({"copy": ""} | ({"model": args.model} if args.eval_only else stages)).items():
        name = {"sft": "step_0", "rl": f"step_{args.total_steps}"}.get(stage, stage)
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():  # so each set of weights meets the reported split once, also when a run is extended
            print(f"scoring {stage} on {len(tasks)} held-out sources")
            start = time.perf_counter()
            if stage == "copy":
                summary, records = measure(judges, tasks, [task.source for task in tasks])
            else:
                model = load_model(source, *choose_hardware(args))
                summary, records = evaluate(args, model, load_tokenizer(source), judges, tasks)
            write_json(file, {"summary": summary, "records": records, "seconds": time.perf_counter() - start})
        scored[stage] = read_json(file)

    write_lines(run_dir / "predictions.jsonl", map(json.dumps, scored[stage]["records"]))
    results: dict[str, Any] = {"metric": "J", "judges": choose_judges(args), "n": len(tasks)}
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


def load_tokenizer(source: str | Path) -> Any:
    options = {"clean_up_tokenization_spaces": False, "split_special_tokens": True}
    return transformers.AutoTokenizer.from_pretrained(source, **options)


def load_model(source: str | Path, device: torch.device, dtype: torch.dtype) -> Any:
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=dtype)
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = SharingLinear
    return model.to(device).eval()  # dropout stays off in training too, or the ratio would be noise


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


def draw_indices(count: int, step: int, size: int, seed: str) -> list[int]:
    """Which of `count` examples a step gets, counted from 1. Each epoch has its own order."""
    drawn = []
    for epoch, indices in itertools.groupby(range((step - 1) * size, step * size), lambda index: index // count):
        order = np.random.default_rng(random.Random(f"{seed} {epoch}").getrandbits(63)).permutation(count)
        drawn += [int(order[index % count]) for index in indices]
    return drawn


def teach(args: Args, tokenizer: Any, tasks: list[Task]) -> list[list[Completion]]:
    """The warm start's targets for each source. A reference that the model cannot write is left out."""
    end, special = tokenizer(text_target="").input_ids[-1], set(tokenizer.all_special_ids)
    golds = []
    for task in tasks:
        targets = tokenizer(text_target=task.references, add_special_tokens=False).input_ids
        targets = [ids for ids in targets if len(ids) < args.max_new_tokens and special.isdisjoint(ids)]
        if targets:
            golds.append([Completion(tokenizer.encode(task.source), [*ids, end]) for ids in targets])
    if not golds:
        raise ValueError(f"--model {args.model} can write no reference within --max-new-tokens")
    left_out = sum(len(task.references) for task in tasks) - sum(map(len, golds))
    print(f"references left out as too long, or for signs that the tokenizer lacks: {left_out}")
    return golds


def main(args: Args) -> dict[str, Any]:
    run_dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
    source, sft_steps = (f"{args.init_from}/sft", 0) if args.init_from else (args.model, args.sft_steps)
    transformers.logging.disable_progress_bar()
    try:  # Set up, with the data first, so that a mistake in it shows before any model loads.
        check_args(args)
        device, dtype = choose_hardware(args)
        loaded, val, test = load_data(args)
        check_model(args, source)
        tokenizer = load_tokenizer(source)
        train = [task for task in loaded if len(tokenizer.encode(task.source)) <= args.max_input_tokens]
        if loaded and not train:
            raise ValueError("every training source is longer than --max-input-tokens")
        golds = teach(args, tokenizer, train) if train and sft_steps else []
        judges = load_judges(args)
        config = open_run(args, run_dir)
        print("judges:", ", ".join(f"{role} {name}" for role, name in choose_judges(args).items()))
        results_file = run_dir / "results.json"
        if results_file.exists() and read_json(results_file)["total_steps"] == args.total_steps:
            return print_results(run_dir)
        policy = load_model(source, device, torch.float32)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"{len(train)} training sources ({len(loaded) - len(train)} more are too long), {len(val)} for validation")
    tracker = start_tracking(args, run_dir, config["id"]) if args.track else None
    if args.eval_only:
        results = report(args, judges, test, run_dir, [], tracker)
        close_run(args, run_dir, tracker)
        return results

    sampler = load_model(source, device, dtype)
    value_head, prefix = make_value_head(policy), decoder_prefix(policy, tokenizer)
    groups = [{"params": policy.parameters()}, {"params": value_head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    history: list[dict[str, float]] = []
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
        summary, records = evaluate(args, sampler, tokenizer, judges, val)
        log_samples(args, tracker, "val/samples", step, records)
        tqdm.write(f"step {step}: validation score {summary['score']:.3f}")
        return {f"val/{name}": value for name, value in summary.items()} | {"time/val": time.perf_counter() - start}

    def save() -> None:
        state = {"history": history, "policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
        state |= {"value_head": value_head.state_dict(), "kl_coef": kl_coef}
        if args.save:
            write_file(run_dir / "checkpoint.pt", lambda new: torch.save(state, new))

    if (run_dir / "checkpoint.pt").exists():
        state = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
        history, kl_coef = state["history"], state["kl_coef"]
        policy.load_state_dict(state.pop("policy"))
        value_head.load_state_dict(state["value_head"])
        optimizer.load_state_dict(state.pop("optimizer"))
    elif args.init_from:
        state = torch.load(Path(args.init_from, "checkpoint.pt"), map_location="cpu", weights_only=True, mmap=True)
        policy.load_state_dict(state["policy"])
        value_head.load_state_dict(state["value_head"])
    write_lines(run_dir / "metrics.jsonl", map(json.dumps, history))

    if not history:  # Warm start. Its steps are logged counting up to 0, so that RL's are 1, 2, 3 and so on.
        metrics: dict[str, float] = {}
        for step in tqdm(range(1, sft_steps + 1), "warm start"):
            start = time.perf_counter()
            rng = random.Random(f"{args.seed} sft {step}")
            indices = draw_indices(len(golds), step, args.sft_batch_size, f"{args.seed} sft")
            schedule = min(step / (0.05 * sft_steps), 1 - (step - 1) / sft_steps)
            optimizer.param_groups[0]["lr"] = args.sft_learning_rate * schedule
            metrics = sft_update(args, policy, optimizer, prefix, [rng.choice(golds[index]) for index in indices])
            metrics["time/sft"] = time.perf_counter() - start
            if step < sft_steps:
                due = val and args.sft_eval_every and step % args.sft_eval_every == 0
                log(step - sft_steps, metrics | (validate(step - sft_steps) if due else {}))
        save_model(run_dir / "sft", policy, tokenizer)
        log(0, metrics | (validate(0) if val else {}))
        optimizer.state.clear()
        save()

    reference = load_model(run_dir / "sft", device, dtype) if args.kl_coef else None
    done = int(history[-1]["step"])
    for weights_text in dict.fromkeys(str(channel_weights(args, step + 1)) for step in range(args.total_steps)):
        print("reward weights in force:", weights_text)
    for step in (bar := tqdm(range(done + 1, args.total_steps + 1), "PPO", initial=done, total=args.total_steps)):
        # Sample.
        start = time.perf_counter()
        rng = random.Random(f"{args.seed} rl {step}")
        sampler.load_state_dict(policy.state_dict())
        indices = draw_indices(len(train), step, args.sources_per_step, f"{args.seed} rl")
        tasks = [train[index] for index in indices for _ in range(args.group_size)]
        completions = [Completion(tokenizer.encode(task.source)) for task in tasks]
        texts = rollout(args, sampler, value_head, tokenizer, completions, rng)
        sampled = time.perf_counter()

        # Score.
        weights = channel_weights(args, step)
        raw, parts = compute_reward(args, judges, weights, tasks, texts)
        scores = raw
        if args.group_size > 1:
            scores = rewards.group_advantages(raw.view(-1, args.group_size), scale="none").flatten()
        scored = time.perf_counter()

        # Update, with each token paying for its KL from the start.
        kl = measure_kl(args, reference, prefix, completions) if reference else torch.zeros(len(tasks), 1)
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
        metrics |= {f"weights/{channel}": weight for channel, weight in weights.items()}
        metrics |= {
            "charts/reward": raw.mean().item(),
            "charts/learning_rate": args.learning_rate * schedule,
            "time/sampling": sampled - start,
            "time/judges": scored - sampled,
            "time/update": updated - scored,
            "time/rl": updated - start,
        }
        bar.set_postfix(reward=metrics["charts/reward"], kl=metrics["losses/kl"])
        last = step == args.total_steps
        if val and (last or (args.eval_every and step % args.eval_every == 0)):
            metrics |= validate(step)
        log(step, metrics)
        if last or (args.save_every and step % args.save_every == 0):
            save()

    save_model(run_dir / "model", policy, tokenizer)
    results = report(args, judges, test, run_dir, history, tracker) if args.report else {}
    close_run(args, run_dir, tracker)
    return results


def cli() -> None:
    main(parse_args())


if __name__ == "__main__":
    cli()
