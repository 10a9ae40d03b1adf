"""Checked answers: what an error's hint says, and the lessons that teach a model to follow it."""

import random
import re
from dataclasses import replace

import pytest
from conftest import TOKENIZER, make_db, public_data

import grpo_multiturn_sql as script
from common import sql, sql_lessons, sql_mistakes, sql_rewrite, sql_scores, sql_tasks
from common.sql_hints import hint, likeness
from common.sql_schema import foreign_keys
from common.sql_tasks import Task
from grpo_multiturn_sql import Args, Outcome, env_step

MUSIC = """
CREATE TABLE Singer (id INTEGER PRIMARY KEY, name, BirthYear);
CREATE TABLE concert (id INTEGER PRIMARY KEY, theme, "Net Fee");
CREATE TABLE sings_in (singer_id REFERENCES singer, concert_id REFERENCES concert (ID), lost REFERENCES gone (id));
CREATE TABLE island (area);
CREATE TABLE pair (a, b, FOREIGN KEY (a, b) REFERENCES sings_in (singer_id, concert_id));
"""
JOINS = "FROM Singer JOIN sings_in ON Singer.id = sings_in.singer_id JOIN concert ON sings_in.concert_id = concert.id"
CHECKED = Args(check_answers=True, max_turns=3, final_summary=False)


@pytest.fixture
def music(tmp_path):
    return make_db(tmp_path / "music.db", MUSIC)


def advise(db, query, tables=()):
    return hint(db, query, sql.execute(db, query).error, tables)


def test_only_keys_of_one_column_between_real_tables_are_followed(music):
    singer, concert = (("sings_in", "singer_id"), ("Singer", "id")), (("sings_in", "concert_id"), ("concert", "id"))
    assert sorted(foreign_keys(music)) == [concert, singer]


@pytest.mark.parametrize(
    "query, nearest, joins",
    [
        ("SELECT year_of_birth FROM singer", "BirthYear", ""),
        ("SELECT singer_name FROM singer", "name", ""),
        ("SELECT s.nme FROM singer AS s", "name", ""),
        ("SELECT fee FROM concert", '"Net Fee"', ""),
        ("SELECT name FROM singer WHERE theme = 'x'", "concert.theme", JOINS),
        ("SELECT name FROM singer WHERE id IN (SELECT singerid FROM sings_in)", "singer_id", ""),
        ("SELECT concert.name FROM singer JOIN concert", "Singer.name", ""),
        ("SELECT 1 FROM singer JOIN concert ON singer.id = concert.singer_id", "sings_in.singer_id", JOINS),
        ("SELECT id FROM singer JOIN concert", "Singer.id", ""),
        ("SELECT area FROM singer", "island.area", ""),
        ("SELECT theme", "concert.theme", ""),
        ("SELECT name FROM singers", "Singer", ""),
        ("SELECT theme FROM shows", "concert", ""),
    ],
)
def test_a_hint_names_what_is_nearest_and_the_way_there(music, query, nearest, joins):
    names, _, way = advise(music, query).partition("\n")
    assert names.startswith(f"Nearest: {nearest}, ") and way == joins


def test_a_hint_keeps_to_the_tables_that_are_shown_and_to_wrong_names(music):
    assert "concert" not in advise(music, "SELECT theme FROM singer", ["SINGER", "island"])
    assert "JOIN" not in advise(music, "SELECT theme FROM singer", ["singer", "concert"])
    assert advise(music, "SELECT theme FROM singer", ["other"]) == advise(music, "SELECT FROM") == ""


def test_likeness_is_between_0_and_1_and_1_for_the_same_name():
    rng = random.Random(0)
    for _ in range(200):
        one, other = ("a" + "".join(rng.choices("abAB_ 1é", k=rng.randrange(9))) for _ in range(2))
        assert 0 <= likeness(one, other) <= likeness(one, one) == 1


def test_every_mistake_in_spider_fails_and_every_hinted_join_runs():
    rng, joins = random.Random(0), 0
    for task in rng.sample(sql_tasks.load(public_data("spider") / "dev.json"), 100):
        gold = sql_rewrite.tidy(task.db, task.gold, sql.columns(task.db))
        advice = advise(task.db, sql_mistakes.corrupt(task.db, gold, task.question, rng))
        for way in re.findall("\nFROM .*", advice):
            joins += 1
            assert not sql.execute(task.db, f"SELECT 1 {way} LIMIT 0").error
    assert joins > 10


def test_mistakes_are_of_every_kind(db):
    gold = "SELECT pet.age FROM pet JOIN owner ON pet.owner_id = owner.id WHERE owner.city = 'Oslo'"
    made = {sql_mistakes.corrupt(db, gold, "Which ages?", random.Random(seed)) for seed in range(150)}
    assert "SELECT age FROM pet WHERE city = 'Oslo'" in made
    assert {gold.replace("pet.age", "owner.age"), gold.replace("pet.age", "pet.ages")} <= made
    assert any(sql.execute(db, query).error.startswith("no such table") for query in made)


def test_an_answer_that_fails_comes_back_with_a_hint_until_the_last_turn(music):
    wrong, right = "SELECT birth FROM singer", 'SELECT "no name" FROM singer'
    outcome = env_step(CHECKED, music, f"<answer>{wrong}</answer>", 2)
    assert outcome.observation.startswith("<tool_response>\nError: no such column: birth\nNearest: BirthYear, ")
    assert (outcome.answer, outcome.query, outcome.error) == (None, wrong, "no such column: birth")
    assert "birthyear" in env_step(replace(CHECKED, schema_style="words"), music, f"<answer>{wrong}</answer>", 1)[0]
    assert env_step(CHECKED, music, f"<answer>{right}</answer>", 1) == Outcome(answer=right)  # as it is scored
    assert env_step(CHECKED, music, f"<answer>{wrong}</answer>", 3) == Outcome(answer=wrong)
    assert env_step(Args(), music, f"<answer>{wrong}</answer>", 1) == Outcome(answer=wrong)


def test_a_call_s_error_gets_a_hint_only_where_answers_are_checked(music):
    call = '{"name": "execute_sql", "arguments": {"sql_query": "SELECT birth FROM singer"}}'
    assert "Nearest" in env_step(CHECKED, music, call, 1).observation
    assert "Nearest" not in env_step(Args(), music, call, 1).observation


def test_a_retry_teaches_the_second_answer_and_scores_apart_from_the_first(db):
    chat, task = script.Chat(TOKENIZER, "Go."), Task("How old?", db, "SELECT age FROM pet")
    (lesson,) = sql_lessons.Course([task], ["retry"], 50).batch(1, 1, "")
    episode = script.demonstrate(CHECKED, chat, *lesson)
    taught = chat.tokenizer.decode([episode.ids[at] for at in episode.actions])
    assert taught == "<|im_end|><answer>SELECT age FROM pet</answer><|im_end|>"
    scores = sql_scores.judge([episode], twins=0, timeout=5)["scores"]
    assert (scores["first_query"], scores["score"]) == (0, 1)
    with pytest.raises(ValueError, match="needs --check-answers"):
        script.check_args(Args(sft_lessons=["retry"]))
