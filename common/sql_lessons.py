"""The warm start's lessons: the turns that a model should write, made from a gold query and its database."""

import itertools
import json
import random
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sqlglot import exp
from tqdm import tqdm

from common import sql, sql_rewrite, sql_tasks
from common.sql_tasks import Task

Lesson = Literal[
    "answer",  # at once, where the prompt spells the values
    "look",  # list a column's values, then answer
    "guided",  # the same, but the call is opened for the model: it learns how to look, and is not told when
    "forced",  # answer when told that no call is allowed
    "repair",  # answer after a failed call, which is not imitated
]
DEFAULT: tuple[Lesson, ...] = ("answer", "look", "answer", "guided", "forced", "guided", "answer", "guided")


class Turn(NamedTuple):
    text: str
    given: str = ""  # how it begins, as far as that is shown but not imitated


def _text_filters(tree: exp.Expr) -> list[tuple[exp.Column, str]]:
    """Each column that a query compares with some text, and that text, which Spider puts in double quotes."""
    found = []
    for condition in tree.find_all(exp.EQ, exp.NEQ, exp.In):
        for value in [condition.expression] if condition.expression else condition.expressions:
            if isinstance(condition.this, exp.Column) and (value.is_string or value.sql().startswith('"')):
                found.append((condition.this, value.name))
    return found


def look_up(db: Path, gold: str, question: str, max_rows: int) -> str | None:
    """A query that lists a column which `gold` filters on, and shows the wanted text within `max_rows` rows.

    A long list is narrowed by a word of the question, never by the text, which the model cannot know before it looks.
    """
    tree = sql_rewrite.parse(gold)
    for column, text in sorted(_text_filters(tree), key=lambda found: found[1] in question):  # unspelled ones first
        name = column.this.sql("sqlite")
        words = [word for word in re.findall(r"\w+", question) if word.lower() in text.lower()]
        filters = ["", *(f" WHERE {name} LIKE '%{word}%'" for word in sorted(words, key=len, reverse=True))]
        for table, where in itertools.product(tree.find_all(exp.Table), filters):
            query = f"SELECT DISTINCT {name} FROM {table.this.sql('sqlite')}{where}"
            is_owner = column.table.lower() in ("", table.alias_or_name.lower())
            if is_owner and (text,) in sql.execute(db, query, max_rows=max_rows, strict=True).checked().rows:
                return query
    return None


def is_spelled(task: Task) -> bool:
    """Whether the prompt holds every text that the gold query filters on, so that no look is needed."""
    prompt = f"{task.question} {task.evidence} {task.schema}"
    patterns = [rf"(?<!\w){re.escape(text)}(?!\w)" for _, text in _text_filters(sql_rewrite.parse(task.gold))]
    return all(re.search(pattern, prompt) for pattern in patterns)


def corrupt(db: Path, query: str, question: str, rng: random.Random) -> str:
    """The query with a small model's commonest mistake, which SQLite refuses: a name made up from the question."""
    words = re.findall(r"[a-z]{3,}", question.lower()) or ["name"]
    for _ in range(20):
        tree = sql_rewrite.parse(query)
        if names := list(tree.find_all(exp.Column, exp.Table)):
            rng.choice(names).set("this", exp.to_identifier(rng.choice(words)))
            if sql.execute(db, tree.sql("sqlite"), timeout=1, max_rows=1).error:
                return tree.sql("sqlite")
    return "SELECT " + query  # always a syntax error


class Course:
    """Every batch has the same lessons, or the chance of a first call would swing with the last few batches."""

    def __init__(self, tasks: list[Task], lessons: Sequence[Lesson], max_rows: int, lower_case: bool = False) -> None:
        self.tasks, self.lessons, self.max_rows, self.lower_case = tasks, lessons or DEFAULT, max_rows, lower_case
        wants_looks = not {"look", "guided"}.isdisjoint(self.lessons)
        self.can_look = [task for task in tqdm(tasks, "lessons", delay=5) if wants_looks and self.look(task, task.gold)]
        # Beside looks, an answer with no look must need none, or the model would learn to make values up.
        self.can_answer = [task for task in tasks if is_spelled(task)] if self.can_look else tasks
        if tasks and wants_looks and not self.can_look:
            print("warning: no gold query filters on text, so the warm start teaches no look", file=sys.stderr)

    def look(self, task: Task, gold: str) -> str | None:
        return look_up(task.db, gold, task.question, self.max_rows)

    def batch(self, step: int, size: int, seed: str) -> list[tuple[Lesson, Task, list[Turn]]]:
        """Each lesson of a step, counted from 1, with its task and the model's turns."""
        rng = random.Random(f"{seed} step {step}")
        batch = []
        drawn = sql_tasks.draw(self.tasks, step, size, seed, together=max(4, size // 4))  # few schemas, shared
        for task, lesson in zip(drawn, itertools.cycle(self.lessons)):
            suited = self.can_look if lesson in ("look", "guided") else self.can_answer
            if suited and task not in suited:
                task = rng.choice([other for other in suited if other.db == task.db] or suited)
            batch.append((lesson, task, self.turns(lesson, task, rng)))
        return batch

    def turns(self, lesson: Lesson, task: Task, rng: random.Random) -> list[Turn]:
        gold = sql_rewrite.tidy(task.db, task.gold, sql.columns(task.db))
        gold = sql.lower(gold) if self.lower_case else gold
        query = None
        if lesson in ("look", "guided"):
            query = self.look(task, gold)
        elif lesson == "repair":
            query = corrupt(task.db, gold, task.question, rng)
        answer = Turn(f"<answer>{gold}</answer>")
        if not query:
            return [answer]
        body = json.dumps({"name": "execute_sql", "arguments": {"sql_query": query}}, ensure_ascii=False)
        call = f"<tool_call>{body}</tool_call>"
        given = {"look": "", "guided": "<tool_call>", "repair": call}[lesson]
        return [Turn(call, given), answer]
