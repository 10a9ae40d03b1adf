"""A toy job for each script, on the data and the models of a few thousand weights that format_1.zip holds."""

import importlib
import zipfile
import zlib
from pathlib import Path

from common import icd_tasks

JUDGES = "--toxicity-model word-list --sta-model word-list --fl-model none"
FLAGS = {
    "grpo_multiturn_sql": """--data q.json --model tiny --system-prompt Go. --questions-per-step 2 --group-size 8
        --max-turn-tokens 2 --no-eval-base""",
    "ppo_text2sql": """--data q.json --model tiny-bart --reward-file toy.py --questions-per-step 2 --max-new-tokens 24
        --max-input-tokens 150 --keep last""",
    "ppo_detox": f"""--data pairs.csv --model tiny-bart --sources-per-step 2 --max-new-tokens 8 {JUDGES}
        --similarity-model tiny-bert --sim-model tiny-bert""",
    "grpo_rec": "--data shop --layers 1 --width 32 --histories-per-step 4 --group-size 12 --search sample",
    "grpo_pointer_icd": """--data icd.jsonl --frozen-model tiny-llama --text-encoder tiny-bert --cache-dir cache
        --width 4 --max-new-tokens 2 --shots 2 --pool-size 4 --sft-size 4 --rce-epochs 0 --questions-per-step 3
        --keep last""",
}


def set_up(name, folder, monkeypatch):
    """Go into a folder with the files, give the script a reward that a random model sometimes earns, and return it."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(folder)
    monkeypatch.chdir(folder)
    script = importlib.import_module(name)
    if name == "grpo_multiturn_sql":
        monkeypatch.setattr(script, "env_step", lambda args, db, text, turn: script.Outcome(answer=text))
        monkeypatch.setattr(script, "compute_reward", lambda args, task, answer: float(answer.isascii()))
    monkeypatch.setattr(icd_tasks, "accuracy", lambda metric, output, answers: zlib.crc32(output.encode()) % 3 / 2)
    return script


def make_args(script, *flags):
    shared = "--device cpu --precision fp32 --sft-steps 0 --sft-batch-size 2 --total-steps 1 --learning-rate 0.01"
    return script.parse_args([*shared.split(), *FLAGS[script.__name__].split(), "--kl-coef=0.1", *flags])
