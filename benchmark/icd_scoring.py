"""Score the same groups of grpo_pointer_icd.py on packed rows, and with one plain `generate` for each prompt.

    python -m benchmark.icd_scoring --data path/to/trec --questions-per-step 8

No answer comes from the cache, and a prompt that a group holds twice is run once on both sides.
"""

import json
import statistics
import tempfile
import time
from dataclasses import replace
from typing import Any

import torch
import transformers

import grpo_pointer_icd as script


def main(args: script.Args) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    data = script.load_data(args)
    args = replace(script.follow_data(args, data), reward_type="accuracy")
    index = script.build_index(args, data)
    pointer, frozen = script.load_pointer(args, index, args.model), script.load_frozen(args, str(args.frozen_model))
    frozen.load()
    seconds: dict[bool, list[float]] = {True: [], False: []}
    same = []
    for question in script.draw_batch(range(index.bank), 1, args.questions_per_step + 1, "benchmark"):
        candidates = {}
        for frozen.packs in True, False:
            with tempfile.TemporaryDirectory() as empty:
                frozen.cache_dir = empty
                frozen.image_inputs.cache_clear()
                torch.manual_seed(question)
                start = time.perf_counter()
                (group,) = script.collect(args, pointer, frozen, index, [question])
                seconds[frozen.packs].append(time.perf_counter() - start)
            candidates[frozen.packs] = [part for each in group.candidates for part in each.by_shots]
        same += [a == b for a, b in zip(*candidates.values(), strict=True)]
    packed, plain = seconds[True][1:], seconds[False][1:]  # the first group warms up
    results = {
        "groups": len(packed),
        "seconds": statistics.median(packed),
        "generate_seconds": statistics.median(plain),
    }
    results["ratio"] = statistics.median(b / a for a, b in zip(packed, plain, strict=True))
    results["same_reward"] = statistics.mean(same)
    print(json.dumps(results, indent=2))
    return results


if __name__ == "__main__":
    main(script.parse_args())
