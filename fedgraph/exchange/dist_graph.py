"""Sampling edges whose sources have times.

A node's time is with its owner, and an owner's answer never waits for a third party. So the asker draws: it
fetches the whole neighbour lists of other owners' nodes, then the times of those neighbours.

The asker's end: neighbours and rows of any nodes, whoever owns them.
"""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedgraph.exchange.rpc.client import NodeRefs, Places, RpcClient
from fedgraph.exchange.services.features import RowFetcher, Rows
from fedgraph.exchange.services.neighbors import ask_neighbours, in_order
from fedgraph.exchange.services.nodes import NodeDirectory
from fedgraph.graph.neighbors import (
    PLAIN,
    DrawContext,
    DrawOptions,
    EdgeOrder,
    Neighbors,
    dense,
    draw_keys,
    local_neighbours,
    own_order,
)
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import TIME, EdgeType
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import offsets


class NodeTimes:
    """`fetch` gives the column `time` of distinct nodes. The halo's times are fetched once. Safe for many threads."""

    def __init__(
        self,
        partition: Partition,
        peers: RpcClient | None,
        fetch: Callable[[Mapping[str, NodeRefs]], tuple[Rows, Places]],
    ) -> None:
        self._peers, self._partition, self._fetch = peers, partition, fetch
        self._of_book: dict[str, np.ndarray] = {}
        self._orders: dict[tuple[EdgeType, str | None], EdgeOrder] = {}
        self._lock = threading.RLock()

    def decide(self, edge_type: EdgeType, draw: DrawOptions, context: DrawContext) -> bool:
        return (draw.last or context.times is not None) and TIME in self._partition.schema.nodes[edge_type.source]

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        partition = self._partition
        own, own_rows, others, list_rows, distinct = {}, {}, {}, {}, {}
        for name in dict.fromkeys(edge_type.target for edge_type in draws):
            refs, part = nodes[name], partition.nodes[name]
            rows = part.book.find(refs.keys)
            is_own = (rows >= 0) & (rows < part.own)
            own[name], own_rows[name], others[name] = np.flatnonzero(is_own), rows[is_own], np.flatnonzero(~is_own)
            list_rows[name], firsts = KeyTable().add(refs.keys[others[name]])
            distinct[name] = NodeRefs(*(array[others[name][firsts]] for array in refs))
        wholes = {name: self._whole(name, draw) for name, draw in draws.items()}
        lists, lost = ask_neighbours(partition, self._peers, distinct, wholes, PLAIN)
        source_times, short = self._times_of(lists)

        found, here, there = {}, context.at(own), context.at(others)
        for edge_type, draw in draws.items():
            name, whole, times = edge_type.target, lists[edge_type], source_times[edge_type]
            order = EdgeOrder.of(
                offsets(whole.counts),
                np.maximum(times, whole.columns[TIME]) if TIME in whole.columns else times,
                None if draw.weight is None else whole.columns[draw.weight],
            )
            choice = order.choice(list_rows[name], there.times[name] if there.times else None, draw)
            chosen = order.draw(choice, draw_keys(nodes[name].keys[others[name]], name, there), draw)
            whole = whole._replace(columns={column: whole.columns[column] for column in draw.columns})
            theirs = whole.taking(choice.counts, chosen, choice.degrees)
            if context.among is not None:
                theirs = theirs.keeping(KeyTable(context.among[edge_type.source]).find(theirs.keys) >= 0)
            order, partial = self._own_order(edge_type, draw.weight)
            ours = local_neighbours(partition, edge_type, own_rows[name], draw, here, order)
            merged = in_order(len(nodes[name].keys), [(own[name], ours), (others[name], theirs)])
            found[edge_type] = merged._replace(short=short or partial)
        return found, {name: others[name][np.isin(list_rows[name], at)] for name, at in lost.items()}

    def _whole(self, edge_type: EdgeType, draw: DrawOptions) -> DrawOptions:
        has = self._partition.schema.edge_columns[edge_type]
        columns = dict.fromkeys(name for name in (*draw.columns, TIME, draw.weight) if name and name in has)
        return DrawOptions(-1, False, 0, columns=tuple(columns), ids=draw.ids)

    def _pulled(self, nodes: Mapping[str, NodeRefs]) -> tuple[dict[str, np.ndarray], bool]:
        """NaN where the owner was skipped, and whether one was."""
        rows, lost = self._fetch(nodes)
        times = {name: dense(rows[name][TIME]).astype(np.float64) for name in nodes}
        for name, places in lost.items():
            times[name][places] = np.nan
        return times, any(map(len, lost.values()))

    def _book_times(self, node_type: str) -> tuple[np.ndarray, bool]:
        with self._lock:
            if node_type in self._of_book:
                return self._of_book[node_type], False
            part = self._partition.nodes[node_type]
            times, short = np.full(len(part.book), np.nan), False
            times[: part.own] = dense(part.columns[TIME])
            if self._peers is not None:
                halo, short = self._pulled(
                    {node_type: NodeRefs(part.book.keys[part.own :], part.book.owners[part.own :])}
                )
                times[part.own :] = halo[node_type]
            if not short:
                self._of_book[node_type] = times
            return times, short

    def _own_order(self, edge_type: EdgeType, weight: str | None) -> tuple[EdgeOrder, bool]:
        with self._lock:
            if (order := self._orders.get((edge_type, weight))) is not None:
                return order, False
            times, short = self._book_times(edge_type.source)
            timed = TIME in self._partition.schema.edge_columns[edge_type]
            order = own_order(self._partition, edge_type, timed, weight, times)
            if not short:
                self._orders[edge_type, weight] = order
            return order, short

    def _times_of(self, lists: Mapping[EdgeType, Neighbors]) -> tuple[dict[EdgeType, np.ndarray], bool]:
        """The time of every source, with one call to each owner for those outside the book."""
        tables: dict[str, KeyTable] = {}
        owners: dict[str, list[np.ndarray]] = {}
        rows = {}
        for edge_type, whole in lists.items():
            name = edge_type.source
            book = self._partition.nodes[name].book
            rows[edge_type] = book.find(whole.keys)
            strange = np.flatnonzero(rows[edge_type] < 0)
            numbers, firsts = tables.setdefault(name, KeyTable()).add(whole.keys[strange])
            owners.setdefault(name, []).append(whole.owners[strange[firsts]])
            rows[edge_type][strange] = len(book) + numbers
        pulled, short = self._pulled(
            {name: NodeRefs(tables[name].keys, np.concatenate(owners[name])) for name in tables}
        )
        times = {}
        for edge_type, at in rows.items():
            known, partial = self._book_times(edge_type.source)
            times[edge_type], inside = np.empty(len(at)), at < len(known)
            times[edge_type][inside] = known[at[inside]]
            times[edge_type][~inside] = pulled[edge_type.source][at[~inside] - len(known)]
            short |= partial
        return times, short


class DistGraph:
    """Both calls also return the places of the nodes whose owner was skipped.

    `peers` is None when the partition has no cut edges. Many threads may ask for neighbours at once, and
    one at a time for rows.
    """

    def __init__(self, partition: Partition, peers: RpcClient | None, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition, self.peers = partition, peers
        self.fetcher = RowFetcher(partition, peers, columns, cache_bytes)
        self.directory = NodeDirectory(partition, peers)
        self._node_times = NodeTimes(partition, peers, lambda nodes: self.for_columns([TIME]).rows(nodes))

    def for_columns(self, columns: Sequence[str]) -> "DistGraph":
        """An asker for other columns, without a cache."""
        return DistGraph(self.partition, self.peers, columns, 0)

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        late = {name: draw for name, draw in draws.items() if self._node_times.decide(name, draw, context)}
        rest = {name: draw for name, draw in draws.items() if name not in late}
        found, lost = ask_neighbours(self.partition, self.peers, nodes, rest, context)
        if late:
            more, also_lost = self._node_times.neighbours(nodes, late, context)
            found |= more
            lost |= {name: np.union1d(at, lost.get(name, at)) for name, at in also_lost.items()}
        return {name: found[name] for name in draws}, lost

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        return self.fetcher.rows(nodes)
