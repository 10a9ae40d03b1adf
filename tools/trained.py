"""Open a run for use: the script that trained it, and its settings. See docs/using.md."""

import importlib
import importlib.util
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from common import run_folder, tables

Which = Literal["own", "installed"] | None
MARKS = {"max_turns": "grpo_multiturn_sql", "template": "ppo_text2sql", "j_weight": "ppo_detox"}
MARKS |= {"eval_beams": "grpo_rec", "frozen_model": "grpo_pointer_icd"}  # a flag that only that script has


class Trained(NamedTuple):
    folder: Path
    kind: str  # the name of the script that it is a run of, or of a copy of
    script: Any
    args: Any  # with `model` set to the run's own
    started_in: Path  # where its relative paths begin


def import_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def choose_script(folder: Path, kind: str, which: Which) -> ModuleType:
    """The folder's code runs only when it is asked for, or is the installed script's."""
    installed, own = importlib.import_module(kind), folder / "script.py"
    source = tables.read_text(own) if own.exists() else ""
    is_format_1 = "run_folder" not in source  # such a script needs the `common` of its own release
    if which == "installed" or is_format_1 or source == tables.read_text(Path(str(installed.__file__))):
        return installed
    if which is None:
        choices = "pass --script own to run its code, if you trust it, or --script installed"
        raise ValueError(f"{own} differs from the installed {kind}.py: {choices}")
    return import_file(own, f"{kind}_of_a_run")


def open_run(run: str | Path, which: Which = None, device: str | None = None) -> Trained:
    folder, config = Path(run).resolve(), run_folder.read_config(run)
    kind = next((kind for flag, kind in MARKS.items() if flag in config.get("args", {})), None)
    if not kind or not (folder / "model").is_dir():
        raise ValueError(f"{run} is not a finished run: it needs config.json and model/")
    script, saved = choose_script(folder, kind, which), config["args"]
    started_in = Path(config["started_in"] if Path(config.get("started_in", "")).is_absolute() else ".")
    args = script.Args(**{each.name: saved[each.name] for each in fields(script.Args) if each.name in saved})
    if saved.get("schema_notes"):
        kept = folder / "schema_notes.txt"
        args = replace(args, schema_notes=str(kept if kept.exists() else started_in / args.schema_notes))
    return Trained(folder, kind, script, replace(args, model=str(folder / "model"), device=device), started_in)
