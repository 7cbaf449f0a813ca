"""From the ids that a user gives to nodes, whoever owns them."""

import logging
from collections.abc import Sequence

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.book import Book
from fedgraph.graph.columns import Text, concatenate, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.kernels.relabel import KeyTable
from fedgraph.sampling.negatives import all_nodes

log = logging.getLogger(__name__)


def known_nodes(partition: Partition, together: Sequence[Partition], node_type: str) -> Book:
    """The partition's book, followed by the nodes of `together` that it lacks."""
    own = partition.nodes[node_type].book
    books = [own]
    for other in together:
        nodes = other.nodes[node_type]
        if len(new := np.flatnonzero(own.find(nodes.book.keys[: nodes.own]) < 0)):
            owners = np.full(len(new), partition.clients.index(other.name), own.owners.dtype)
            books.append(Book(nodes.book.keys[new], owners, take(nodes.book.ids, new)))
    return Book(*(concatenate([getattr(book, name) for book in books]) for name in ("keys", "owners", "ids")))  # type: ignore[arg-type]


def find_nodes(
    asker: Asker, together: Sequence[Partition], node_type: str, ids: Text, owners: Text | None, end: str
) -> NodeRefs:
    """An id that is nobody's has the owner -1. An owner's name may be empty where the id is unique."""
    book, wanted = known_nodes(asker.partition, together, node_type), node_keys(node_type, ids)
    named = np.zeros(len(ids), bool) if owners is None else np.diff(owners.indptr) > 0
    bare, rows = node_keys(node_type, book.ids), book.find_ids(ids)
    if not np.array_equal(bare, book.keys):  # ids are per owner
        rows = np.where(named, book.find(node_keys(node_type, ids, owners)), rows)
    distinct, counts = np.unique(bare, return_counts=True)
    doubtful = np.isin(wanted, distinct[counts > 1]) & ~named
    found = NodeRefs(np.append(book.keys, 0)[rows], np.append(book.owners, np.int32(-1))[rows])
    if not together and asker.caller.peers is not None and (rows < 0).any():
        keys = [wanted, np.where(named, node_keys(node_type, ids, owners), 0)]
        for name in asker.partition.clients:
            keys.append(np.where(named, 0, node_keys(node_type, ids, take(Text.of([name]), np.zeros_like(rows)))))
        everyone = _everyone(asker, node_type)
        places = KeyTable(everyone.keys).find(np.concatenate(keys)).reshape(len(keys), -1)
        doubtful |= (places >= 0).sum(axis=0) > 1
        new = (rows < 0) & (places.max(axis=0) >= 0)
        found.keys[new], found.owners[new] = (part[places.max(axis=0)[new]] for part in everyone)
    if doubtful.any():
        (first,) = take(ids, np.flatnonzero(doubtful)[:1]).tolist()
        raise InputError(f"Several owners use the id {first!r}, so the pairs need a column {end}_owner.")
    return found


def _everyone(asker: Asker, node_type: str) -> NodeRefs:
    try:
        return all_nodes(asker, node_type)
    except InputError as refusal:
        log.warning("%s finds only its own nodes and their neighbours: %s", asker.partition.name, refusal)
        return NodeRefs(np.empty(0, np.int64), np.empty(0, np.int32))
