"""tools/eval_server.py, against a stand-in server of the test's own."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import QUESTIONS, write_questions
from run_helpers import read_lines

import grpo_multiturn_sql as script
from common import tables
from tools import eval_server


def chatty(body):
    """It counts pets with a parsed call, counts owners with a call in its text, and gets the third question wrong."""
    prompt, last = body["messages"][1]["content"], body["messages"][-1]["content"]
    query = "SELECT count(*) FROM " + ("owner" if prompt.endswith("owners?") else "pet")
    if "<tool_response>" in last or prompt.endswith("age?"):
        return {"content": f"<answer>{query}</answer>"}
    if prompt.endswith("owners?"):
        return {
            "content": "<tool_call>"
            + json.dumps({"name": "execute_sql", "arguments": {"sql_query": query}})
            + "</tool_call>"
        }
    return {
        "content": None,
        "tool_calls": [{"function": {"name": "execute_sql", "arguments": json.dumps({"sql_query": query})}}],
    }


@pytest.fixture
def settings(chat_server, db, tmp_path):
    chat_server.reply = chatty
    flags = f"--eval-data {write_questions(db.parent / 'q.json', QUESTIONS[:3])} --temperature 0.6"
    return eval_server.Settings(chat_server.url, "served", flags, tmp_path / "run", retries=1, retry_wait=0)


def test_both_kinds_of_tool_call_reach_the_database(settings, chat_server, capsys):
    results = eval_server.main(settings)
    assert (results["n"], results["scores"], results["failed"]) == (3, {"model": 2 / 3}, [])
    assert results == tables.read_object(settings.run_dir / "results.json")
    pets, owners, _ = (record["output"][0]["messages"] for record in read_lines(settings, "predictions.jsonl"))
    assert "\n6\n" in pets[1]["content"] and "\n3\n" in owners[1]["content"]
    assert pets[0]["content"] == owners[0]["content"].replace("owner", "pet")
    assert {(body["model"], body["temperature"]) for *_, body in chat_server.requests} == {("served", 0)}
    assert chat_server.requests[0][2]["messages"][0]["content"] == script.SYSTEM_PROMPT
    assert len((settings.run_dir / "predictions.sql").read_text().splitlines()) == 3
    assert "warning" not in capsys.readouterr().err


def test_a_failing_request_is_not_a_wrong_answer_and_is_tried_again_on_resuming(settings, chat_server):
    chat_server.reply = lambda body: None if body["messages"][1]["content"].endswith("pets?") else chatty(body)
    with pytest.raises(SystemExit, match="1 of 3 questions failed.*503"):
        eval_server.main(settings)
    results = tables.read_object(settings.run_dir / "results.json")
    assert (results["n"], results["scores"], results["failed"]) == (2, {"model": 0.5}, ["How many pets?"])
    assert len(chat_server.requests) == 2 + 2 + 1

    chat_server.reply = chatty
    assert eval_server.main(settings)["scores"] == {"model": 2 / 3} and len(chat_server.requests) == 5 + 2
    for change, message in ({"model": "other"}, "--model 'served'"), ({"extra_body": '{"a": 1}'}, "--extra-body"):
        with pytest.raises(SystemExit, match=message):
            eval_server.main(replace(settings, **change))


def test_samples_are_separate_requests_and_equal_ones_are_warned_of(settings, chat_server, capsys):
    results = eval_server.main(replace(settings, eval_size=2, eval_samples=3, extra_body='{"top_p": 0.9}'))
    assert results["n"] == 2 and "pass@3" in results["details"]["model"]
    first_turns = [body for *_, body in chat_server.requests if len(body["messages"]) == 2]
    assert [(body["temperature"], body["top_p"]) for body in first_turns] == [(0.6, 0.9)] * 6
    assert "may not sample" in capsys.readouterr().err


def test_a_server_that_never_answers_is_given_up_on_with_no_score(settings, chat_server):
    chat_server.reply = lambda body: None
    with pytest.raises(SystemExit, match="3 of 3 questions failed"):
        eval_server.main(replace(settings, eval_samples=50, workers=1, retries=0))
    assert len(chat_server.requests) == 3 and not (settings.run_dir / "results.json").exists()


def test_a_parsed_call_with_broken_arguments_gets_the_usual_error(db):
    text = eval_server.turn_text({"tool_calls": [{"function": {"name": "execute_sql", "arguments": "{oops"}}]})
    assert script.env_step(script.Args(), db, text, 1).error == script.BAD_CALL


def test_sampling_is_over_the_whole_vocabulary_whatever_the_model_s_config_says(settings, chat_server):
    eval_server.main(settings)
    sent = {(body["top_p"], body["top_k"], body["repetition_penalty"]) for *_, body in chat_server.requests}
    assert sent == {(1, -1, 1)}


def test_fields_that_a_server_rejects_are_dropped_or_renamed_once(settings, chat_server):
    def strict(body):
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", {}
        unknown = sorted(body.keys() - {"model", "messages", "temperature", "top_p", "max_completion_tokens"})
        return (422, f"Unexpected keys: {unknown}", {}) if unknown else chatty(body)

    chat_server.reply = strict
    assert eval_server.main(replace(settings, workers=1, retries=0))["scores"] == {"model": 2 / 3}
    assert len(chat_server.requests) == 2 + 5 and chat_server.requests[-1][2]["max_completion_tokens"] == 160


def test_a_question_that_overflows_the_context_scores_zero_and_one_near_its_end_is_answered(settings, chat_server):
    def small(body):
        is_full = body["messages"][1]["content"].endswith("pets?") and len(body["messages"]) > 2
        message = "'max_tokens' is too large. This model's maximum context length is 99 tokens"
        return (400, message, {}) if is_full or "max_tokens" in body else chatty(body)

    chat_server.reply = small
    results = eval_server.main(settings)
    assert (results["n"], results["scores"], results["details"]["model"]["cut"]) == (3, {"model": 1 / 3}, 1 / 3)


@pytest.mark.parametrize("value, wait", [("7", 7), ("Thu, 01 Jan 2099 00:00:00 GMT", 600), ("soon", 0)])
def test_retry_after_is_waited_out(settings, chat_server, monkeypatch, value, wait):
    waits, replies = [], iter([(429, "slow down", {"Retry-After": value})])
    monkeypatch.setattr(eval_server, "time", SimpleNamespace(sleep=waits.append, perf_counter=time.perf_counter))
    chat_server.reply = lambda body: next(replies, None) or chatty(body)
    assert eval_server.main(settings)["n"] == 3 and waits == [wait]


def test_a_reply_with_no_content_is_a_failure_and_no_wrong_answer(settings, chat_server):
    chat_server.reply = lambda body: {"content": None}
    with pytest.raises(SystemExit, match="3 of 3 questions failed.*no content"):
        eval_server.main(settings)
