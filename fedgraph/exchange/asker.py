"""The asker's end: neighbours and rows of any nodes, whoever owns them."""

from collections.abc import Mapping, Sequence

from fedgraph.exchange.calls import Caller, NodeRefs, Places
from fedgraph.exchange.neighbours import Draw, Neighbours, ask_neighbours
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.rows import RowFetcher, Rows
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType


class Asker:
    """Both calls also return the places of the nodes whose owner was skipped.

    `peers` is None when the partition has no cut edges. Many threads may ask for neighbours at once, and
    one at a time for rows.
    """

    def __init__(self, partition: Partition, peers: Peers | None, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition, self.caller = partition, Caller(partition, peers)
        self.fetcher = RowFetcher(self.caller, columns, cache_bytes)

    def for_columns(self, columns: Sequence[str]) -> "Asker":
        """An asker for other columns, without a cache."""
        return Asker(self.partition, self.caller.peers, columns, 0)

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw]
    ) -> tuple[dict[EdgeType, Neighbours], Places]:
        return ask_neighbours(self.caller, nodes, draws)

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        return self.fetcher.rows(nodes)
