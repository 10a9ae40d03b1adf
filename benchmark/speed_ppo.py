"""The two sides of `benchmark.speed`'s PPO row: ppo_text2sql.py, and TRL 0.11's PPOTrainer.

TRL's side runs in an environment with an older transformers, so the script is imported only where it is used.
"""

from collections.abc import Callable
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmark.speed_side import Job, peer_settings, run_side


def choose_tasks(args: Any) -> list[Any]:
    import ppo_text2sql as script

    return script.sql_tasks.draw(script.load_data(args)[0], 1, args.questions_per_step, "speed")


def make_job(model: str | None, steps: int, new_tokens: int) -> Job:
    import ppo_text2sql as script

    args = script.Args(
        model=model or script.Args.model,
        data=str(script.sql_tasks.SAMPLE),
        template="schema",
        sft_steps=0,
        total_steps=steps,
        val_size=0,
        save_every=0,
        max_new_tokens=new_tokens,
        questions_per_step=8,
        group_size=4,
        temperature=1.0,
        update_epochs=2,
        num_minibatches=2,
        learning_rate=1e-6,
    )
    tokenizer, _ = script.sql_vocabulary.load_tokenizer(args.model)
    prompts = [tokenizer.encode(script.make_prompt(args, task)) for task in choose_tasks(args)]
    device, dtype = script.choose_hardware(args)
    hardware = {"device": device.type, "bf16": dtype == torch.bfloat16}
    return {"args": asdict(args), "prompts": prompts, "prompt_tokens": [len(ids) for ids in prompts]} | hardware


def run_ours(job: Job, take_turn: Callable[[], None]) -> None:
    import ppo_text2sql as script

    args = script.Args(**job["args"] | {"run_dir": job["folder"]})
    tasks, sample, describe = choose_tasks(args), script.sample, script.describe
    end = script.sql_vocabulary.load_tokenizer(args.model)[0].eos_token_id

    def draw(*_: Any) -> list[Any]:  # the loop calls this once a step
        take_turn()
        return tasks

    def sample_without_end(*given: Any) -> torch.Tensor:
        tokens = sample(*given)
        return tokens.masked_fill(tokens == end, end + 10)

    def score_queries(*given: Any) -> tuple[torch.Tensor, dict]:
        return torch.arange(len(given[-1])) % 2.0, {}

    def check(completions: list) -> dict[str, float]:
        assert {len(completion.actions) for completion in completions} == {args.max_new_tokens}
        assert [completion.source for completion in completions[:: args.group_size]] == job["prompts"]
        return describe(completions)

    changes: dict[str, Any] = {"sample": sample_without_end, "describe": check, "score_queries": score_queries}
    with patch.multiple(script, **changes), patch.object(script.sql_tasks, "draw", draw):
        script.main(args)


def run_trl(job: Job, take_turn: Callable[[], None]) -> None:
    import trl

    args = SimpleNamespace(**job["args"])
    weights, micro_batch = peer_settings(job)
    queries = [torch.tensor(ids, device=job["device"]) for ids in job["prompts"] for _ in range(args.group_size)]
    config = trl.PPOConfig(
        batch_size=len(queries),
        mini_batch_size=micro_batch,
        gradient_accumulation_steps=len(queries) // args.num_minibatches // micro_batch,
        ppo_epochs=args.update_epochs,
        learning_rate=args.learning_rate,
        init_kl_coef=args.kl_coef,
        max_grad_norm=args.max_grad_norm,
    )
    model = trl.AutoModelForSeq2SeqLMWithValueHead.from_pretrained(args.model, torch_dtype=weights).to(job["device"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, weight_decay=0.0, fused=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    trainer = trl.PPOTrainer(config, model, tokenizer=tokenizer, optimizer=optimizer)
    if job["bf16"] and weights == torch.float32:  # around the passes alone, since TRL's statistics cannot take bf16
        for each in model.pretrained_model, trainer.ref_model.pretrained_model:
            each.forward = torch.autocast(job["device"], torch.bfloat16)(each.forward)

    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0}
    lengths = {"min_new_tokens": args.max_new_tokens, "max_new_tokens": args.max_new_tokens}
    for _ in range(args.total_steps):
        take_turn()
        responses = trainer.generate(queries, batch_size=len(queries), **sampling, **lengths)
        assert {len(ids) for ids in responses} == {1 + args.max_new_tokens}  # with the decoder's start token
        trainer.step(queries, responses, [torch.tensor(index % 2.0) for index in range(len(queries))])


if __name__ == "__main__":
    run_side(run_ours, run_trl)
