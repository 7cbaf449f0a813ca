"""The asker's end: neighbours and rows of any nodes, whoever owns them."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedgraph.exchange.calls import Caller, NodeRefs, Places
from fedgraph.exchange.census import Census
from fedgraph.exchange.drawing import PLAIN, Context, Draw, Neighbours
from fedgraph.exchange.neighbours import ask_neighbours
from fedgraph.exchange.node_times import NodeTimes
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.rows import RowFetcher, Rows
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import TIME, EdgeType


class Asker:
    """Both calls also return the places of the nodes whose owner was skipped.

    `peers` is None when the partition has no cut edges. Many threads may ask for neighbours at once, and
    one at a time for rows.
    """

    def __init__(self, partition: Partition, peers: Peers | None, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition, self.caller = partition, Caller(partition, peers)
        self.fetcher = RowFetcher(self.caller, columns, cache_bytes)
        self.census = Census(self.caller)
        self._node_times = NodeTimes(self.caller, lambda nodes: self.for_columns([TIME]).rows(nodes))

    def for_columns(self, columns: Sequence[str]) -> "Asker":
        """An asker for other columns, without a cache."""
        return Asker(self.partition, self.caller.peers, columns, 0)

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw], context: Context = PLAIN
    ) -> tuple[dict[EdgeType, Neighbours], Places]:
        late = {name: draw for name, draw in draws.items() if self._node_times.decide(name, draw, context)}
        rest = {name: draw for name, draw in draws.items() if name not in late}
        found, lost = ask_neighbours(self.caller, nodes, rest, context)
        if late:
            more, also_lost = self._node_times.neighbours(nodes, late, context)
            found |= more
            lost |= {name: np.union1d(at, lost.get(name, at)) for name, at in also_lost.items()}
        return {name: found[name] for name in draws}, lost

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        return self.fetcher.rows(nodes)
