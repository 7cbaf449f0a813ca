"""`exchange=activations`: owners compute each layer together, and only hidden messages cross cut edges."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from fedgraph.exchange.rpc.client import RpcClient
from fedgraph.exchange.rpc.mailbox import receive_message, resend_message
from fedgraph.exchange.rpc.server import RequestContext, RpcServer, check_size, service
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import filter_offsets, offsets
from fedgraph.transport.channel import Party
from fedgraph.transport.wire import Packet, WireError, narrow

ACTIVATIONS = "activations"
CUT, GRADIENTS, RESEND = "cut", "gradients", "resend"

service(ACTIVATIONS)(receive_message)
service(GRADIENTS)(receive_message)
service(RESEND)(resend_message)


class CutBlock(NamedTuple):
    """The edges of one type from one owner's nodes to another's, as CSC over the targets that have any.

    `sources` are this client's local ids, in key order, and `indices` point into them. Only their owner
    knows the `targets`.
    """

    indptr: np.ndarray
    indices: np.ndarray
    sources: np.ndarray
    targets: np.ndarray | None

    def __len__(self) -> int:
        return len(self.indptr) - 1


def cut_from(partition: Partition, edge_type: EdgeType, owner: int) -> CutBlock:
    """The edges from `owner`'s nodes to own ones."""
    edges, book = partition.edges[edge_type], partition.nodes[edge_type.source].book
    indptr = edges.indptr[: partition.nodes[edge_type.target].own + 1]
    theirs = (book.owners == owner)[edges.sources[: indptr[-1]]]
    counts, ends = np.diff(filter_offsets(indptr, theirs)), edges.sources[: indptr[-1]][theirs]
    sources = np.flatnonzero(np.bincount(ends, minlength=len(book)))
    sources = sources[np.argsort(book.keys[sources], kind="stable")]
    places = np.empty(len(book), np.int32)
    places[sources] = np.arange(len(sources))
    return CutBlock(offsets(counts[counts > 0]), places[ends], sources, np.flatnonzero(counts))


@service(CUT)
def _serve(visit: RequestContext, request: Packet) -> Packet:
    """Which of the peer's nodes share a target here. The targets are not named."""
    partition, arrays = visit.partition, dict[str, np.ndarray]()
    if visit.peer not in partition.clients or visit.peer == partition.name:
        raise WireError(f"{visit.peer} is not among the peers")
    for i, edges in enumerate(partition.schema.edges):
        cut = cut_from(partition, edges.type, partition.clients.index(visit.peer))
        if cut.targets is not None and len(cut):
            visit.disclose(edges.type.target, cut.targets)
            arrays[f"{i}.keys"] = partition.nodes[edges.type.source].book.keys[cut.sources]
            arrays[f"{i}.counts"], arrays[f"{i}.indices"] = narrow(np.diff(cut.indptr)), narrow(cut.indices)
    check_size(sum(array.nbytes for array in arrays.values()))
    return Packet({}, arrays)


def _unpack(visit: RequestContext, reply: Packet) -> dict[EdgeType, CutBlock]:
    cuts = {}
    for i, edges in enumerate(visit.partition.schema.edges):
        if f"{i}.keys" in reply.arrays:
            keys, counts = reply.integers(f"{i}.keys"), reply.integers(f"{i}.counts", below=2**31)
            if not len(counts) or not counts.all() or (keys[1:] <= keys[:-1]).any():
                raise WireError("the cut edges are out of order, or a target has none")
            indices = reply.integers(f"{i}.indices", int(counts.sum()), below=len(keys)).astype(np.int32)
            cuts[edges.type] = CutBlock(offsets(counts), indices, visit.find(edges.type.source, keys), None)
    return cuts


class CutBlocks(NamedTuple):
    """A client's cut edges in both directions, by type and then by peer in name order."""

    incoming: Mapping[EdgeType, Mapping[str, CutBlock]]
    outgoing: Mapping[EdgeType, Mapping[str, CutBlock]]

    @classmethod
    def ask(cls, partition: Partition, owner: RpcServer, peers: RpcClient) -> "CutBlocks":
        """An edge is stored with its target, so each peer is asked for those that leave own nodes."""
        others = {name: number for number, name in enumerate(partition.clients) if name != partition.name}
        calls = {name: peers.start(name, Packet({"kind": CUT})) for name in others}
        incoming = {
            edge_type: {
                name: cut for name, number in others.items() if len(cut := cut_from(partition, edge_type, number))
            }
            for edge_type in partition.edges
        }
        outgoing: dict[EdgeType, dict[str, CutBlock]] = {edge_type: {} for edge_type in partition.edges}
        for name, call in calls.items():
            visit = RequestContext(Party(name), ACTIVATIONS, partition, partition, owner.gate, owner.run)
            for edge_type, cut in (peers.finish(call, partial(_unpack, visit)) or {}).items():
                outgoing[edge_type][name] = cut
        return cls(incoming, outgoing)

    @property
    def peers(self) -> list[str]:
        return sorted({name for side in self for cuts in side.values() for name in cuts})
