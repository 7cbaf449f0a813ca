"""`exchange=features`: a client asks its peers for neighbours and feature rows, and computes every layer itself."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from fedgraph.exchange.privacy import preview
from fedgraph.exchange.privacy.gate import Policy
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks
from fedgraph.exchange.services.features import PULL
from fedgraph.exchange.services.join import MEET
from fedgraph.exchange.services.matching import MATCHING
from fedgraph.exchange.services.neighbors import SAMPLE
from fedgraph.exchange.services.nodes import DIRECTORY, HORIZON
from fedgraph.exchange.services.tensors import PUSH
from fedgraph.exchange.tensor_store import BARRIER, LIST, LOCATE
from fedgraph.models.conv.sign import Sign
from fedgraph.training.interfaces import TrainConfig
from fedgraph.training.modes.base import CallingExchange, register_exchange


@register_exchange("features")
class FeatureExchange(CallingExchange):
    """The exchange in which peers serve neighbour lists and feature rows, so that batches are the pooled graph's."""

    services: ClassVar[tuple[str, ...]] = (
        MEET,
        MATCHING,
        SAMPLE,
        PULL,
        DIRECTORY,
        HORIZON,
        PUSH,
        LOCATE,
        LIST,
        BARRIER,
    )
    samples_batches: ClassVar[bool] = True
    sends_rows: ClassVar[bool] = True
    exact: ClassVar[bool] = True

    def objections(self, policy: Policy) -> Iterator[str]:
        if not policy.confirm_ids:
            yield (
                "under exchange=features each row that it serves would confirm an id (policy.confirm_ids). "
                "Choose another exchange"
            )

    def preview(self, run: TrainConfig, survey: CutSurvey, peer: str) -> tuple[list[Disclosure], Marks]:
        partition = survey.partition
        # Negatives and walks can land anywhere.
        if survey.blind or run.task.traits.holds_out_edges or run.trainer.reaches_any_node:
            marks = preview.mark_ends(partition, [], everything=True)
        else:
            others = preview.mark_ends(
                partition, [cut for name, cuts in survey.cuts.items() if name != peer for cut in cuts]
            )
            hops = run.hops(partition.schema) + run.task.traits.on_edges
            marks = preview.mark_reach(partition, preview.mark_ends(partition, survey.cuts[peer]), others, hops)
        size = sum(preview.row_bytes(partition, name, np.flatnonzero(marked)) for name, marked in marks.items())
        nodes = preview.count_marks(marks)
        if isinstance(run.model, Sign):
            return [
                Disclosure(peer, "feature rows, as they are", "to train, and again to predict", nodes, size),
                Disclosure(peer, "neighbour lists, and statistics of each node's edges", "likewise"),
            ], marks
        return [
            Disclosure(peer, "feature rows, as they are", "once if cached", nodes, size),
            Disclosure(peer, "neighbour lists, with any edge features and times", "each round"),
        ], marks
