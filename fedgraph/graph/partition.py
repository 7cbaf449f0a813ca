"""The partition book.

One client's part of a graph: its own nodes, their incoming edges, and the halo. Read-only.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedgraph.graph.columns import Column, take, to_arrays
from fedgraph.graph.keys import Ids, edge_keys, node_keys
from fedgraph.graph.schema import EdgeType, Schema
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import filter_offsets, segment_ids


@dataclass(frozen=True, eq=False)
class PartitionBook:
    """The key, owner and original id of each node or edge that a client knows, indexed by local id."""

    keys: np.ndarray
    owners: np.ndarray
    ids: Ids

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Local ids for keys; -1 for those that this client does not know."""
        return self._by_key.find(keys)

    def find_ids(self, ids: Ids, owners: np.ndarray | None = None) -> np.ndarray:
        """Local ids for original ids, or -1. Give `owners` too where ids are unique only per owner."""
        known, wanted = node_keys("", self.ids), node_keys("", ids)
        if owners is not None:
            known, wanted = combine(known, self.owners), combine(wanted, owners)
        table = KeyTable()
        _, firsts = table.add(known)
        return np.append(firsts, -1)[table.find(wanted)]

    @cached_property
    def _by_key(self) -> KeyTable:
        return KeyTable(self.keys)


def in_name_order(names: Iterable[str]) -> tuple[str, ...]:
    """The one order of clients, with client-2 before client-10."""
    return tuple(sorted(names, key=lambda name: (re.sub(r"\d+", lambda m: m[0].zfill(20), name), name)))


def _freeze(*columns: Column) -> None:
    for column in columns:
        for array in to_arrays(column).values():
            array.flags.writeable = False


@dataclass(frozen=True, eq=False)
class NodePart:
    """The nodes of one type. Own nodes come first, then the halo, each in key order.

    `book` and `hops` cover both; `hops` is 0 for an own node and the distance from one for a halo node.
    `rows` (positions in the input) and `columns` cover own nodes only.
    """

    book: PartitionBook
    hops: np.ndarray
    rows: np.ndarray
    columns: dict[str, Column]

    def __post_init__(self) -> None:
        _freeze(self.book.keys, self.book.owners, self.book.ids, self.hops, self.rows, *self.columns.values())

    @property
    def own(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, eq=False)
class EdgePart:
    """The edges of one type as CSC: local node v's sources are `sources[indptr[v]:indptr[v + 1]]`.

    Sources are in key order. `rows` are positions in the input. Edges into own nodes come first, and
    `columns` cover only those.
    """

    indptr: np.ndarray
    sources: np.ndarray
    rows: np.ndarray
    columns: dict[str, Column]

    def __post_init__(self) -> None:
        _freeze(self.indptr, self.sources, self.rows, *self.columns.values())


@dataclass(frozen=True, eq=False)
class Partition:
    """`clients` is in name order, and the books' owners index it.

    `partitioning` is a fingerprint of the data and its split. Every node fewer than `halo_hops`
    hops away has all its incoming edges here. `pending` is empty, except in a partition that its owner
    imported alone: there it holds what joining needs, such as the cut edges that the owner listed.
    """

    name: str
    clients: tuple[str, ...]
    partitioning: str
    halo_hops: int
    schema: Schema
    nodes: dict[str, NodePart]
    edges: dict[EdgeType, EdgePart]
    pending: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def index(self) -> int:
        return self.clients.index(self.name)

    def own_edges(self, edge_type: EdgeType) -> int:
        return int(self.edges[edge_type].indptr[self.nodes[edge_type.target].own])

    def edges_by_owner(self) -> np.ndarray:
        """[clients] counts of the edges into own nodes, by the owner of their source."""
        counts = np.zeros(len(self.clients), np.int64)
        for edge_type, edges in self.edges.items():
            owners = self.nodes[edge_type.source].book.owners[edges.sources[: self.own_edges(edge_type)]]
            counts += np.bincount(owners, minlength=len(counts))
        return counts

    def edge_book(self, edge_type: EdgeType) -> PartitionBook:
        """An edge belongs to the owner of its target, and its original id is its position in the input."""
        edges, targets = self.edges[edge_type], segment_ids(self.edges[edge_type].indptr)
        source_book, target_book = self.nodes[edge_type.source].book, self.nodes[edge_type.target].book
        keys = edge_keys(edge_type, source_book.keys[edges.sources], target_book.keys[targets])
        return PartitionBook(keys, target_book.owners[targets], edges.rows)

    @cached_property
    def degrees(self) -> dict[str, np.ndarray]:
        """Incoming edges of each own node, over all edge types and without self-loops."""
        degrees = {name: np.zeros(nodes.own, np.int64) for name, nodes in self.nodes.items()}
        for edge_type, edges in self.edges.items():
            indptr = edges.indptr[: self.nodes[edge_type.target].own + 1]
            if edge_type.source == edge_type.target:
                indptr = filter_offsets(indptr, edges.sources[: indptr[-1]] != segment_ids(indptr))
            degrees[edge_type.target] += np.diff(indptr)
        return degrees

    def keeping(self, marks: Mapping[EdgeType, np.ndarray]) -> Self:
        """Only the marked edges into own nodes. A type without marks keeps all of those."""
        kept = {}
        for edge_type, edges in self.edges.items():
            keep = np.zeros(len(edges.sources), bool)
            keep[: self.own_edges(edge_type)] = marks.get(edge_type, True)
            rows = np.flatnonzero(keep)
            columns = {name: take(column, rows) for name, column in edges.columns.items()}
            kept[edge_type] = EdgePart(
                filter_offsets(edges.indptr, keep), edges.sources[rows], edges.rows[rows], columns
            )
        return replace(self, edges=kept, halo_hops=1)

    def without_cut_edges(self) -> Self:
        """The graph that a client sees when nothing is exchanged."""
        return self.keeping(
            {
                name: edges.sources[: self.own_edges(name)] < self.nodes[name.source].own
                for name, edges in self.edges.items()
            }
        )
