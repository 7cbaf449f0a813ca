"""A results table for a paper, with a row for each method and columns for each data set (docs/comparing.md)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedgraph.files import write_file, write_json
from fedgraph.report.spread import deviation, mean, with_spread
from fedgraph.report.text_tables import as_csv, as_latex, as_markdown, markdown_text

FORMAT = 1
_VIEWS = {"pooled": "pooled", "client_mean": "mean over clients"}


@dataclass
class Cell:
    """The results of one method on one data set.

    Attributes:
        method: The row's name.
        dataset: The column's name.
        trials: Each combination of settings that was tried, with its validation score.
        chosen: The settings of the best trial.
        summaries: The summaries of the runs with the chosen settings, by seed.
        error: Why the cell failed, if it did.
    """

    method: str
    dataset: str
    trials: list[dict[str, Any]] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)
    summaries: dict[int, dict[str, Any]] = field(default_factory=dict)
    error: str | None = None

    def plain(self) -> dict[str, Any]:
        """Return the cell as it is stored in `table.json`, with its test scores averaged over the seeds."""
        metric = next((summary["metric"] for summary in self.summaries.values()), None)
        runs = [
            {
                "seed": seed,
                "out": summary["out"],
                "pooled": summary["test"].get(metric),
                "client_mean": mean([(client.get("test") or {}).get(metric) for client in summary["clients"].values()]),
            }
            for seed, summary in self.summaries.items()
        ]
        scores = {view: [] if self.error else [run[view] for run in runs] for view in _VIEWS}
        return {
            "method": self.method,
            "dataset": self.dataset,
            "metric": metric,
            **{view: {"mean": mean(values), "deviation": deviation(values)} for view, values in scores.items()},
            "chosen": self.chosen,
            "error": self.error,
            "trials": self.trials,
            "runs": runs,
        }


def _settings(chosen: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in chosen.items())


def _grid(cells: list[dict[str, Any]]) -> list[list[str]]:
    """The table as it is printed: a row for each method, and a column for each data set and view."""
    header = ["method"]
    for dataset in dict.fromkeys(cell["dataset"] for cell in cells):
        metrics = dict.fromkeys(cell["metric"] for cell in cells if cell["dataset"] == dataset and cell["metric"])
        title = f"{dataset} {'/'.join(metrics)}".strip()
        header += [f"{title}, {view}" for view in _VIEWS.values()]
    rows: dict[str, list[str]] = {}
    for cell in cells:
        rows.setdefault(cell["method"], []).extend(
            "failed" if cell["error"] else with_spread(cell[view]["mean"], cell[view]["deviation"]) for view in _VIEWS
        )
    return [header, *([method, *scores] for method, scores in rows.items())]


def _long(cells: list[dict[str, Any]]) -> list[list[Any]]:
    """The table in long form, with a row for each cell."""
    header = ["method", "dataset", "metric", "pooled", "pooled_deviation", "client_mean", "client_mean_deviation"]
    rows: list[list[Any]] = [[*header, "seeds", "trials", "chosen", "error"]]
    for cell in cells:
        scores = [cell[view][kind] for view in _VIEWS for kind in ("mean", "deviation")]
        details = [len(cell["runs"]), len(cell["trials"]), _settings(cell["chosen"]), cell["error"]]
        rows.append([cell["method"], cell["dataset"], cell["metric"], *scores, *details])
    return rows


def write_table(folder: Path, cells: list[Cell], seeds: list[int]) -> str:
    """Write the table as JSON, CSV, LaTeX and Markdown, and return the Markdown.

    Args:
        folder: Where `table.*` go.
        cells: The results, method by method, with the data sets in the same order for each.
        seeds: The seeds that every cell ran with.
    """
    plain = [cell.plain() for cell in cells]
    caption = f"Test scores: mean and deviation over the seeds {', '.join(map(str, seeds))}.\n"
    parts = [caption, as_markdown(_grid(plain))]
    if tuned := [cell for cell in cells if len(cell.trials) > 1 and not cell.error]:
        rows = [[cell.method, cell.dataset, str(len(cell.trials)), _settings(cell.chosen)] for cell in tuned]
        parts.append(as_markdown([["method", "data set", "trials", "chosen on validation data"], *rows]))
    if failed := [f"{cell.method} on {cell.dataset} failed: {cell.error}" for cell in cells if cell.error]:
        parts.append("".join(f"- {markdown_text(line)}\n" for line in failed))
    write_json(folder / "table.json", {"format": FORMAT, "seeds": seeds, "cells": plain})
    write_file(folder / "table.csv", as_csv(_long(plain)))
    write_file(folder / "table.tex", as_latex(_grid(plain)))
    write_file(folder / "table.md", "\n".join(parts))
    return "\n".join(parts)
