"""GRPO for multi-turn text-to-SQL: a chat model learns to query a database before it answers.

    python grpo_multiturn_sql.py                      # the bundled sample, on a laptop
    python grpo_multiturn_sql.py --data path/to/spider
    torchrun --nproc-per-node 8 grpo_multiturn_sql.py --model Qwen/Qwen2.5-7B-Instruct --sft-steps 0 ...

1. Warm start: imitate episodes built from the gold queries (answer; check, then answer; fail, repair, answer).
2. Draw some questions, and sample a group of episodes for each. A turn calls the SQL tool or gives the answer.
3. Reward each episode: 1 if its answer gives the gold rows, 0 if it does not, -1 if there is no answer.
4. An episode's advantage is its reward, normalised within its group.
5. Update on the clipped policy-gradient loss of the sampled tokens alone, and go back to 2.

Sources: GRPO (arXiv:2402.03300), DAPO (arXiv:2503.14476), Dr. GRPO (arXiv:2503.20783), and SkyRL-SQL for the task.
Departures: the warm start, since a small model never calls a tool by chance; an answer must also match on variants of
the database, or copying a result into `SELECT 6` would pay; DAPO's clip and token average, and no KL, by default.
"""

import contextlib
import gc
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
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import transformers
import tyro
from torch import Tensor
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from common import rewards, sql, sql_rewrite, sql_tasks
from common.sql_tasks import Task

FORMAT_VERSION = 1  # of the run folder
PRINTED = ("score", "guarded", "pass@", "turns")  # the columns of the closing table
LOGITS_AT_ONCE = 20_000_000
LORA_SCALE = 2  # alpha / rank
RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets these
SYSTEM_PROMPT = """Answer the question with one SQLite query. Explore the database and check your query with this tool:
<tool_call>{"name": "execute_sql", "arguments": {"sql_query": "..."}}</tool_call>
Whenever you learn something, reason in <think></think> tags. Then give the final query in <answer></answer> tags."""
FINAL_REQUEST = "No more tool calls. Give your best query now in <answer></answer> tags."
BAD_CALL = 'the call must be {"name": "execute_sql", "arguments": {"sql_query": "..."}} in <tool_call></tool_call> tags'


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
    """example values to show for each column"""
    keep_empty_gold: bool = False
    """also train on questions whose gold result is empty, though any false filter earns their reward"""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a chat model's Hub name or folder"""
    lora_rank: int = 0
    """train adapters of this rank on the linear layers, through peft (0: train all weights)"""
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
    """episodes to sample for each reported question, at --temperature (0: one, greedily)"""
    eval_base: bool = True
    """also score --model as it was before the warm start"""
    val_size: int = 32
    """questions to validate on (0: no validation)"""
    eval_every: int = 10
    """RL steps between validations (0: only at the end of a stage)"""
    save_every: int = 10
    """RL steps between checkpoints (0: only at the end)"""

    system_prompt: str = SYSTEM_PROMPT
    """the instructions that open every episode"""
    max_turns: int = 6
    """turns in which the model may call the tool (0: no tool, it is asked for its answer at once)"""
    final_summary: bool = True
    """ask once more for an answer when the turns have run out"""
    max_turn_tokens: int = 160
    """tokens that the model may write in a turn"""
    max_episode_tokens: int = 4096
    """tokens in an episode, with its prompt and tool results"""
    max_rows: int = 50
    """rows of a result that the model sees"""
    max_chars: int = 9000
    """characters of a result that the model sees"""
    reward_rule: sql.Rule = "spider_keep_distinct"
    """how the reward compares rows; the reported score uses the data set's own rule"""
    twins: int = sql.DEFAULT_TWINS
    """variants of the database on which an answer must match too, for the reward and the guarded score"""
    sql_timeout: float = 30.0
    """seconds that a query may run"""
    sql_workers: int = 4
    """queries that may run at once"""
    sql_rate: float | None = None
    """at most this many queries a second, from all processes together"""
    sql_log: bool = False
    """write every query to queries.jsonl in the run folder"""

    sft_steps: int = 40
    """supervised steps before RL (0: none, for models that already call tools)"""
    sft_batch_size: int = 8
    """episodes in a supervised step"""
    sft_learning_rate: float = 3e-4
    """the warm start's peak learning rate, which then falls to 0"""
    total_steps: int = 8
    """RL steps, each one rollout and its updates"""
    questions_per_step: int = 8
    """groups in a rollout"""
    group_size: int = 8
    """episodes for each question"""
    temperature: float = 1.0
    """of sampling, which is always over the whole vocabulary"""
    learning_rate: float = 4e-5
    """of AdamW, in RL"""
    warmup_steps: int = 3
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
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    micro_batch_tokens: int = 768
    """tokens in one training pass, or one long episode and half this; it changes memory, not the gradient"""
    activation_checkpointing: bool = True
    """run each layer again in the backward pass rather than keep its activations: less memory, a slower update"""
    rollout_tokens: int = 8192
    """roughly how many tokens the sampler holds at once"""


def check_args(args: Args) -> None:
    positive = {"max_turn_tokens", "max_episode_tokens", "max_rows", "max_chars", "sql_timeout", "sql_workers"}
    positive |= {"sql_rate", "sft_batch_size", "questions_per_step", "temperature", "decay_steps", "update_epochs"}
    positive |= {"max_grad_norm", "micro_batch_tokens", "rollout_tokens"}
    for name, value in asdict(args).items():
        if type(value) in (int, float) and (not 0 <= value < float("inf") or (value == 0 and name in positive)):
            raise ValueError(f"{flag(name)} must be {'above 0' if name in positive else '0 or more'}, not {value}")
    if args.group_size < 2:
        raise ValueError("--group-size must be at least 2, since an episode is compared with the others of its group")
    if args.lora_rank and not find_spec("peft"):
        raise ValueError("--lora-rank needs peft: pip install peft")
    if args.max_turns == 0 and not args.final_summary:
        raise ValueError("--max-turns 0 leaves the model no turn unless --final-summary is on")


# ---------------------------------------------------------------------------------------------------- Data and prompt


def load_data(args: Args) -> list[list[Task]]:
    """The training, validation and reported questions."""
    return sql_tasks.add_schemas(sql_tasks.load_splits(args), args.tables, args.schema_values, args.schema_notes)


def make_prompt(args: Args, task: Task) -> str:
    """The first user message. The question comes last, so that the prompts of one database share a prefix."""
    hint = f"Hint: {task.evidence}\n\n" if task.evidence else ""
    prompt = f"Schema:\n{task.schema}\n\n{hint}Question: {task.question}"
    return prompt if args.max_turns else f"{prompt}\n{FINAL_REQUEST}"


class Chat:
    """A chat template, read once. Episodes then only append token IDs, as some templates rewrite earlier turns."""

    def __init__(self, model: str, system_prompt: str) -> None:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, clean_up_tokenization_spaces=False)
        if not tokenizer.chat_template:
            raise ValueError(f"--model {model} has no chat template; use its instruction-tuned version")
        turns = [("system", system_prompt), ("user", "@USER@"), ("assistant", "@MODEL@"), ("user", "@USER@")]
        messages = [{"role": role, "content": content} for role, content in turns if content]
        self.tokenizer = tokenizer
        self.opening: str = tokenizer.apply_chat_template(messages[:-2], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.control = re.compile(f"({'|'.join(map(re.escape, controls))})")
        after_turn = self.control.split(whole.split("@MODEL@")[1], maxsplit=1)
        if len(after_turn) < 3 or after_turn[0].strip():
            raise ValueError(f"--model {model}: its chat template does not end a turn with a special token")
        self.end_of_turn: int = tokenizer.convert_tokens_to_ids(after_turn[1])
        self.between_turns: str = after_turn[2]

    def encode(self, frame: str, text: str = "") -> list[int]:
        """A piece of the template around a user's text, in which a control token stays plain text."""
        ids = []
        for piece in self.control.split(frame):
            filled, plain = piece.replace("@USER@", text), not self.control.fullmatch(piece)
            ids += self.tokenizer.encode(filled, add_special_tokens=False, split_special_tokens=plain)
        return ids


# --------------------------------------------------------------------------------------------- Reward and environment


def compute_reward(args: Args, task: Task, answer: str | None) -> float:
    """`answer` is the query in the episode's last turn, if there is one."""
    if answer is None:
        return -1.0
    right = sql.match(task.db, task.gold, answer, rule=args.reward_rule, twins=args.twins, timeout=args.sql_timeout)
    return 1.0 if right else 0.0


class Outcome(NamedTuple):
    observation: str | None = None  # the next user message; None ends the episode
    answer: str | None = None
    query: str | None = None  # what the tool was asked to run
    error: str | None = None  # if the tool replied with one


def env_step(args: Args, db: Path, text: str, turn: int) -> Outcome:
    """React to the text of the model's turn, counted from 1."""
    # One pass from the left, so that a tag inside a thought or a query is only text.
    blocks = re.findall(r"<(think|tool_call|answer)>(.*?)</\1>", text, re.DOTALL)
    answers = [body.split("<answer>")[-1].strip() for tag, body in blocks if tag == "answer"]
    calls = [body for tag, body in blocks if tag == "tool_call"]
    if answers and answers[-1]:
        return Outcome(answer=answers[-1])
    if "<tool_call>" not in text or turn >= args.max_turns + args.final_summary:
        return Outcome()

    try:
        call = json.loads(calls[0], strict=False)
        query = call["arguments"]["sql_query"] if call["name"] == "execute_sql" else None
    except (ValueError, LookupError, TypeError, RecursionError):
        query = None
    if isinstance(query, str):
        result = sql.execute(db, query, timeout=args.sql_timeout, max_rows=args.max_rows)
    else:
        query, result = None, sql.Result(error=BAD_CALL)

    # Escaped so that a cell cannot close the response.
    shown = re.sub(r"<(/?tool_response>)", r"&lt;\1", sql.result_text(result, args.max_chars))
    observation = f"<tool_response>\n{shown}\n</tool_response>"
    if turn == args.max_turns:
        observation += f"\n{FINAL_REQUEST}"
    return Outcome(observation, query=query, error=result.error)


# ------------------------------------------------------------------------------------------------------------ Rollout


@dataclass
class Episode:
    task: Task
    messages: list[dict[str, str]]  # the text, for people; training reads `ids` alone
    ids: list[int]
    actions: list[int] = field(default_factory=list)  # where in `ids` the model chose the token; only these are trained
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for each action
    entropies: list[float] = field(default_factory=list)
    turn: list[int] = field(default_factory=list)  # the tokens of the turn being written
    outcomes: list[Outcome] = field(default_factory=list)  # of each finished turn
    cut: bool = False  # by a token limit
    done: bool = False

    @property
    def answer(self) -> str | None:
        return self.outcomes[-1].answer if self.outcomes else None


def start_episodes(args: Args, chat: Chat, task: Task, count: int = 1) -> list[Episode]:
    """Episodes that hold only the prompt. If it is too long they are already done, with no answer."""
    prompt = make_prompt(args, task)
    ids = chat.encode(chat.opening, prompt)
    messages = [{"role": "system", "content": args.system_prompt}, {"role": "user", "content": prompt}]
    return [Episode(task, list(messages), list(ids), done=len(ids) >= args.max_episode_tokens) for _ in range(count)]


def end_turn(args: Args, chat: Chat, episode: Episode, text: str, outcome: Outcome) -> None:
    """Close the model's turn, and append the environment's reply or end the episode."""
    if episode.ids[-1] != chat.end_of_turn:
        episode.ids.append(chat.end_of_turn)
    episode.turn = []
    episode.outcomes.append(outcome)
    episode.messages.append({"role": "assistant", "content": text})
    if outcome.observation is None:
        episode.done = True
        return
    reply = chat.encode(chat.between_turns, outcome.observation)
    if len(episode.ids) + len(reply) >= args.max_episode_tokens:
        episode.cut = episode.done = True
    else:
        episode.ids += reply
        episode.messages.append({"role": "user", "content": outcome.observation})


class Packed(NamedTuple):
    ids: Tensor  # [1, slots]
    positions: Tensor  # [1, slots]
    owners: Tensor  # [slots], the first sequence that uses each slot
    uses: Tensor  # [sequences, slots], bool
    paths: list[list[int]]  # each sequence's slots, in order


def pack(sequences: list[list[int]], starts: list[int], device: torch.device) -> Packed:
    """Lay the tokens from `starts` on in one row, as a prefix tree: what sequences begin with alike is there once."""
    slots: dict[tuple, int] = {}
    ids: list[int] = []
    positions, owners, paths = [], [], []
    for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        parent: int | tuple = tuple(sequence[:start])
        path = []
        for position, token in enumerate(sequence[start:], start):
            if (parent, token) not in slots:
                slots[parent, token] = len(ids)
                ids.append(token)
                positions.append(position)
                owners.append(index)
            parent = slots[parent, token]
            path.append(parent)
        paths.append(path)
    uses = torch.zeros(len(sequences), len(ids), dtype=torch.bool)
    for index, path in enumerate(paths):
        uses[index, path] = True
    tensor = partial(torch.tensor, device=device)
    return Packed(tensor([ids]), tensor([positions]), tensor(owners), uses.to(device), paths)


def forward_packed(model: Any, packed: Packed, dtype: torch.dtype, cache: Any = None, seen: Any = None) -> Tensor:
    """Hidden states, [slots, width]. A token sees its own sequence's earlier slots, and those `seen` in the cache."""
    visible = packed.uses[packed.owners].tril()
    if cache is not None:
        visible = torch.cat([seen[packed.owners], visible], dim=1)
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]
    inputs = {"input_ids": packed.ids, "position_ids": packed.positions, "attention_mask": mask}
    usual = model.config._attn_implementation
    model.config._attn_implementation = "cleantune_cpu" if mask.is_cpu else usual
    hidden = model.base_model(**inputs, cache=cache, use_cache=cache is not None).last_hidden_state[0]
    model.config._attn_implementation = usual
    return hidden


def cpu_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **__: Any) -> tuple:
    """Faster on a CPU than PyTorch's masked attention, because a block of queries skips the keys after it."""
    query, key, value = query[0] * scaling, key[0].to(mask.dtype), value[0]  # [heads, slots, width]
    heads, length, width = query.shape
    blocks = []
    for start in range(0, length, 128):
        end = key.shape[1] - length + start + 128
        block = query[:, start : start + 128].reshape(len(key), -1, width)  # the heads that share a key head, as one
        scores = (block @ key[:, :end].mT).unflatten(1, (heads // len(key), -1)) + mask[0, 0, start : start + 128, :end]
        blocks.append((scores.softmax(dim=-1).flatten(1, 2) @ value[:, :end]).view(heads, -1, value.shape[-1]))
    return torch.cat(blocks, dim=1).transpose(0, 1)[None], None


transformers.AttentionInterface.register("cleantune_cpu", cpu_attention)


def split_by_tokens(episodes: Sequence[Episode], budget: int, reserve: int = 0) -> list[list[int]]:
    """Batches of indices that pack into `budget` tokens, with `reserve` more for each, and repeat the fewest tokens.

    A batch always has half the budget left after its first episode, or a long prompt would not be shared.
    """
    order = sorted(range(len(episodes)), key=lambda index: episodes[index].ids)  # like prefixes become neighbours
    ids = [episodes[index].ids for index in order]
    shared = [len(os.path.commonprefix(pair)) for pair in itertools.pairwise([[], *ids])]
    best: dict[int, tuple[int, list]] = {len(ids): (0, [])}  # from each episode on: the tokens repeated, the batches
    for start in reversed(range(len(ids))):
        used, limit, ends = shared[start], max(budget, len(ids[start]) + reserve + budget // 2), []
        for end in range(start, len(ids)):
            used += len(ids[end]) - shared[end] + reserve
            if used > limit:
                break
            ends.append(end + 1)
        end = min(reversed(ends), key=lambda end: best[end][0])
        best[start] = shared[start] + best[end][0], [order[start:end], *best[end][1]]
    return best[0][1]


class CacheLayer(transformers.DynamicLayer):
    """It appends into spare room, where the usual layer copies all that it holds on every pass."""

    room: Tensor | None = None  # [keys and values, 1, heads, slots, width]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used, new = self.get_seq_length(), torch.stack([key_states, value_states])
        total = used + new.shape[3]
        if self.room is None or total > self.room.shape[3]:
            self.room = new.new_empty(*new.shape[:3], total + total // 4, new.shape[4])
            if used and self.keys is not None and self.values is not None:
                self.room[..., :used, :] = torch.stack([self.keys, self.values])
        self.room[..., used:total, :] = new
        self.keys, self.values = self.room[..., :total, :]
        self.is_initialized = True
        return self.keys, self.values


def guess(ids: list[int], count: int) -> list[int]:
    """Up to `count` tokens that may come next: those that followed the last three when they were last seen."""
    for end in range(len(ids) - 1, 2, -1) if count > 0 else []:
        if ids[end - 3 : end] == ids[-3:]:
            return ids[end : end + count]
    return []


def sample(logits: Tensor, count: int, temperature: float, rng: random.Random) -> tuple[list, list, list]:
    """For each row: `count` tokens (the likeliest at temperature 0), their log-probabilities, and its entropy."""
    logprobs = (logits.float() / (temperature or 1.0)).log_softmax(dim=-1)
    probs = logprobs.exp()
    if temperature:  # the inverse CDF takes one random number a draw, where torch.multinomial takes one a token
        cdf = probs.cumsum(dim=-1)
        draws = 1 - torch.rand(len(cdf), count, generator=torch.Generator().manual_seed(rng.getrandbits(63)))
        tokens = torch.searchsorted(cdf, draws.to(cdf.device) * cdf[:, -1:])
    else:
        tokens = logprobs.argmax(dim=-1, keepdim=True).expand(-1, count)
    return tokens.tolist(), logprobs.gather(1, tokens).tolist(), (-probs.mul_(logprobs).sum(dim=-1)).tolist()


@torch.inference_mode()
def rollout(
    args: Args, model: Any, chat: Chat, episodes: list[Episode], temperature: float, rng: random.Random
) -> float:
    """Play the episodes to their end, in place. Returns the seconds spent waiting for SQL.

    All running episodes live in one packed row with one cache. Each pass feeds whatever they have gained (a prompt, a
    sampled token or a tool's reply), so there is no padding, and no episode waits for another's turn to end.
    """
    stops = {chat.end_of_turn, chat.tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id)}
    todo = [episode for episode in episodes if not episode.done]
    room, reserve = args.rollout_tokens // 2, 64  # a batch joins when half is free; an episode is expected to grow
    waiting = split_by_tokens(todo, room, reserve)
    running: list[Episode] = []
    cache: Any = transformers.Cache(layer_class_to_replicate=CacheLayer)
    seen = torch.zeros(0, 0, dtype=torch.bool, device=model.device)  # [running, cached slots]: whose each slot is
    sql_seconds = 0.0
    bar = tqdm(desc="episodes", total=len(todo), delay=30, leave=False, disable=RANK > 0)
    with bar, ThreadPoolExecutor(args.sql_workers) as pool:
        while waiting or running:
            if waiting and seen.shape[1] + reserve * len(running) <= room:
                running += [todo[index] for index in waiting.pop()]
                seen = torch.cat([seen, seen.new_zeros(len(running) - len(seen), seen.shape[1])])
            # A pass costs little more for 32 tokens than for one, so spare room goes to guesses at what follows.
            spare = 32 // len({tuple(episode.ids) for episode in running}) - 1
            sequences = [episode.ids + guess(episode.ids, spare) for episode in running]
            packed = pack(sequences, seen.sum(dim=1).tolist(), model.device)
            hidden = forward_packed(model, packed, model.dtype, cache, seen)
            tails = []  # for each episode, the slots of its last token and of its guesses
            for episode, sequence, path in zip(running, sequences, packed.paths, strict=True):
                tails.append(path[len(episode.ids) - len(sequence) - 1 :])
            slots = sorted(set().union(*tails))
            logits = model.get_output_embeddings()(hidden[slots])
            tokens, logprobs, entropies = sample(logits, len(running), temperature, rng)

            ended = []
            for index, (episode, tail) in enumerate(zip(running, tails, strict=True)):
                # Every token is sampled as usual. A guess that it confirms only means that the next logits are ready.
                while tail and episode.ids == sequences[index][: len(episode.ids)]:
                    row = slots.index(tail.pop(0))
                    episode.actions.append(len(episode.ids))
                    episode.ids.append(tokens[row][index])
                    episode.turn.append(tokens[row][index])
                    episode.logprobs.append(logprobs[row][index])
                    episode.entropies.append(entropies[row])
                    stopped = episode.ids[-1] in stops
                    full = len(episode.turn) >= args.max_turn_tokens or len(episode.ids) >= args.max_episode_tokens
                    if stopped or full:
                        episode.cut |= not stopped
                        ended.append((episode, chat.tokenizer.decode(episode.turn[:-1] if stopped else episode.turn)))
                        break
                packed.uses[index, tail] = False  # the guesses that went unused
            seen = torch.cat([seen, packed.uses], dim=1)

            start = time.perf_counter()
            jobs = [pool.submit(env_step, args, e.task.db, text, len(e.outcomes) + 1) for e, text in ended]
            for (episode, text), job in zip(ended, jobs, strict=True):
                end_turn(args, chat, episode, text, job.result())
            sql_seconds += time.perf_counter() - start

            seen = seen[[index for index, episode in enumerate(running) if not episode.done]]
            bar.update(len(running) - len(seen))
            running = [episode for episode in running if not episode.done]
            keep = seen.any(dim=0).nonzero()[:, 0]
            if len(keep) < 0.9 * seen.shape[1]:  # free the slots that no one uses any more
                seen = seen[:, keep]
                for layer in cache.layers:
                    layer.keys, layer.values = layer.keys.index_select(2, keep), layer.values.index_select(2, keep)
                    layer.room = None
    return sql_seconds


# --------------------------------------------------------------------------------------------------------------- Loss


def grpo_loss(
    args: Args,
    logprobs: Tensor,  # [episodes, tokens], like the next three
    old_logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [episodes, 1]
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


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def action_logprobs(args: Args, model: Any, episodes: list[Episode], temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probabilities of the episodes' actions, and a mask for the padding: both [episodes, tokens]."""

    def pick(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.get_output_embeddings()(hidden).float() / temperature
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    packed = pack([episode.ids[: episode.actions[-1]] for episode in episodes], [0] * len(episodes), model.device)
    choices: dict[tuple[int, int], int] = {}  # (the slot that predicts, the token chosen), each scored once
    rows = []
    for episode, path in zip(episodes, packed.paths, strict=True):
        rows.append([choices.setdefault((path[at - 1], episode.ids[at]), len(choices)) for at in episode.actions])
    slots, targets = torch.tensor(list(choices), device=model.device).T
    _, dtype = choose_hardware(args)

    @torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)
    def forward() -> Tensor:
        hidden = forward_packed(model, packed, dtype)[slots]
        # Logits are large: of all chunks but the last, the backward pass makes them again rather than keep them.
        size = LOGITS_AT_ONCE // model.config.vocab_size
        *chunks, last = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([*(checkpoint(pick, *chunk, use_reentrant=False) for chunk in chunks), pick(*last)])

    logprobs = model.unsharded(forward) if hasattr(model, "unsharded") else forward()  # see `shard`
    mask = pad([[1.0] * len(row) for row in rows], model.device)
    return logprobs[pad(rows, model.device)] * mask, mask


@torch.no_grad()
def reference_logprobs(args: Args, policy: Any, reference: Any, episodes: list[Episode]) -> Tensor:
    """With LoRA there is no second model: the reference is the policy with its adapters off."""
    adapted = [layer for layer in policy.modules() if hasattr(layer, "lora_A")]
    for layer in adapted:
        layer.set_scale("default", 0)
    logprobs, _ = action_logprobs(args, policy if adapted else reference, episodes, args.temperature)
    for layer in adapted:
        layer.set_scale("default", 1)
    return logprobs


def optimizer_step(args: Args, optimizer: torch.optim.Optimizer) -> float:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def sft_update(args: Args, policy: Any, optimizer: Any, episodes: list[Episode]) -> dict[str, float]:
    episodes = [episode for episode in episodes if episode.actions]
    total_tokens = sum(len(episode.actions) for episode in episodes)
    total_loss = 0.0
    for indices, weight in deal(split_by_tokens(episodes, args.micro_batch_tokens)):
        logprobs, _ = action_logprobs(args, policy, [episodes[index] for index in indices], temperature=1.0)
        loss = -logprobs.sum() / total_tokens * weight
        loss.backward()
        total_loss += loss.item()
    return {"losses/sft": average(total_loss), "losses/grad_norm": optimizer_step(args, optimizer)}


def grpo_update(
    args: Args, policy: Any, reference: Any, optimizer: Any, episodes: list[Episode], advantages: Tensor
) -> dict[str, float]:
    """All the updates on one rollout. Returns the mean of their statistics."""
    totals = len(episodes), sum(len(episode.actions) for episode in episodes)
    if args.kl_coef == 0:  # an episode with no advantage has no gradient either
        episodes = [episode for episode, advantage in zip(episodes, advantages, strict=True) if advantage != 0]
        advantages = advantages[advantages != 0]
    trained_tokens = sum(len(episode.actions) for episode in episodes)
    stats = dict.fromkeys(["loss", "kl", "clip_fraction", "sampler_gap", "grad_norm"], 0.0)
    old, ref = {}, {}
    for epoch in range(args.update_epochs):
        for number, (indices, weight) in enumerate(deal(split_by_tokens(episodes, args.micro_batch_tokens))):
            batch = [episodes[index] for index in indices]
            if epoch == 0 and args.kl_coef:
                ref[number] = reference_logprobs(args, policy, reference, batch)
            logprobs, mask = action_logprobs(args, policy, batch, args.temperature)
            if epoch == 0:  # the weights are still those that sampled, so the old policy needs no pass of its own
                old[number] = logprobs.detach()
                ref.setdefault(number, old[number])
            advantage = advantages[indices, None].to(mask.device)
            loss, per_token = grpo_loss(args, logprobs, old[number], ref[number], mask, advantage, *totals)
            (loss * weight).backward()
            stats["loss"] += loss.item() * weight
            per_token["sampler_gap"] = (old[number] - pad([episode.logprobs for episode in batch], mask.device)).abs()
            for name, values in per_token.items():
                stats[name] += (values * mask).sum().item() / trained_tokens * weight
        stats["grad_norm"] += optimizer_step(args, optimizer)
    return {f"losses/{name}": average(total) / args.update_epochs for name, total in stats.items()}


# --------------------------------------------------------------------------------------------------------- Evaluation


def describe_episodes(episodes: list[Episode]) -> dict[str, float]:
    entropies = [entropy for episode in episodes for entropy in episode.entropies]
    return {
        "turns": float(np.mean([len(episode.outcomes) for episode in episodes])),
        "tool_errors": float(np.mean([sum(bool(each.error) for each in episode.outcomes) for episode in episodes])),
        "no_answer": float(np.mean([episode.answer is None for episode in episodes])),
        "cut": float(np.mean([episode.cut for episode in episodes])),
        "length": len(entropies) / len(episodes),
        "entropy": sum(entropies) / max(1, len(entropies)),
    }


def measure(args: Args, groups: list[list[Episode]]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """A summary, and a record of each question, from the finished episodes of all processes."""

    def judge(group: list[Episode]) -> dict[str, Any]:
        task = group[0].task

        def matches(query: str | None, twins: int = 0) -> bool:
            return sql.match(task.db, task.gold, query or "", rule=task.rule, twins=twins, timeout=args.sql_timeout)

        played: list[dict[str, Any]] = []
        for episode in group:
            first = episode.outcomes[0] if episode.outcomes else Outcome()
            scores = {"score": matches(episode.answer), "guarded": matches(episode.answer, args.twins)}
            scores["first_query"] = matches(first.answer or first.query)
            played.append({"messages": episode.messages[2:], "answer": episode.answer, "cut": episode.cut} | scores)
            played[-1]["rows"] = sql.fingerprint(task.db, episode.answer or "", args.sql_timeout)
        means = {name: float(np.mean([episode[name] for episode in played])) for name in scores}
        record: dict[str, Any] = {"question": task.question, "db_id": task.db.stem, "difficulty": task.difficulty}
        record |= {"input": group[0].messages[:2], "output": played, "reference": task.gold}
        return record | {"scores": means | {f"pass@{len(group)}": float(means["score"] > 0)}}

    with ThreadPoolExecutor(args.sql_workers) as pool:
        records, groups = gather(list(pool.map(judge, groups))), gather(groups)
    summary = {name: float(np.mean([record["scores"][name] for record in records])) for name in records[0]["scores"]}
    summary |= describe_episodes(list(itertools.chain(*groups)))
    return summary | {"too_long": sum(not group[0].outcomes for group in groups)}, records


def evaluate(
    args: Args, model: Any, chat: Chat, tasks: list[Task], samples: int = 0
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Play each question `samples` times, or with none once greedily."""
    groups = [start_episodes(args, chat, task, samples or 1) for task in share(tasks)]
    temperature, rng = args.temperature if samples else 0.0, sampling_rng(args, "eval")
    rollout(args, model, chat, list(itertools.chain(*groups)), temperature, rng)
    return measure(args, groups)


def paired_gain(before: list[float], after: list[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}


def report(args: Args, chat: Chat, tasks: list[Task], run_dir: Path, history: list, tracker: Any) -> dict[str, Any]:
    """Score each stage on the reported split, once all training is over, and write the results."""
    stages = {"base": args.model} if args.sft_steps and args.eval_base else {}
    stages |= {"sft": str(run_dir / "sft"), "rl": str(run_dir / "model")}
    scored = {}
    for stage, source in ({"model": args.model} if args.eval_only else stages).items():
        name = {"sft": "step_0", "rl": f"step_{args.total_steps}"}.get(stage, stage)
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():  # so each set of weights meets the reported split once, also when a run is extended
            print(f"scoring {stage} on {len(tasks)} held-out questions")
            start = time.perf_counter()
            model = load_model(source, *choose_hardware(args))
            summary, records = evaluate(args, model, chat, tasks, args.eval_samples)
            on_first(write_json, file, {"summary": summary, "records": records, "seconds": time.perf_counter() - start})
        scored[stage] = read_json(file)
    if RANK > 0:
        return {}

    records = scored[stage]["records"]
    write_lines(run_dir / "predictions.jsonl", map(json.dumps, records))
    sql_tasks.write_for_spider(run_dir, tasks, [record["output"][0]["answer"] for record in records])
    results: dict[str, Any] = {"metric": "execution_accuracy", "rule": tasks[0].rule, "n": len(tasks)}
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


# -------------------------------------------------------------------------------------------- Many processes, and LoRA


def start_processes(args: Args) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if choose_hardware(args)[0].type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=4))  # one process may sample far longer than another


def share(items: list) -> list:
    """This process's stretch of the items. It may be empty."""
    return items[len(items) * RANK // PROCESSES : len(items) * (RANK + 1) // PROCESSES]


def gather(items: list) -> list:
    """The items of all processes, in order. Each must call it."""
    parts = [items] * PROCESSES
    if PROCESSES > 1:
        dist.all_gather_object(parts, items)
    return list(itertools.chain(*parts))


def average(value: float) -> float:
    return sum(gather([value])) / PROCESSES


def on_first(function: Callable, *given: Any) -> Any:
    """Call it in the first process alone, while the others wait. All get its result."""
    return gather([function(*given)] if RANK == 0 else [])[0]


def deal(batches: list[list[int]]) -> list[tuple[list[int], int]]:
    """This process's micro-batches, each with a weight that undoes FSDP's mean over processes.

    All processes must make as many passes, so one that is short repeats an episode with no weight.
    """
    dealt = [(batch, PROCESSES) for batch in batches] + [([0], 0)] * (-len(batches) % PROCESSES)
    return dealt[RANK::PROCESSES]


def sampling_rng(args: Args, purpose: str) -> random.Random:
    return random.Random(f"{args.seed} {purpose} {RANK}" if RANK else f"{args.seed} {purpose}")


def shard(model: Any, device: torch.device) -> Any:
    """Move a model to the device, or with many processes a slice of each weight to each."""
    if PROCESSES == 1:
        return model.to(device)
    mesh = dist.init_device_mesh(device.type, (PROCESSES,))
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            fsdp.fully_shard(layer, mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh)
    model.unsharded = lambda function: function()  # FSDP gathers the embeddings and the head around this call
    fsdp.register_fsdp_forward_method(model, "unsharded")
    return model


def load_policy(args: Args, source: str | Path) -> tuple[Any, Any]:
    """A model to train, and its optimiser. With LoRA its adapters are new."""
    policy = load_model(source, torch.device("cpu"), torch.float32)
    if args.lora_rank:
        import peft

        torch.manual_seed(args.seed)
        config = peft.LoraConfig(r=args.lora_rank, lora_alpha=LORA_SCALE * args.lora_rank, target_modules="all-linear")
        peft.inject_adapter_in_model(config, policy).eval()
    policy = shard(policy, choose_hardware(args)[0])
    if args.activation_checkpointing:
        checkpoint_layers(policy)
    return policy, torch.optim.AdamW(trained_weights(policy).values(), weight_decay=0.0, fused=True)


def trained_weights(policy: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor in one piece. Each process must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def copy_weights(policy: Any, model: Any) -> None:
    """Into a plain model, with any adapters merged. A process that needs no copy passes None."""
    source, target = policy.state_dict(), model.state_dict() if model else {}
    for name in [name for name in source if ".lora_" not in name]:
        weight = whole(source[name])
        if name.endswith("base_layer.weight"):
            a, b = (whole(source[name.replace("base_layer", f"{part}.default")]) for part in ("lora_A", "lora_B"))
            weight = weight + LORA_SCALE * b @ a
        if model:
            target[name.replace("base_layer.", "")].copy_(weight)


def save_policy(args: Args, path: Path, policy: Any, chat: Chat) -> None:
    model = load_model(args.model, torch.device("cpu"), torch.float32) if RANK == 0 else None
    copy_weights(policy, model)
    on_first(save_model, path, model, chat.tokenizer)


@torch.no_grad()
def save_checkpoint(path: Path, history: list, policy: Any, optimizer: Any) -> None:
    """Whole tensors, so that any number of processes can resume from it."""

    def collect(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        joined = ((name, whole(tensor)) for name, tensor in tensors.items())
        return {name: tensor.detach().cpu() for name, tensor in joined if RANK == 0}

    weights = trained_weights(policy)
    moments = {name: collect(optimizer.state.get(weight, {})) for name, weight in weights.items()}
    state = {"history": history, "policy": collect(weights), "optimizer": moments}
    on_first(write_file, path, lambda new: torch.save(state, new))


@torch.no_grad()
def load_checkpoint(path: Path, policy: Any, optimizer: Any) -> list[dict[str, float]]:
    """Returns the history."""

    def like(weight: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(weight, DTensor) and tensor.ndim:  # Adam's step count is not sharded
            tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
        return tensor.to(weight.device, copy=True)

    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    for name, weight in trained_weights(policy).items():
        weight.copy_(like(weight, state["policy"][name]))
        optimizer.state[weight] = {key: like(weight, tensor) for key, tensor in state["optimizer"][name].items()}
    return state["history"]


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


def load_model(source: str | Path, device: torch.device, dtype: torch.dtype) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    return model.to(device).eval()  # dropout stays off in training too, or the ratio would be noise


@torch.no_grad()
def check_model(args: Args, model: Any) -> None:
    """Refuse a model that a packed row would silently get wrong, such as one with recurrent layers or ALiBi."""
    for name in ("max_position_embeddings", "sliding_window"):
        if (limit := getattr(model.config, name, None)) and limit < args.max_episode_tokens:
            raise ValueError(f"--model {args.model} has a {name} of {limit}: set --max-episode-tokens to at most that")
    middle = len(model.get_input_embeddings().weight) // 2  # ordinary tokens: reserved ones magnify rounding
    a, b, c, d = range(middle, middle + 4)
    plain = model(torch.tensor([[a, b, d]], device=model.device)).logits[0, -1]
    rounding = 0.02 * plain.std().item()  # a wrong mask or position moves logits by about their whole spread
    try:
        hidden = forward_packed(model, pack([[a, b, c, c], [a, b, d]], [0, 0], model.device), model.dtype)
        torch.testing.assert_close(model.get_output_embeddings()(hidden[-1]), plain, atol=rounding, rtol=0)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"--model {args.model} cannot run on packed rows, as Llama and Qwen2 models can") from error


def checkpoint_layers(model: Any) -> None:
    """For packed rows only. The switch in transformers needs training mode, which would turn dropout on."""
    if model.device.type == "cpu":  # the backward pass runs outside `forward_packed`, and needs the same attention
        model.config._attn_implementation = "cleantune_cpu"
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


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


def demonstrate(args: Args, chat: Chat, task: Task, rng: random.Random) -> Episode:
    """A warm-start episode, built from the gold query and played through the real environment."""

    def call(query: str) -> str:
        body = {"name": "execute_sql", "arguments": {"sql_query": query}}
        return f"<tool_call>{json.dumps(body, ensure_ascii=False)}</tool_call>"

    columns = sql.columns(task.db)
    gold = sql_rewrite.tidy(task.db, task.gold, columns)
    broken = sql_rewrite.corrupt(task.db, gold, task.question, columns, rng)
    (queries,) = rng.choices([[], [gold], [broken, gold]], weights=[0.6, 0.15, 0.25])
    if args.final_summary and rng.random() < 0.15:  # run out of turns sometimes, so that the last request is familiar
        args = replace(args, max_turns=min(args.max_turns, len(queries), 1))
    queries = queries[: args.max_turns + args.final_summary - 1]

    (episode,) = start_episodes(args, chat, task)
    thought = ""
    for turn, query in enumerate([*queries, None], 1):
        if episode.done:
            break
        text = thought + (call(query) if query else f"<answer>{gold}</answer>")
        ids = taught = [*chat.encode("@USER@", text), chat.end_of_turn]
        if query == broken:  # imitated only up to its mistake
            taught = list(os.path.commonprefix([ids, chat.encode("@USER@", call(gold))]))
        episode.actions += range(len(episode.ids), len(episode.ids) + len(taught))
        episode.ids += ids
        outcome = env_step(args, task.db, text, turn)
        end_turn(args, chat, episode, text, outcome)
        finding = sql_rewrite.advise(broken, outcome.error, gold, columns) if outcome.error else "That works."
        thought = f"<think>{finding}</think>"
    return episode


def main(args: Args) -> dict[str, Any]:
    run_dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
    transformers.logging.disable_progress_bar()
    try:  # Set up, with the data first, so that a mistake in it shows before any model loads.
        check_args(args)
        if PROCESSES > 1 and not dist.is_initialized():
            start_processes(args)
        device, dtype = choose_hardware(args)
        run_dir, sql_rate = gather([run_dir])[0], args.sql_rate and args.sql_rate / PROCESSES
        sql.configure(args.sql_workers, sql_rate)
        loaded, val, test = load_data(args)
        chat = Chat(args.model, args.system_prompt)
        train = [task for task in loaded if not start_episodes(args, chat, task)[0].done]
        if loaded and not train:
            raise ValueError("every training prompt is longer than --max-episode-tokens; raise it, or choose --tables")
        config = on_first(open_run, args, run_dir)
        results_file = run_dir / "results.json"
        if results_file.exists() and read_json(results_file)["total_steps"] == args.total_steps:
            return print_results(run_dir)
        on_first(lambda: check_model(args, load_model(args.model, torch.device("cpu"), torch.float32)))
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"{len(train)} training questions ({len(loaded) - len(train)} more are too long), {len(val)} for validation")
    sql_log = run_dir / (f"queries_{RANK}.jsonl" if RANK else "queries.jsonl")
    sql.configure(args.sql_workers, sql_rate, sql_log if args.sql_log else None)
    tracker = start_tracking(args, run_dir, config["id"]) if args.track and RANK == 0 else None
    if args.eval_only:
        results = report(args, chat, test, run_dir, [], tracker)
        on_first(close_run, args, run_dir, tracker)
        return results

    sampler = load_model(args.model, device, dtype)  # whole in each process, so that episodes need no lockstep
    history: list[dict[str, float]] = []
    checkpoint_file = run_dir / "checkpoint.pt"
    resuming = checkpoint_file.exists()

    def log(step: int, metrics: dict[str, float]) -> None:
        history.append({"step": step} | metrics)
        if RANK == 0:
            with open(run_dir / "metrics.jsonl", "a") as file:
                print(json.dumps(history[-1]), file=file)
        if tracker:
            tracker.log(history[-1])

    def validate(step: int) -> dict[str, float]:
        start = time.perf_counter()
        copy_weights(policy, sampler)
        summary, records = evaluate(args, sampler, chat, val)
        log_samples(args, tracker, "val/samples", step, records)
        tqdm.write(f"step {step}: validation score {summary['score']:.3f}, {summary['turns']:.2f} turns")
        return {f"val/{name}": value for name, value in summary.items()} | {"time/val": time.perf_counter() - start}

    if not resuming:  # Warm start. Its steps are logged counting up to 0, so that RL's are 1, 2, 3 and so on.
        on_first(write_lines, run_dir / "metrics.jsonl", [])
        policy, optimizer = load_policy(args, args.model)
        metrics: dict[str, float] = {}
        for step in tqdm(range(1, args.sft_steps + 1), "warm start", disable=RANK > 0):
            start = time.perf_counter()
            rng = random.Random(f"{args.seed} sft {step}")
            tasks = draw_tasks(train, step, args.sft_batch_size, f"{args.seed} sft", run=8)
            episodes = [demonstrate(args, chat, task, rng) for task in tasks]
            schedule = min(step / (0.05 * args.sft_steps), 1 - (step - 1) / args.sft_steps)
            optimizer.param_groups[0]["lr"] = args.sft_learning_rate * schedule
            metrics = sft_update(args, policy, optimizer, episodes) | {"time/sft": time.perf_counter() - start}
            if step < args.sft_steps:
                log(step - args.sft_steps, metrics)
        save_policy(args, run_dir / "sft", policy, chat)
        log(0, metrics | (validate(0) if val else {}))
        policy = optimizer = None
        gc.collect()

    policy, optimizer = load_policy(args, run_dir / "sft")
    if resuming:
        history += load_checkpoint(checkpoint_file, policy, optimizer)
        on_first(write_lines, run_dir / "metrics.jsonl", map(json.dumps, history))
    elif args.save:
        save_checkpoint(checkpoint_file, history, policy, optimizer)
    reference = None
    if args.kl_coef and not args.lora_rank:
        reference = shard(load_model(run_dir / "sft", torch.device("cpu"), torch.float32), device)

    done = int(history[-1]["step"])
    steps = range(done + 1, args.total_steps + 1)
    for step in (bar := tqdm(steps, "GRPO", initial=done, total=args.total_steps, disable=RANK > 0)):
        # Sample.
        start = time.perf_counter()
        copy_weights(policy, sampler)
        tasks = draw_tasks(train, step, args.questions_per_step, f"{args.seed} rl", run=2)
        episodes = [e for task in share(tasks) for e in start_episodes(args, chat, task, args.group_size)]
        tool_seconds = rollout(args, sampler, chat, episodes, args.temperature, sampling_rng(args, f"rl {step}"))
        sampled = time.perf_counter()

        # Score, and compare each episode with its group.
        with ThreadPoolExecutor(args.sql_workers) as pool:
            values = list(pool.map(lambda episode: compute_reward(args, episode.task, episode.answer), episodes))
        episodes, values = gather(episodes), gather(values)
        reward = rewards.mix({"compute_reward": values}, len(episodes)).view(len(tasks), args.group_size)
        advantages = rewards.group_advantages(reward, scale=args.scale_rewards)
        scored = time.perf_counter()

        # Update.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= max(0.0, 1 - (step - 1) / args.decay_steps)
        optimizer.param_groups[0]["lr"] = learning_rate
        metrics = grpo_update(args, policy, reference, optimizer, episodes, advantages.flatten())
        updated = time.perf_counter()

        # Log.
        metrics |= {f"charts/{name}": value for name, value in describe_episodes(episodes).items()}
        metrics |= {
            "charts/reward": reward.mean().item(),
            "charts/accuracy": (reward >= 1).float().mean().item(),
            "charts/no_signal": (advantages == 0).all(dim=1).float().mean().item(),
            "charts/learning_rate": learning_rate,
            "time/sampling": sampled - start - tool_seconds,
            "time/sql": scored - sampled + tool_seconds,
            "time/update": updated - scored,
            "time/rl": updated - start,
        }
        bar.set_postfix(reward=metrics["charts/reward"], turns=metrics["charts/turns"])
        last = step == args.total_steps
        if val and (last or (args.eval_every and step % args.eval_every == 0)):
            metrics |= validate(step)
        log(step, metrics)
        if args.save and (last or (args.save_every and step % args.save_every == 0)):
            save_checkpoint(checkpoint_file, history, policy, optimizer)

    save_policy(args, run_dir / "model", policy, chat)
    policy = sampler = reference = optimizer = None
    gc.collect()  # makes room for the models to score
    results = report(args, chat, test, run_dir, history, tracker) if args.report else {}
    on_first(close_run, args, run_dir, tracker)
    return results


def cli() -> None:
    with contextlib.redirect_stdout(None if RANK else sys.stdout):
        main(parse_args())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    cli()
