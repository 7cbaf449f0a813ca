"""`exchange=none`: cut edges are dropped, and clients never call each other."""

from typing import ClassVar

from fedgraph.graph.partition import Partition
from fedgraph.training.interfaces import ExchangeMode
from fedgraph.training.modes.base import register_exchange


@register_exchange("none")
class NoExchange(ExchangeMode):
    """The exchange in which nothing crosses: each client trains on the edges among its own nodes."""

    samples_batches: ClassVar[bool] = True

    def visible(self, partition: Partition) -> Partition:
        return partition.without_cut_edges()
