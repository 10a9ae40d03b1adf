"""Guard a run folder: whose it is, whether its inputs have changed, and whether it is whole. See docs/runs.md."""

import json
import os
import shlex
import shutil
import sys
import zipfile
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import filelock

from common import files, tables

FORMAT_VERSION = 2
MAY_CHANGE = """run_dir device report total_steps decay_steps eval_every sft_eval_every save_every track wandb_project
    wandb_entity log_samples micro_batch_tokens rollout_tokens activation_checkpointing sql_workers sql_rate sql_log
    importance_cap cache_dir"""  # the flags that a run may be resumed with other values of
NAMES_OF_THINGS = ("data", "model", "encoder", "_dir", "_file", "_from", "_root", "_notes", "db", "candidates")
REMEDY = "restore it, or start a new run, which can take a model that is left here as its --model"


def read_config(folder: str | Path) -> dict:
    """The config.json of the run in a folder, or {} if there is no run that this release can read."""
    with suppress(ValueError, OSError, KeyError, TypeError):
        config = tables.read_object(Path(folder, "config.json"))
        flags = config["args"]
        if config["format_version"] == 1:
            flags |= _implied_by_format_1(Path(folder), flags)
        return config if config["format_version"] in (1, FORMAT_VERSION) else {}
    return {}


def _implied_by_format_1(folder: Path, flags: dict) -> dict:
    """The flags that now say what such a run did without them."""
    implied: dict = {}
    if "max_turns" in flags:
        implied |= {"template_tools": False}
    if "sql_timeout" in flags:
        implied |= {"data": flags["data"] or str(Path(__file__).parent / "samples" / "sql")}
        results = tables.read_object(folder / "results.json") if (folder / "results.json").exists() else {}
        implied |= {"split_by": "question", "score_rule": results.get("rule", "official")}
    if "sta_model" in flags and not flags["data"] and (flags["eval_data"] or flags["val_data"]):
        encoder = "sentence-transformers/all-MiniLM-L6-v2"
        light = {"toxicity": "word-list", "similarity": encoder, "sta": "word-list", "sim": encoder, "fl": "none"}
        implied |= {f"{role}_model": flags[f"{role}_model"] or name for role, name in light.items()}
    if "eval_beams" in flags:
        implied |= {"rl_share": 0.0}
    if "frozen_model" in flags:
        implied |= {"data": flags["data"] or str(Path(__file__).parent / "samples" / "icd"), "structure": False}
        implied |= {"reward_type": "accuracy", "last_shot_only": False, "baselines": ["zero_shot", "random", "nearest"]}
    return implied


def check_flags(flags: dict) -> None:
    """Refuse an empty name, which would pass for a default, and a model that has been trained on held-out data."""
    for name, value in flags.items():
        if value == "" and name.endswith(NAMES_OF_THINGS):
            raise ValueError(f"--{name.replace('_', '-')} is empty; give it a value, or leave it out")
    model, data = flags["model"], Path(flags["data"] or "")
    if model and read_config(model):
        raise ValueError(f"--model {model} is a run folder; name its model/ or its sft/")
    source = flags.get("init_from") or (model and Path(model).is_dir() and Path(model).resolve().parent)
    before = read_config(source).get("args", {}) if source else {}
    is_drawn = flags["data"] and not (flags["eval_data"] or any(data.glob("dev*")) or any(data.glob("test*")))
    if is_drawn and before.get("data") and Path(before["data"]).resolve() == data.resolve():
        for name in "data_seed", "split_by", "max_history":
            if before.get(name) != flags.get(name):
                flag = f"--{name.replace('_', '-')} {before.get(name)}"
                raise ValueError(f"{source} split this data with {flag}; pass that, or its training rows get scored")


def claim(folder: Path, flags: dict, cleanup: ExitStack) -> dict:
    """Lock a folder that is empty, or that holds a run with these flags, until `cleanup` ends. Returns its config."""
    config = read_config(folder)
    before, now = config.get("args", {}), json.loads(json.dumps(flags))
    present = {path.name for path in folder.glob("*")} - {".lock", "log.txt", "config.json.partial"}
    if present and not (before and before.keys() <= now.keys()):
        raise ValueError(f"--run-dir {folder} is neither empty nor a run of this script; choose another")
    for name, value in before.items():
        if value != now[name] and name not in MAY_CHANGE.split():
            raise ValueError(f"{folder} was started with --{name.replace('_', '-')} {value!r}, which must stay")
    try:
        cleanup.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
    except filelock.Timeout:
        raise ValueError(f"another command is using {folder}; wait for it, or use a new --run-dir") from None
    return config | {"args": now}


def check_inputs(folder: Path, config: dict, inputs: dict[str, str], references: list) -> None:
    """Refuse other fingerprints than the run has. Format 1 has none, so there the reported references must do."""
    flags = config["args"]
    for name in "reward_file", "embeddings", "sasrec", "ranker", "reward_model":  # what a reward is made from
        if flags.get(name) and (path := Path(flags[name])).exists():
            inputs[name.replace("_", " ")] = files.digest([path]) if path.is_file() else files.digest_model(flags[name])
    changed = [name for name, before in config.get("inputs", {}).items() if inputs.get(name) != before]
    goes_on = config.get("format_version") == 1 and not is_finished(folder, flags["total_steps"])
    if goes_on and references and (folder / "predictions.jsonl").exists():
        reported = [record["reference"] for _, record in tables.read_jsonl(folder / "predictions.jsonl")]
        changed = [] if json.dumps(reported) == json.dumps(references) else ["data"]
    if changed:
        raise ValueError(f"the {changed[0]} has changed since {folder} was started; use a new --run-dir")
    config["inputs"] = inputs


def is_finished(folder: Path, total_steps: int) -> bool:
    file = folder / "results.json"
    return file.exists() and tables.read_object(file)["total_steps"] == total_steps


def has_checkpoint(folder: Path) -> bool:
    """False for a run that has saved nothing yet. One that has lost its checkpoint must not start again over it."""
    if not any((folder / name).exists() for name in ("checkpoint.pt", "model", "scored/step_0.json")):
        return False
    if not zipfile.is_zipfile(folder / "checkpoint.pt"):
        raise ValueError(f"{folder / 'checkpoint.pt'} is missing or cut short; {REMEDY}")
    return True


def check_resumable(folder: Path, step: int, needs_model: bool, total_steps: int, decay_steps: int | None) -> None:
    """Refuse a run that cannot go from `step` to its end. It `needs_model` when only model/ has the kept weights."""
    for name in ["sft", "model"] if needs_model else ["sft"]:
        if step >= 0 and not (folder / name).exists():
            raise ValueError(f"{folder / name} is missing; {REMEDY}")
    if step > total_steps:
        raise ValueError(f"{folder} has taken {step} steps, so --total-steps cannot be fewer")
    if decay_steps and max(step, decay_steps) < total_steps:
        raise ValueError("the learning rate is 0 after --decay-steps, so raise that to --total-steps")


def rewind(folder: Path, config: dict, script: Path, history: list[dict], episode_bytes: int) -> None:
    """Complete and write the config, keep the script, and take the other files back to the checkpoint's state."""
    metrics, saved_script = folder / "metrics.jsonl", folder / "script.py"
    config |= {"format_version": FORMAT_VERSION, "id": config.get("id", os.urandom(16).hex())}
    config.setdefault("started_in", os.getcwd())
    config["versions"] = {package: version(package) for package in ("torch", "transformers", "numpy", "sqlglot")}
    if metrics.exists():  # W&B has these steps already, also the ones that are about to be taken again
        config["logged"] = max(config.get("logged", 0), metrics.read_text().count("\n"))
    files.write_json(folder / "config.json", config)
    if not saved_script.exists():
        files.write(saved_script, partial(shutil.copyfile, script))
    elif saved_script.read_bytes() != script.read_bytes():
        print(f"warning: the script has changed since {saved_script} was saved", file=sys.stderr)
    if config["args"].get("schema_notes"):  # the prompts need them wherever the model is used
        files.write(folder / "schema_notes.txt", partial(shutil.copyfile, config["args"]["schema_notes"]))
    for stale in "results.json", "predictions.jsonl", "predictions.sql", "gold.sql":
        (folder / stale).unlink(missing_ok=True)
    files.write_jsonl(metrics, history)
    with open(folder / "episodes.jsonl", "a") as file:
        file.truncate(min(file.tell(), episode_bytes))


def how_to_go_on(folder: Path, save: bool, report: bool) -> str:
    """The end of a message about a run that stopped."""
    flags = f"--run-dir {shlex.quote(str(folder))}{'' if report else ' --no-report'}"
    return f"; go on with {flags}" if save else "; with --no-save it must start again"


def remove_models(folder: Path) -> None:
    for name in "sft", "model":
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in "catalogue.json", "demonstrations.jsonl":
        (folder / name).unlink(missing_ok=True)
