"""From an imported partition and what its peers said to its part of the joint graph. No I/O.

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

from fedgraph.data.preparation import labelled, random_split
from fedgraph.data.tables.links import Links
from fedgraph.data.tables.offers import (
    Arrays,
    answer_offer,
    keys_at,
    listed_with,
    make_offer,
    read_answer,
    read_offer,
)
from fedgraph.data.tables.pending import Pending
from fedgraph.data.tables.scaling import (
    Unscaled,
    flags_of,
    node_inputs,
    structural_inputs,
    sums_of,
    with_scaling,
)
from fedgraph.data.tables.schema import TableSchema, schema_of
from fedgraph.errors import InputError
from fedgraph.graph.book import Book
from fedgraph.graph.columns import Column, Text, concatenate, take
from fedgraph.graph.graph import Edges
from fedgraph.graph.keys import key_order
from fedgraph.graph.partition import EdgePart, NodePart, Partition, in_name_order
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, SPLIT, TIME
from fedgraph.kernels.segments import offsets, segment_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeerCounts:
    """Cut edges with one peer, as rows: an undirected edge counts once."""

    listed: int = 0  # by this owner
    shared: int = 0  # listed by both
    learned: int = 0  # listed by the peer alone
    unknown_there: int = 0  # listed by this owner, to a node that the peer does not have
    unknown_here: int = 0  # listed by the peer, to a node that this owner does not have
    unresolved: int = 0  # listed by this owner, but the peer is absent or did not answer


class Joined(NamedTuple):
    """`affected` holds the local ids of the own nodes that have an unresolved edge."""

    partition: Partition
    counts: dict[str, PeerCounts]
    affected: np.ndarray


class _Cut(NamedTuple):
    """Edges into own nodes. Sources index `ids` and `keys`, and targets are local ids."""

    ids: Text
    keys: np.ndarray
    edges: Edges


def scaling_sums(imported: Partition) -> np.ndarray:
    """float64 [3, numeric features]: this owner's counts, sums and sums of squares, to be added up.

    Features that the schema scales already are zero, so nothing about them leaves.
    """
    wanted = [feature.mean is None for feature in schema_of(imported.schema.encoding).numeric]
    return sums_of(Pending.of(imported).numbers) * np.array(wanted, bool)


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
) -> Joined:
    """This owner's partition as `partition=column` would give it from the joined tables, with one halo hop.

    `offers[peer]` is what that peer offered, and `answers[peer]` its reply to this owner's offer. A peer
    that is missing from either, or from `clients`, shares no edges; those listed with it are counted as
    unresolved. `encoding` is `pooled_encoding`'s or a finished run's. `seed` draws a random split again.
    """
    roster, pending = in_name_order(set(clients)), Pending.of(imported)
    if imported.name not in roster:
        raise InputError(f"{imported.name} is not among the clients of this run.")
    schema = _agreed(imported, encoding)
    cuts, counts, affected = {}, {}, [np.empty(0, np.int64)]
    for peer in in_name_order({*roster, *pending.peers.tolist()} - {imported.name}):
        rows = listed_with(pending, peer)
        if peer in roster and peer in offers and peer in answers:
            cuts[roster.index(peer)], found = _resolve(imported, schema, peer, rows, offers[peer], answers[peer])
        else:
            found = PeerCounts(listed=len(rows), unresolved=len(rows))
            affected.append(pending.near[rows])
        if found != PeerCounts():
            counts[peer] = found
            _report(imported.name, peer, found)

    book, edges = _structure(imported, roster.index(imported.name), cuts)
    own = imported.nodes[NODE]
    columns = dict(own.columns)
    if schema.features:
        inputs = columns[FEATURES]
        assert not isinstance(inputs, Text)
        columns[FEATURES] = node_inputs(Unscaled(pending.numbers, flags_of(inputs, schema)), schema)
    else:
        columns[FEATURES] = structural_inputs(np.diff(edges.indptr[: own.own + 1]))
    if pending.drawn_split[0]:
        columns[SPLIT] = random_split(own.book.keys, schema.shares, seed) * labelled(np.asarray(columns[LABEL]))
    hops = (np.arange(len(book)) >= own.own).astype(np.uint8)
    partition = Partition(
        imported.name,
        roster,
        hashlib.sha256(json.dumps([roster, schema.plain()]).encode()).hexdigest()[:16],
        1,
        replace(imported.schema, encoding=schema.encoding()),
        {NODE: NodePart(book, hops, own.rows, columns)},
        {EDGE: edges},
    )
    return Joined(partition, counts, np.unique(np.concatenate(affected)))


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


def _resolve(
    imported: Partition, schema: TableSchema, peer: str, rows: np.ndarray, offer: Arrays, answer: Arrays
) -> tuple[_Cut, PeerCounts]:
    pending, own = Pending.of(imported), imported.nodes[NODE].own
    theirs, unknown = read_offer(imported, peer, offer), read_answer(peer, answer, len(rows))
    found = imported.nodes[NODE].book.find(theirs.keys)
    ours, known = rows[~unknown], found >= 0
    named = _concatenate([take(pending.far_ids, pending.far[ours]), take(theirs.ids, theirs.ends[known])])
    keys, firsts, far = np.unique(keys_at(imported, peer, named), return_index=True, return_inverse=True)
    near = np.concatenate([pending.near[ours], found[known]])
    outgoing = np.concatenate([pending.outgoing[ours], ~theirs.outgoing[known]])
    timed = TIME in imported.edges[EDGE].columns
    links = Links(
        np.where(outgoing, near, own + far),
        np.where(outgoing, own + far, near),
        np.concatenate([pending.tags[ours], theirs.tags[known]]),
        np.concatenate([pending.times[ours], theirs.times[known]]) if timed else None,
    ).distinct(own + len(keys), schema.directed)
    edges = links.edges(schema.directed)
    inward = np.flatnonzero(edges.targets < own)
    columns = {name: take(column, inward) for name, column in edges.columns.items()}
    needed, sources = np.unique(edges.sources[inward] - own, return_inverse=True)
    counts = PeerCounts(
        listed=len(rows),
        shared=len(near) - len(links.sources),
        learned=len(links.sources) - len(ours),
        unknown_there=int(unknown.sum()),
        unknown_here=int((~known).sum()),
    )
    return _Cut(take(named, firsts[needed]), keys[needed], Edges(sources, edges.targets[inward], columns)), counts


def _concatenate(texts: Sequence[Column]) -> Text:
    merged = concatenate(texts)
    assert isinstance(merged, Text)
    return merged


def _structure(imported: Partition, index: int, cuts: dict[int, _Cut]) -> tuple[Book, EdgePart]:
    """Own nodes keep their local ids, and the halo follows them in key order."""
    own, local = imported.nodes[NODE].book, imported.edges[EDGE]
    sizes = np.array([len(own), *(len(cut.keys) for cut in cuts.values())])
    keys = np.concatenate([own.keys, *(cut.keys for cut in cuts.values())])
    ids = _concatenate([own.ids, *(cut.ids for cut in cuts.values())])
    by_key = key_order(NODE, keys, ids)
    order = np.concatenate([np.arange(len(own)), by_key[by_key >= len(own)]])
    book = Book(keys[order], np.repeat([index, *cuts], sizes).astype(np.int32)[order], take(ids, order))

    parts = [
        Edges(local.sources, segment_ids(local.indptr), local.columns),
        *(cut.edges for cut in cuts.values()),
    ]
    sources = np.concatenate([start + part.sources for start, part in zip(offsets(sizes), parts, strict=False)])
    targets = np.concatenate([part.targets for part in parts]).astype(np.int64)
    rows = np.argsort(targets * len(keys) + np.argsort(by_key)[sources], kind="stable")
    columns: dict[str, Column] = {
        name: np.concatenate([np.asarray(part.columns[name]) for part in parts])[rows] for name in local.columns
    }
    indptr = offsets(np.bincount(targets, minlength=len(keys)))
    return book, EdgePart(indptr, np.argsort(order).astype(local.sources.dtype)[sources[rows]], rows, columns)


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
