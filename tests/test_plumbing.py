"""The scripts repeat their plumbing on purpose. This keeps the copies equal, so a test of one holds for all."""

import ast
from pathlib import Path

import pytest

PPO = ["ppo_text2sql", "ppo_detox"]
GRPO = ["grpo_multiturn_sql", "grpo_rec", "grpo_pointer_icd"]
IN_PPO = "Agent sample rollout compute_gae ppo_loss choose_kl_coef pad action_logprobs optimizer_step check_model"
SHARED = [(name, PPO + GRPO) for name in ("Run", "choose_hardware", "cli")]
SHARED += [("parse_args", PPO + GRPO[1:])]  # the main script's defaults follow its model
SHARED += [(name, PPO) for name in IN_PPO.split()] + [("optimizer_step", GRPO)]
SOURCES = {name: (Path(__file__).parents[1] / f"{name}.py").read_text() for name in PPO + GRPO}


@pytest.mark.parametrize("name, scripts", SHARED)
def test_copies_have_the_same_syntax_tree(name, scripts):
    nodes = [node for script in scripts for node in ast.parse(SOURCES[script]).body]
    copies = [ast.dump(node) for node in nodes if getattr(node, "name", None) == name]
    assert len(copies) == len(scripts) and len(set(copies)) == 1


def test_every_script_reads_a_wandb_agent_s_flags_alike():
    readers = {source.split("def parse_args")[1].split("# A run's own flags")[0] for source in SOURCES.values()}
    assert len(readers) == 1 and "startswith" in readers.pop()


def test_every_script_is_under_900_lines():
    assert max(source.count("\n") for source in SOURCES.values()) < 900


def test_the_ppo_scripts_have_the_same_update():
    updates = {SOURCES[name].split("# Each token pays for its KL")[1].split("# Log.")[0] for name in PPO}
    assert len(updates) == 1 and "loss.backward()" in updates.pop()
