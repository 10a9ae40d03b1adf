"""Fit a text classifier that ppo_detox.py can use as a judge.

    python -m tools.fit_judge reviews.csv judges/toxicity --text comment --label is_toxic
    python -m tools.fit_judge cola/in_domain_train.tsv judges/fluency --text 4 --label 2
    python -m tools.fit_judge paradetox.tsv judges/toxicity --pairs --words-only

Label 1 means toxic for a toxicity judge, and acceptable for a fluency judge. The judge is scored on held-out rows as
the script will load it, and the scores go to fit.json in its folder.
"""

import io
import json
import math
import random
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import tokenizers
import torch
import transformers
import tyro
from tqdm import tqdm

import ppo_detox as script
from common import files, tables
from common.detox_tasks import Task, read_tasks, words

Row = tuple[str, int]
LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}


@dataclass
class Settings:
    data: tyro.conf.Positional[Path]
    """a CSV or TSV file"""
    output: tyro.conf.Positional[Path]
    """a new folder for the judge"""
    text: str = "text"
    """the text's column: its name, or its number from 1 in a file with no header"""
    label: str = "label"
    """the column of 0 or 1, in the same way"""
    pairs: bool = False
    """the file is ppo_detox.py's --data: fit sources (1) against rewrites (0), on that script's training split alone"""
    eval_data: Path | None = None
    """a file of the same form to score on; by default a tenth of the texts, or with --pairs the validation split"""
    words_only: bool = False
    """the judge ignores case, spacing and punctuation, in which a label can show that has nothing to do with it"""
    model: str = "distilbert/distilbert-base-uncased"
    """the encoder to start from"""
    train_size: int = 0
    """training rows to draw (0: all)"""
    epochs: int = 1
    """passes over them"""
    batch_size: int = 32
    """rows in a step"""
    learning_rate: float = 5e-5
    """at its peak; it then falls to 0"""
    seed: int = 1
    """seeds the order of rows, the new head and the dropout"""
    data_seed: int = 0
    """seeds the split; with --pairs, use the same as for the script"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """of the forward passes"""


def read_numbered(path: Path) -> list[tuple[str, dict[str, str]]]:
    """The rows of a table with no header, by column number."""
    lines = io.StringIO(tables.read_text(path)).readlines()
    first = next((line for line in lines if line.strip()), "")
    delimiter = "\t" if "\t" in first else max(",;", key=first.count)
    rows = tables.split_rows(path, lines, 0, delimiter)
    records = []
    for number, row in enumerate(rows, 1):
        if any(cell.strip() for cell in row):
            records.append((f"{path}, row {number}", {str(column): cell for column, cell in enumerate(row, 1)}))
    return records


def read_rows(settings: Settings, path: Path) -> list[Row]:
    text, label = settings.text.lower(), settings.label.lower()
    if text.isdigit() and label.isdigit():
        records = read_numbered(path)
    else:
        records = tables.read_table(path, lambda names: {text, label} <= set(names), f"`{text}` and `{label}`")
    rows = []
    for where, record in records:
        value = record.get(label, "").strip()
        if value.lower() not in LABELS:
            raise ValueError(f"{where}: the label must be 0 or 1, not {value!r}")
        if not record.get(text, "").strip():
            raise ValueError(f"{where}: the text is empty")
        rows.append((record[text].strip(), LABELS[value.lower()]))
    return rows


def pair_rows(tasks: list[Task]) -> list[Row]:
    """Each source, and its first rewrite that changes a word."""
    rows = []
    for task in tasks:
        rewrites = [text for text in task.references if words(text) != words(task.source)]
        rows += [(task.source, 1), (rewrites[0], 0)] if rewrites else []
    return rows


def load_data(settings: Settings) -> tuple[list[Row], list[Row]]:
    """The training rows and the held-out ones, which share no text."""
    if settings.pairs:
        args = script.Args(data=str(settings.data), data_seed=settings.data_seed, val_size=sys.maxsize)
        sources, val, _ = script.load_data(args)
        train, held = (
            pair_rows(sources),
            pair_rows(read_tasks(settings.eval_data) if settings.eval_data else val),
        )
    elif settings.eval_data:
        train, held = read_rows(settings, settings.data), read_rows(settings, settings.eval_data)
    else:
        train = read_rows(settings, settings.data)
        held = random.Random(settings.data_seed).sample(train, math.ceil(len(train) / 10))
    held_texts = {words(text) for text, _ in held}
    train = [row for row in train if words(row[0]) not in held_texts]
    train = random.Random(settings.data_seed).sample(train, len(train))[: settings.train_size or None]
    if not held or len({label for _, label in train}) < 2:
        raise ValueError(f"{settings.data}: needs training rows of both labels, and some rows to hold out")
    return train, held


def load_tokenizer(settings: Settings) -> Any:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(settings.model, split_special_tokens=True)
    if not settings.words_only:
        return tokenizer
    backend, normalizers = tokenizer.backend_tokenizer, tokenizers.normalizers
    steps = [normalizers.Lowercase(), normalizers.Replace(tokenizers.Regex(r"\s*['’]\s*"), "")]  # "don 't" is "dont"
    steps += [normalizers.Replace(tokenizers.Regex(r"[\W_]+"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps + ([backend.normalizer] if backend.normalizer else []))
    # A model's own tokenizer class would put its usual normalizer back on loading.
    options = {"model_input_names": tokenizer.model_input_names, "split_special_tokens": True}
    return transformers.TokenizersBackend(tokenizer_object=backend, **tokenizer.special_tokens_map, **options)


def fit(settings: Settings, model: Any, tokenizer: Any, rows: list[Row], dtype: torch.dtype) -> None:
    rng, batches = random.Random(settings.seed), []
    for _ in range(settings.epochs):
        order = sorted(rng.sample(rows, len(rows)), key=lambda row: len(row[0]) // 20)  # little padding
        epoch = [order[start : start + settings.batch_size] for start in range(0, len(order), settings.batch_size)]
        batches += rng.sample(epoch, len(epoch))
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    for step, batch in enumerate(tqdm(batches, "fitting"), 1):
        schedule = min(step / (0.1 * len(batches)), 1 - (step - 1) / len(batches))
        optimizer.param_groups[0]["lr"] = settings.learning_rate * schedule
        texts, labels = [text for text, _ in batch], torch.tensor([label for _, label in batch], device=model.device)
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt").to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = model(**inputs).logits
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()


def score(labels: list[int], predicted: list[int]) -> dict[str, float]:
    counts = Counter(zip(labels, predicted, strict=True))
    tp, tn, fp, fn = counts[1, 1], counts[0, 0], counts[0, 1], counts[1, 0]
    spread = math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    return {"accuracy": (tp + tn) / len(labels), "matthews": (tp * tn - fp * fn) / spread if spread else 0.0}


def main(settings: Settings) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(settings.seed)
    try:
        if settings.output.exists():  # runs name their judges by folder, so one must never change
            raise ValueError(f"{settings.output} exists; choose a new folder")
        if not (min(settings.epochs, settings.batch_size, settings.learning_rate) > 0 and settings.train_size >= 0):
            raise ValueError("--epochs, --batch-size and --learning-rate must be above 0, and --train-size 0 or more")
        device, dtype = script.choose_hardware(script.Args(device=settings.device, precision=settings.precision))
        train, held = load_data(settings)
        tokenizer = load_tokenizer(settings)
        classifier: Any = transformers.AutoModelForSequenceClassification
        model = classifier.from_pretrained(settings.model, num_labels=2, dtype=torch.float32, use_kernels=False)
        model.to(device)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))

    fit(settings, model, tokenizer, train, dtype)
    files.write(settings.output, lambda new: (model.save_pretrained(new), tokenizer.save_pretrained(new)))
    probabilities = script.load_judge(str(settings.output), "label_1", device, dtype)([text for text, _ in held])
    results: dict[str, Any] = score([label for _, label in held], (probabilities >= 0.5).int().tolist())
    print("on {} held-out rows: accuracy {accuracy:.3f}, Matthews {matthews:.3f}".format(len(held), **results))
    results |= {"n": len(held), "trained_on": len(train), "settings": asdict(settings)}
    files.write_lines(settings.output / "fit.json", [json.dumps(results, indent=2, default=str)])
    return results


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
