"""`exchange=own`: clients never call each other, and each keeps all that its own tables hold."""

from dataclasses import replace
from typing import Any, ClassVar

from fedgraph.data.tables.schema.model import ENCODING_KEY, schema_of
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.outside import mirrors_itself, standing_alone
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import ExchangeMode
from fedgraph.training.modes.base import register_exchange


def undirected_types(partition: Partition) -> list[EdgeType]:
    """The edge types of `partition` that hold each edge both ways. Tables say which, and other data shows it."""
    if ENCODING_KEY in partition.schema.encoding:
        return list(filter(schema_of(partition.schema.encoding).symmetric, partition.edges))
    return [name for name in partition.edges if mirrors_itself(partition, name)]


@register_exchange("own")
class OwnEdges(ExchangeMode):
    """The exchange in which nothing crosses, and cut edges stay, with their far ends as nodes without features."""

    samples_batches: ClassVar[bool] = True

    def keeps_outside_edges(self, encoding: dict[str, Any]) -> bool:
        return True

    def context(self, lent: ClientContext) -> ClientContext:
        if all(len(nodes.book) == nodes.own for nodes in lent.partition.nodes.values()):
            return lent  # no edge is cut, or imported tables got their outside nodes on joining
        partition = standing_alone(lent.partition, undirected_types(lent.partition))
        return replace(lent, partition=partition, owner=RpcServer(partition, lent.owner.gate))
