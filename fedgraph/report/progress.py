"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

import logging
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from fedgraph.report.console import console
from fedgraph.training.objectives.ranking import LOG_ODDS

log = logging.getLogger(__name__)

_PACKING = (
    "Packs filled {node_efficiency:.1%} of their node slots and {edge_efficiency:.1%} of their edge slots, "
    "with {graphs_a_batch:.1f} graphs a batch.\n"
)
_UNSAID = ("loss", LOG_ODDS)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


def _state(line: dict[str, Any], metric: str) -> str:
    parts = []
    if (loss := line["train"]["loss"]) is not None:
        parts.append(f"loss {loss:.4f}")
    if (score := line.get("val", {}).get(metric)) is not None:
        parts.append(f"val {metric} {score:.4f}{' (estimate)' if line.get('estimate') else ''}")
    return "  ".join(parts)


class Display:
    def __init__(self, done: int, rounds: int, metric: str) -> None:
        self._rounds, self._metric = rounds, metric
        self._bar: Progress | None = None
        if console.is_terminal and log.isEnabledFor(logging.INFO):
            times = (TimeElapsedColumn(), TimeRemainingColumn())
            state = TextColumn("{task.description}", markup=False)
            self._bar = Progress("round", MofNCompleteColumn(), BarColumn(), *times, state, console=console)
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()

    def show(self, line: dict[str, Any]) -> None:
        if self._bar is None:
            log.info("round %d/%d  %s", line["round"], self._rounds, _state(line, self._metric))
        else:
            self._bar.update(self._task, completed=line["round"], description=_state(line, self._metric))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _protection(summary: dict[str, Any]) -> str:
    text = ""
    if "epsilon" in (privacy := summary.get("privacy", {})):
        text += (
            f"Updates are private with epsilon {privacy['epsilon']:.2f} at delta {privacy['delta']:g}. "
            "That does not cover the exchange, the scores or the label counts.\n"
        )
    if "epsilon" in (sums := summary.get("aggregates", {})):
        text += f"The sums of features are private with epsilon {sums['epsilon']:.2f} at delta {sums['delta']:g}.\n"
    if withheld := sums.get("withheld_edges"):
        text += f"{withheld:,} cut edges carried nothing, because their group was too small or had one-way edges.\n"
    return text


def outcome(summary: dict[str, Any]) -> str:
    scores = ", ".join(
        f"{name} {score:.4f}"
        for name, score in summary["test"].items()
        if isinstance(score, float) and name not in _UNSAID
    )
    marked = " (estimated with eval.fanout)" if summary["estimate"] else ""
    if without := summary.get("evaluated_without"):
        marked += f" (without {', '.join(without)})"
    sent, packing = summary["bytes"], summary.get("packing")
    return (
        (f"Test at the best round ({summary['best_round']}){marked}: {scores}.\n" if scores else "No test data.\n")
        + _protection(summary)
        + (_PACKING.format(**packing) if packing else "")
        + f"{summary['rounds']} round{'s' * (summary['rounds'] != 1)} in {summary['seconds']:.1f} s. "
        + f"Sent {megabytes(sent['model'])} of models and {megabytes(sent['exchange'])} between clients."
    )
