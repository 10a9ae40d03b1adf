"""Play the main job's episodes on a vLLM engine in this process, for tools/train_distributed.py. See docs/scale.md."""

import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from common.sql_chat import Chat
from common.sql_episodes import Episode

Weights = Iterable[tuple[str, Tensor]]


class Engine:
    """Token IDs go in and come out. On a GPU it holds memory only while it is `awake`."""

    def __init__(self, model: str, max_tokens: int, device: torch.device, dtype: torch.dtype, memory: float) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # its weights must be in this process
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import vllm

        self.vllm, self.sleeps = vllm, device.type == "cuda"
        if self.sleeps:  # the extensible cache would keep the trainer from the memory that sleeping frees
            torch.cuda.empty_cache()
            options = {"gpu_memory_utilization": memory, "enable_sleep_mode": True, "enable_extensible_kv_cache": False}
        else:
            options = {"kv_cache_memory_bytes": 2**29, "enforce_eager": True}
        self.llm = vllm.LLM(
            model,
            dtype=str(dtype).removeprefix("torch."),
            max_model_len=max_tokens,
            distributed_executor_backend="external_launcher",
            skip_tokenizer_init=True,
            generation_config="vllm",  # not the checkpoint's top-k, top-p or penalties
            logprobs_mode="processed_logprobs",  # at the temperature, as the trainer has them
            **options,
        )
        self.stops = set(np.ravel(transformers.AutoConfig.from_pretrained(model).get_text_config().eos_token_id))
        with suppress(OSError):  # not every model has this file
            self.stops = set(np.ravel(transformers.GenerationConfig.from_pretrained(model).eos_token_id))
        if self.sleeps:
            self.llm.sleep(level=2)

    @contextmanager
    def awake(self, weights: Weights) -> Iterator[None]:
        if self.sleeps:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        self.sync(weights)
        if self.sleeps:
            self.llm.wake_up(tags=["kv_cache"])
        yield
        if self.sleeps:
            self.llm.sleep(level=2)

    def sync(self, weights: Weights) -> None:
        self.llm.apply_model(lambda model: model.load_weights(weights) and None)
        if not self.llm.reset_prefix_cache():  # its keys and values are from the old weights
            raise RuntimeError("vLLM could not empty its prefix cache")

    def rollout(self, args: Any, env_step: Callable, chat: Chat, episodes: list[Episode], temperature: float) -> float:
        """As the script's own. Queries run while the engine samples; returns the seconds that it waited for them."""
        engine, seed, sql_seconds = self.llm.llm_engine, torch.initial_seed(), 0.0
        chat.stops.update(self.stops)

        def begin_turn(number: int) -> None:
            episode = episodes[number]
            settings = self.vllm.SamplingParams(
                temperature=temperature,
                max_tokens=min(args.max_turn_tokens, args.max_episode_tokens - len(episode.ids)),
                stop_token_ids=[int(token) for token in chat.stops - {None}],
                seed=random.Random(f"{seed} {number} {len(episode.outcomes)}").getrandbits(31),
                logprobs=0,  # of the chosen token alone
                detokenize=False,
                output_kind=self.vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(number), {"prompt_token_ids": list(episode.ids)}, settings)

        for number, episode in enumerate(episodes):
            if not episode.done:
                begin_turn(number)
        queries: dict[Future, int] = {}
        with ThreadPoolExecutor(args.sql_workers) as pool:
            while engine.has_unfinished_requests() or queries:
                for request in engine.step() if engine.has_unfinished_requests() else []:
                    number, (turn,) = int(request.request_id), request.outputs
                    episode = episodes[number]
                    for token, logprobs in zip(turn.token_ids, turn.logprobs, strict=True):
                        logprob = logprobs[token].logprob
                        episode.add_action(token, logprob, entropy=-logprob)  # an estimate, as vLLM gives no entropy
                    episode.cut |= episode.ids[-1] not in chat.stops
                    text = episode.close_turn(chat)
                    queries[pool.submit(env_step, args, episode.task.db, text, len(episode.outcomes) + 1)] = number

                start = time.perf_counter()
                answered, _ = wait(queries, 0 if engine.has_unfinished_requests() else None, FIRST_COMPLETED)
                sql_seconds += time.perf_counter() - start
                for query in answered:
                    number = queries.pop(query)
                    episodes[number].add_outcome(chat, query.result(), args.max_episode_tokens)
                    if not episodes[number].done:
                        begin_turn(number)
        return sql_seconds

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
