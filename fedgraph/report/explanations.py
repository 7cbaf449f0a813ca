"""Writing explanations: a table of all reasons, and beside it a self-contained page of the strongest."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedgraph.attribution.results import ExplainQuery, Explanation, Reason
from fedgraph.files import write_file
from fedgraph.report.neighbourhood import draw
from fedgraph.report.page import template
from fedgraph.report.table_files import write_table

log = logging.getLogger(__name__)

_SHOWN_FOR = 10
_SHOWN_AGAINST = 3


def in_order(explanations: Sequence[Explanation], query: ExplainQuery) -> list[Explanation]:
    """Return the `explanations` of any clients in the order of the ids in `query`, or else the highest alerts."""
    if query.ids is None:
        return sorted(explanations, key=lambda one: -one.priority)[: query.alerts]
    places = {name: place for place, name in enumerate(query.ids)}
    return sorted(explanations, key=lambda one: places[one.id])


def _strongest(reasons: list[Reason]) -> list[Reason]:
    """The reasons that the page lists: the strongest on either side, and every peer."""
    speaking_for = [reason for reason in reasons if reason.contribution > 0][:_SHOWN_FOR]
    against = [reason for reason in reasons if reason.contribution < 0][-_SHOWN_AGAINST:]
    chosen = set(map(id, speaking_for + against))
    return [reason for reason in reasons if id(reason) in chosen or reason.kind == "owner"]


def write_explanations(path: Path, explanations: Sequence[Explanation]) -> Path:
    """Write explanations as a table and as a page, and return the page's path.

    The table has an `owner` column only if ids repeat.

    Args:
        path: The table's file, CSV or Parquet. The page has the same name with the suffix .html.
        explanations: The explanations, in order.
    """
    import polars as pl

    rows = [
        (one.id, reason.kind, reason.name, float(f"{reason.contribution:.6g}"), one.owner)
        for one in explanations
        for reason in one.reasons
    ]
    types = {"id": pl.String, "kind": pl.String, "name": pl.String, "contribution": pl.Float64, "owner": pl.String}
    table = pl.DataFrame(rows, types, orient="row")
    ids_repeat = len({(one.id, one.owner) for one in explanations}) > len({one.id for one in explanations})
    write_table(path, table if ids_repeat else table.drop("owner"))
    sections = [(one, _strongest(one.reasons), draw(one)) for one in explanations]
    page = path.with_suffix(".html")
    write_file(page, template("explanations.html").render(sections=sections, table=path.name))
    return page
