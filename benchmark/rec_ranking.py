"""Rank the reported split with grpo_rec.py's beam search and with `generate`, and compare their times and lists.

python -m benchmark.rec_ranking --model runs/rec/model --data path/to/Amazon --precision fp32
"""

import json
import time
from collections import defaultdict
from typing import Any

import torch
import transformers
from tqdm import tqdm

import grpo_rec as script


def generate(args: script.Args, model: Any, trie: script.Trie, prompts: list[list[int]], budget: int) -> torch.Tensor:
    """The IDs that `generate` ranks first, from batches of like length and about `budget` prompt tokens."""
    numbers = {tuple(tokens): number for number, tokens in enumerate(trie.tokens.tolist())}
    allowed: dict[tuple, set[int]] = defaultdict(set)
    for tokens in numbers:
        for level, token in enumerate(tokens):
            allowed[tokens[:level]].add(token)
    following = {prefix: sorted(tokens) for prefix, tokens in allowed.items()}
    size, anything = min(args.eval_beams, len(numbers)), following[()]
    options = dict(num_beams=size, num_return_sequences=size, max_new_tokens=len(trie.branches), do_sample=False)
    options |= dict(renormalize_logits=True, length_penalty=0, pad_token_id=0)  # normalised over the allowed tokens
    found = torch.zeros(len(prompts), size, dtype=torch.long)
    for indices in tqdm(script.split_by_tokens(prompts, budget, 0), "generate", delay=5):
        ids, _, real = script.pad_left([prompts[index] for index in indices], model.device)
        start = ids.shape[1]

        def allow(_: int, beam: torch.Tensor, start: int = start) -> list[int]:
            return following.get(tuple(beam[start:].tolist()), anything)  # a spare beam can hold any token

        with torch.autocast(model.device.type, torch.bfloat16, script.choose_hardware(args)[1] == torch.bfloat16):
            output = model.generate(ids, attention_mask=real.long(), prefix_allowed_tokens_fn=allow, **options)
        found[indices] = torch.tensor([numbers.get(tuple(row), -1) for row in output[:, start:].tolist()]).view(
            -1, size
        )
    return found


def main(args: script.Args) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    catalogue, _, _, rows = script.load_data(args)
    model, tokenizer = script.load_model(args, catalogue, args.model)
    trie = script.build_trie(catalogue, tokenizer, model.device)
    prompts = script.encode_prompts(args, tokenizer, catalogue, rows)

    def timed(function: Any, *given: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = function(args, model, trie, *given)
        return time.perf_counter() - start, result

    timed(script.rollout, prompts[:64], args.eval_beams, 1.0, "beam")  # warms up
    budget = min((32, 128, 512), key=lambda budget: timed(generate, prompts[:64], budget)[0])  # the peer's fastest
    ours, (candidates, _) = timed(script.rollout, prompts, args.eval_beams, 1.0, "beam")
    theirs, expected = timed(generate, prompts, budget)
    results = {"rows": len(rows), "beams": args.eval_beams, "dtype": str(script.choose_hardware(args)[1])}
    results |= {"seconds": ours, "generate_seconds": theirs, "ratio": theirs / ours}
    results |= {f"same_top_{k}": int((candidates[:, :k] == expected[:, :k]).all(dim=1).sum()) for k in (10, 20, 50)}
    print(json.dumps(results, indent=2))
    return results


if __name__ == "__main__":
    main(script.parse_args())
