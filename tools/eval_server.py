"""Evaluate a model behind an OpenAI-compatible server, with grpo_multiturn_sql.py's prompt, environment and scores.

    python -m tools.eval_server --url http://localhost:8000/v1 --model NAME --flags="--data path/to/spider"

It writes the files of `--eval-only`. The same command and folder resumes, and tries any failed requests again.
"""

import contextlib
import json
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

import grpo_multiturn_sql
from common import files, sql, sql_scores, sql_tasks, tables
from common.sql_episodes import Episode, Outcome
from common.sql_tasks import Task
from grpo_multiturn_sql import Args, Run
from tools import trained
from tools.chat_client import Failure, complete

# The script samples from the whole vocabulary. vLLM would take any of these that is left out from the model's config.
WHOLE_VOCABULARY = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
OVERFLOW = r"(?i)context.(length|size|window)|maximum model length|prompt is too long"
LONGEST_WAIT = 600  # seconds of a Retry-After


@dataclass
class Settings:
    url: str
    """the server, up to and with /v1; a key is read from OPENAI_API_KEY"""
    model: str
    """its name for the model; for `transformers serve`, the served path"""
    flags: str = ""
    """flags of grpo_multiturn_sql.py, such as --data, --max-turns, --max-turn-tokens and --temperature"""
    run_dir: Path | None = None
    """where the results are saved, by default a new folder in runs/"""
    eval_size: int = 0
    """questions to draw from the reported split (0: all)"""
    eval_samples: int = 0
    """trajectories to sample for each question (0: one, greedily)"""
    extra_body: str = "{}"
    """a JSON object of more fields for each request"""
    workers: int = 8
    """requests at once"""
    retries: int = 3
    """further tries of a request that fails"""
    retry_wait: float = 2.0
    """seconds before the first of them; each later wait is twice as long"""
    timeout: float = 600.0
    """seconds to wait for a reply"""
    run: Path | None = None
    """the run whose model is served; its script.py and flags then apply, under any --flags"""
    script: trained.Which = None
    """where that script.py differs from the installed one: which to use; own runs the folder's code"""


def request(settings: Settings, args: Args, messages: list[dict[str, str]], refused: set[str]) -> dict | None:
    """One trajectory's next turn, or None if the context is full. `refused` gathers fields that the server rejects."""
    failures, is_near_the_end = 0, False
    while True:
        body: dict[str, Any] = {"model": settings.model, "messages": messages if args.system_prompt else messages[1:]}
        body |= {"temperature": args.temperature if args.eval_samples else 0.0}
        optional = {name: value for name, value in WHOLE_VOCABULARY.items() if name not in refused}
        if (
            not is_near_the_end
        ):  # there a server refuses a limit that does not fit, and without one it uses what is left
            optional["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = args.max_turn_tokens
        extra = json.loads(settings.extra_body)
        try:
            choice = complete(settings.url, body | optional | extra, settings.timeout)
            if not turn_text(choice["message"]) and choice["message"].get("content") is None and not is_cut(choice):
                raise Failure(f"{settings.url} gave a reply with no content")
            return choice
        except Failure as failure:
            named = set(re.findall(r"\w+", failure.refusal)) & set(optional) - {*extra, "max_completion_tokens"}
            if re.search(OVERFLOW, failure.refusal):
                if is_near_the_end:
                    return None
                is_near_the_end = True
            elif named:
                refused |= named
            elif failures == settings.retries:
                raise
            else:
                time.sleep(max(settings.retry_wait * 2**failures, min(failure.wait, LONGEST_WAIT)))
                failures += 1


def is_cut(choice: dict[str, Any]) -> bool:
    return choice.get("finish_reason") == "length"


def turn_text(message: dict[str, Any]) -> str:
    """The turn as the model wrote it: a tool call that the server parsed goes back into its tags."""
    text = message.get("content") or ""
    for call in message.get("tool_calls") or []:
        function = call.get("function") or {}
        arguments: Any = function.get("arguments")
        with contextlib.suppress(ValueError, TypeError):  # the environment answers a malformed call
            arguments = json.loads(arguments)
        body = json.dumps({"name": function.get("name"), "arguments": arguments}, ensure_ascii=False)
        text += f"<tool_call>{body}</tool_call>"
    return text


def play(settings: Settings, script: Any, args: Args, task: Task, file: Path, refused: set[str]) -> Episode:
    """One trajectory. A finished one is kept in `file`, and read from there."""
    if not file.exists():
        start, outcomes, cut = time.perf_counter(), list[Outcome](), False
        messages = [{"role": "system", "content": args.system_prompt}]
        reply: str | None = script.make_prompt(args, task)
        while reply is not None:
            messages.append({"role": "user", "content": reply})
            if not (choice := request(settings, args, messages, refused)):  # as at the script's own limit: no answer
                outcomes, cut = [*outcomes, Outcome()], True
                break
            messages.append({"role": "assistant", "content": turn_text(choice["message"])})
            outcomes.append(script.env_step(args, task.db, messages[-1]["content"], len(outcomes) + 1))
            reply, cut = outcomes[-1].observation, cut or is_cut(choice)
        played = {"messages": messages, "outcomes": outcomes, "cut": cut, "seconds": time.perf_counter() - start}
        files.write_json(file, played)
    saved = tables.read_object(file)
    if saved["messages"][1]["content"] != script.make_prompt(args, task):
        sys.exit(f"error: {file} is about another question, so the data has changed; use a new --run-dir")
    outcomes = [Outcome(*outcome) for outcome in saved["outcomes"]]
    return Episode(task, saved["messages"], [], outcomes=outcomes, cut=saved["cut"], done=True)


def open_run(settings: Settings, script: Any, args: Args, tasks: list[Task], cleanup: contextlib.ExitStack) -> Run:
    """As in the script, and the extra fields must stay the same too. The server's address may change."""
    run = script.Run(args, cleanup)
    run.load({"data": sql_tasks.fingerprint([tasks])}, references=[])  # `play` checks each saved prompt
    file, extra = run.dir / "scored" / "extra_body.json", tables.parse_object("--extra-body", settings.extra_body)
    if file.exists() and tables.read_object(file) != extra:
        raise ValueError(f"{run.dir} was started with another --extra-body; keep that, or use a new --run-dir")
    run.start()
    run.stopping = True  # so that Ctrl-C acts at once
    files.write_json(file, extra)
    return run


def choose_args(settings: Settings, run_dir: Path) -> tuple[Any, Args]:
    """The script to play by, and its arguments."""
    script, words = grpo_multiturn_sql, []
    if settings.run:
        served = trained.open_run(settings.run, settings.script)
        if served.kind != "grpo_multiturn_sql":
            raise ValueError(f"--run {settings.run} is not a run of grpo_multiturn_sql.py")
        own = asdict(replace(served.args, model=Args.model, track=False))
        for name in "data", "eval_data", "val_data", "db_root", "db":
            own[name] = own[name] and served.started_in / own[name]
        script, words = served.script, [f"--{name}={value}" for name, value in own.items()]
    args = script.parse_args([*words, *shlex.split(settings.flags), f"--run-dir={run_dir}"])
    sizes = {name: value for name, value in asdict(settings).items() if name.startswith("eval_") and value}
    return script, replace(args, **sizes, model=settings.model, eval_only=True)


def evaluate(settings: Settings, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    run_dir = settings.run_dir or Path(f"runs/eval_server__{time.time_ns()}")
    try:
        script, args = choose_args(settings, run_dir)
        if not settings.url.startswith(("http://", "https://")):
            raise ValueError("--url must begin with http:// or https://")
        if settings.workers < 1 or min(settings.retries, settings.retry_wait) < 0 or settings.timeout <= 0:
            raise ValueError("--workers and --timeout must be above 0, and --retries and --retry-wait 0 or more")
        script.check_args(args)
        sql.configure(args.sql_workers, args.sql_rate)
        tasks = script.load_data(args)[2]
        run = open_run(settings, script, args, tasks, cleanup)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    sql.configure(args.sql_workers, args.sql_rate, run_dir / "queries.jsonl" if args.sql_log else None)

    count, folder, errors = args.eval_samples or 1, run_dir / "scored" / "trajectories", list[str]()
    refused: set[str] = set()

    def attempt(number: int) -> Episode | None:
        file = folder / f"{number // count}_{number % count}.json"
        if len(errors) >= 3 * settings.workers and not any(folder.glob("*.json")):
            return None  # the server has never answered, so do not wait out every question
        try:
            return play(settings, script, args, tasks[number // count], file, refused)
        except ValueError as error:
            errors.append(str(error))
            return None

    with ThreadPoolExecutor(settings.workers) as pool:
        episodes = list(tqdm(pool.map(attempt, range(len(tasks) * count)), "trajectories", len(tasks) * count))
    played = [[each for each in episodes[start : start + count] if each] for start in range(0, len(episodes), count)]
    groups = [group for group in played if len(group) == count]
    failed = [task.question for task, group in zip(tasks, played, strict=True) if len(group) < count]

    results: dict[str, Any] = {}
    if groups:
        records = script.in_threads(args, lambda group: sql_scores.judge(group, args.twins, args.sql_timeout), groups)
        seconds = sum(tables.read_object(file)["seconds"] for file in folder.glob("*.json"))
        scored: dict = sql_scores.summarise(groups, records) | {"seconds": seconds}
        for name in "length", "entropy", "too_long":
            del scored["summary"][name]
        files.write_json(run_dir / "scored" / "model.json", scored)
        sql_tasks.write_for_spider(run_dir, [group[0].task for group in groups], [group[0].answer for group in groups])
        results = run.write_results({"model": scored}, metric="execution_accuracy", rule=tasks[0].rule, failed=failed)
    if groups and count > 1 and all(episode.messages == group[0].messages for group in groups for episode in group):
        print(
            f"warning: each question's {count} trajectories are the same, so the server may not sample", file=sys.stderr
        )
    if failed:
        sys.exit(f"error: {len(failed)} of {len(tasks)} questions failed and are not scored: {errors[-1]}")
    return results


def main(settings: Settings) -> dict[str, Any]:
    with contextlib.ExitStack() as cleanup:
        return evaluate(settings, cleanup)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
