"""tools/search_reward.py, against a stand-in server of the test's own."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import write_questions

import ppo_text2sql as script
from common import tables
from tools import search_reward

GOOD = """import os
def compute_reward(task, query):
    return len(query), {"saw_key": "OPENAI_API_KEY" in os.environ}
"""


@pytest.fixture
def server(chat_server):
    """It answers with its `replies` in turn, then with errors."""
    chat_server.replies = []
    chat_server.reply = lambda _: {"content": chat_server.replies.pop(0)} if chat_server.replies else None
    return chat_server


def prompts(server):
    return [body["messages"][0]["content"] for *_, body in server.requests]


@pytest.fixture
def settings(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    return search_reward.Settings(server.url, "stand-in", True, folder=tmp_path / "search", rounds=1, candidates=1)


def test_a_real_search_gives_a_file_that_the_script_takes(settings, server, tiny_seq2seq, db):
    server.replies = [f"For example:\n```\nx = 1\n```\nHere it is:\n```python\n{GOOD}```\nGood luck."]
    flags = f"--model {tiny_seq2seq['t5']} --data {write_questions(db.parent / 'q.json')} --max-new-tokens 12"
    search_reward.main(replace(settings, flags=f"{flags} --sft-steps 1 --total-steps 1 --questions-per-step 2"))
    assert server.requests[0][:2] == ("/v1/chat/completions", "Bearer secret") and prompts(server) == [
        search_reward.BRIEF
    ]
    assert tables.read_object(settings.folder / "round1_1.json")["curves"]["reward/saw_key"] == [0]
    assert not list(settings.folder.rglob("scored"))
    reward = script.choose_reward(script.Args(reward_file=str(settings.folder / "best_reward.py")))
    assert reward(None, "four")[0] == 4


@pytest.fixture
def fake_training(monkeypatch):
    """In the script's place, a quick program that takes its validation score and mean reward from the reward file."""
    program = """import json, pathlib, sys
score, reward, run = 0.2, 0, pathlib.Path(sys.argv[1])
if sys.argv[2]:
    exec(open(sys.argv[2]).read())
(run / "model").mkdir(parents=True, exist_ok=True)
(run / "metrics.jsonl").write_text(json.dumps({"step": 1, "val/score": score, "charts/reward": reward}))"""
    monkeypatch.setattr(
        search_reward, "command", lambda args: [sys.executable, "-c", program, args.run_dir, args.reward_file or ""]
    )


def test_ranking_feedback_failures_and_resuming(settings, server, fake_training, tmp_path, capsys):
    hang = f"import os, time\nif not os.fork(): open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
    server.replies = ["score, reward = 0.1, 999", "score, reward = 0.4, -7", "1 / 0", hang + "time.sleep(60)"]
    settings = replace(settings, rounds=2, candidates=4, time_limit=2, memory_limit=1)
    with pytest.raises(SystemExit, match="503.*resumes"):
        search_reward.main(settings)
    server.replies = ["score = 0.3", "bytearray(2 * 10**9)", "sys.exit()", None]
    search_reward.main(settings)

    assert len(server.requests) == 9
    for expected in ("score, reward = 0.4, -7", "0.200 to 0.400", "[-7]", "ZeroDivisionError", "time limit"):
        assert expected in prompts(server)[-1] and expected not in prompts(server)[3]
    table = capsys.readouterr().out.split("validation execution accuracy")[1].splitlines()[1:10]
    assert [row.split()[0] for row in table[:5]] == ["round1_2", "round2_1", "built_in", "round2_4", "round1_1"]
    assert "MemoryError" in table[7] and "exit code 0" in table[8]
    assert (settings.folder / "best_reward.py").read_text() == "score, reward = 0.4, -7\n"
    time.sleep(0.1)
    stat = Path(f"/proc/{(tmp_path / 'pid').read_text()}/stat")
    assert not os.path.exists(stat) or stat.read_text().split()[2] == "Z"
    with pytest.raises(SystemExit, match="other --flags"):
        search_reward.main(replace(settings, flags="--seed 2"))


def test_where_the_memory_limit_is_refused_as_on_macos_a_candidate_runs_without(settings, fake_training, monkeypatch):
    monkeypatch.setattr(search_reward, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(search_reward.resource, "setrlimit", lambda *_: int("refused"))
    args = script.Args(run_dir=str(settings.folder / "run"))
    assert search_reward.train(settings, args, settings.folder.with_name("log.txt")) is None


@pytest.mark.parametrize(
    "change, message",
    [
        ({"run_generated_code": False}, "--run-generated-code"),
        ({"candidates": 0}, "--candidates"),
        ({"url": "v1"}, "--url"),
        ({"flags": "--val-size 0"}, "validation"),
    ],
)
def test_nothing_happens_without_consent_or_with_bad_settings(settings, server, change, message):
    with pytest.raises(SystemExit, match=message):
        search_reward.main(replace(settings, **change))
    assert not server.requests and not settings.folder.exists()
