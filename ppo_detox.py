"""PPO for detoxification: an encoder-decoder rewrites toxic text, and the task's own metrics give the reward.

    python ppo_detox.py                      # the bundled sample, on a laptop
    python ppo_detox.py --data path/to/paradetox.tsv

1. Warm start: imitate the reference rewrites.
2. Draw some sources, and sample rewrites of them. A value head guesses, at each token, the lead over the group.
3. Frozen judges give J = STA (not toxic) x SIM (same meaning) x FL (fluent). Mix it with a base reward and BLEU.
4. Each token pays for its KL from the frozen start, and the last one gets the reward. GAE makes advantages of that.
5. Update on the clipped policy and value losses, in several epochs of minibatches. Adapt the KL's price, and go to 2.

Sources: PPO (arXiv:1707.06347), GAE (arXiv:1506.02438), ParaDetox (Logacheva et al., ACL 2022) for the task and its
metrics, and github.com/paul2705/Stanford_CS229_Project for the reward.
Departures: the ratio is against the policy that sampled, not the reference; and a source gets several rewrites, whose
mean reward is subtracted, since a new value head cannot tell how hard a source is.
"""

import copy
import json
import os
import random
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import sacrebleu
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

from common import batches, detox_tasks, files, results, rewards, run_folder, tables
from common.completions import Completion, describe, explain_ties, split_by_tokens
from common.detox_tasks import Judge, Task

PRINTED = ("score", "sta", "sim", "fl", "bleu", "audit")  # the columns of the closing table
JUDGES = {  # by default: the published one, and the bundled sample's light one
    "toxicity": ("unitary/toxic-bert", "word-list"),
    "similarity": ("sentence-transformers/paraphrase-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"),
    "sta": ("s-nlp/roberta_toxicity_classifier", "word-list"),
    "sim": ("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2"),
    "fl": ("textattack/roberta-base-CoLA", "none"),
}
DIVERGED = "error: training diverged; start a new run with a lower --learning-rate or --sft-learning-rate"


@dataclass
class Args:
    data: str | None = None
    """ParaDetox's folder, or a table with `toxic` and `neutral...` columns; by default the bundled sample"""
    eval_data: str | None = None
    """the reported split; by default a tenth of --data"""
    val_data: str | None = None
    """the validation split; by default another tenth of --data"""
    train_size: int = 0
    """training sources to draw (0: all)"""

    model: str = "facebook/bart-base"
    """an encoder-decoder's Hub name or folder"""
    init_from: str | None = None
    """a run folder whose last policy and value head take the place of --model and the warm start; keep it to resume"""
    run_dir: str | None = None
    """an empty folder for the run, by default a new one in runs/; a run's own folder resumes it, with its flags"""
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
    """sources to validate on (0: no validation, and the last weights are kept)"""
    sft_eval_every: int = 0
    """supervised steps between validations (0: only at the end)"""
    eval_every: int = 10
    """RL steps between validations (0: only at the end)"""
    keep: Literal["best", "last"] = "last"
    """which weights become model/: the last, or the best on validation, where RL's start is a candidate too"""
    save_every: int = 10
    """RL steps between checkpoints; in the warm start, ten times as many (0: only at the end of a stage)"""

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
    positive = """max_input_tokens max_new_tokens j_stride bleu_stride sft_batch_size group_size sources_per_step top_p
        temperature decay_steps update_epochs num_minibatches max_grad_norm micro_batch_tokens rollout_tokens"""
    unsigned = """train_size eval_size val_size sft_eval_every eval_every save_every alpha beta min_words j_weight top_k
        bleu_weight sft_steps sft_learning_rate total_steps learning_rate value_learning_rate warmup_steps clip_coef
        value_clip_coef vf_coef gamma gae_lambda kl_coef kl_target kl_rate kl_coef_min kl_coef_max"""
    for name in positive.split() + unsigned.split():
        value, least = getattr(args, name), "above 0" if name in positive.split() else "0 or more"
        if value is not None and (not 0 <= value < np.inf or (value == 0 and least == "above 0")):
            raise ValueError(f"--{name.replace('_', '-')} must be {least}, not {value}")
    if max(args.top_p, args.gamma, args.gae_lambda, args.kl_rate) > 1:
        raise ValueError("--top-p, --gamma, --gae-lambda and --kl-rate must be at most 1")
    if args.num_minibatches > args.sources_per_step:
        raise ValueError("--num-minibatches must be at most --sources-per-step, as a source's rewrites stay together")
    if args.kl_coef and not args.kl_coef_min <= args.kl_coef <= args.kl_coef_max:
        raise ValueError("--kl-coef must be 0, or lie between --kl-coef-min and --kl-coef-max")
    if args.init_from and args.eval_only:
        raise ValueError("--eval-only scores --model: pass the run's model/ folder in place of --init-from")
    if args.init_from and not Path(args.init_from, "checkpoint.pt").is_file():
        raise ValueError(f"--init-from {args.init_from} is not a run folder with a checkpoint.pt")
    run_folder.check_flags(asdict(args))
    choose_hardware(args)


# ----------------------------------------------------------------------------------------------------------------- Data


def load_data(args: Args) -> list[list[Task]]:
    """The training, validation and reported tasks. The sizes only draw from each split, and move nothing across."""
    train, val, test = detox_tasks.load_splits(args.data, args.eval_data, args.val_data, args.data_seed)
    test = detox_tasks.draw(test, args.eval_size or len(test), args.data_seed)
    if args.eval_only:
        return [[], [], test]
    if not train:
        raise ValueError(f"{args.data}: too few sources to hold some out; add more, or pass --eval-data and --val-data")
    return [train[: args.train_size or None], detox_tasks.draw(val, args.val_size, args.data_seed), test]


# --------------------------------------------------------------------------------------------------------------- Reward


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
    has_text = torch.tensor([bool(text) for text in texts])  # an empty rewrite earns 0, though no judge objects to it
    if weights["base"]:
        base = torch.zeros(len(texts))
        if args.alpha:
            parts["toxicity"] = judges["toxicity"](texts)
            base += args.alpha * (1 - parts["toxicity"])
        if args.beta:
            parts["cosine"] = detox_tasks.cosine(judges["similarity"], tasks, texts)
            base += args.beta * parts["cosine"]
        parts["short"] = torch.tensor([len(text.split()) < args.min_words for text in texts]).float()
        parts["copy"] = detox_tasks.copies(tasks, texts)
        channels["base"] = parts["base"] = (base - 0.2 * parts["short"].maximum(parts["copy"])).clamp(-1, 1) * has_text
    if weights["j"]:
        parts["sta"] = 1 - judges["sta"](texts)
        parts["sim"] = (1 + detox_tasks.cosine(judges["sim"], tasks, texts)) / 2  # evaluation takes the plain cosine
        parts["fl"] = judges["fl"](texts)
        parts["j"] = (parts["sta"] * parts["sim"] * parts["fl"]).clamp(0, 1) * has_text
        channels["j"] = rewards.z_score(parts["j"], clip=2.5)
    if weights["bleu"]:
        bleus = [sacrebleu.sentence_bleu(text, task.references) for task, text in zip(tasks, texts, strict=True)]
        parts["bleu"] = torch.tensor([bleu.score for bleu in bleus])
        channels["bleu"] = rewards.z_score(parts["bleu"], clip=2.5)
    named = {name: values.tolist() for name, values in channels.items()}
    return rewards.mix(named, len(texts), [weights[name] for name in named]), parts


def choose_judges(args: Args) -> dict[str, str]:
    """The name of each judge that this run uses."""
    is_sample = not (args.data or args.eval_data or args.val_data)
    names = {role: getattr(args, f"{role}_model") or usual[is_sample] for role, usual in JUDGES.items()}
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
        rude = set(detox_tasks.words(tables.read_text(detox_tasks.SAMPLE / "words.txt")))
        return lambda texts: torch.tensor([not rude.isdisjoint(detox_tasks.words(text)) for text in texts]).float()

    kind = transformers.AutoModelForSequenceClassification if label else transformers.AutoModel
    model, loading = kind.from_pretrained(name, dtype=dtype, use_kernels=False, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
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

    if label and label not in labels:
        detox_tasks.check_direction(judge, label)
    return judge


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


def evaluate(args: Args, agent: Agent, judges: dict[str, Judge], tasks: list[Task]) -> dict:
    """ParaDetox's metrics on one greedy rewrite of each source."""
    completions = [Completion(agent.tokenizer.encode(task.source)) for task in tasks]
    scored = detox_tasks.measure(judges, tasks, rollout(args, agent, completions, temperature=0))
    scored["summary"] |= describe(completions) | {"too_long": sum(not each.actions for each in completions)}
    return scored


def report(args: Args, run: "Run", judges: dict[str, Judge], tasks: list[Task]) -> dict:
    def score(stage: str) -> dict:
        if stage == "copy":
            return detox_tasks.measure(judges, tasks, [task.source for task in tasks])
        return evaluate(args, load_agent(args, run.model_of(stage)), judges, tasks)

    scored = run.score_stages(score, baselines=["copy"])
    results.print_change(scored, lambda record: record["output"])
    return run.write_results(scored, metric="J", judges=choose_judges(args))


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


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    options = {"clean_up_tokenization_spaces": False, "split_special_tokens": True}
    return transformers.AutoTokenizer.from_pretrained(source, **options)


def load_agent(args: Args, source: str) -> Agent:
    device, dtype = choose_hardware(args)
    policy = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    return Agent(policy.to(device), load_tokenizer(source), dtype).eval()  # no dropout, or the ratio would be noise


def check_model(args: Args, source: str) -> None:
    config = transformers.AutoConfig.from_pretrained(source)
    if not config.is_encoder_decoder:
        raise ValueError(f"--model {source} is not an encoder-decoder, such as T5 or BART")
    limit = getattr(config, "max_position_embeddings", None)
    if limit and limit < max(args.max_input_tokens, args.max_new_tokens + 1):
        raise ValueError(f"--model {source} has {limit} positions: lower --max-input-tokens or --max-new-tokens")


def fingerprint(args: Args, source: str, splits: list[list[Task]]) -> dict[str, str]:
    """Of what the scores depend on. Judges that serve the reward alone are left out, as its code is."""
    judges = {role: name for role, name in choose_judges(args).items() if role not in ("toxicity", "similarity")}
    models = {f"{role} judge": name for role, name in judges.items() if name not in ("word-list", "none")}
    inputs = {role: files.digest_model(name) for role, name in (models | {"model": source}).items()}
    return inputs | {"data": files.digest(value=splits)}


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


def make_targets(args: Args, tokenizer: PreTrainedTokenizerBase, tasks: list[Task]) -> list[list[Completion]]:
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


def warm_start(args: Args, run: Run, agent: Agent, optimizer: Optimizer, golds: list, finish_step: Callable) -> None:
    """Supervised steps, saved to sft/. They are logged counting up to step 0."""
    metrics, steps = {}, args.sft_steps if golds else 0
    for number in tqdm(range(len(run.history) + 1, steps + 1), "warm start"):
        start = time.perf_counter()
        rng = random.Random(f"{args.seed} sft {number}")
        batch = [rng.choice(each) for each in batches.draw(golds, number, args.sft_batch_size, f"{args.seed} sft")]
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


def train_ppo(args: Args, run: Run, judges: dict[str, Judge], golds: list, train: list[Task], val: list[Task]) -> None:
    agent = load_agent(args, f"{args.init_from}/sft" if args.init_from else args.model)
    groups = [{"params": agent.policy.parameters()}, {"params": agent.value_head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    for weights_text in dict.fromkeys(str(channel_weights(args, step + 1)) for step in range(args.total_steps)):
        print("reward weights in force:", weights_text)
    if args.init_from and not run.history:  # that run's policy and value head, but not its optimiser
        run.saved = torch.load(f"{args.init_from}/checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
    if "policy" in run.saved:
        agent.policy.load_state_dict(run.saved.pop("policy"))
        agent.value_head.load_state_dict(run.saved.pop("value_head"))
    if run.history:
        optimizer.load_state_dict(copy.deepcopy(run.saved.pop("optimizer")))

    def finish_step(step: int, metrics: dict[str, float], episodes: Sequence[dict] = ()) -> None:
        if val and run.is_due(step, args.eval_every, args.sft_eval_every):
            run.validate(step, metrics, lambda: evaluate(args, agent, judges, val))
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
        # Sample a group of rewrites of each source.
        start = time.perf_counter()
        torch.manual_seed(args.seed * 1_000_003 + step)
        drawn = batches.draw(train, step, args.sources_per_step, f"{args.seed} rl")
        tasks = [task for task in drawn for _ in range(args.group_size)]
        completions = [Completion(agent.tokenizer.encode(task.source)) for task in tasks]
        texts = rollout(args, agent, completions, args.temperature)
        sampled = time.perf_counter()

        # Score, and compare each with its group.
        weights = channel_weights(args, step)
        reward, parts = compute_reward(args, judges, weights, tasks, texts)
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
                "time/judges": scored - sampled,
                "time/update": time.perf_counter() - scored,
                "time/rl": time.perf_counter() - start,
            }
        )
        metrics |= {f"charts/{name}": value for name, value in describe(completions).items()}
        metrics |= {f"reward/{name}": column.mean().item() for name, column in parts.items()}
        metrics |= {f"weights/{channel}": weight for channel, weight in weights.items()}
        bar.set_postfix(reward=metrics["charts/reward"], kl=metrics["losses/kl"])
        episodes = [{"input": task.source, "output": text} for task, text in zip(tasks, texts, strict=True)]
        finish_step(step, metrics, results.with_rewards(episodes, reward, centred))
        results.warn_of_no_signal(run.history, explain_ties(metrics))


def main(args: Args) -> dict:
    transformers.logging.disable_progress_bar()
    go_on = ""  # what to tell the user if the run stops, once it has begun
    try:
        with ExitStack() as cleanup:
            check_args(args)
            loaded, val, test = load_data(args)  # first, so that a mistake in it shows before any model loads
            source = f"{args.init_from}/sft" if args.init_from else args.model
            check_model(args, source)
            tokenizer = load_tokenizer(source)
            train = [task for task in loaded if len(tokenizer.encode(task.source)) <= args.max_input_tokens]
            if loaded and not train:
                raise ValueError("every training source is longer than --max-input-tokens")
            golds = make_targets(args, tokenizer, train) if train and args.sft_steps and not args.init_from else []
            judges = load_judges(args)
            print("judges:", ", ".join(f"{role} {name}" for role, name in choose_judges(args).items()))
            run = Run(args, cleanup)
            print(f"{len(train)} training sources ({len(loaded) - len(train)} more are too long), in {run.dir}")
            run.load(fingerprint(args, source, [loaded, val, test]), references=[task.references for task in test])
            if run.finished:
                return results.print_table(run.dir, PRINTED)

            go_on = run_folder.how_to_go_on(run.dir, args.save, args.report)
            run.start()
            if not args.eval_only:
                train_ppo(args, run, judges, golds, train, val)
            return report(args, run, judges, test) if args.report else {}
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
