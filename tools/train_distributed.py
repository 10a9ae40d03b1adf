"""Train grpo_multiturn_sql.py, or any copy of it, on many devices with FSDP2. See docs/scale.md.

    torchrun --nproc-per-node 8 -m tools.train_distributed grpo_multiturn_sql.py --engine vllm --model ...
    python -m tools.train_distributed grpo_multiturn_sql.py --engine vllm --model ...    # one process

--engine vllm samples with a vLLM engine in each process, which takes the share --engine-memory (0.4) of its GPU.
The other flags are the script's.

Every process runs the script's own `main`, so a copy's prompt, reward, loss and loop all apply. This file only puts
stand-ins in place of the functions that do the heavy work. Each takes this process's share of the work, and gives every
process the whole result, so they all take the same path through the script. The first process alone writes files.
"""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import PreTrainedModel

from common import files, sql
from common.sql_episodes import Episode
from tools.trained import import_file
from tools.vllm_engine import Engine, Weights

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets these
script: Any = None  # the module that `load_script` loads
engine: Engine | None = None  # it starts with the first rollout
engine_memory: float | None = None  # None without --engine
is_alone = False


# ----------------------------------------------------------------------------------------------------- Working together


def share(items: list) -> list:
    """This process's stretch of the items. It may be empty."""
    return items[len(items) * RANK // PROCESSES : len(items) * (RANK + 1) // PROCESSES]


def gather(items: list) -> list:
    """The items of all processes, in order. Each must call it."""
    parts: list[list] = [[]] * PROCESSES
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor in one piece. Each process must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def alone() -> Iterator[None]:
    """While a process works by itself, the stand-ins give way to the functions that they replaced."""
    global is_alone
    is_alone = True
    try:
        yield
    finally:
        is_alone = False


def stand_in(owner: Any, name: str, function: Callable) -> None:
    """`function` gets the original, and then its arguments."""
    original = getattr(owner, name)
    setattr(
        owner, name, lambda *given, **named: (original if is_alone else partial(function, original))(*given, **named)
    )


def on_first(function: Callable, *given: Any, **named: Any) -> Any:
    """Call it in the first process while the others wait. All get its result, or its error."""
    dist.barrier()
    result, error = None, None
    if RANK == 0:
        try:
            with alone():
                result = function(*given, **named)
        except (ValueError, OSError) as caught:
            error = caught
    result, error = gather([(result, error)])[0]
    if error:
        raise error
    return result


# ------------------------------------------------------------------------------------------------------------ Stand-ins


def in_threads(original: Callable, args: Any, function: Callable, *lists: list) -> list:
    return gather(original(args, function, *map(share, lists)))


class OnEngine(NamedTuple):
    """What the script holds in place of a sampler: where the engine gets its weights, at each rollout."""

    source: str | Path
    policy: PreTrainedModel | None
    device: torch.device


def load_sampler(original: Callable, args: Any, source: str | Path, policy: PreTrainedModel | None = None) -> Any:
    if engine_memory is None:
        return original(args, source, policy)
    return OnEngine(source, policy, script.choose_hardware(args)[0])


def rollout(original: Callable, args: Any, model: Any, chat: Any, episodes: list[Episode], temperature: float) -> float:
    """Each process plays its share on its own whole copy of the model, so episodes need no lockstep."""
    global engine
    seed = (torch.initial_seed() * PROCESSES + RANK) % 2**63
    with ExitStack() as playing:
        play = partial(original, args, model)
        if engine_memory is not None:
            device, dtype = script.choose_hardware(args)
            engine = engine or Engine(args.model, args.max_episode_tokens, device, dtype, engine_memory)
            holder = model.policy or script.load_model(model.source, torch.device("cpu"), dtype)
            playing.enter_context(engine.awake(merged_weights(holder)))
            play = partial(engine.rollout, args, script.env_step)
        playing.enter_context(alone())
        torch.manual_seed(seed)
        sql_seconds = play(chat, share(episodes), temperature)
    for episode, played in zip(episodes, gather(share(episodes)), strict=True):
        vars(episode).update(vars(played))
    return sql_seconds


def split_by_tokens(original: Callable, episodes: list[Episode], budget: int) -> list[list[Episode]]:
    """A micro-batch for each process, joined into one that `action_logprobs` takes apart again."""
    batches = original(episodes, budget)
    return [sum(batches[start : start + PROCESSES], []) for start in range(0, len(batches), PROCESSES)]


def action_logprobs(
    original: Callable, args: Any, model: PreTrainedModel, batch: list[Episode], temperature: float
) -> Tensor:
    """All processes get every row, and so the same loss, but each has the gradient of its own rows alone."""
    with alone():
        parts = script.split_by_tokens(batch, args.micro_batch_tokens)
    if len(parts) > PROCESSES or list(map(id, sum(parts, []))) != list(map(id, batch)):
        sys.exit("error: on many devices, `action_logprobs` needs the batches that `split_by_tokens` made")
    is_idle = len(parts) <= RANK  # FSDP needs a pass from every process, so an idle one makes one that counts for 0
    own = original(args, model, batch[:1] if is_idle else parts[RANK], temperature)
    gradient = own - own.detach()  # its value is 0
    values = [part.to(own.device) for part in gather([] if is_idle else [own.detach().cpu()])]
    if not is_idle:
        values[RANK] = values[RANK] + PROCESSES * gradient  # which undoes FSDP's mean over processes
    rows = [row for part in values for row in part]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) + 0 * gradient.sum()


def load_policy(original: Callable, args: Any, source: str | Path, saved: dict) -> tuple[PreTrainedModel, Optimizer]:
    """The script's policy and optimiser, with a slice of each weight on each device."""
    all_moments = saved.pop("optimizer", {})
    policy, optimizer = original(replace(args, device="cpu"), source, saved)
    device, dtype = script.choose_hardware(args)
    # Weights are gathered in the passes' precision. Gradients are summed, and the slices kept, in fp32.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = dist.init_device_mesh(device.type, (PROCESSES,))
    for layer in policy.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(policy, mesh=mesh, mp_policy=precision)
    optimizer.param_groups[0]["params"] = list(policy.parameters())
    for name, moments in all_moments.items():
        weight = policy.get_parameter(name)
        for key, tensor in moments.items():
            tensor = tensor.to(device, copy=True)
            if tensor.ndim:  # Adam's step count is not sharded
                tensor = distribute_tensor(tensor, mesh, weight.placements, src_data_rank=None)
            optimizer.state[weight][key] = tensor
    return policy, optimizer


@torch.no_grad()
def merged_weights(policy: PreTrainedModel) -> Weights:
    """Under a plain model's names and with any adapters merged, gathered one at a time. Each process must read all."""
    layers: dict = {f"{name}.weight": layer for name, layer in policy.named_modules() if hasattr(layer, "lora_A")}
    for name, weight in policy.named_parameters():
        if "lora_" not in name:
            name = name.replace(".base_layer", "")
            change = whole(layers[name].get_delta_weight("default")) if name in layers else 0
            yield name, whole(weight) + change


@torch.no_grad()
def copy_weights(_: Callable, policy: PreTrainedModel, model: PreTrainedModel | OnEngine) -> None:
    if not isinstance(model, OnEngine):
        for name, weight in merged_weights(policy):
            model.get_parameter(name).copy_(weight)


def configure_sql(original: Callable, workers: int, rate: float | None, log: Path | None = None) -> None:
    original(workers, rate and rate / PROCESSES, log.with_stem(f"{log.stem}_{RANK}") if log and RANK else log)


# ------------------------------------------------------------------------------------------------------- The run folder


def open_run(original: Callable, run: Any, args: Any, cleanup: ExitStack) -> None:
    """The first process holds the lock, and the others copy what it found."""

    def lock() -> tuple[Path, dict]:
        original(run, args, cleanup)
        return run.dir, run.config

    run.dir, run.config = on_first(lock)
    run.args, run.stopping, run.tracker, run.asked_to_stop = args, False, None, False


def start_run(original: Callable, run: Any) -> None:
    def on_ctrl_c(*_: object) -> None:
        if run.asked_to_stop or run.stopping:
            raise KeyboardInterrupt
        run.asked_to_stop = True

    on_first(original, run)
    signal.signal(signal.SIGINT, on_ctrl_c)


def log_step(original: Callable, run: Any, *given: Any) -> None:
    """A signal reaches the processes at different moments, so they agree here on the step to stop at."""
    original(run, *given)
    run.stopping = any(gather([run.asked_to_stop]))


def save_run(original: Callable, run: Any, save_model: Callable, **state: dict) -> None:
    """Whole tensors, so that any number of processes can resume from it."""

    @torch.no_grad()
    def collect(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: collect(each) for name, each in value.items()}
        value = whole(value)
        return value.detach().cpu() if RANK == 0 else None

    original(run, save_model, **collect(state if run.args.save else {}))  # the first process does its writing


# ----------------------------------------------------------------------------------------------------------------- Main


def load_script(path: Path) -> None:
    global script
    sys.path.insert(0, str(path.parent))  # as when Python runs it
    if not path.is_file() or path.suffix != ".py":
        sys.exit(f"error: {path} is not a Python file")
    script = import_file(path, path.stem)

    functions = in_threads, rollout, split_by_tokens, action_logprobs, load_policy, load_sampler, copy_weights
    for function in functions:
        if not hasattr(script, function.__name__):
            sys.exit(f"error: {path} has no `{function.__name__}`; this trains grpo_multiturn_sql.py and its copies")
        stand_in(script, function.__name__, function)
    stand_in(sql, "configure", configure_sql)
    stand_in(script.Run, "__init__", open_run)
    stand_in(script.Run, "start", start_run)
    stand_in(script.Run, "log", log_step)
    stand_in(script.Run, "save", save_run)
    stand_in(script, "load_data", on_first)
    for name in "write", "append_jsonl", "digest":
        stand_in(files, name, on_first)


def start_processes(args: Any) -> None:
    store = None if "RANK" in os.environ else dist.HashStore()  # one process needs no torchrun
    for name, value in ("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", 1):
        os.environ.setdefault(name, str(value))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    try:
        backend = "nccl" if script.choose_hardware(args)[0].type == "cuda" else "gloo"
    except ValueError as error:
        sys.exit(f"error: {error}")
    patience = timedelta(hours=4)  # one process may sample far longer than another
    dist.init_process_group(backend, timeout=patience, store=store, rank=RANK, world_size=PROCESSES)
    if RANK > 0:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)  # type: ignore[method-assign, assignment]


def choose_engine(words: list[str]) -> list[str]:
    """Read this tool's own flags, and return the script's."""
    global engine_memory
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    parser.add_argument("--engine", choices=["vllm"])
    parser.add_argument("--engine-memory", "--engine_memory", type=float, default=0.4)
    own, rest = parser.parse_known_args(words)
    if not own.engine:
        return rest
    if not 0 < own.engine_memory <= 1:
        sys.exit("error: --engine-memory is a share of the GPU, above 0 and at most 1")
    if not importlib.util.find_spec("vllm"):
        sys.exit("error: --engine vllm needs vLLM, the vllm extra; see docs/scale.md")
    engine_memory = own.engine_memory
    return ["--importance-cap=2", *rest]  # an engine's kernels round differently from the trainer's


def stop_processes() -> None:
    if engine:  # first, as it has groups of its own
        engine.close()
    if dist.is_initialized():
        dist.destroy_process_group()


def main(argv: list[str]) -> None:
    if not argv or argv[0].startswith("-"):
        sys.exit(__doc__)
    load_script(Path(argv[0]))
    args = script.parse_args(choose_engine(argv[1:]))
    start_processes(args)
    script.main(args)
    stop_processes()


if __name__ == "__main__":
    main(sys.argv[1:])
