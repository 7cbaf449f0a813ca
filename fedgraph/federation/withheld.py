"""What the server makes of clients that keep their label counts or scores to themselves."""

import logging
from collections.abc import Mapping

from fedgraph.errors import InputError
from fedgraph.federation.messages import Description
from fedgraph.training.tasks import Task

log = logging.getLogger(__name__)


def report_withheld(descriptions: Mapping[str, Description], task: Task) -> None:
    labels, metrics = (
        [name for name, one in descriptions.items() if what in one.withheld] for what in ("labels", "metrics")
    )
    if metrics:
        log.warning("The loss, the scores and the choice of the best round leave out %s.", ", ".join(metrics))
    if labels:
        log.warning("Label counts, class weights and the scale of regression labels leave out %s.", ", ".join(labels))
    if task.class_weight == "balanced" and labels and not any(any(one.label_sums) for one in descriptions.values()):
        raise InputError(
            "task.class_weight=balanced needs label counts, and no client shows any. Give a weight for each class."
        )
