"""From positions in the input to the rows of a tensor: their owners, and the keys by which a call names them.

An edge's key in a call is its position itself.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange import FEATURES
from fedgraph.exchange.calls import Caller, NodeRefs
from fedgraph.exchange.census import Census
from fedgraph.exchange.services import Visit, service
from fedgraph.exchange.shards import Type, id_vector
from fedgraph.exchange.shelf import labels
from fedgraph.graph.partition import EdgePart, Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.relabel import KeyTable
from fedgraph.kernels.segments import segment_ids
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, narrow

LOCATE = "locate"

_tables: WeakKeyDictionary[EdgePart, KeyTable] = WeakKeyDictionary()


def own_ids(partition: Partition, of: Type) -> tuple[np.ndarray, np.ndarray]:
    """The positions of a client's rows, and the local id of each one's node or target."""
    if isinstance(of, EdgeType):
        edges, count = partition.edges[of], partition.own_edges(of)
        return np.array(edges.rows[:count], np.int64), segment_ids(edges.indptr)[:count]
    return np.array(partition.nodes[of].rows, np.int64), np.arange(partition.nodes[of].own)


def _edge_places(partition: Partition, edge_type: EdgeType, ids: np.ndarray) -> np.ndarray:
    edges = partition.edges[edge_type]
    if edges not in _tables:
        _tables[edges] = KeyTable(edges.rows[: partition.own_edges(edge_type)])
    return _tables[edges].find(ids)


@service(LOCATE, FEATURES)
def _serve(visit: Visit, request: Packet) -> Packet:
    """Which of the edges are stored here."""
    partition, found = visit.partition, {}
    for of, label in labels(partition.schema).items():
        if isinstance(of, EdgeType) and label in request.arrays:
            if not visit.gate.policy.confirm_ids:
                raise CallError(Fault.WITHHELD, f"{partition.name} confirms no ids (policy.confirm_ids)")
            places = _edge_places(partition, of, request.integers(label))
            visit.disclose(of.target, np.searchsorted(partition.edges[of].indptr, places[places >= 0], "right") - 1)
            found[label] = narrow(np.flatnonzero(places >= 0))
    return Packet({}, found)


def _edges_at(caller: Caller, edge_type: EdgeType, ids: np.ndarray) -> NodeRefs:
    partition, label = caller.partition, labels(caller.partition.schema)[edge_type]
    owners = np.where(_edge_places(partition, edge_type, ids) < 0, -1, partition.index).astype(np.int32)
    foreign = np.flatnonzero(owners < 0)
    requests = dict.fromkeys(caller.others if len(foreign) else [], Packet({"kind": LOCATE}, {label: ids[foreign]}))
    replies = caller.ask_owners(requests, lambda reply, owner: reply.integers(label, below=len(foreign)))
    for owner, places in replies.items():
        owners[foreign[places]] = owner
    return NodeRefs(ids, owners)


def locate(caller: Caller, of: Type, ids: Any) -> NodeRefs:
    """All peers are asked about ids that are not own. A pair of keys and owners, from a batch, saves that."""
    if isinstance(ids, tuple) and len(ids) == 2 and np.ndim(ids[0]):
        (keys, owners), clients = map(id_vector, ids), len(caller.partition.clients)
        if len(keys) != len(owners) or not ((owners >= 0) & (owners < clients)).all():
            raise InputError(f"Each key needs an owner, as a number from 0 to {clients - 1}.")
        return NodeRefs(keys, owners.astype(np.int32))
    table = KeyTable()
    numbers, _ = table.add(id_vector(ids))
    found = _edges_at(caller, of, table.keys) if isinstance(of, EdgeType) else Census(caller).at(of, table.keys)
    if (found.owners < 0).any():
        kind = "an edge" if isinstance(of, EdgeType) else "a node"
        raise InputError(f"No client has {kind} of that type at position {table.keys[found.owners < 0][0]}.")
    return NodeRefs(found.keys[numbers], found.owners[numbers])


def own_places(partition: Partition, of: Type, refs: NodeRefs) -> np.ndarray:
    """Where those of `refs` that are this client's stand in its shards."""
    keys = refs.keys[refs.owners == partition.index]
    if isinstance(of, EdgeType):
        places = _edge_places(partition, of, keys)
    else:
        places = partition.nodes[of].book.find(keys)
        places[places >= partition.nodes[of].own] = -1
    if strays := np.count_nonzero(places < 0):
        raise InputError(f"{strays} of the keys that are given as {partition.name}'s are not among its rows.")
    return places
