"""GRPO for multi-turn text-to-SQL: a chat model learns to query a database before it answers.

    python grpo_multiturn_sql.py                      # the bundled sample, on a laptop
    python grpo_multiturn_sql.py --data path/to/spider

1. Warm start: imitate episodes built from the gold queries. They teach the moves, but not when to make them.
2. Draw some questions, and sample a group of episodes for each. A turn calls the SQL tool or gives the answer.
3. Reward each episode: 1 if its answer gives the gold rows, 0 if it does not, -1 if there is no answer.
4. An episode's advantage is its reward, normalised within its group.
5. Update on the clipped policy-gradient loss of the sampled tokens alone, and go back to 2.

Sources: GRPO (arXiv:2402.03300), DAPO (arXiv:2503.14476), Dr. GRPO (arXiv:2503.20783), and SkyRL-SQL for the task.
Departures: the warm start, since a small model never calls a tool by chance; an answer must keep up with "twins"
of the database, with rows changed, or a copied `SELECT 6` would pay; DAPO's clip and token average, and no KL term.
"""

import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import transformers
import tyro
import wandb
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import PreTrainedModel

from common import files, model_fit, results, rewards, run_folder, sql, sql_draws, sql_lessons, sql_scores, sql_tasks
from common.cpu_attention import use_if_faster
from common.cpu_memory import give_back
from common.packed_row import PackedRow, check_model
from common.sql_chat import Chat
from common.sql_episodes import Episode, Outcome
from common.sql_tasks import Task
from common.sql_turns import read_turn, tool_response

PRINTED = ("score", "guarded", "pass@", "vote", "turns")  # the columns of the closing table
SAMPLE = sql_tasks.SAMPLE.with_name("lookup")
SYSTEM_PROMPT = """Answer the question with one SQLite query. Explore the database and check your query with this tool:
<tool_call>{"name": "execute_sql", "arguments": {"sql_query": "..."}}</tool_call>
Whenever you learn something, reason in <think></think> tags. Then give the final query in <answer></answer> tags."""
QUERY = {"type": "object", "properties": {"sql_query": {"type": "string"}}, "required": ["sql_query"]}
TOOLS = [{"type": "function", "function": {"name": "execute_sql", "description": "Run a query", "parameters": QUERY}}]
FINAL_REQUEST = "No more tool calls. Give your best query now in <answer></answer> tags."
BAD_CALL = 'the call must be {"name": "execute_sql", "arguments": {"sql_query": "..."}} in <tool_call></tool_call> tags'
SMALL_PASS = 30_000_000  # tokens x width x layers; below it, a pass's activations take under 2 GB and are kept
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
    schema_style: Literal["schema", "words"] = "schema"
    """show each column with its type, keys and comment, or only its name in lower case, as the lessons then spell it"""
    schema_values: int = 0
    """example values to show for each column"""
    keep_empty_gold: bool = False
    """also train on questions whose gold result is empty, though any false filter earns their reward"""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a chat model's Hub name or folder; the learning rates, --sft-steps and token limits follow it, unless set"""
    lora_rank: int = 0
    """train adapters of this rank on the linear layers, through peft (0: train all weights)"""
    freeze_embeddings: bool = False
    """leave the token embeddings and the output layer as they are: less memory, and a faster step in a small model"""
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
    """episodes to sample for each reported question, at --temperature (0: one, greedily)"""
    eval_base: bool = True
    """also score --model as it was before the warm start, except in the demo, where it never answers"""
    val_size: int = 16
    """questions to validate on (0: no validation, and the last weights are kept)"""
    sft_eval_every: int = 0
    """supervised steps between validations (0: only at the end)"""
    eval_every: int = 10
    """RL steps between validations (0: only at the end of a stage)"""
    keep: Literal["best", "last"] = "last"
    """which weights become model/: the last, or the best on validation, where RL's start is a candidate too"""
    save_every: int = 10
    """RL steps between checkpoints; in the warm start, ten times as many (0: only at the end of a stage)"""

    system_prompt: str = SYSTEM_PROMPT
    """the instructions that open every episode"""
    template_tools: bool = True
    """where the chat template knows tools, present the tool through it, and show and teach its form of call"""
    max_turns: int = 6
    """turns before the last request for an answer (0: no tool, it is asked for its answer at once)"""
    final_summary: bool = True
    """make that request, as one more turn; without it, the last of --max-turns must be the answer"""
    max_turn_tokens: int = 160
    """tokens that the model may write in a turn"""
    max_episode_tokens: int = 4096
    """tokens in an episode, with its prompt and tool results"""
    max_rows: int = 50
    """rows of a result that the model sees"""
    max_chars: int = 9000
    """characters of a result that the model sees"""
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
    sql_rate: float | None = None
    """at most this many queries a second"""
    sql_log: bool = False
    """write every query to queries.jsonl in the run folder"""

    sft_steps: int = 24
    """supervised steps before RL (0: none, for models that already call tools)"""
    sft_batch_size: int = 8
    """episodes in a supervised step"""
    sft_lessons: list[sql_lessons.Lesson] = field(default_factory=lambda: list(sql_lessons.DEFAULT))
    """the kinds of episode that fill every supervised batch, in turn; common/sql_lessons.py describes them"""
    sft_learning_rate: float = 2.5e-4
    """the warm start's peak learning rate, which then falls to 0"""
    rl_share: float = 0.0
    """keep this share of the training questions, as whole databases, from the warm start, and give RL only those"""
    total_steps: int = 5
    """RL steps, each one rollout and its updates"""
    questions_per_step: int = 8
    """groups in a rollout"""
    group_size: int = 6
    """episodes for each question"""
    min_groups: int = 1
    """while fewer groups than this have signal, the tied ones are refilled with new questions, as in DAPO"""
    max_refills: int = 2
    """times that may happen in a step"""
    temperature: float = 1.0
    """of sampling, which is always over the whole vocabulary"""
    learning_rate: float = 6e-5
    """of AdamW, in RL"""
    warmup_steps: int = 2
    """RL steps over which the learning rate rises"""
    decay_steps: int | None = None
    """RL steps over which the learning rate falls to 0; by default it stays constant"""
    update_epochs: int = 1
    """updates on each rollout"""
    clip_low: float = 0.2
    """the ratio is clipped below at 1 - clip_low"""
    clip_high: float = 0.28
    """the ratio is clipped above at 1 + clip_high"""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """average the loss over all tokens, over each episode first, or by a constant"""
    scale_rewards: rewards.Scale = "group"
    """which standard deviation divides the advantages (Dr. GRPO uses none)"""
    kl_coef: float = 0.0
    """weight of the KL term against the model that RL started from"""
    importance_cap: float = 0.0
    """weight each token by the trainer's probability over the sampler's, up to this (0: no weights)"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 1024
    """tokens in one training pass, after its first episode; it changes memory, not the gradient"""
    activation_checkpointing: bool = True
    """in a large pass, run each layer again for its gradient rather than keep its activations: less memory, slower"""
    rollout_tokens: int = 8192
    """tokens that the sampler may hold at once, after its first episode"""


def check_args(args: Args) -> None:
    positive = """max_turn_tokens max_episode_tokens max_rows max_chars sql_timeout sql_workers sql_rate sft_batch_size
        questions_per_step temperature decay_steps update_epochs max_grad_norm micro_batch_tokens rollout_tokens"""
    unsigned = """schema_values lora_rank eval_size eval_samples val_size eval_every save_every max_turns twins
        sft_steps sft_eval_every sft_learning_rate rl_share total_steps min_groups max_refills learning_rate
        warmup_steps clip_low clip_high kl_coef importance_cap"""
    for name in positive.split() + unsigned.split():
        value, least = getattr(args, name), "above 0" if name in positive.split() else "0 or more"
        if value is not None and (not 0 <= value < np.inf or (value == 0 and least == "above 0")):
            raise ValueError(f"--{name.replace('_', '-')} must be {least}, not {value}")
    if args.group_size < 2:
        raise ValueError("--group-size must be at least 2, since an episode is compared with the others of its group")
    if args.min_groups > args.questions_per_step or args.rl_share >= 1:
        raise ValueError("--min-groups must be at most --questions-per-step, and --rl-share below 1")
    if args.max_turns == 0 and not args.final_summary:
        raise ValueError("--max-turns 0 leaves the model no turn unless --final-summary is on")
    run_folder.check_flags(asdict(args))
    choose_hardware(args)
    if os.environ.get("WORLD_SIZE", "1") != "1" and not torch.distributed.is_initialized():
        raise ValueError("this trains on one device; for more, use torchrun -m tools.train_distributed SCRIPT FLAGS")


# ---------------------------------------------------------------------------------------------------- Data and prompt


def load_data(args: Args) -> list[list[Task]]:
    """The training, validation and reported questions."""
    sources = sql_tasks.Sources(args.data, args.eval_data, args.val_data, args.db_root, args.db, args.split_by, SAMPLE)
    splits = sql_tasks.load_splits(sources, args.val_size, args.eval_size, args.data_seed, args.eval_only)
    splits = sql_tasks.check_splits(splits, args.sql_timeout, args.keep_empty_gold, args.score_rule)
    return sql_tasks.add_schemas(splits, args.tables, args.schema_values, args.schema_notes, args.schema_style)


def load_chat(args: Args) -> Chat:
    return Chat(args.model, args.system_prompt, TOOLS if args.template_tools else [])


def make_prompt(args: Args, task: Task) -> str:
    """The first user message. The question comes last, so that the prompts of one database share a prefix."""
    hint = f"Hint: {task.evidence}\n\n" if task.evidence else ""
    prompt = f"Schema:\n{task.schema}\n\n{hint}Question: {task.question}"
    return prompt if args.max_turns else f"{prompt}\n{FINAL_REQUEST}"


# --------------------------------------------------------------------------------------------- Reward and environment


def is_right(args: Args, task: Task, answer: str) -> bool:
    return sql.match(task.db, task.gold, answer, rule=args.reward_rule, twins=args.twins, timeout=args.sql_timeout)


def compute_reward(args: Args, task: Task, answer: str | None) -> float:
    """1 if the query in the episode's last turn gives the gold rows, 0 if it does not, and -1 if there is none."""
    if answer is None:
        return -1.0
    return 1.0 if is_right(args, task, answer) else 0.0


def episode_reward(args: Args, episode: Episode) -> float:
    """What RL maximises. To pay for fewer turns, or for a call that ran, read `episode.outcomes` here."""
    return compute_reward(args, episode.task, episode.answer)


def env_step(args: Args, db: Path, text: str, turn: int) -> Outcome:
    """React to the text of the model's turn, counted from 1."""
    answer, call = read_turn(text)
    is_last_turn = turn >= args.max_turns + int(args.final_summary)
    if call is None or is_last_turn:
        return Outcome(answer=answer)

    query = call.arguments.get("sql_query") if call.name == "execute_sql" else None
    if isinstance(query, str):
        result = sql.execute(db, query, timeout=args.sql_timeout, max_rows=args.max_rows, strict=True).checked()
    else:
        query, result = None, sql.Result(error=BAD_CALL)
    observation = tool_response(sql.result_text(result, args.max_chars))
    if turn == args.max_turns:
        observation += f"\n{FINAL_REQUEST}"
    return Outcome(observation, query=query, error=result.error)


# ------------------------------------------------------------------------------------------------------------ Rollout


def start_episode(args: Args, chat: Chat, task: Task) -> Episode:
    """An episode that holds only the prompt. If that is too long it is already done, with no answer."""
    return Episode.start(task, chat, make_prompt(args, task), args.max_episode_tokens)


def in_threads(args: Args, function: Callable, *lists: list) -> list:
    """Like `map`, with the queries of several items running at once."""
    with ThreadPoolExecutor(args.sql_workers) as pool:
        return list(pool.map(function, *lists))


def end_turns(args: Args, chat: Chat, episodes: list[Episode]) -> None:
    """Give each episode's turn to the environment, and append its reply or end the episode."""
    texts = [episode.close_turn(chat) for episode in episodes]  # not in threads, as the tokenizer is not safe there
    outcomes = in_threads(args, lambda e, text: env_step(args, e.task.db, text, len(e.outcomes) + 1), episodes, texts)
    for episode, outcome in zip(episodes, outcomes, strict=True):
        episode.add_outcome(chat, outcome, args.max_episode_tokens)


def split_by_tokens(episodes: list[Episode], budget: int, reserve: int = 0) -> list[list[Episode]]:
    """Batches of episodes that begin alike, and pack into `budget` tokens with `reserve` more for each.

    A batch's first episode is free, or a prompt longer than the budget would never be shared.
    """
    batches: list[list[Episode]] = []
    used = 0
    for episode in sorted(episodes, key=lambda episode: episode.ids):
        previous = batches[-1][-1].ids if batches else []
        used += len(episode.ids) - len(os.path.commonprefix([previous, episode.ids])) + reserve
        if not batches or used > budget:
            batches.append([])
            used = 0  # the free episode
        batches[-1].append(episode)
    return batches


@torch.inference_mode()
def rollout(args: Args, model: PreTrainedModel, chat: Chat, episodes: list[Episode], temperature: float) -> float:
    """Play the episodes to their end, in place; greedily at temperature 0. Returns the seconds spent on SQL.

    All running episodes live in one packed row with one cache. Each pass feeds whatever they have gained (a prompt, a
    sampled token or a tool's reply), so there is no padding, and no episode waits for another's turn to end.
    """
    chat.stops.update(np.ravel(model.generation_config.eos_token_id))
    half, growth = args.rollout_tokens // 2, 64  # a batch fills half the cache, once each episode has grown this much
    waiting = split_by_tokens([episode for episode in episodes if not episode.done], half, reserve=growth)
    running: list[Episode] = []
    row = PackedRow(model, model.dtype)
    sql_seconds = 0.0
    bar = tqdm(desc="episodes", total=sum(map(len, waiting)), delay=30, leave=False)
    while waiting or running:
        # A whole batch joins at once, since only episodes that join together share their prompts.
        if waiting and row.size + growth * len(running) <= half:
            running += waiting.pop()

        # Sample one token for each episode. Those that are alike so far share one distribution.
        inputs, paths = row.pack([episode.ids for episode in running])
        distinct = np.unique([path[-1] for path in paths], return_inverse=True)
        last, rows = (torch.tensor(each, device=model.device) for each in distinct)
        logits = model(**inputs, cache=row.cache, use_cache=True, logits_to_keep=last).logits[0]
        logprobs = (logits.float() / (temperature or 1.0)).log_softmax(dim=1)  # [distinct, vocabulary]
        probs = logprobs.exp()
        if temperature:  # by the inverse CDF, which takes one random number a row where multinomial takes one a token
            cdf = probs.cumsum(dim=1)[rows]
            tokens = torch.searchsorted(cdf, (1 - torch.rand(len(cdf), 1).to(cdf.device)) * cdf[:, -1:])
        else:
            tokens = logprobs.argmax(dim=1, keepdim=True)[rows]
        entropies = (-(probs * logprobs.clamp(min=-1e4)).sum(dim=1))[rows].tolist()
        if np.isnan(entropies).any():
            sys.exit(DIVERGED)
        chosen, ended = logprobs[rows, tokens[:, 0]].tolist(), []
        for episode, token, logprob, entropy in zip(running, tokens[:, 0].tolist(), chosen, entropies, strict=True):
            episode.add_action(token, logprob, entropy)
            limit = min(episode.turn_start + args.max_turn_tokens, args.max_episode_tokens)
            if token in chat.stops or len(episode.ids) >= limit:
                episode.cut |= token not in chat.stops
                ended.append(episode)
        start = time.perf_counter()
        end_turns(args, chat, ended)
        sql_seconds += time.perf_counter() - start
        bar.update(sum(episode.done for episode in ended))

        # Finished episodes leave. If the rest have outgrown the cache, they go back to wait, in smaller batches.
        stay = [index for index, episode in enumerate(running) if not episode.done]
        unfed = sum(len(running[index].ids) - row.fed[index] for index in stay)  # the next pass adds these tokens
        running = [running[index] for index in stay]
        row.keep(stay)
        if running and row.size + unfed - len(running[0].ids) > args.rollout_tokens:  # the first is free
            waiting += split_by_tokens(running, half, reserve=growth)
            running, row = [], PackedRow(model, model.dtype)
    return sql_seconds


# --------------------------------------------------------------------------------------------------------------- Loss


def grpo_loss(
    args: Args,
    logprobs: Tensor,  # [episodes, tokens], like the next three
    old_logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [episodes, 1], or with importance weights [episodes, tokens]
    total_episodes: int,  # the totals are the whole rollout's, so that the losses of its micro-batches add up
    total_tokens: int,
) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip_low, 1 + args.clip_high)
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)
    kl = log_ratio.exp() - log_ratio - 1  # Schulman's k3 estimate
    per_token = (torch.max(unclipped, clipped) + args.kl_coef * kl) * mask

    if args.loss_type == "dapo":
        loss = per_token.sum() / total_tokens
    elif args.loss_type == "grpo":
        loss = (per_token.sum(dim=1) / mask.sum(dim=1)).sum() / total_episodes
    else:
        loss = per_token.sum() / (total_episodes * args.max_turn_tokens * (args.max_turns + args.final_summary))
    return loss, {"kl": kl, "clip_fraction": (clipped > unclipped).float()}


def pad(rows: list[list[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def action_logprobs(args: Args, model: PreTrainedModel, batch: list[Episode], temperature: float) -> Tensor:
    """The log-probabilities of the episodes' actions, [episodes, tokens], padded with 0."""

    def pick(logits: Tensor, tokens: Tensor) -> Tensor:
        return -torch.nn.functional.cross_entropy(logits.float() / temperature, tokens, reduction="none")

    device, dtype = choose_hardware(args)
    inputs, paths = PackedRow(model, dtype).pack([episode.ids[: episode.actions[-1]] for episode in batch])
    choices = []  # for each action, the slot that predicts it and the token chosen
    for episode, path in zip(batch, paths, strict=True):
        choices += [(path[at - 1], episode.ids[at]) for at in episode.actions]
    distinct, rows = torch.tensor(choices).unique(dim=0, return_inverse=True)
    slots, tokens = distinct.to(device).T
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
        logits = model(**inputs, use_cache=False, logits_to_keep=slots).logits[0]  # [distinct, vocabulary]
    # A softmax over the vocabulary is large, so the backward pass makes it again, a chunk at a time.
    chunks = zip(logits.split(256), tokens.split(256), strict=True)
    logprobs = torch.cat([checkpoint(pick, *chunk, use_reentrant=False) for chunk in chunks])
    by_episode = logprobs[rows].split([len(episode.actions) for episode in batch])
    return torch.nn.utils.rnn.pad_sequence(list(by_episode), batch_first=True)


def optimizer_step(args: Args, optimizer: Optimizer, learning_rate: float) -> float:
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    norm = torch.nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm).item()
    if not np.isfinite(norm):
        sys.exit(DIVERGED)
    optimizer.step()
    optimizer.zero_grad()
    return norm


# --------------------------------------------------------------------------------------------------------- Evaluation


def evaluate(args: Args, model: PreTrainedModel, chat: Chat, tasks: list[Task], samples: int = 0) -> dict:
    """Play each question `samples` times, or with none once greedily. Returns a summary and the records."""
    groups = [[start_episode(args, chat, task) for _ in range(samples or 1)] for task in tasks]
    if model.device.type == "cpu" and not samples:  # lone episodes share little, so there short rows are faster
        args = replace(args, rollout_tokens=args.rollout_tokens // 4)
    torch.manual_seed(args.seed)
    rollout(args, model, chat, [episode for group in groups for episode in group], args.temperature if samples else 0)
    records = in_threads(args, lambda group: sql_scores.judge(group, args.twins, args.sql_timeout), groups)
    return sql_scores.summarise(groups, records)


def report(args: Args, run: "Run", chat: Chat, tasks: list[Task]) -> dict:
    def score(stage: str) -> dict:
        return evaluate(args, load_sampler(args, run.model_of(stage)), chat, tasks, args.eval_samples)

    is_demo = not args.data and args.model == Args.model
    has_base = args.sft_steps and args.eval_base and not args.eval_only and not is_demo
    scored = run.score_stages(score, ["base"] if has_base else [])
    records = scored["model" if args.eval_only else "rl"]["records"]
    sql_tasks.write_for_spider(run.dir, tasks, [record["output"][0]["answer"] for record in records])
    results.print_change(scored, sql_scores.show)
    return run.write_results(scored, metric="execution_accuracy", rule=tasks[0].rule)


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
    given = tyro.cli(Args, args=words, description=__doc__)
    saved = run_folder.read_config(given.run_dir).get("args", {}) if given.run_dir else {}
    known = {name: saved[name] for name in vars(Args()) if name in saved and name != "report"}
    if not saved and given.model != Args.model:
        with suppress(OSError, ValueError):  # `main` says why a model cannot be read
            known = model_fit.follow_model(given.model, given.lora_rank, vars(Args()))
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


def load_model(source: str | Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    gc.collect()  # frees the last stage's model first
    # With use_kernels, a model on a GPU would fetch compiled code from the Hub as soon as its train() is called.
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, use_kernels=False)
    return model.to(device).eval()  # dropout stays off in training too, or the ratio would be noise


def load_sampler(args: Args, source: str | Path, policy: PreTrainedModel | None = None) -> PreTrainedModel:
    """A model that plays episodes: the one in `source`, or one of its shape with the policy's weights."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans each new shape at length, and every pass has one
    sampler = load_model(source, *choose_hardware(args))
    if policy:
        copy_weights(policy, sampler)
    return use_if_faster(sampler)


def load_policy(args: Args, source: str | Path, saved: dict) -> tuple[PreTrainedModel, Optimizer]:
    """A model to train and its optimiser: new, or as a checkpoint has `saved` them."""
    device, dtype = choose_hardware(args)
    policy = load_model(source, device, torch.float32)
    if dtype == torch.bfloat16:  # in fp32, the attention weights that it keeps for the gradient cost more than it saves
        use_if_faster(policy)
    for table in policy.get_input_embeddings(), policy.get_output_embeddings():
        table.requires_grad_(not args.freeze_embeddings)
    if args.lora_rank:
        import peft

        torch.manual_seed(args.seed)
        config = peft.LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear")
        peft.inject_adapter_in_model(config, policy).eval()
    layers = [layer for layer in policy.modules() if isinstance(layer, transformers.GradientCheckpointingLayer)]

    def run_layer(forward: Callable, hidden: Tensor, *rest: object, **options: object) -> Tensor:
        is_small = hidden.numel() * len(layers) < SMALL_PASS
        return (forward if is_small else partial(checkpoint, forward, use_reentrant=False))(hidden, *rest, **options)

    if args.activation_checkpointing:  # the switch in transformers needs training mode, which would turn dropout on
        for layer in layers:
            layer.forward = partial(run_layer, layer.forward)
    policy.load_state_dict(saved.pop("policy", {}), strict=False)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.0, fused=True)
    for name, moments in saved.pop("optimizer", {}).items():
        optimizer.state[policy.get_parameter(name)] = {k: v.to(policy.device, copy=True) for k, v in moments.items()}
    return policy, optimizer


@torch.no_grad()
def copy_weights(policy: PreTrainedModel, model: PreTrainedModel) -> None:
    """Into a plain model, with any adapters merged. A weight that needs no change is shared, to save memory."""
    layers = {f"{name}.weight": layer for name, layer in policy.named_modules() if hasattr(layer, "lora_A")}
    for name, weight in model.named_parameters():
        trained = policy.get_parameter(name).data
        if name in layers:
            trained = trained + layers[name].get_delta_weight("default")
        weight.data = trained.to(weight)


def save_model(args: Args, path: Path, policy: PreTrainedModel, chat: Chat) -> None:
    model = load_model(args.model, torch.device("cpu"), torch.float32)
    copy_weights(policy, model)
    files.write(path, lambda new: (model.save_pretrained(new), chat.tokenizer.save_pretrained(new)))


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


def save_progress(args: Args, run: Run, chat: Chat, policy: PreTrainedModel, optimizer: Optimizer) -> None:
    weights = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
    moments = {name: optimizer.state[weights[name]] for name in weights}
    run.save(lambda path: save_model(args, path, policy, chat), policy=weights, optimizer=moments)


def demonstrate(args: Args, chat: Chat, lesson: sql_lessons.Lesson, task: Task, turns: Sequence[tuple]) -> Episode:
    """A warm-start episode: the lesson's turns, played through the real environment."""
    if lesson == "forced":  # so that the last request is familiar
        args = replace(args, max_turns=0, final_summary=True)
    episode = start_episode(args, chat, task)
    for text, given in turns if args.max_turns + args.final_summary > 1 else turns[-1:]:
        if not episode.done:
            episode.add_text(chat, text, given)
            end_turns(args, chat, [episode])
    return episode


def warm_start(args: Args, run: Run, chat: Chat, train: list[Task], val: list[Task]) -> dict[str, float]:
    """Supervised steps, saved to sft/. They count up to step 0, whose metrics are returned, to log with validation."""
    course = sql_lessons.Course(train, args.sft_lessons, args.max_rows, lower_case=args.schema_style == "words")
    policy, optimizer = load_policy(args, args.model, run.saved)
    optimizer.param_groups[0]["betas"] = 0.5, 0.9  # so few steps learn more with a short memory
    metrics = {}
    for number in tqdm(range(len(run.history) + 1, args.sft_steps + 1), "warm start"):
        start = time.perf_counter()
        lessons = course.batch(number, args.sft_batch_size, f"{args.seed} sft")
        episodes = [episode for lesson in lessons if (episode := demonstrate(args, chat, *lesson)).actions]
        total_tokens = sum(len(episode.actions) for episode in episodes)
        metrics = {"losses/sft": 0.0}
        for batch in split_by_tokens(episodes, args.micro_batch_tokens):
            loss = -action_logprobs(args, policy, batch, temperature=1.0).sum() / total_tokens
            loss.backward()
            metrics["losses/sft"] += loss.item()
        schedule = min(number / (0.05 * args.sft_steps), 1 - (number - 1) / args.sft_steps)
        metrics["losses/grad_norm"] = optimizer_step(args, optimizer, args.sft_learning_rate * schedule)
        metrics["time/sft"] = time.perf_counter() - start
        if (step := number - args.sft_steps) < 0:
            if val and run.is_due(step, args.eval_every, args.sft_eval_every):
                run.validate(step, metrics, lambda: evaluate(args, load_sampler(args, args.model, policy), chat, val))
            run.log(step, metrics)
            if run.must_save():
                save_progress(args, run, chat, policy, optimizer)
    save_model(args, run.dir / "sft", policy, chat)
    return metrics


def train_grpo(args: Args, run: Run, chat: Chat, taught: list[Task], practised: list[Task], val: list[Task]) -> None:
    start_metrics = warm_start(args, run, chat, taught, val) if run.step < 0 else None
    draws = sql_draws.Draws(practised, f"{args.seed} rl", run.dir / "episodes.jsonl")
    policy, optimizer = load_policy(args, run.dir / "sft", run.saved)
    sampler, device = load_sampler(args, args.model, policy), policy.device
    reference = load_policy(args, run.dir / "sft", {})[0].requires_grad_(False) if args.kl_coef else None

    def finish_step(step: int, metrics: dict[str, float], records: list[dict]) -> None:
        if val and run.is_due(step, args.eval_every):
            run.validate(step, metrics, lambda: evaluate(args, sampler, chat, val))
        run.log(step, metrics, records)
        draws.note(records)
        if run.must_save():
            save_progress(args, run, chat, policy, optimizer)

    if start_metrics is not None:
        finish_step(0, start_metrics, [])
    elif run.kept_step() == run.step:  # in case the run was killed between its checkpoint and model/
        save_model(args, run.dir / "model", policy, chat)

    for step in (bar := tqdm(range(run.step + 1, args.total_steps + 1), "GRPO")):
        start = time.perf_counter()
        torch.manual_seed(args.seed * 1_000_003 + step)
        episodes, values, right = [], [], []
        with_signal, sampling_seconds = 0, 0.0
        for refill in range(1 + args.max_refills):
            # Sample a group of episodes for each question.
            began = time.perf_counter()
            tasks = draws.draw(step, refill, args.questions_per_step - with_signal)
            played = [start_episode(args, chat, task) for task in tasks for _ in range(args.group_size)]
            tool_seconds = rollout(args, sampler, chat, played, args.temperature)
            sampling_seconds += time.perf_counter() - began - tool_seconds

            # Score, and compare each episode with its group. If too many groups tie, refill them.
            episodes += played
            values += in_threads(args, partial(episode_reward, args), played)
            right += in_threads(args, lambda episode: is_right(args, episode.task, episode.answer or ""), played)
            reward = rewards.mix({"episode_reward": values}, len(episodes)).view(-1, args.group_size)  # refuses NaN
            advantages = rewards.group_advantages(reward, scale=args.scale_rewards)
            with_signal = int(advantages.any(dim=1).sum())
            if with_signal >= args.min_groups:
                break
        for episode, value, advantage in zip(episodes, values, advantages.flatten().tolist(), strict=True):
            episode.reward, episode.advantage = float(value), advantage
        scored = time.perf_counter()

        # Update. With no KL term, an episode with no advantage has no gradient either.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= 1 - (step - 1) / args.decay_steps
        batches = split_by_tokens([e for e in episodes if e.advantage or args.kl_coef], args.micro_batch_tokens)
        total_tokens = sum(len(episode.actions) for episode in episodes)
        old = []  # log-probabilities for each micro-batch, like the reference's
        ref = [action_logprobs(args, reference, batch, args.temperature) for batch in batches if reference]
        logged = "loss", "kl", "clip_fraction", "sampler_gap", "importance", "grad_norm"
        stats: dict[str, list[float]] = {name: [] for name in logged}
        for epoch in range(args.update_epochs):
            for n, batch in enumerate(batches):
                logprobs = action_logprobs(args, policy, batch, args.temperature)  # [episodes, tokens]
                if epoch == 0:  # the weights are still those that sampled, so the old policy needs no pass of its own
                    old.append(logprobs.detach())
                mask = pad([[1.0] * len(episode.actions) for episode in batch], device)
                advantage = pad([[episode.advantage] for episode in batch], device)
                gap = old[n] - pad([episode.logprobs for episode in batch], device)  # from the sampler's
                if args.importance_cap:  # truncated importance sampling (Ionides, 2008)
                    advantage = advantage * gap.exp().clamp(max=args.importance_cap)
                anchor = ref[n] if reference else logprobs  # with no reference the KL is 0
                loss, parts = grpo_loss(args, logprobs, old[n], anchor, mask, advantage, len(episodes), total_tokens)
                loss.backward()
                stats["loss"].append(loss.item() * len(batches))  # the losses add up, and `stats` gets averaged
                parts |= {"sampler_gap": gap.abs(), "importance": gap.exp().clamp(max=args.importance_cap or 1e9)}
                for name, per_token in parts.items():  # with any that you add to `grpo_loss`
                    stats.setdefault(name, []).extend(per_token[mask.bool()].tolist())
            stats["grad_norm"].append(optimizer_step(args, optimizer, learning_rate))
        copy_weights(policy, sampler)
        give_back()

        # Log.
        metrics = {
            "charts/reward": reward.mean().item(),
            "charts/accuracy": sum(right) / len(episodes),
            "charts/no_signal": 1 - with_signal / len(reward),
            "charts/refilled": len(reward) - args.questions_per_step,
            "charts/learning_rate": learning_rate,
            "time/sampling": sampling_seconds,
            "time/sql": scored - start - sampling_seconds,
            "time/update": time.perf_counter() - scored,
            "time/rl": time.perf_counter() - start,
        }
        metrics |= {f"charts/{name}": value for name, value in sql_scores.describe(episodes).items()}
        metrics |= {f"losses/{name}": sum(seen) / max(1, len(seen)) for name, seen in stats.items()}
        bar.set_postfix(reward=metrics["charts/reward"], turns=metrics["charts/turns"])
        finish_step(step, metrics, [episode.record() for episode in episodes])
        results.warn_of_no_signal(run.history, sql_scores.explain_ties(metrics))


def main(args: Args) -> dict:
    transformers.logging.disable_progress_bar()
    go_on = ""  # what to tell the user if the run stops, once it has begun
    try:
        with ExitStack() as cleanup:
            check_args(args)
            sql.configure(args.sql_workers, args.sql_rate)
            loaded, val, test = load_data(args)  # first, so that a mistake in it shows before any model loads
            fp32_copies = 0 if args.eval_only else (1 if args.lora_rank else 4) + bool(args.kl_coef)  # with Adam's
            model_fit.check(args.model, args.max_episode_tokens, *choose_hardware(args), fp32_copies)
            chat = load_chat(args)
            train = [task for task in loaded if not start_episode(args, chat, task).done]
            if loaded and not train:
                raise ValueError("every training prompt is over --max-episode-tokens; raise it, or choose --tables")
            taught, practised = sql_draws.share_out(train, args.rl_share, args.data_seed)
            taught = sql_tasks.with_queries(taught, args.sql_timeout) if args.sft_steps else []
            run = Run(args, cleanup)
            print(f"{len(train)} training questions ({len(loaded) - len(train)} more are too long), in {run.dir}")
            print("with", *(f"--{name.replace('_', '-')} {getattr(args, name)}" for name in model_fit.FOLLOWING))
            check_model(args.model, load_model(args.model, torch.device("cpu"), torch.float32))
            inputs = {"data": sql_tasks.fingerprint([loaded, val, test]), "model": files.digest_model(args.model)}
            run.load(inputs, references=[task.gold for task in test])
            if run.finished:
                return results.print_table(run.dir, PRINTED)

            go_on = run_folder.how_to_go_on(run.dir, args.save, args.report)
            run.start()
            sql.configure(args.sql_workers, args.sql_rate, run.dir / "queries.jsonl" if args.sql_log else None)
            if not args.eval_only:
                train_grpo(args, run, chat, taught, practised, val)
            return report(args, run, chat, test) if args.report else {}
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
