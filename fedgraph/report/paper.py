"""A paper's table: methods down, data sets across (docs/comparing.md)."""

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
    """`trials` hold each tried setting with its validation score, and `summaries` the chosen one's runs by seed."""

    method: str
    dataset: str
    trials: list[dict[str, Any]] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)
    summaries: dict[int, dict[str, Any]] = field(default_factory=dict)
    error: str | None = None

    def plain(self) -> dict[str, Any]:
        metric = next((summary["metric"] for summary in self.summaries.values()), None)
        runs = [
            {
                "seed": seed,
                "out": summary["out"],
                "pooled": summary["test"].get(metric),
                "client_mean": mean([(one.get("test") or {}).get(metric) for one in summary["clients"].values()]),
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
    metrics: dict[str, dict[str, None]] = {}
    for cell in cells:
        metrics.setdefault(cell["dataset"], {}).update(dict.fromkeys(filter(None, [cell["metric"]])))
    rows: dict[str, list[str]] = {}
    for cell in cells:
        rows.setdefault(cell["method"], []).extend(
            "failed" if cell["error"] else with_spread(cell[view]["mean"], cell[view]["deviation"]) for view in _VIEWS
        )
    header = [
        f"{name} {'/'.join(of)}".strip() + f", {view}" for name, of in metrics.items() for view in _VIEWS.values()
    ]
    return [["method", *header], *([method, *scores] for method, scores in rows.items())]


def _long(cells: list[dict[str, Any]]) -> list[list[Any]]:
    figures = [(view, kind) for view in _VIEWS for kind in ("mean", "deviation")]
    header = ["method", "dataset", "metric", "pooled", "pooled_deviation", "client_mean", "client_mean_deviation"]
    return [[*header, "seeds", "trials", "chosen", "error"]] + [
        [
            *(cell[key] for key in header[:3]),
            *(cell[view][kind] for view, kind in figures),
            *(len(cell["runs"]), len(cell["trials"]), _settings(cell["chosen"]), cell["error"]),
        ]
        for cell in cells
    ]


def write_table(folder: Path, cells: list[Cell], seeds: list[int]) -> str:
    """`cells` go method by method. Returns the Markdown."""
    plain = [cell.plain() for cell in cells]
    parts = [
        f"Test scores: mean and deviation over the seeds {', '.join(map(str, seeds))}.\n",
        as_markdown(_grid(plain)),
    ]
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
