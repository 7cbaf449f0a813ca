"""The cut edges that an owner and its peers listed, each once, and the halo that they reach.

From an imported partition and what its peers said to its part of the joint graph. No I/O.

1. Owners give `scaling_sums` to the server, which gives all of them `pooled_encoding`.
2. Each owner sends `make_offer` to every peer, which keeps it and replies with `answer_offer`.
3. Each owner calls `join` with the offers and the answers that it received.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedgraph.data.relations import has_timed_examples, structural_inputs
from fedgraph.data.splits import labelled, no_labels, random_split
from fedgraph.data.tables.build.links import AT_SOURCE, NUMBERS, Links, blank_ids, stored_edges
from fedgraph.data.tables.join.pending import Pending
from fedgraph.data.tables.join.protocol import (
    Arrays,
    Listed,
    Offered,
    answer_offer,
    find_ends,
    keys_at,
    listed_with,
    make_offer,
    read_answer,
    read_offer,
    with_tags,
)
from fedgraph.data.tables.schema.model import TableSchema, schema_of
from fedgraph.data.tables.schema.scaling import Unscaled, flags_of, node_inputs, sums_of, with_scaling
from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, Text, concatenate, take
from fedgraph.graph.graph import Edges
from fedgraph.graph.keys import key_order
from fedgraph.graph.partition import EdgePart, NodePart, Partition, PartitionBook, in_name_order
from fedgraph.graph.schema import EDGE_ID, FEATURES, LABEL, SPLIT, EdgeType
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import offsets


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

    def __init__(self, imported: Partition, pending: Pending, admission: tuple[str, ...]) -> None:
        self._imported, self._pending, self._admission = imported, pending, admission
        self._tables = {name: KeyTable() for name in imported.nodes}
        index = admission.index(imported.name)
        self._books = {
            name: [PartitionBook(nodes.book.keys, np.full(nodes.own, index, np.int32), nodes.book.ids)]
            for name, nodes in imported.nodes.items()
        }
        self.links: dict[EdgeType, list[Links]] = {name: [] for name in pending.cut}

    def book(self, node_type: str) -> PartitionBook:
        books = self._books[node_type]
        ids = concatenate([book.ids for book in books])
        assert isinstance(ids, Text)
        return PartitionBook(
            np.concatenate([book.keys for book in books]), np.concatenate([book.owners for book in books]), ids
        )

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
        first, edges = self._admission.index(self._imported.name) < self._admission.index(peer), 0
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
        ids, index = take(ids, needed), self._admission.index(peer)
        keys = keys_at(self._pending.schema, node_type, peer, ids)
        numbers, firsts = self._tables[node_type].add(combine(keys, np.uint64(index)))
        self._books[node_type].append(
            PartitionBook(keys[firsts], np.full(len(firsts), index, np.int32), take(ids, firsts))
        )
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


log = logging.getLogger(__name__)

# A cut edge's weight in the sums of its target's owner. It tells only where no source's owner lists any edge.
_FAINT = 2.0**-30


class Joined(NamedTuple):
    partition: Partition
    counts: dict[str, PeerCounts]


def scaling_sums(imported: Partition) -> np.ndarray:
    """float64 [3, numeric features]: this owner's counts, sums and sums of squares, to be added up.

    So that an edge that both owners list counts once, a directed one counts at its source's owner, and an
    undirected one half at each. Features that the schema scales already are zero, so nothing about them leaves.
    """
    pending, sums = Pending.of(imported), [np.empty((3, 0))]
    for name, part in pending.schema.parts.items():
        if part.numeric and isinstance(name, EdgeType):
            cut = pending.cut[name]
            outgoing, share = (
                cut.sources < imported.nodes[name.source].own,
                0.5 if pending.schema.symmetric(name) else 1,
            )
            listed = share * sums_of(cut[NUMBERS][outgoing]) + _FAINT * sums_of(cut[NUMBERS][~outgoing])
            sums.append(sums_of(pending.local[name][NUMBERS]) + listed)
        elif part.numeric:
            sums.append(sums_of(pending.numbers[str(name)]))
    return np.hstack(sums) * np.array([feature.mean is None for feature in pending.schema.numeric], bool)


def pooled_encoding(encoding: Mapping[str, Any], sums: Iterable[np.ndarray]) -> dict[str, Any]:
    """The frozen encoding, from the imported partitions' one and their `scaling_sums` in name order."""
    schema = schema_of(encoding)
    total = np.zeros((3, len(schema.numeric)))
    for part in sums:
        with_scaling(schema, part)  # Refuses a malformed part before it is broadcast into the total.
        total += part
    return with_scaling(schema, total).encoding()


def join(
    imported: Partition,
    clients: Sequence[str],
    offers: Mapping[str, Arrays],
    answers: Mapping[str, Arrays],
    encoding: Mapping[str, Any],
    seed: int,
    confirm: bool = True,
) -> Joined:
    """This owner's partition as `partition=column` would give it from the joined tables, with one halo hop.

    `offers[peer]` is what that peer offered, and `answers[peer]` its reply to this owner's offer. A peer
    that is missing from either, or from `clients`, shares no edges; those listed with it are counted as
    unresolved. `encoding` is `pooled_encoding`'s or a finished run's. `seed` draws a random split again.
    `confirm` is what this owner gave `answer_offer`.
    """
    admission, pending = in_name_order(set(clients)), Pending.of(imported)
    if imported.name not in admission:
        raise InputError(f"{imported.name} is not among the clients of this run.")
    schema = _agreed(imported, encoding)
    cuts, counts = CutEdges(imported, pending, admission), {}
    for peer in in_name_order({*admission, *pending.peers.tolist()} - {imported.name}):
        if peer in admission and peer in offers and peer in answers:
            found = cuts.add(peer, offers[peer], answers[peer], confirm)
        else:
            listed = sum(len(one.rows) for one in listed_with(imported, peer, pending))
            found = PeerCounts(listed=listed, unresolved=listed)
        if found != PeerCounts():
            counts[peer] = found
            _report(imported.name, peer, found)

    books = {name: cuts.book(name) for name in imported.nodes}
    keys, inward = {name: book.keys for name, book in books.items()}, {}
    for relation, local in pending.local.items():
        for edge_type, edges in stored_edges(
            Links.chain([local, *cuts.links[relation]]), relation, schema, keys, seed
        ).items():
            kept = Links(edges.sources, edges.targets, edges.columns)
            kept = kept.where(edges.targets < imported.nodes[edge_type.target].own)
            inward[edge_type] = Edges(kept.sources, kept.targets, kept.columns)
    books, parts = _structure(imported, books, inward)
    nodes = {}
    for name, own in imported.nodes.items():
        columns, part = dict(own.columns), schema.nodes[name]
        if part.features:
            inputs = columns[FEATURES]
            assert not isinstance(inputs, Text)
            columns[FEATURES] = node_inputs(Unscaled(pending.numbers[name], flags_of(inputs, part)), part)
        else:
            into = (np.diff(one.indptr[: own.own + 1]) for edge_type, one in parts.items() if edge_type.target == name)
            degrees = sum(into, np.zeros(own.own, np.int64))
            columns[FEATURES] = structural_inputs(degrees, timed=has_timed_examples(imported.schema))
        if part.columns.label and pending.drawn_split[0]:
            columns[SPLIT] = random_split(own.book.keys, schema.shares, seed) * labelled(np.asarray(columns[LABEL]))
        hops = (np.arange(len(books[name])) >= own.own).astype(np.uint8)
        nodes[name] = NodePart(books[name], hops, own.rows, columns)
    mark = hashlib.sha256(json.dumps([admission, schema.plain()]).encode()).hexdigest()[:16]
    partition = Partition(
        imported.name, admission, mark, 1, replace(imported.schema, encoding=schema.encoding()), nodes, parts
    )
    return Joined(partition, counts)


def join_all(imported: Sequence[Partition], seed: int, encoding: Mapping[str, Any] | None = None) -> list[Joined]:
    """The whole exchange, for one process that holds every partition. The result is in name order."""
    by_name = {partition.name: partition for partition in imported}
    names = in_name_order(by_name)
    first = by_name[names[0]]
    for partition in imported:
        if difference := first.schema.difference(partition.schema):
            raise InputError(
                f"{partition.name} and {first.name} were imported with different schemas: {difference}. "
                "Import all with the same schema.yaml."
            )
    encoding = encoding or pooled_encoding(first.schema.encoding, (scaling_sums(by_name[name]) for name in names))
    joined = []
    for name in names:
        peers = [peer for peer in names if peer != name]
        offers = {peer: make_offer(by_name[peer], name) for peer in peers}
        answers = {peer: answer_offer(by_name[peer], name, make_offer(by_name[name], peer)) for peer in peers}
        joined.append(join(by_name[name], names, offers, answers, encoding, seed))
    return joined


def _agreed(imported: Partition, encoding: Mapping[str, Any]) -> TableSchema:
    schema = schema_of(encoding)
    if not schema.scaled:
        raise InputError("The run's encoding has no scaling. Pool the owners' sums before joining.")
    if schema.unscaled() != schema_of(imported.schema.encoding).unscaled():
        raise InputError(
            f"{imported.name} was imported with another schema than this run's. Import it with the same one."
        )
    return schema


def _structure(
    imported: Partition, books: dict[str, PartitionBook], inward: dict[EdgeType, Edges]
) -> tuple[dict[str, PartitionBook], dict[EdgeType, EdgePart]]:
    """Own nodes keep their local ids, and the halo, which is the sources of `inward`, follows them in key order."""
    ordered, local_ids, ranks = {}, {}, {}
    for name, book in books.items():
        own = imported.nodes[name].own
        used = np.arange(len(book)) < own
        for edge_type, edges in inward.items():
            if edge_type.source == name:
                used[edges.sources] = True
        rows = np.flatnonzero(used)
        by_key = rows[key_order(name, book.keys[rows], take(book.ids, rows))]
        order = np.concatenate([np.arange(own), by_key[by_key >= own]])
        ordered[name] = PartitionBook(book.keys[order], book.owners[order], take(book.ids, order))
        local_ids[name], ranks[name] = np.zeros((2, len(book)), np.int64)
        local_ids[name][order], ranks[name][by_key] = np.arange(len(order)), np.arange(len(order))
    parts = {}
    for edge_type, edges in inward.items():
        source, _, target = edge_type
        rows = np.argsort(
            edges.targets.astype(np.int64) * len(books[source]) + ranks[source][edges.sources], kind="stable"
        )
        parts[edge_type] = EdgePart(
            offsets(np.bincount(edges.targets, minlength=len(ordered[target]))),
            local_ids[source].astype(imported.edges[edge_type].sources.dtype)[edges.sources[rows]],
            rows,
            {name: take(column, rows) for name, column in edges.columns.items()},
        )
    return ordered, parts


def _report(name: str, peer: str, counts: PeerCounts) -> None:
    if counts.unresolved:
        log.warning("%s: left out %d edges with %s, which has not joined.", name, counts.unresolved, peer)
        return
    log.info(
        "%s listed %d cut edges with %s, which listed %d of them too and %d more.",
        *(name, counts.listed, peer, counts.shared, counts.learned),
    )
    if counts.unknown_there or counts.unknown_here:
        log.warning(
            "%s: left out %d edges to nodes that %s does not have, and %d of its edges to nodes not here.",
            *(name, counts.unknown_there, peer, counts.unknown_here),
        )
