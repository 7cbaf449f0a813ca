"""The cut edges that an owner and its peers listed, each once, and the halo that they reach."""

from dataclasses import dataclass

import numpy as np

from fedgraph.data.splits import no_labels
from fedgraph.data.tables.links import AT_SOURCE, Links, blank_ids
from fedgraph.data.tables.offers import (
    Arrays,
    Listed,
    Offered,
    find_ends,
    keys_at,
    listed_with,
    read_answer,
    read_offer,
    with_tags,
)
from fedgraph.data.tables.pending import Pending
from fedgraph.graph.book import Book
from fedgraph.graph.columns import Column, Text, concatenate, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE_ID, LABEL, EdgeType
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.relabel import KeyTable


@dataclass(frozen=True)
class PeerCounts:
    """Cut edges with one peer, as rows: an undirected edge counts once."""

    listed: int = 0  # by this owner
    shared: int = 0  # listed by both
    learned: int = 0  # listed by the peer alone
    unknown_there: int = 0  # listed by this owner, to a node that the peer does not have
    unknown_here: int = 0  # listed by the peer, to a node that this owner does not have
    unresolved: int = 0  # listed by this owner, but the peer is absent or did not answer


class CutEdges:
    """Numbers other owners' nodes after the own ones, in the order in which they turn up."""

    def __init__(self, imported: Partition, pending: Pending, roster: tuple[str, ...]) -> None:
        self._imported, self._pending, self._roster = imported, pending, roster
        self._tables = {name: KeyTable() for name in imported.nodes}
        index = roster.index(imported.name)
        self._books = {
            name: [Book(nodes.book.keys, np.full(nodes.own, index, np.int32), nodes.book.ids)]
            for name, nodes in imported.nodes.items()
        }
        self.links: dict[EdgeType, list[Links]] = {name: [] for name in pending.cut}

    def book(self, node_type: str) -> Book:
        books = self._books[node_type]
        ids = concatenate([book.ids for book in books])
        assert isinstance(ids, Text)
        return Book(np.concatenate([book.keys for book in books]), np.concatenate([book.owners for book in books]), ids)

    def add(self, peer: str, offer: Arrays, answer: Arrays, confirm: bool) -> PeerCounts:
        """Where both listed an edge at the same time, its source's owner is right, or else the first by name."""
        listed, offered = listed_with(self._imported, peer, self._pending), read_offer(self._imported, peer, offer)
        sizes = [len(one.rows) for one in listed]
        unknown = read_answer(peer, answer, sum(sizes))
        ours = [
            self._listed(peer, one, ~marks)
            for one, marks in zip(listed, np.split(unknown, np.cumsum(sizes)[:-1]), strict=True)
        ]
        ends = find_ends(self._imported, peer, offered, confirm)
        theirs = [self._offered(peer, one, near) for one, near in zip(offered, ends, strict=True)]
        first, edges = self._roster.index(self._imported.name) < self._roster.index(peer), 0
        for i, (name, found) in enumerate(self.links.items()):
            (our_out, our_in), (their_out, their_in) = ours[2 * i : 2 * i + 2], theirs[2 * i : 2 * i + 2]
            ranked = [our_out, their_out, our_in, their_in] if first else [their_out, our_out, their_in, our_in]
            links = Links.chain(ranked).distinct(self._pending.schema.symmetric(name))
            if LABEL in links.columns:
                links.columns[AT_SOURCE] = links.sources < self._imported.nodes[name.source].own
            found.append(links)
            edges += len(links)
        kept, received = sum(map(len, ours)), sum(map(len, theirs))
        return PeerCounts(
            listed=sum(sizes),
            shared=kept + received - edges,
            learned=edges - kept,
            unknown_there=int(unknown.sum()),
            unknown_here=sum(len(one.keys) for one in offered) - received,
        )

    def _numbers(self, node_type: str, peer: str, ids: Text, ends: np.ndarray) -> np.ndarray:
        """The numbers of `peer`'s nodes `ids[ends]`."""
        needed, ends = np.unique(ends, return_inverse=True)
        ids, index = take(ids, needed), self._roster.index(peer)
        keys = keys_at(self._pending.schema, node_type, peer, ids)
        numbers, firsts = self._tables[node_type].add(combine(keys, np.uint64(index)))
        self._books[node_type].append(Book(keys[firsts], np.full(len(firsts), index, np.int32), take(ids, firsts)))
        return self._imported.nodes[node_type].own + numbers[ends].astype(np.int64)

    def _listed(self, peer: str, listed: Listed, known: np.ndarray) -> Links:
        way, near = listed.way, listed.near[known]
        far = self._numbers(way.far_type, peer, self._pending.far[way.far_type].ids, listed.far[known])
        columns = with_tags(self._pending.cut[way.edge_type].take(listed.rows[known])).columns
        return Links(near, far, columns) if way.outgoing else Links(far, near, columns)

    def _offered(self, peer: str, offered: Offered, near: np.ndarray) -> Links:
        """The peer's edges have no label here, and no id unless the schema names a column of ids."""
        way, own = offered.way, self._pending.cut[offered.way.edge_type]
        rows = np.flatnonzero(near >= 0)
        far = self._numbers(way.near_type, peer, offered.ids, offered.ends[rows])
        columns: dict[str, Column] = {name: take(column, rows) for name, column in offered.columns.items()}
        if LABEL in own.columns:
            columns |= {LABEL: no_labels(own[LABEL], len(rows)), AT_SOURCE: np.zeros(len(rows), bool)}
            columns.setdefault(EDGE_ID, blank_ids(len(rows)))
        return Links(far, near[rows], columns) if way.outgoing else Links(near[rows], far, columns)
