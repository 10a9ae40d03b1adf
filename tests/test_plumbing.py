"""The scripts repeat their plumbing on purpose. This keeps the copies equal, so a test of one holds for all."""

import ast
from pathlib import Path

import pytest

PPO = ["ppo_text2sql", "ppo_detox"]
IN_ALL = """flag parse_args choose_hardware open_run start_tracking print_results paired_gain pad write_file write_lines
    write_json read_json optimizer_step log_samples close_run"""
IN_PPO = """Completion decoder_prefix split_by_tokens encode SharingLinear decode sample rollout make_value_head
    estimate_values compute_gae ppo_loss adapt_kl_coef PickLogprobs sft_update measure_kl ppo_update
    describe_completions check_model"""
ALL = [*PPO, "grpo_rec", "grpo_pointer_icd"]  # the main script has a `Run` class in place of these, with its own tests
SHARED = dict.fromkeys(IN_ALL.split(), ALL) | dict.fromkeys(IN_PPO.split(), PPO)
SHARED |= {"draw_indices": ["ppo_detox", "grpo_rec"]}
SHARED["save_model"] = [name for name in ALL if name != "grpo_pointer_icd"]
TREES = {name: ast.parse((Path(__file__).parents[1] / f"{name}.py").read_text()) for name in ALL}


@pytest.mark.parametrize("name", SHARED)
def test_copies_have_the_same_syntax_tree(name):
    nodes = [node for script in SHARED[name] for node in TREES[script].body]
    copies = [ast.dump(node) for node in nodes if getattr(node, "name", None) == name]
    assert len(copies) == len(SHARED[name]) and len(set(copies)) == 1
