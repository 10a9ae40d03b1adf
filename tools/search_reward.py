"""Search for a reward for ppo_text2sql.py, in the manner of Eureka (arXiv:2310.12931).

    python -m tools.search_reward --url http://localhost:8000/v1 --llm NAME --run-generated-code \\
        --flags="--data path/to/spider --total-steps 20"

A language model writes several `compute_reward` functions. Each trains briefly from one shared warm start, and they are
ranked by validation execution accuracy. The best, with its statistics, goes into the request for the next round. The
reported split is never scored. The same command and folder resumes, and a larger --rounds goes on.
"""

import contextlib
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tyro

import ppo_text2sql as script
from common import files, tables
from tools.chat_client import complete

BRIEF = """Write a reward function for training a text-to-SQL model with PPO. It is judged by the trained model's
execution accuracy on held-out questions. Reply with one Python code block that defines:

def compute_reward(task, query: str) -> tuple[float, dict[str, float]]

`query` is the model's text, which may be empty or not SQL at all. `task.question` is the question, `task.gold` the
right query, and `task.db` the path of the SQLite database. Return a finite reward, best between -1 and 1, and a dict
of its numeric parts that has the same keys on every call. It is called from several threads. You may import the
standard library, sqlglot, and `from common import sql`. Run queries only through these:

sql.execute(db, query, timeout=5.0) -> result, with .columns, .rows (a list of tuples) and .error (None on success)
sql.match(db, gold, query, twins=3) -> bool, whether the query is right"""
PASSED_ON = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass
class Settings:
    url: str
    """an OpenAI-compatible server, up to and with /v1; a key is read from OPENAI_API_KEY"""
    llm: str
    """the model there that writes the rewards"""
    run_generated_code: bool = False
    """required: agree that this model's code runs on your machine, with your rights to its files and network"""
    flags: str = ""
    """flags for ppo_text2sql.py, for the warm start and for each candidate"""
    folder: Path = Path("runs/reward_search")
    """where the search is saved"""
    rounds: int = 3
    """rounds of writing and training"""
    candidates: int = 4
    """rewards in each round"""
    temperature: float = 1.0
    """of the model that writes them"""
    time_limit: float = 1800.0
    """seconds that a candidate may train for"""
    memory_limit: float = 16.0
    """GB that a candidate's process may allocate (enforced on Linux)"""


def ask(settings: Settings, prompt: str) -> str:
    """The code in the model's reply. Each candidate is a request of its own, as some servers ignore `n`."""
    messages = [{"role": "user", "content": prompt}]
    try:
        choice = complete(
            settings.url, {"model": settings.llm, "messages": messages, "temperature": settings.temperature}
        )
    except ValueError as error:
        raise ValueError(f"{error}; the same command resumes") from None
    text = choice["message"].get("content") or ""
    blocks = [block for block in re.findall(r"```\w*\s*?\n(.*?)```", text, re.DOTALL) if "def compute_reward" in block]
    return blocks[-1] if blocks else text


def command(args: script.Args) -> list[str]:
    return [sys.executable, script.__file__, *(f"--{name}={value}" for name, value in asdict(args).items())]


def train(settings: Settings, args: script.Args, log: Path) -> str | None:
    """Run the script within the limits, with no secrets in its environment. Returns the error, if there is one."""
    env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    limit = int(settings.memory_limit * 1e9)
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit))
    with open(log, "wb") as output:
        process = subprocess.Popen(
            command(args),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=limit_memory if sys.platform == "linux" else None,  # macOS refuses this limit
        )
    try:
        code = process.wait(settings.time_limit)
    except subprocess.TimeoutExpired:
        return f"stopped at the time limit of {settings.time_limit:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        process.wait()
    if code == 0 and (Path(str(args.run_dir)) / "model").exists():
        return None
    last_line = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
    return f"exit code {code}: {''.join(last_line)[:300]}"


def read_metrics(run_dir: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def try_reward(settings: Settings, args: script.Args, name: str, reward_file: str | None) -> dict[str, Any]:
    """Train from the warm start, once. The record holds the last validation score and the curves, or the error."""
    record_file, run_dir = settings.folder / f"{name}.json", settings.folder / name
    if not record_file.exists():
        args = replace(args, model=str(settings.folder / "start" / "sft"), sft_steps=0, run_dir=str(run_dir))
        error = train(settings, replace(args, reward_file=reward_file), settings.folder / f"{name}.log")
        record: dict[str, Any] = {"name": name, "score": None, "error": error}
        if not error:
            rows = [row for row in read_metrics(run_dir) if row["step"] > 0]
            shown = [key for key in rows[0] if key.startswith(("charts/reward", "reward/"))]
            record["curves"] = {key: [round(row[key], 3) for row in rows[:: len(rows) // 10 + 1]] for key in shown}
            record["score"] = rows[-1]["val/score"]
        files.write_json(record_file, record)
    shutil.rmtree(run_dir, ignore_errors=True)  # the weights of a short run are not worth their space
    return tables.read_object(record_file)


def rank(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The best first, the earlier of equals, and failures last."""
    return sorted(records, key=lambda record: 1 if record["error"] else -record["score"])


def write_prompt(settings: Settings, start_score: float, records: list[dict[str, Any]]) -> str:
    parts = [BRIEF]
    if records and not (best := rank(records)[0])["error"]:
        code = (settings.folder / f"{best['name']}.py").read_text(encoding="utf-8")
        parts.append(f"This is the best so far. It took the accuracy from {start_score:.3f} to {best['score']:.3f}.")
        parts.append(f"```python\n{code}```")
        parts.append(f"The mean of its reward and of each part, as training went on:\n{json.dumps(best['curves'])}")
        parts.append("Write a better one. A part that hardly changes teaches nothing, and a large one drowns the rest.")
    if errors := [record["error"] for record in records[-settings.candidates :] if record["error"]]:
        parts.append("Some recent attempts failed:\n" + "\n".join(errors))
    return "\n\n".join(parts)


def search(settings: Settings) -> None:
    if not settings.run_generated_code:
        raise ValueError("this tool runs code that a language model wrote; pass --run-generated-code to agree to that")
    for name in ("rounds", "candidates", "time_limit", "memory_limit"):
        if not 0 < getattr(settings, name) < 1e9:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0")
    if not settings.url.startswith(("http://", "https://")):
        raise ValueError(f"--url {settings.url} must start with http:// or https://")
    args = replace(script.parse_args(shlex.split(settings.flags)), report=False, track=False, eval_every=0)
    if not args.val_size or not args.total_steps or args.eval_only:
        raise ValueError("--flags must leave training and validation on, as candidates are ranked by them")
    folder = settings.folder
    fixed = {"flags": asdict(args), "candidates": settings.candidates}
    if (folder / "search.json").exists():
        saved = tables.read_object(folder / "search.json")
        saved["flags"] = asdict(script.Args()) | saved["flags"]
        if changed := [name for name in fixed if saved[name] != fixed[name]]:
            raise ValueError(f"{folder} was started with other --{changed[0]}; keep them, or use a new --folder")

    if subprocess.run(command(replace(args, total_steps=0, run_dir=str(folder / "start")))).returncode:
        raise ValueError("the warm start failed")
    files.write_json(folder / "search.json", {"format_version": 1} | fixed)
    start_score = read_metrics(folder / "start")[-1]["val/score"]
    built_in = try_reward(settings, args, "built_in", None)
    if built_in["error"]:  # then every candidate would fail too, through no fault of its own
        (folder / "built_in.json").unlink()
        raise ValueError(f"training with the built-in reward failed; are the limits too low? {built_in['error']}")

    records: list[dict[str, Any]] = []
    for round_number in range(1, settings.rounds + 1):
        prompt = write_prompt(settings, start_score, records)
        for number in range(1, settings.candidates + 1):
            file = folder / f"round{round_number}_{number}.py"
            if not file.exists():
                files.write_lines(file, ask(settings, prompt).splitlines())
            records.append(try_reward(settings, args, file.stem, str(file)))
            print(f"{file.stem}: {records[-1]['error'] or records[-1]['score']!r}", flush=True)

    print(f"\n{'reward':<14}validation execution accuracy (the warm start has {start_score:.3f})")
    for record in rank([built_in, *records]):
        print(f"{record['name']:<14}" + (repr(record["error"]) if record["error"] else f"{record['score']:.3f}"))
    best = rank(records)[0]
    if best["error"]:
        raise ValueError(f"every candidate failed; their logs are in {folder}")
    shutil.copyfile(folder / f"{best['name']}.py", folder / "best_reward.py")
    print(f"\nThe best candidate is {best['name']}. Read it, then use --reward-file {folder / 'best_reward.py'}")


def main(settings: Settings) -> None:
    try:
        search(settings)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
