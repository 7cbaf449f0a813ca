"""The RPCs of `exchange=activations`, in which owners compute each layer together and only hidden messages cross.

Activations and their gradients travel through the mailbox. Before the first pass, `CutBlocks.ask` learns from each peer
which sums it needs.
"""

from collections.abc import Mapping
from functools import partial
from itertools import product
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
GRADIENTS = "gradients"
CUT = "cut"
RESEND = "resend"

service(ACTIVATIONS)(receive_message)
service(GRADIENTS)(receive_message)
service(RESEND)(resend_message)


class CutBlock(NamedTuple):
    """The edges of one type from one owner's nodes to another's, as CSC over the targets that have any.

    Attributes:
        indptr: [targets + 1] where each target's edges start.
        indices: [edges] each edge's source, as a position in `sources`.
        sources: This client's local ids of the sources, in key order.
        targets: The local ids of the targets. None at the sources' owner, which does not learn them.
    """

    indptr: np.ndarray
    indices: np.ndarray
    sources: np.ndarray
    targets: np.ndarray | None

    def __len__(self) -> int:
        return len(self.indptr) - 1


def _cut_from(partition: Partition, edge_type: EdgeType, owner: int) -> CutBlock:
    """The edges from `owner`'s nodes to own ones."""
    edges = partition.edges[edge_type]
    book = partition.nodes[edge_type.source].book
    indptr = edges.indptr[: partition.nodes[edge_type.target].own + 1]
    theirs = (book.owners == owner)[edges.sources[: indptr[-1]]]
    counts = np.diff(filter_offsets(indptr, theirs))
    ends = edges.sources[: indptr[-1]][theirs]
    sources = np.flatnonzero(np.bincount(ends, minlength=len(book)))
    sources = sources[np.argsort(book.keys[sources], kind="stable")]
    places = np.empty(len(book), np.int32)
    places[sources] = np.arange(len(sources))
    return CutBlock(offsets(counts[counts > 0]), places[ends], sources, np.flatnonzero(counts))


@service(CUT)
def _serve(context: RequestContext, request: Packet) -> Packet:
    """Tell the peer which of its nodes share a target here. The targets are not named."""
    partition = context.partition
    if context.peer not in partition.clients or context.peer == partition.name:
        raise WireError(f"{context.peer} is not among the peers")
    arrays: dict[str, np.ndarray] = {}
    for i, edges in enumerate(partition.schema.edges):
        cut = _cut_from(partition, edges.type, partition.clients.index(context.peer))
        if cut.targets is not None and len(cut):
            context.disclose(edges.type.target, cut.targets)
            sources = partition.edges[edges.type].sources[: partition.own_edges(edges.type)]
            context.show_edges(edges.type, np.flatnonzero(np.isin(sources, cut.sources)))
            arrays[f"{i}.keys"] = partition.nodes[edges.type.source].book.keys[cut.sources]
            arrays[f"{i}.counts"] = narrow(np.diff(cut.indptr))
            arrays[f"{i}.indices"] = narrow(cut.indices)
    check_size(sum(array.nbytes for array in arrays.values()))
    return Packet({}, arrays)


def _unpack(context: RequestContext, reply: Packet) -> dict[EdgeType, CutBlock]:
    cuts = {}
    for i, edges in enumerate(context.partition.schema.edges):
        if f"{i}.keys" in reply.arrays:
            keys = reply.integers(f"{i}.keys")
            counts = reply.integers(f"{i}.counts", below=2**31)
            if not len(counts) or not counts.all() or (keys[1:] <= keys[:-1]).any():
                raise WireError("the cut edges are out of order, or a target has none")
            indices = reply.integers(f"{i}.indices", int(counts.sum()), below=len(keys)).astype(np.int32)
            cuts[edges.type] = CutBlock(offsets(counts), indices, context.find(edges.type.source, keys), None)
    return cuts


class CutBlocks(NamedTuple):
    """A client's cut edges in both directions, by edge type and then by peer in name order.

    Attributes:
        incoming: The edges from each peer's nodes to own ones.
        outgoing: The edges from own nodes to each peer's.
    """

    incoming: Mapping[EdgeType, Mapping[str, CutBlock]]
    outgoing: Mapping[EdgeType, Mapping[str, CutBlock]]

    @classmethod
    def ask(cls, partition: Partition, owner: RpcServer, peers: RpcClient) -> "CutBlocks":
        """Collect the cut edges. An edge is stored with its target, so each peer is asked for the outgoing ones.

        Args:
            partition: This client's partition, in the run's view.
            owner: This client's RPC server, whose policy applies to the own nodes that peers name.
            peers: The way to the peers.
        """
        calls = {number: peers.start(peers.clients[number], Packet({"kind": CUT})) for number in peers.others}
        incoming: dict[EdgeType, dict[str, CutBlock]] = {edge_type: {} for edge_type in partition.edges}
        outgoing: dict[EdgeType, dict[str, CutBlock]] = {edge_type: {} for edge_type in partition.edges}
        for edge_type, (number, call) in product(partition.edges, calls.items()):
            if len(cut := _cut_from(partition, edge_type, number)):
                incoming[edge_type][call.peer] = cut
        for call in calls.values():
            context = RequestContext(Party(call.peer), ACTIVATIONS, partition, partition, owner.gate, owner.run)
            for edge_type, cut in (peers.finish(call, partial(_unpack, context)) or {}).items():
                outgoing[edge_type][call.peer] = cut
        return cls(incoming, outgoing)

    @property
    def peers(self) -> list[str]:
        """The names of the peers with which there is any cut edge, sorted."""
        return sorted({name for side in self for cuts in side.values() for name in cuts})
