"""The scripts repeat their plumbing on purpose. This keeps the copies equal."""

import ast
from pathlib import Path

import pytest

SCRIPTS = [Path(__file__).parents[1] / f"{name}.py" for name in ("grpo_multiturn_sql", "ppo_text2sql")]
SHARED = ["flag", "parse_args", "choose_hardware", "open_run", "start_tracking", "print_results", "paired_gain", "pad"]
SHARED += ["write_file", "write_lines", "write_json", "read_json", "save_model", "optimizer_step", "draw_tasks"]


@pytest.mark.parametrize("name", SHARED)
def test_copies_have_the_same_syntax_tree(name):
    nodes = [node for script in SCRIPTS for node in ast.parse(script.read_text()).body]
    copies = [ast.dump(node) for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name]
    assert len(copies) > 1 and len(set(copies)) == 1
