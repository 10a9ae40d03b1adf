"""Write one self-contained HTML page that compares runs, with its curves as PNG and its table as CSV beside it.

    python -m tools.report runs/first runs/second --output runs/report.html

Runs that differ only in their seed are a group. It needs matplotlib, the extra called `report`.
"""

import base64
import io
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tyro

from common import tables
from tools import compare_runs
from tools.compare_runs import Record, Run

CURVES = ("charts/reward", "val/score", "losses/kl", "charts/entropy", "charts/turns", "charts/no_signal")


def draw_curve(axes: Any, runs: list[Run], name: str, with_warm_start: bool) -> None:
    """A line for each group's mean over its seeds, in a band from the lowest to the highest."""
    values: dict[int, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row in run.metrics:
            if name in row and (row["step"] >= 0 or with_warm_start):
                values[run.group][row["step"]].append(row[name])
    labels = {run.group: run.label[:60].replace("$", r"\$") for run in runs}  # or it would be read as maths
    for group, by_step in values.items():
        steps, colour = sorted(by_step), f"C{group - 1}"
        low, middle, high = ([summarise(by_step[step]) for step in steps] for summarise in (min, np.mean, max))
        axes.plot(steps, middle, color=colour, marker="o" if len(steps) < 20 else None, label=labels[group])
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set(title=name, xlabel="RL step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    if 1 < len(labels) <= 10 and values:
        axes.legend(fontsize="small")


def draw_curves(scripts: dict[str, list[Run]], metrics: tuple[str, ...]) -> bytes:
    """A PNG with a row for each script, of the given metrics or else the first four curves that it logs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(13, 3 * len(metrics)), 3.2 * len(scripts)), layout="constrained")
    rows = figure.subfigures(len(scripts), squeeze=False)[:, 0]
    for row, (script, runs) in zip(rows, scripts.items(), strict=True):
        names = [name for name in CURVES if any(each.get(name) for run in runs for each in run.metrics)][:4]
        names = list(metrics) or names
        row.suptitle(script if names else f"{script}: no training steps")
        for number, name in enumerate(names, 1):
            draw_curve(row.add_subplot(1, len(names), number), runs, name, with_warm_start=bool(metrics))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def columns(rows: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def as_words(value: Any) -> str:
    """An input, output or reference of any script, as text to read."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and "content" in value:
        return f"[{value['role']}] {value['content']}"
    if isinstance(value, dict) and "answer" in value:  # one sample of a SQL script
        return as_words(value.get("messages") or value["answer"] or "(no answer)")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return ("\n" if "content" in value[0] else "\n\n").join(map(as_words, value))
    return json.dumps(value, ensure_ascii=False)


def write_report(runs: list[Run], output: Path, max_examples: int, metrics: tuple[str, ...]) -> None:
    logged = {name for run in runs for row in run.metrics for name in row}
    if unknown := [name for name in metrics if name not in logged]:
        raise ValueError(f"--metrics: no run logs {unknown[0]}; choose from {', '.join(sorted(logged))}")
    scripts = defaultdict(list)
    for run in runs:
        scripts[run.script].append(run)
    png = draw_curves(scripts, metrics)
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    helpers = {"compare": compare_runs, "columns": columns, "as_words": as_words, "max_examples": max_examples}
    page = template.render(runs=runs, scripts=scripts, png=base64.b64encode(png).decode(), **helpers)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="backslashreplace")
    output.with_suffix(".png").write_bytes(png)
    tables.write_csv(output.with_suffix(".csv"), [compare_runs.score_row(run) for run in runs])


def main(
    runs: list[Path], /, output: Path = Path("runs/report.html"), max_examples: int = 200, metrics: tuple[str, ...] = ()
) -> None:
    """
    Args:
        runs: run folders, finished or not
        output: the page; the PNG and the CSV take its name
        max_examples: to show for each run, of those that RL fixed, of those that it broke and of those left wrong
        metrics: any logged ones to plot, with the warm start's steps; by default reward, validation score and two more
    """
    try:
        if not runs or output.suffix.lower() not in (".html", ".htm") or max_examples < 0:
            raise ValueError(
                "name at least one run folder; --output must end in .html, and --max-examples be 0 or more"
            )
        write_report(compare_runs.read_runs(runs), output, max_examples, metrics)
    except ModuleNotFoundError as error:
        sys.exit(f"error: the report needs {error.name}: pip install matplotlib")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {output}, {output.with_suffix('.png')} and {output.with_suffix('.csv')}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
