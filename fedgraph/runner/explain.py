"""`fedgraph explain`: score data as `fedgraph predict` does, and write the reasons for some of the scores."""

import logging
from dataclasses import replace
from typing import Any

from fedgraph.attribution.results import ExplainQuery
from fedgraph.config.compose import Job, expand
from fedgraph.errors import InputError
from fedgraph.report.explanations import in_order, write_explanations
from fedgraph.runner.predict import score_here
from fedgraph.settings import Count, Settings, pick

log = logging.getLogger(__name__)

_LISTED = 5


class _Explaining(Settings):
    """Which predictions to explain.

    Attributes:
        ids: The ids of nodes or edges, or one id. None takes the highest alerts.
        alerts: How many of those to take.
    """

    ids: Any
    alerts: Count

    def query(self) -> ExplainQuery:
        return ExplainQuery(alerts=self.alerts) if self.ids is None else ExplainQuery.of_ids(self.ids, "ids")


def run_explanation(job: Job, data: Any = None) -> None:
    """Explain predictions of the model in `run`, and write the reasons to `out` and to a page beside it.

    Args:
        job: The settings of `fedgraph explain`.
        data: The PyG graph of a Python call. None reads what the settings name.
    """
    query = pick(_Explaining, job.config).query()
    if query.ids is not None:
        job.refuse(("alerts",), "ids= names what to explain, so leave out {}.")
    predicting = next(expand("predict", [])).config
    out, results = score_here(replace(job, config=predicting | job.config), data, query)
    explanations = in_order([one for _, found in sorted(results.explanations.items()) for one in found], query)
    if missing := query.missing(explanations):
        names = ", ".join(map(repr, missing[:_LISTED])) + (" and more" if len(missing) > _LISTED else "")
        raise InputError(
            f"Nothing with the id {names} was scored. Give ids as fedgraph predict writes them, a link as "
            """'SOURCE -> TARGET', and quote any that could be read as a number: ids='["1.50"]'."""
        )
    if not explanations:
        log.warning("The model flags nothing in this data. To explain other rows, name them in ids=.")
    page = write_explanations(out, explanations)
    log.info("Wrote the reasons for %d predictions to %s and %s.", len(explanations), out, page)
