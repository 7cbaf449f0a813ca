"""The whole graph as one client's sampler sees it: the neighbours and rows of any nodes, whoever owns them."""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedgraph.exchange.rpc.client import NodeRefs, Places, RpcClient
from fedgraph.exchange.services.features import RowFetcher, Rows
from fedgraph.exchange.services.neighbors import Draws, in_order, sample_neighbors
from fedgraph.exchange.services.nodes import NodeDirectory
from fedgraph.graph import neighbors
from fedgraph.graph.neighbors import PLAIN, DrawContext, DrawOptions, EdgeOrder, Neighbors
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import TIME, EdgeType
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import offsets


class DistGraph:
    """A graph of which this client holds one partition, and asks its peers for the rest, like DGL's `DistGraph`.

    Many threads may ask for neighbours at once, and one at a time for rows.

    Args:
        partition: This client's partition.
        peers: The way to the other owners. None if the partition has no cut edges.
        columns: The names of the node columns that `rows` returns.
        cache_bytes: The size of the cache of peers' rows.
        fetcher: Makes the `RowFetcher` from those four.

    Attributes:
        directory: Finds and draws nodes among those of all owners.
        is_alone: Whether only own nodes have edges to sample, so that there is nobody to ask.
    """

    def __init__(
        self,
        partition: Partition,
        peers: RpcClient | None,
        columns: Sequence[str],
        cache_bytes: int,
        fetcher: Callable[..., RowFetcher] = RowFetcher,
    ) -> None:
        self.partition = partition
        self.peers = peers
        self.directory = NodeDirectory(partition, peers)
        has_halo = any(len(nodes.book) > nodes.own for nodes in partition.nodes.values())
        self.is_alone = not has_halo or (peers is None and partition.halo_hops == 1)
        self._fetcher = fetcher(partition, peers, columns, cache_bytes)
        self._has_node_times = any(TIME in columns for columns in partition.schema.nodes.values())
        self._by_node_time = _NodeTimeSampler(partition, peers)

    def for_columns(self, columns: Sequence[str]) -> "DistGraph":
        """Return the same graph with other `columns`, and without a cache."""
        return DistGraph(self.partition, self.peers, columns, 0)

    def neighbors(
        self, nodes: Mapping[str, NodeRefs], draws: Draws, context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        """Sample the incoming edges of some nodes, with one request to each owner that is needed.

        Args:
            nodes: The target nodes, by type.
            draws: How to sample each edge type.
            context: The nodes' streams and times, if any.

        Returns:
            The neighbours by edge type, in the order of `nodes`, and the places of the nodes whose owner was skipped.
        """
        if not self._has_node_times:
            return sample_neighbors(self.partition, self.peers, nodes, draws, context)
        timed = {
            name: draw
            for name, draw in draws.items()
            if (draw.last or context.times is not None) and TIME in self.partition.schema.nodes[name.source]
        }
        rest = {name: draw for name, draw in draws.items() if name not in timed}
        found, lost = sample_neighbors(self.partition, self.peers, nodes, rest, context)
        if timed:
            more, also_lost = self._by_node_time.neighbors(nodes, timed, context)
            found |= more
            lost |= {name: np.union1d(at, lost.get(name, at)) for name, at in also_lost.items()}
        return {name: found[name] for name in draws}, lost

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        """Return a row for each of the distinct `nodes`, and the places of those that are zero as their owner was
        skipped.
        """
        return self._fetcher.rows(nodes)


class _NodeTimeSampler:
    """Samples edges whose sources have times. Safe for many threads.

    A node's time is with its owner, and an owner's answer never waits for a third party. So the caller draws: it
    fetches the whole neighbour lists of other owners' nodes, then the times of those neighbours. The halo's times are
    fetched once.
    """

    def __init__(self, partition: Partition, peers: RpcClient | None) -> None:
        self._partition = partition
        self._peers = peers
        self._of_book: dict[str, np.ndarray] = {}
        self._orders: dict[tuple[EdgeType, str | None], EdgeOrder] = {}
        self._lock = threading.RLock()

    def neighbors(
        self, nodes: Mapping[str, NodeRefs], draws: Draws, context: DrawContext
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        partition = self._partition
        targets = dict.fromkeys(edge_type.target for edge_type in draws)
        rows = {name: partition.nodes[name].book.find(nodes[name].keys) for name in targets}
        is_own = {name: (rows[name] >= 0) & (rows[name] < partition.nodes[name].own) for name in targets}
        own = {name: np.flatnonzero(is_own[name]) for name in targets}
        others = {name: np.flatnonzero(~is_own[name]) for name in targets}
        list_rows = {}  # for each of the others, which of the fetched lists is its own
        distinct = {}
        for name, places in others.items():
            list_rows[name], firsts = KeyTable().add(nodes[name].keys[places])
            distinct[name] = NodeRefs(*(array[places[firsts]] for array in nodes[name]))
        wholes = {name: self._whole(name, draw) for name, draw in draws.items()}
        lists, lost = sample_neighbors(partition, self._peers, distinct, wholes, PLAIN)
        source_times, short = self._times_of(lists)

        found = {}
        for edge_type, draw in draws.items():
            name = edge_type.target
            whole = lists[edge_type]
            times = source_times[edge_type]
            if TIME in whole.columns:
                times = np.maximum(times, whole.columns[TIME])
            weights = None if draw.weight is None else whole.columns[draw.weight]
            order = EdgeOrder.of(offsets(whole.counts), times, weights)
            there = context.at({name: others[name]})
            choice = order.choice(list_rows[name], there.times[name] if there.times else None, draw)
            chosen = order.draw(choice, neighbors.draw_keys(nodes[name].keys[others[name]], name, there), draw)
            whole = whole._replace(columns={column: whole.columns[column] for column in draw.columns})
            theirs = whole.taking(choice.counts, chosen, choice.degrees)
            if context.among is not None:
                theirs = theirs.keeping(KeyTable(context.among[edge_type.source]).find(theirs.keys) >= 0)
            order, partial = self._own_order(edge_type, draw.weight)
            here = context.at({name: own[name]})
            ours = neighbors.sample_local_neighbors(partition, edge_type, rows[name][own[name]], draw, here, order)
            merged = in_order(len(nodes[name].keys), [(own[name], ours), (others[name], theirs)])
            found[edge_type] = merged._replace(short=short or partial)
        return found, {name: others[name][np.isin(list_rows[name], at)] for name, at in lost.items()}

    def _whole(self, edge_type: EdgeType, draw: DrawOptions) -> DrawOptions:
        """The draw that fetches every edge, with the columns that `draw` needs."""
        has = self._partition.schema.edge_columns[edge_type]
        columns = dict.fromkeys(name for name in (*draw.columns, TIME, draw.weight) if name and name in has)
        return DrawOptions(-1, False, 0, columns=tuple(columns), ids=draw.ids)

    def _pulled(self, nodes: Mapping[str, NodeRefs]) -> tuple[dict[str, np.ndarray], bool]:
        """The times of distinct nodes, with NaN where the owner was skipped, and whether one was."""
        rows, lost = RowFetcher(self._partition, self._peers, [TIME], 0).rows(nodes)
        times = {name: neighbors.dense(rows[name][TIME]).astype(np.float64) for name in nodes}
        for name, places in lost.items():
            times[name][places] = np.nan
        return times, any(map(len, lost.values()))

    def _book_times(self, node_type: str) -> tuple[np.ndarray, bool]:
        """The time of each local id, and whether an owner was skipped."""
        with self._lock:
            if node_type in self._of_book:
                return self._of_book[node_type], False
            part = self._partition.nodes[node_type]
            times = np.full(len(part.book), np.nan)
            times[: part.own] = neighbors.dense(part.columns[TIME])
            short = False
            if self._peers is not None:
                halo = NodeRefs(part.book.keys[part.own :], part.book.owners[part.own :])
                pulled, short = self._pulled({node_type: halo})
                times[part.own :] = pulled[node_type]
            if not short:
                self._of_book[node_type] = times
            return times, short

    def _own_order(self, edge_type: EdgeType, weight: str | None) -> tuple[EdgeOrder, bool]:
        """The own nodes' edges in order of time, and whether an owner was skipped."""
        with self._lock:
            if (order := self._orders.get((edge_type, weight))) is not None:
                return order, False
            times, short = self._book_times(edge_type.source)
            timed = TIME in self._partition.schema.edge_columns[edge_type]
            order = neighbors.own_order(self._partition, edge_type, timed, weight, times)
            if not short:
                self._orders[edge_type, weight] = order
            return order, short

    def _times_of(self, lists: Mapping[EdgeType, Neighbors]) -> tuple[dict[EdgeType, np.ndarray], bool]:
        """The time of every source, with one request to each owner for those beyond the halo."""
        tables: dict[str, KeyTable] = {}
        owners: dict[str, list[np.ndarray]] = {}
        rows = {}
        for edge_type, whole in lists.items():
            name = edge_type.source
            book = self._partition.nodes[name].book
            rows[edge_type] = book.find(whole.keys)
            unknown = np.flatnonzero(rows[edge_type] < 0)
            numbers, firsts = tables.setdefault(name, KeyTable()).add(whole.keys[unknown])
            owners.setdefault(name, []).append(whole.owners[unknown[firsts]])
            rows[edge_type][unknown] = len(book) + numbers
        outside = {name: NodeRefs(tables[name].keys, np.concatenate(owners[name])) for name in tables}
        pulled, short = self._pulled(outside)
        times = {}
        for edge_type, at in rows.items():
            known, partial = self._book_times(edge_type.source)
            inside = at < len(known)
            times[edge_type] = np.empty(len(at))
            times[edge_type][inside] = known[at[inside]]
            times[edge_type][~inside] = pulled[edge_type.source][at[~inside] - len(known)]
            short |= partial
        return times, short
