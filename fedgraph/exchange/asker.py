"""The asker's end: neighbours and rows of any nodes, whoever owns them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from fedgraph.exchange.cache import RowCache
from fedgraph.exchange.owner import local_column, local_neighbours
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.protocol import Draw, Keys, Neighbours, Protocol, Rows
from fedgraph.graph.columns import Piece, concatenate, merge
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import copy_segments, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet

T = TypeVar("T")

Places = dict[str, np.ndarray]  # node type -> positions among the nodes asked for


class NodeRefs(NamedTuple):
    """Distinct nodes of one type."""

    keys: np.ndarray
    owners: np.ndarray


class Asker:
    """Both calls also return the places of the nodes whose owner was skipped.

    `peers` is None when the partition has no cut edges. Many threads may ask for neighbours at once, and
    one at a time for rows.
    """

    def __init__(self, partition: Partition, peers: Peers | None, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition = partition
        self._peers, self._columns = peers, columns
        self._protocol = Protocol(partition.schema, len(partition.clients))
        self._cache = RowCache(cache_bytes)
        widest = max(
            sum(8 * math.prod(spec.shape) for spec in self._protocol.specs(node_type, columns).values())
            for node_type in partition.nodes
        )
        self._rows_a_call = max(1, min(limits.IDS_A_REQUEST, limits.MESSAGE_BYTES // 2 // max(widest, 1)))

    def for_columns(self, columns: Sequence[str]) -> "Asker":
        """An asker for other columns, without a cache."""
        return Asker(self.partition, self._peers, columns, 0)

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw]
    ) -> tuple[dict[EdgeType, Neighbours], Places]:
        """Sample the incoming edges of `nodes`, in their order. Stored halo structure saves the call."""
        local, remote = {}, {}
        for node_type, refs in nodes.items():
            part = self.partition.nodes[node_type]
            rows = part.book.find(refs.keys)
            stored = rows >= 0
            stored[stored] = part.hops[rows[stored]] < self.partition.halo_hops
            local[node_type], remote[node_type] = (
                (np.flatnonzero(stored), rows[stored]),
                np.flatnonzero(~stored),
            )
        request = partial(self._protocol.sample_request, draws=draws)
        lost: Places = {}
        replies = self._ask(nodes, remote, limits.IDS_A_REQUEST, request, self._protocol.unpack_neighbours, lost)

        local_found = {
            edge_type: local_neighbours(self.partition, edge_type, local[edge_type.target][1], draw)
            for edge_type, draw in draws.items()
        }
        answered, found = list(replies), {}
        for edge_type, here in local_found.items():
            pieces = [(asked[edge_type.target], reply[edge_type]) for asked, reply in answered if edge_type in reply]
            found[edge_type] = _in_order(
                len(nodes[edge_type.target].keys), [(local[edge_type.target][0], here), *pieces]
            )
        return found, lost

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        """The columns of `nodes`: from the partition, the cache or their owners."""
        pieces: dict[str, dict[str, list[Piece]]] = {}
        remote = {}
        for node_type, refs in nodes.items():
            is_own = refs.owners == self.partition.index
            own, others = np.flatnonzero(is_own), np.flatnonzero(~is_own)
            part = self.partition.nodes[node_type]
            rows = part.book.find(refs.keys[own])
            # A peer could name as ours a node that is not. Its row stays zero.
            known = (rows >= 0) & (rows < part.own)
            pieces[node_type] = {
                name: [Piece(local_column(self.partition, node_type, name), rows[known], own[known])]
                for name in self._protocol.specs(node_type, self._columns)
            }
            cached = self._cache.find(node_type, refs.keys[others])
            for name, column in self._cache.columns(node_type).items():
                pieces[node_type][name].append(Piece(column, cached[cached >= 0], others[cached >= 0]))
            remote[node_type] = others[cached < 0]
        request = partial(self._protocol.pull_request, columns=self._columns)
        unpack = partial(self._protocol.unpack_rows, columns=self._columns)
        lost: Places = {}
        answered = list(self._ask(nodes, remote, self._rows_a_call, request, unpack, lost))
        for node_type, refs in nodes.items():
            if fetched := [(asked[node_type], reply[node_type]) for asked, reply in answered if node_type in reply]:
                places = np.concatenate([at for at, _ in fetched])
                columns = {name: concatenate([reply[name] for _, reply in fetched]) for name in pieces[node_type]}
                self._cache.add(node_type, refs.keys[places], columns)
                for name, column in columns.items():
                    pieces[node_type][name].append(Piece(column, np.arange(len(places)), places))
        return {
            node_type: {name: merge(len(nodes[node_type].keys), parts) for name, parts in columns.items()}
            for node_type, columns in pieces.items()
        }, lost

    def _ask(
        self,
        nodes: Mapping[str, NodeRefs],
        wanted: Places,
        most: int,
        request: Callable[[Keys], Packet],
        unpack: Callable[..., T],
        lost: Places,
    ) -> Iterator[tuple[Places, T]]:
        """Send one call to each owner now, and return the replies, in the owners' order, as they are read.

        An owner with more than `most` nodes gets further calls, one at a time.
        """
        by_owner: dict[int, Places] = {}
        for node_type, places in wanted.items():
            owners = nodes[node_type].owners[places]
            for owner in np.flatnonzero(np.bincount(owners)):
                by_owner.setdefault(int(owner), {})[node_type] = places[owners == owner]
        if not by_owner:
            return iter(())
        peers, names = self._peers, [self.partition.clients[owner] for owner in sorted(by_owner)]
        assert peers is not None
        waves = zip_longest(*(_portions(by_owner[owner], most) for owner in sorted(by_owner)))

        def start(wave: Sequence[Places | None]) -> list:
            asked = [(name, places) for name, places in zip(names, wave, strict=True) if places]
            keys = [{kind: nodes[kind].keys[at] for kind, at in places.items()} for _, places in asked]
            return [(places, peers.start(name, request(of))) for (name, places), of in zip(asked, keys, strict=True)]

        def replies(calls: list) -> Iterator[tuple[Places, T]]:
            while calls:
                for places, call in calls:
                    if (reply := peers.finish(call, partial(unpack, asked=places))) is not None:
                        yield places, reply
                        continue
                    peers.skipped(call.peer, sum(map(len, places.values())))
                    for node_type, at in places.items():
                        lost[node_type] = np.concatenate([lost.get(node_type, at[:0]), at])
                calls = start(next(waves, [None] * len(names)))

        return replies(start(next(waves)))


def _portions(places: Places, most: int) -> Iterator[Places]:
    if sum(map(len, places.values())) <= most:
        yield places
        return
    for node_type, at in places.items():
        for start in range(0, len(at), most):
            yield {node_type: at[start : start + most]}


def _in_order(count: int, pieces: list[tuple[np.ndarray, Neighbours]]) -> Neighbours:
    if len(pieces[0][0]) == count:
        return pieces[0][1]
    places = np.concatenate([at for at, _ in pieces])
    found = Neighbours(*(np.concatenate(arrays) for arrays in zip(*(part for _, part in pieces), strict=True)))
    counts = np.zeros(count, np.int64)
    counts[places] = found.counts
    indptr, starts = offsets(counts), offsets(found.counts)[:-1]
    merged = Neighbours(counts, np.empty(indptr[-1], np.int64), np.empty(indptr[-1], np.int32))
    copy_segments(found.keys, starts, found.counts, merged.keys, indptr[places])
    copy_segments(found.owners, starts, found.counts, merged.owners, indptr[places])
    return merged
