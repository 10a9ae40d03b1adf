"""ppo_text2sql.py: the prompt, the vocabulary and the reward."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import write_questions

import ppo_text2sql as script
from common import sql_rewrite, sql_vocabulary
from common.sql_tasks import Task
from ppo_text2sql import Args

GOLD = "SELECT name FROM pet WHERE age > 3 ORDER BY name"  # Dot, Gumdrop, Tom
QUERIES = {
    "match": [GOLD, "SELECT name FROM pet WHERE age >= 4 ORDER BY 1"],
    "some_rows": [GOLD + " LIMIT 1", "SELECT name FROM pet", GOLD + " DESC", "SELECT a.name FROM pet a, pet b, pet c"],
    "wrong_rows": ["SELECT 1", "SELECT 'Tom'", GOLD.replace("3", "99"), "SELECT 'x; drop'"],
    "unknown_name": ["SELECT x", GOLD.replace("pet", "cat"), "SELECT name FROM pet, owner", "SELECT replace(x, 1, 2)"],
    "syntax_error": ["", "the answer", GOLD + " DESC DESC", "SELECT 1; SELECT 2", "(" * 5000, "SELECT 'open"],
    "write": ["DELETE FROM pet", "drop table cat", "SELECT 1; DROP TABLE pet", "WITH a AS (SELECT 1) DELETE FROM pet"],
}


def test_the_order_of_levels_holds_and_the_keys_never_change(db):
    spans, keys = [], set()
    for level, queries in QUERIES.items():
        results = [script.compute_reward(Task("?", db, GOLD), query) for query in queries]
        assert [parts[level] for _, parts in results] == [1] * len(queries), level
        spans.append([reward for reward, _ in results])
        keys |= {tuple(parts) for _, parts in results}
    assert len(keys) == 1 and set(spans[0]) == {1} and set(spans[-1]) == {-1}
    assert all(min(better) > max(worse) for better, worse in itertools.pairwise(spans))


def test_the_order_holds_whatever_clauses_are_missing(db):
    gold = """SELECT DISTINCT pet.name FROM pet JOIN owner WHERE age > 1 GROUP BY 1 HAVING count(*) > 0
              UNION SELECT city FROM owner ORDER BY 1 LIMIT 5"""
    task, rng = Task("?", db, gold), random.Random(0)
    assert script.compute_reward(task, "SELECT 1")[1]["missing_clauses"] == len(sql_rewrite.CLAUSES)
    queries = [query for each in QUERIES.values() for query in each]
    queries += [" ".join(word for word in gold.split() if rng.random() < 0.93) for _ in range(100)]
    results = [script.compute_reward(task, query) for query in queries]
    spans = [[reward for reward, parts in results if parts[level]] for level in script.LEVELS]
    assert all(min(better) > max(worse) for better, worse in itertools.pairwise(spans))


def test_the_parts_by_hand(db):
    task = Task("?", db, "SELECT age, owner_id > 0 FROM pet WHERE age IN (3, 5) ORDER BY age")  # 3, 5, 5
    reward, parts = script.compute_reward(task, "SELECT 1, age FROM pet WHERE id > 2")  # 5, 9, 1, NULL
    expected = {"overlap": 1 / 6, "precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7, "missing_clauses": 1}
    assert {key: parts[key] for key in expected} == pytest.approx(expected)
    assert reward == pytest.approx(0.2 + 0.5 * (1 / 6 + 1 / 4 + 1 / 3 + 2 / 7) / 4 - 0.02)


def test_binary_reward_and_twins(db):
    task = Task("?", db, "SELECT count(*) FROM pet")
    binary = script.choose_reward(Args(reward_type="binary"))
    assert [binary(task, query)[0] for query in ("SELECT count(id) FROM pet", "SELECT 6", "oops")] == [1, 0, 0]
    assert script.choose_reward(Args(reward_type="binary", twins=0))(task, "SELECT 6")[0] == 1


@pytest.mark.parametrize(
    "returned, message",
    [
        ("1.0", "a number and a dict"),
        ("float('nan'), {}", "compute_reward returned NaN"),
        ("[1, 2], {}", "compute_reward returned values of shape"),
        ("1, {query: 1}", "same keys"),
        ("1, {'note': 'good'}", "part 'note'"),
    ],
)
def test_a_faulty_reward_file_is_named(tmp_path, returned, message):
    (tmp_path / "mine.py").write_text(f"def compute_reward(task, query):\n    return {returned}\n")
    args = Args(reward_file=str(tmp_path / "mine.py"))
    with pytest.raises(ValueError, match=message):
        script.score_queries(args, script.choose_reward(args), [None, None], ["a", "b"])


def test_templates(db):
    data = str(write_questions(db.parent / "q.json", [("Is {tables} a pet?", "SELECT 1")]))

    def prompt(template, **changes):
        args = Args(data=data, eval_data=data, eval_only=True, template=template)
        return script.make_prompt(args, replace(script.load_data(args)[2][0], **changes))

    tables = "owner(id,name,city), pet(id,name,age,owner_id)"
    assert prompt("juierror") == (
        f"convert question and table into SQL query. tables: {tables}. question: Is {{tables}} a pet?"
    )
    assert prompt("{question} | {tables}", evidence="No.") == f"Is {{tables}} a pet? Hint: No. | {tables}"
    assert "owner_id int references owner.id" in prompt("schema")
    assert prompt("{words} {question}") == "owner: id name city | pet: id name age owner_id Is {tables} a pet?"


@pytest.mark.parametrize(
    ("template", "taught"),
    [("words", "select name from pet where name = 'Rex'"), ("names", "SELECT name FROM pet WHERE name = 'Rex'")],
)
def test_only_the_words_template_teaches_lower_case(tiny_seq2seq, db, template, taught):
    tokenizer, _ = sql_vocabulary.load_tokenizer(tiny_seq2seq["t5"])
    task = Task("?", db, "SELECT name FROM pet WHERE name = 'Rex'")
    gold = script.make_targets(Args(template=template), tokenizer, [task])[task]
    assert tokenizer.decode(gold.actions, skip_special_tokens=True) == taught


def test_train_size_follows_the_data_seed_alone():
    first, other_seed, other_data = (
        script.load_data(Args(train_size=5, **seeds))[0] for seeds in ({}, {"seed": 2}, {"data_seed": 2})
    )
    assert len(first) == 5 and first == other_seed != other_data


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_the_model_can_write_any_operator_also_after_saving(tiny_seq2seq, tmp_path, name):
    agent = script.load_agent(Args(device="cpu"), tiny_seq2seq[name])
    agent.save(tmp_path / "model")
    model, tokenizer = agent.policy, agent.tokenizer
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    before = transformers.AutoTokenizer.from_pretrained(tiny_seq2seq[name])
    assert plain.encode("SELECT a FROM b WHERE c > 1") == before.encode("SELECT a FROM b WHERE c > 1")
    rng = random.Random(0)
    pieces = [*"<>={}`\\^~'.,!", "<=", "<>", " a", "b", " 5", "</s>", " <", "<pad>"]
    for text in ["a <= 5 AND b < 3", *("".join(rng.choices(pieces, k=6)).strip() for _ in range(100))]:
        ids = tokenizer.encode(text)
        assert plain.encode(text) == ids and ids.count(tokenizer.eos_token_id) == 1
        assert plain.decode(ids, skip_special_tokens=True) == text
        assert max(ids) < model.get_output_embeddings().out_features
    again = script.load_agent(Args(device="cpu"), str(tmp_path / "model")).policy
    assert torch.equal(again.get_output_embeddings().weight, model.get_output_embeddings().weight)


def test_a_gold_query_that_the_tokenizer_changes_is_not_taught(tiny_seq2seq, db):
    tokenizer, _ = sql_vocabulary.load_tokenizer(tiny_seq2seq["t5"])
    tasks = [Task("?", db, f"{gold} FROM pet") for gold in ("SELECT 1 < 2", "SELECT '猫'", "SELECT 1" + " + 1" * 200)]
    golds = script.make_targets(Args(), tokenizer, tasks)
    assert list(golds) == tasks[:1] and tokenizer.decode(golds[tasks[0]].actions) == "SELECT 1 < 2 FROM pet</s>"
