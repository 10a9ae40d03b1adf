"""What a trained run of either SQL script replies to questions, for tools/ask.py and tools/predict.py."""

from typing import NamedTuple

import torch

from common import sql, sql_scores, sql_tasks
from common.completions import Completion
from common.sql_tasks import Task
from tools.trained import Trained

Said = tuple[list[dict[str, str]], str | None]  # the turns, and the query


class Reply(NamedTuple):
    turns: list[dict[str, str]]  # each with its role and content, after the prompt; none if that is too long
    query: str | None  # None if the model gave no answer
    result: sql.Result


def converse(run: Trained, tasks: list[Task], temperature: float) -> list[Said]:
    script, args = run.script, run.args
    (tasks,) = sql_tasks.add_schemas([tasks], args.tables, args.schema_values, args.schema_notes, args.schema_style)
    chat, model = script.load_chat(args), script.load_sampler(args, args.model)
    episodes = [script.start_episode(args, chat, task) for task in tasks]
    torch.manual_seed(args.seed)
    script.rollout(args, model, chat, episodes, temperature)
    return [(episode.messages[2:], episode.answer) for episode in episodes]


def translate(run: Trained, tasks: list[Task], temperature: float) -> list[Said]:
    script, args = run.script, run.args
    style = script.schema_style(args)
    (tasks,) = sql_tasks.add_schemas([tasks], args.tables, args.schema_values, args.schema_notes, style)
    agent = script.load_agent(args, args.model)
    completions = [Completion(script.encode_prompt(args, agent.tokenizer, task)) for task in tasks]
    torch.manual_seed(args.seed)
    said = []
    for completion, query in zip(completions, script.rollout(args, agent, completions, temperature), strict=True):
        fits = len(completion.source) <= args.max_input_tokens
        said.append(([{"role": "assistant", "content": query}] if fits else [], query or None))
    return said


def reply(run: Trained, tasks: list[Task], samples: int = 0, max_rows: int | None = None) -> list[Reply]:
    """For each question the greedy reply, or of so many samples the first whose rows most of them gave."""
    if run.kind not in ("grpo_multiturn_sql", "ppo_text2sql"):
        raise ValueError(f"{run.folder} is not a run of grpo_multiturn_sql.py or ppo_text2sql.py")
    size, timeout = samples or 1, run.args.sql_timeout
    write = converse if run.kind == "grpo_multiturn_sql" else translate
    said = write(run, [task for task in tasks for _ in range(size)], run.args.temperature if samples else 0.0)
    replies = []
    for number, task in enumerate(tasks):
        turns, query = said[number * size]
        if size > 1:
            group = said[number * size : (number + 1) * size]
            ballots = [{"said": each, "rows": sql.fingerprint(task.db, each[1] or "", timeout)} for each in group]
            turns, query = sql_scores.vote(ballots)["said"]
        if query:
            result = sql.execute(task.db, query, timeout=timeout, max_rows=max_rows, strict=True).checked()
        elif turns:
            result = sql.Result(error="the model gave no answer")
        else:
            result = sql.Result(error="the schema and the question take more than the run's limit of tokens")
        replies.append(Reply(turns, query, result))
    return replies
