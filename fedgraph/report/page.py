"""`report.html`: one file with no script and no request (docs/report.md)."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2
import numpy as np

from fedgraph.exchange.privacy.ledger_file import RunLedger
from fedgraph.report import charts, ledger, sections
from fedgraph.report.sections import Json


def _number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, int) or abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:,.{4 if abs(value) < 10 else 2}f}"


def _percent(part: float, whole: float) -> str:
    if not whole:
        return _number(None)
    return f"{part / whole:.{2 if 0 < part < whole / 100 else 1}%}"


def _naturally(name: str) -> list[str | int]:
    """client-2 comes before client-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "percent": _percent}
    environment.globals["geometry"] = charts
    return environment.get_template(name)


def render(title: str, summary: Json, lines: list[Json], accounts: Sequence[RunLedger] = ()) -> str:
    """`accounts` are the ledgers of simulated clients."""
    names = sorted(summary["clients"], key=_naturally)
    summary = summary | {"clients": {name: summary["clients"][name] for name in names}}
    edges = sections.edge_matrix(summary)
    return template("report.html").render(
        title=title,
        run=summary,
        names=names,
        learning=sections.learning_curves(summary, lines),
        costs=sections.cost_curves(lines),
        client_metrics=sections.client_metrics(summary),
        mix=sections.label_mix(summary),
        edges=edges.tolist(),
        cut=edges - np.diag(edges.diagonal()),
        ledgers=[(one, ledger.by_kind(one), ledger.by_recipient(one) if len(names) <= 12 else []) for one in accounts],
        meanings=ledger.MEANINGS,
        withheld={what: sections.withholding(summary, what) for what in ("labels", "metrics")},
        faults=sections.fault_rows(summary),
    )
