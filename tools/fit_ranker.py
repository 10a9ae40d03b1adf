"""Fit a linear ranker for grpo_rec.py: a strong baseline, a collaborative reward, and a teacher.

    python -m tools.fit_ranker ranker.json --data path/to/Amazon
    python grpo_rec.py --data path/to/Amazon --ranker ranker.json --reward-type ranker

After the output file come grpo_rec.py's own flags for the data. The training rows must be in time order.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

import grpo_rec as script
from common import files, rec_tasks
from common.rec_ranker import FEATURES, Ranker
from common.rec_tasks import Catalogue, Row

FITTED_ROWS = 3000  # at most, and at most a tenth of the training rows
FLOATS = 2**28  # in their features: 1 GB


def fit(catalogue: Catalogue, train: list[Row]) -> Tensor:
    """By softmax on the newest rows. They are left out of the counts, or each would find its own target there."""
    size = max(1, min(FITTED_ROWS, len(train) // 10, FLOATS // (len(FEATURES) * len(catalogue.sids))))
    weights = torch.zeros(len(FEATURES), requires_grad=True)
    ranker, rows = Ranker(catalogue, train[:-size], weights), train[-size:]
    features = torch.empty(len(FEATURES), size, ranker.size)
    for place, row in enumerate(rows):
        features[:, place] = ranker.features(ranker.numbers(row))
    targets = torch.tensor([catalogue.number[row.target] for row in rows])
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        logits = (weights @ features.flatten(1)).view(size, -1)
        loss = torch.nn.functional.cross_entropy(logits, targets) + 1e-4 * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return weights.detach()


def main(argv: list[str]) -> dict:
    if not argv or argv[0].startswith("-"):
        sys.exit(__doc__)
    output, args = Path(argv[0]), script.parse_args(argv[1:])
    try:
        if output.exists():
            raise ValueError(f"{output} exists; delete it, or choose another")
        script.check_args(args)
        data = script.load_data(args)
        ranker = Ranker(data.catalogue, data.train, fit(data.catalogue, data.train))
        saved: dict = {"weights": dict(zip(FEATURES, ranker.weights.tolist(), strict=True))}
        if data.val:
            saved["validation"] = rec_tasks.measure(data.catalogue, data.val, ranker.rank(data.val, 10), [])["summary"]
            print("on validation: HR@10 {hr@10:.4f}, NDCG@10 {ndcg@10:.4f}".format(**saved["validation"]))
        files.write_json(output, saved)
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    return saved


if __name__ == "__main__":
    main(sys.argv[1:])
