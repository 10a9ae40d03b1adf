"""Use a trained run of any script on inputs that have no labels. There is a row for each input, in its order.

    python -m tools.predict runs/NAME questions.csv --output out.jsonl

The run's own script.py makes the predictions. Where it differs from the installed one, --script must say which to use.
docs/using.md lists the fields that go in and come out.
"""

import contextlib
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import transformers
import tyro

from common import files, icd_tasks, rec_tasks, sql_tasks, tables
from common.completions import Completion
from common.rec_trie import build_trie
from tools import sql_replies, trained
from tools.trained import Trained


@dataclass
class Settings:
    run: tyro.conf.Positional[Path]
    """the folder of a trained run"""
    input: tyro.conf.Positional[Path]
    """JSON, JSON lines or a table"""
    output: Path
    """a .jsonl or .csv file"""
    db: Path | None = None
    """for SQL: one database for all questions; by default the run's --db"""
    db_root: Path | None = None
    """for SQL: the folder of databases; by default the run's --db-root, else it is looked for beside the input"""
    samples: int = 0
    """for SQL: sample this many queries, and keep one whose rows most of them gave (0: one, greedily)"""
    max_rows: int = 1000
    """for SQL: rows to keep of a result"""
    top: int = 10
    """for recommendation: items to give"""
    script: trained.Which = None
    """where the run's script.py differs from the installed one: which to use; own runs the folder's code"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""


def read_field(path: Path, *names: str) -> list[tuple[str, object]]:
    """Of each record, the first of these fields that it has, with the words that tell a user where it is."""
    wanted = " or ".join(f"`{name}`" for name in names)
    values = []
    for where, record in tables.read_records(path, lambda header: not set(names).isdisjoint(header), wanted):
        found = [record[name] for name in names if record.get(name) is not None and str(record[name]).strip()]
        if not found:
            raise ValueError(f"{where}: {wanted} is missing or empty")
        values.append((where, found[0]))
    if not values:
        raise ValueError(f"{path}: holds no rows")
    return values


def write_queries(run: Trained, settings: Settings) -> list[dict]:
    chosen = settings if settings.db or settings.db_root else run.args
    tasks = sql_tasks.load(settings.input, chosen.db_root, chosen.db, labelled=False)
    replies, records = sql_replies.reply(run, tasks, settings.samples, settings.max_rows), []
    for task, (_, query, result) in zip(tasks, replies, strict=True):
        rows = [[cell.hex() if isinstance(cell, bytes) else cell for cell in row] for row in result.rows]
        found = {"columns": result.columns, "rows": rows, "truncated": result.truncated, "error": result.error}
        records.append({"question": task.question, "db_id": task.db.stem, "query": query} | found)
    return records


def rewrite(run: Trained, settings: Settings) -> list[dict]:
    texts = [tables.typed(str(text)) for _, text in read_field(settings.input, "toxic", "text")]
    agent, records = run.script.load_agent(run.args, run.args.model), []
    completions = [Completion(agent.tokenizer.encode(text)) for text in texts]
    rewrites = run.script.rollout(run.args, agent, completions, 0.0)
    for text, completion, written in zip(texts, completions, rewrites, strict=True):
        error = "the rewrite was cut at the run's --max-new-tokens" if completion.cut else None
        error = error if completion.actions else "the text is over the run's --max-input-tokens"
        records.append({"text": text, "rewrite": written, "error": error})
    return records


def recommend(run: Trained, settings: Settings) -> list[dict]:
    script, args, kept = run.script, run.args, run.folder / "catalogue.json"
    catalogue = rec_tasks.read_catalogue(kept) if kept.exists() else script.load_data(args).catalogue
    rows = []
    for where, history in read_field(settings.input, "history_item_id", "history"):
        items = list(map(str, history)) if isinstance(history, list) else rec_tasks.read_history(str(history))
        if unknown := [item for item in items or [""] if item not in catalogue.number]:
            raise ValueError(f"{where}: item {unknown[0]!r} is not in the run's catalogue")
        rows.append(rec_tasks.Row(items, "", {}))
    model, tokenizer = script.load_model(args, catalogue, args.model)
    prompts, trie = (
        script.encode_prompts(args, tokenizer, catalogue, rows),
        build_trie(catalogue, tokenizer, model.device),
    )
    candidates, _ = script.rollout(args, model, trie, prompts, max(args.eval_beams, settings.top), 1.0, "beam")
    records = []
    for row, numbers in zip(rows, candidates.tolist(), strict=True):
        items = [item for number in numbers for item in catalogue.items[number]][: settings.top]
        records.append({"history": row.history, "items": items, "titles": [catalogue.title[item] for item in items]})
    return records


def demonstrate(run: Trained, settings: Settings) -> list[dict]:
    script, args, kept = run.script, run.args, run.folder / "demonstrations.jsonl"
    bank = icd_tasks.read_examples(kept) if kept.exists() else script.load_data(args).train
    asked = icd_tasks.read_examples(settings.input, labelled=False)
    frozen = script.load_frozen(args, args.frozen_model) if args.frozen_model else None
    if any(row.image for row in asked) and not any(row.image for row in bank):
        raise ValueError(f"{settings.input} has images, but the run was trained on text alone")
    index = script.build_index(args, icd_tasks.Data(bank, [], asked, set(), "exact"))
    pointer, prompts = script.load_pointer(args, index, args.model), []
    for number, row in enumerate(asked, len(bank)):
        picked = script.select(args, index, number, pointer, random.Random(0))
        prompts.append([*(bank[each] for each in picked if each >= 0), row])
    records = []
    for (*shown, row), answer in zip(prompts, frozen.answer(prompts) if frozen else [None] * len(asked), strict=True):
        listed = [{"id": each.id, "question": each.question, "answer": each.answer} for each in shown]
        answer = None if answer is None else answer.split("\n")[0].strip()
        records.append({"id": row.id, "question": row.question, "demonstrations": listed, "answer": answer})
    return records


def predict(settings: Settings) -> list[dict]:
    if settings.output.suffix.lower() not in (".jsonl", ".csv") or settings.output.is_dir():
        raise ValueError("--output must be a file that ends in .jsonl or .csv")
    if settings.output.exists():
        raise ValueError(f"--output {settings.output} exists; delete it, or choose another")
    if settings.samples < 0 or min(settings.max_rows, settings.top) < 1:
        raise ValueError("--samples must be 0 or more, and --max-rows and --top above 0")
    run = trained.open_run(settings.run, settings.script, settings.device)
    makers = {"ppo_detox": rewrite, "grpo_rec": recommend, "grpo_pointer_icd": demonstrate}
    if settings.samples and run.kind in makers:
        raise ValueError("--samples votes by result, so it is for the SQL scripts' runs")
    paths: dict = {name: value.resolve() for name, value in vars(settings).items() if isinstance(value, Path)}
    with contextlib.chdir(run.started_in if run.started_in.is_dir() else "."):  # for the run's own relative paths
        return makers.get(run.kind, write_queries)(run, replace(settings, **paths))


def main(settings: Settings) -> None:
    transformers.logging.disable_progress_bar()
    try:
        records = predict(settings)
        write = tables.write_csv if settings.output.suffix.lower() == ".csv" else files.write_jsonl
        write(settings.output, records)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"wrote {len(records)} rows to {settings.output}")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
