"""Ask a trained text-to-SQL model one question, and show its turns, its query and the rows.

    python -m tools.ask runs/NAME my.sqlite "How many customers live in Oslo?"

The run may be either SQL script's. Its prompt settings and limits apply, and its queries run in the sandbox.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
import tyro

import grpo_multiturn_sql
import ppo_text2sql
from common import sql, sql_tasks, tables
from common.completions import Completion


class Reply(NamedTuple):
    turns: list[dict[str, str]]  # each with its role and content, after the prompt
    query: str | None  # None if the model gave no answer
    result: sql.Result


def converse(args: Any, task: sql_tasks.Task) -> tuple[list[dict[str, str]], str | None]:
    script = grpo_multiturn_sql
    ((task,),) = sql_tasks.add_schemas([[task]], args.tables, args.schema_values, args.schema_notes, args.schema_style)
    chat = script.load_chat(args)
    episode = script.start_episode(args, chat, task)
    if episode.done:
        raise ValueError(f"the schema and the question take more than the run's {args.max_episode_tokens} tokens")
    model = script.load_model(args.model, *script.choose_hardware(args))
    script.rollout(args, model, chat, [episode], 0.0)
    return episode.messages[2:], episode.answer


def translate(args: Any, task: sql_tasks.Task) -> tuple[list[dict[str, str]], str | None]:
    script = ppo_text2sql
    style = script.schema_style(args)
    ((task,),) = sql_tasks.add_schemas([[task]], args.tables, args.schema_values, args.schema_notes, style)
    agent = script.load_agent(args, args.model)
    completion = Completion(script.encode_prompt(args, agent.tokenizer, task))
    if len(completion.source) > args.max_input_tokens:
        raise ValueError(f"the schema and the question take more than the run's {args.max_input_tokens} tokens")
    (query,) = script.rollout(args, agent, [completion], 0.0)
    return [{"role": "assistant", "content": query}], query or None


def ask(run: str | Path, db: str | Path, question: str) -> Reply:
    """The greedy reply of the run's `model/`. The result has all rows, up to the sandbox's limits."""
    if not (Path(run, "config.json").is_file() and Path(run, "model").is_dir()):
        raise ValueError(f"{run} is not a finished run: it needs config.json and model/")
    if not Path(db).is_file():
        raise ValueError(f"{db}: no such file")
    if not question.strip():
        raise ValueError("the question is empty")
    saved = tables.read_object(Path(run, "config.json")).get("args", {})
    if "sql_timeout" not in saved:
        raise ValueError(f"{run} is not a run of grpo_multiturn_sql.py or ppo_text2sql.py")
    defaults, answer = (
        (grpo_multiturn_sql.Args(), converse) if "max_turns" in saved else (ppo_text2sql.Args(), translate)
    )
    known = {name: value for name, value in saved.items() if hasattr(defaults, name)}  # a copy may have more flags
    known |= {"model": str(Path(run, "model")), "device": None}
    args = replace(defaults, **known)
    turns, query = answer(args, sql_tasks.Task(question.strip(), Path(db), gold=""))
    if not query:
        return Reply(turns, query, sql.Result(error="the model gave no answer"))
    return Reply(turns, query, sql.execute(db, query, timeout=args.sql_timeout, strict=True))


def main(run: Path, db: Path, question: str, /, max_chars: int = 9000) -> None:
    """
    Args:
        run: the folder of a finished run
        db: a SQLite database
        question: in plain words
        max_chars: of the rows to show
    """
    transformers.logging.disable_progress_bar()
    try:
        reply = ask(run, db, question)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    for turn in reply.turns:
        print(f"[{'model' if turn['role'] == 'assistant' else 'tool'}]\n{turn['content']}\n")
    print(f"[query]\n{reply.query or '(none)'}\n\n[rows]\n{sql.result_text(reply.result, max_chars)}")
    if reply.result.error:
        sys.exit(1)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
