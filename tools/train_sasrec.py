"""Train a SASRec (arXiv:1808.09781) for grpo_rec.py's sasrec reward, and print its own HR and NDCG.

    python -m tools.train_sasrec sasrec --data path/to/Amazon
    python grpo_rec.py --data path/to/Amazon --reward-type sasrec --sasrec sasrec

It is a small GPT-2 over item numbers, trained with cross-entropy over all items. It keeps its best epoch on validation.
"""

import copy
import random
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import tyro
from tqdm import tqdm

import grpo_rec as script
from common import files, rec_tasks
from common.rec_sasrec import sasrec_logits


@dataclass
class Settings:
    output: tyro.conf.Positional[Path]
    """a new folder for the model"""
    data: str | None = None
    """as for grpo_rec.py, like the next five; by default its bundled sample"""
    category: str | None = None
    """which data set to read, where the folder holds several"""
    eval_data: str | None = None
    """the reported rows"""
    val_data: str | None = None
    """the validation rows"""
    max_history: int = 10
    """the model reads this many of a history's newest items"""
    data_seed: int = 0
    """seeds the splits; use the same as for the script"""
    layers: int = 2
    """of the model"""
    width: int = 64
    """of the model, a multiple of 32"""
    dropout: float = 0.3
    """on embeddings and residuals"""
    epochs: int = 40
    """passes over the training rows, at most"""
    patience: int = 3
    """stop after this many epochs with no better validation score"""
    batch_size: int = 256
    """rows in a step"""
    learning_rate: float = 2e-3
    """of AdamW"""
    seed: int = 1
    """seeds the weights, the order of rows and the dropout"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""


@torch.no_grad()
def evaluate(
    args: script.Args, model: Any, tokens: dict[str, int], catalogue: script.Catalogue, rows: list[script.Row]
) -> dict[str, float]:
    items, rankings = list(tokens), []
    depth = min(len(items), max(args.ks) * max(map(len, catalogue.items)))  # enough items for that many different IDs
    for start in range(0, len(rows), 256):
        logits = sasrec_logits(model.eval(), tokens, [row.history for row in rows[start : start + 256]])
        rankings += [[items[index] for index in best] for best in logits[:, 1:].topk(depth).indices.tolist()]
    return rec_tasks.measure(catalogue, rows, rankings, args.ks)["summary"]


def train_epoch(settings: Settings, model: Any, optimizer: Any, tokens: dict[str, int], rows: list[script.Row]) -> None:
    for start in range(0, len(rows), settings.batch_size):
        batch = rows[start : start + settings.batch_size]
        logits = sasrec_logits(model.train(), tokens, [row.history for row in batch])
        targets = torch.tensor([tokens[row.target] for row in batch], device=model.device)
        torch.nn.functional.cross_entropy(logits, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()


def main(settings: Settings) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    args = script.Args(**{name: value for name, value in asdict(settings).items() if hasattr(script.Args, name)})
    try:
        if settings.output.exists():  # runs name their reward by folder, so one must never change
            raise ValueError(f"{settings.output} exists; choose a new folder")
        if min(settings.epochs, settings.patience, settings.batch_size) < 1:
            raise ValueError("--epochs, --patience and --batch-size must be above 0")
        script.check_args(args)
        device, _ = script.choose_hardware(args)
        catalogue, train, val, test = script.load_data(args)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))

    seen = {item for row in train for item in [*row.history, row.target]}
    tokens = {item: token for token, item in enumerate(sorted(seen), 1)}
    config: dict[str, Any] = {"vocab_size": len(tokens) + 1, "n_positions": settings.max_history + 1}
    config |= {"n_layer": settings.layers, "n_embd": settings.width, "n_head": settings.width // 32, "attn_pdrop": 0.0}
    config |= {"resid_pdrop": settings.dropout, "embd_pdrop": settings.dropout, "bos_token_id": 0, "eos_token_id": None}
    torch.manual_seed(settings.seed)
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), settings.learning_rate, fused=True)

    rng, history = random.Random(settings.seed), []
    for epoch in tqdm(range(1, settings.epochs + 1), "epochs"):
        train_epoch(settings, model, optimizer, tokens, rng.sample(train, len(train)))
        history.append(evaluate(args, model, tokens, catalogue, val))
        tqdm.write(f"epoch {epoch}: validation NDCG@10 {history[-1]['score']:.4f}")
        best = max(range(epoch), key=lambda index: history[index]["score"]) + 1
        if best == epoch:
            weights = copy.deepcopy(model.state_dict())
        elif epoch - best >= settings.patience:
            break

    model.load_state_dict(weights)
    results: dict[str, Any] = {"epoch": best, "valid": history[best - 1]}
    results["test"] = evaluate(args, model, tokens, catalogue, test)
    for split in "valid", "test":
        scores = results[split]
        print(split, *(f"HR@{k} {scores[f'hr@{k}']:.4f} NDCG@{k} {scores[f'ndcg@{k}']:.4f}" for k in args.ks), sep="  ")

    def write(folder: Path) -> None:
        model.save_pretrained(folder)
        files.write_json(folder / "items.json", tokens)
        files.write_json(folder / "fit.json", results | {"settings": asdict(settings) | {"output": None}})

    files.write(settings.output, write)
    return results


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
