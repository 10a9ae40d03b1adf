"""Draw the grid of benchmark/ppo_detox_grid.sh as grouped bars, and save its figures.

python -m benchmark.detox_bars runs/paradetox-grid/bart-base runs/paradetox-grid/t5-small
"""

import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

from tools.compare_runs import read_run

BARS = {"score": "J", "sta": "STA", "fl": "FL"}
SAVED = (*BARS, "sim", "bleu", "audit")
Scores = dict[str, dict[str, float]]  # by policy, then by measure


def read_grid(folder: Path) -> Scores:
    """The validation scores of the shared warm start, and of each run's last step."""
    rows = {}
    for record in json.loads((folder / "grid.json").read_text(encoding="utf-8")):
        run = read_run(folder / Path(record["run_dir"]).name)
        validated = [row for row in run.metrics if "val/score" in row]
        rows["warm start"] = validated[0]
        rows["J + BLEU" if run.args["bleu_weight"] else "J"] = validated[-1]
    return {policy: {name: row[f"val/{name}"] for name in SAVED} for policy, row in rows.items()}


def draw(grids: dict[str, Scores]) -> Figure:
    figure = Figure(figsize=(5 * len(grids), 3.4), layout="constrained")
    for axes, (model, scores) in zip(figure.subplots(1, len(grids), squeeze=False)[0], grids.items(), strict=True):
        width = 0.84 / len(scores)
        for number, (policy, row) in enumerate(scores.items()):
            places = np.arange(len(BARS)) + (number - (len(scores) - 1) / 2) * width
            bars = axes.bar(places, [row[name] for name in BARS], width, label=policy)
            axes.bar_label(bars, fmt="%.3f", fontsize=8)
        axes.set(title=model, ylim=(0, 1.05), xticks=range(len(BARS)), xticklabels=BARS.values())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def main(
    folders: list[Path],
    /,
    picture: Path = Path("docs/ppo_detox_grid.png"),
    figures: Path = Path("benchmark/results/ppo_detox_grid.json"),
) -> None:
    grids = {folder.name: read_grid(folder) for folder in folders}
    draw(grids).savefig(picture, dpi=100)
    figures.write_text(json.dumps(grids, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
