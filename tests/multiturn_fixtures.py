"""Settings and a toy task for short runs of grpo_multiturn_sql.py."""

from dataclasses import replace

import pytest
from conftest import make_db, write_questions

import grpo_multiturn_sql as script
from grpo_multiturn_sql import Args, Outcome


@pytest.fixture(scope="module")
def common_args(tiny_models, tmp_path_factory):
    folder = make_db(tmp_path_factory.mktemp("data") / "pets.sqlite").parent
    return Args(
        data=str(write_questions(folder / "questions.json")),
        model=tiny_models["qwen2"],
        system_prompt="Be brief.",
        device="cpu",
        precision="fp32",
        sft_steps=0,
        sft_batch_size=2,
        total_steps=1,
        questions_per_step=2,
        group_size=4,
        max_turn_tokens=2,
    )


@pytest.fixture
def args(common_args, tmp_path):
    return replace(common_args, run_dir=str(tmp_path / "run"))


@pytest.fixture
def toy_task(monkeypatch):
    """Whatever the model writes is its answer, and it is right if it holds an "e"."""
    monkeypatch.setattr(script, "env_step", lambda args, db, text, turn: Outcome(answer=text))
    monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float("e" in answer))
