"""The main script's warm start, and the bundled sample that it is shown on."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from conftest import TOKENIZER, make_db, public_data

import grpo_multiturn_sql as script
from common import sql, sql_lessons, sql_tasks
from common.sql_tasks import Task
from grpo_multiturn_sql import Args

LESSONS = ["answer", "look", "forced", "repair", "guided"]


@pytest.fixture(scope="module")
def sample():
    return script.load_data(Args(val_size=1000))


@pytest.fixture(scope="module")
def course(sample):
    return sql_lessons.Course(sample[0][:48], LESSONS, max_rows=50)


@pytest.mark.parametrize(
    "gold, look",
    [
        ("SELECT id FROM owner WHERE city = 'Lima'", "SELECT DISTINCT city FROM owner"),
        ('SELECT id FROM owner WHERE city != "Lima"', "SELECT DISTINCT city FROM owner"),
        (
            "SELECT 1 FROM pet p JOIN owner o ON o.id = p.owner_id WHERE o.name IN ('Farm')",
            "SELECT DISTINCT name FROM owner",
        ),
        ("SELECT 1 FROM pet JOIN owner ON owner.id = owner_id WHERE city = 'Lima'", "SELECT DISTINCT city FROM owner"),
        ("SELECT id FROM owner WHERE city = 'Oslo' AND name = 'Farm'", "SELECT DISTINCT name FROM owner"),
        ("SELECT age FROM pet WHERE name = 'Gumdrop'", "SELECT DISTINCT name FROM pet WHERE name LIKE '%gum%'"),
        ("SELECT age FROM pet WHERE name = 'Max'", None),
        ("SELECT id FROM owner WHERE city = 'Rome'", None),
        ("SELECT id FROM pet WHERE age = 5", None),
        ("SELECT (", None),
    ],
)
def test_a_look_shows_the_value_and_uses_no_word_but_the_question_s(db, gold, look):
    assert sql_lessons.look_up(db, gold, "Is gum's in Oslo?", max_rows=3) == look


def test_a_look_keeps_awkward_names_quoted(tmp_path):
    db = make_db(tmp_path / "a.db", """CREATE TABLE "order" ("group"); INSERT INTO "order" VALUES ('it''s')""")
    gold = "SELECT 1 FROM `order` WHERE [group] = 'it''s'"
    assert sql_lessons.look_up(db, gold, "Q", 50) == 'SELECT DISTINCT "group" FROM "order"'


def test_most_of_bird_s_questions_have_a_look():
    tasks = sql_tasks.load(public_data("bird") / "dev.json")
    assert len(sql_lessons.Course(tasks, LESSONS, 50).can_look) > len(tasks) / 2


@pytest.mark.parametrize("query", ["SELECT 1", "SELECT COUNT(*) FROM pet", "SELECT pet.age FROM pet JOIN owner"])
def test_a_corrupted_query_always_fails(db, query):
    for seed in range(20):
        assert sql.execute(db, sql_lessons.corrupt(db, query, "What age is each pet?", random.Random(seed))).error


def test_every_batch_has_the_same_share_of_each_kind_of_episode(course):
    for step in range(1, 12):
        kinds = Counter((lesson, len(turns)) for lesson, _, turns in course.batch(step, 10, "seed"))
        assert kinds == {("answer", 1): 2, ("look", 2): 2, ("guided", 2): 2, ("forced", 1): 2, ("repair", 2): 2}


def test_beside_looks_no_lesson_answers_with_a_value_that_it_was_not_shown(course, db):
    taught = [each for step in range(1, 12) for each in course.batch(step, 10, "seed")]
    direct = [task for lesson, task, _ in taught if lesson not in ("look", "guided")]
    assert direct and not any("oddly" in task.difficulty for task in direct)
    assert sql_lessons.Course(course.tasks, ["answer"], 50).can_answer == course.tasks
    task = Task("Who is in Oslofjord?", db, "SELECT id FROM owner WHERE city = 'Oslo'")
    assert not sql_lessons.is_spelled(task) and sql_lessons.is_spelled(replace(task, evidence="city = 'Oslo'"))


def test_data_with_nothing_to_look_up_is_taught_its_answers(db, capsys):
    course = sql_lessons.Course([Task("How many?", db, "SELECT COUNT(*) FROM pet")], ["look"], 50)
    assert [turns for *_, turns in course.batch(1, 2, "")] == [[("<answer>SELECT COUNT(*) FROM pet</answer>", "")]] * 2
    assert "teaches no look" in capsys.readouterr().err


def test_lessons_for_a_schema_in_lower_case_keep_the_case_of_values(db):
    tasks = [Task("Who is in Lima?", db, "SELECT Name FROM Owner WHERE City = 'Lima'")]
    ((*_, turns),) = sql_lessons.Course(tasks, ["answer"], 50, lower_case=True).batch(1, 1, "")
    assert turns == [("<answer>select name from owner where city = 'Lima'</answer>", "")]


def test_demonstrations_equal_the_template_and_teach_only_good_turns(course):
    chat = script.Chat(TOKENIZER, script.SYSTEM_PROMPT)
    for lesson, task, turns in course.batch(1, 40, "seed"):
        episode = script.demonstrate(Args(), chat, lesson, task, turns)
        rendered = chat.tokenizer.apply_chat_template(episode.messages, tokenize=False)
        assert episode.ids == chat.tokenizer.encode(rendered.removesuffix("\n")) and episode.answer == task.gold
        taught = chat.tokenizer.decode([episode.ids[at] for at in episode.actions])
        written = "".join(turn.text + "<|im_end|>" for turn in turns)
        assert taught == written.removeprefix({"guided": "<tool_call>", "repair": turns[0].text}.get(lesson, ""))
        assert "<think>" not in written
        assert bool(episode.outcomes[0].error) == (lesson == "repair")
        assert (script.FINAL_REQUEST in rendered) == (lesson == "forced")
        if lesson in ("look", "guided"):
            assert task.gold.split("'")[1] in episode.messages[3]["content"].splitlines()
        assert script.demonstrate(Args(max_turns=0), chat, lesson, task, turns).answer == task.gold


def test_the_sample_is_scored_on_unseen_databases_and_half_of_it_needs_a_look(sample):
    databases = [{task.db for task in tasks} for tasks in sample]
    assert sum(map(len, databases)) == len(set.union(*databases))
    for tasks in sample:
        assert sql_tasks.check_gold(tasks) == tasks
        for task in tasks:
            values, words = task.gold.split("'")[1::2], f" {task.question[:-1]} "
            assert any(f" {value} " not in words for value in values) == ("oddly" in task.difficulty)
            assert (" JOIN " in task.gold) == ("join" in task.difficulty)
        assert 0.4 < sum("oddly" in task.difficulty for task in tasks) / len(tasks) < 0.7
