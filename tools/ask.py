"""Ask a trained text-to-SQL model one question, and show its turns, its query and the rows.

    python -m tools.ask runs/NAME my.sqlite "How many customers live in Oslo?"

The run may be either SQL script's. Its own script.py and settings apply, and its queries run in the sandbox.
"""

import sys
from pathlib import Path

import transformers
import tyro

from common import sql, sql_tasks, tables
from tools import sql_replies, trained
from tools.sql_replies import Reply


def ask(run: str | Path, db: str | Path, question: str, script: trained.Which = None) -> Reply:
    """The greedy reply of the run's `model/`. The result has all rows, up to the sandbox's limits."""
    if not Path(db).is_file():
        raise ValueError(f"{db}: no such file")
    if not question.strip():
        raise ValueError("the question is empty")
    (reply,) = sql_replies.reply(trained.open_run(run, script), [sql_tasks.Task(tables.typed(question), Path(db), "")])
    if not reply.turns:
        raise ValueError(reply.result.error)
    return reply


def main(run: Path, db: Path, question: str, /, max_chars: int = 9000, script: trained.Which = None) -> None:
    """
    Args:
        run: the folder of a finished run
        db: a SQLite database
        question: in plain words
        max_chars: of the rows to show
        script: where the run's script.py differs from the installed one: which to use; own runs the folder's code
    """
    transformers.logging.disable_progress_bar()
    try:
        reply = ask(run, db, question, script)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    for turn in reply.turns:
        print(f"[{'model' if turn['role'] == 'assistant' else 'tool'}]\n{turn['content']}\n")
    print(f"[query]\n{reply.query or '(none)'}\n\n[rows]\n{sql.result_text(reply.result, max_chars)}")
    if reply.result.error:
        sys.exit(1)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
