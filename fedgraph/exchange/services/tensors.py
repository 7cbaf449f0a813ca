"""The RPCs that read and write rows of a named tensor at their owners. `features.py` has the owner's end of a pull."""

import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from fedgraph.exchange.kvstore.registry import TensorRegistry, labels
from fedgraph.exchange.kvstore.shard import TensorSpec
from fedgraph.exchange.rpc.client import NodeRefs, RpcClient
from fedgraph.exchange.rpc.server import RequestContext, array_in, service
from fedgraph.exchange.services.features import PULL, rows_that_fit
from fedgraph.graph.partition import Partition
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError

T = TypeVar("T")

PUSH = "push"


def rows_per_call(spec: TensorSpec) -> int:
    """Return how many rows of the tensor `spec` fit in one request or reply."""
    return rows_that_fit(spec.row_bytes)


def _ask_owners(
    peers: RpcClient,
    spec: TensorSpec,
    refs: NodeRefs,
    request: Callable[[np.ndarray], Packet],
    unpack: Callable[[Packet, np.ndarray], T],
) -> Iterator[tuple[np.ndarray, T]]:
    """Call the other owners of a tensor's rows. Both functions take the places in `refs` that a request is about."""
    replies = peers.ask(
        {spec.name: refs.owners},
        {spec.name: np.flatnonzero(refs.owners != peers.clients.index(peers.gate.name))},
        rows_per_call(spec),
        lambda asked: request(asked[spec.name]),
        lambda reply, asked: unpack(reply, asked[spec.name]),
        {},
    )
    return ((asked[spec.name], reply) for asked, reply in replies)


def pull_tensor(
    partition: Partition,
    peers: RpcClient | None,
    spec: TensorSpec,
    refs: NodeRefs,
    read_own: Callable[[np.ndarray], np.ndarray],
    **fields: Any,
) -> np.ndarray:
    """Return [refs, *spec.shape] rows of a tensor. Those of an owner that is skipped are zero.

    Args:
        partition: This client's partition.
        peers: The way to the owners. None if the partition has no cut edges.
        spec: The tensor.
        refs: The keys and owners of the rows.
        read_own: Returns this client's rows for some keys.
        **fields: Further fields of each request, for the tensor's `read`.
    """

    def request(at: np.ndarray) -> Packet:
        header = {"kind": PULL, "columns": [spec.name], **fields}
        return Packet(header, {labels(partition.schema)[spec.of]: refs.keys[at]})

    def unpack(reply: Packet, at: np.ndarray) -> np.ndarray:
        return array_in(reply, "rows", spec.dtype, len(at), *spec.shape)

    replies = _ask_owners(peers, spec, refs, request, unpack) if peers else ()
    rows = np.zeros((len(refs.keys), *spec.shape), spec.dtype)
    if len(own := np.flatnonzero(refs.owners == partition.index)):
        rows[own] = read_own(refs.keys[own])
    for at, fetched in replies:
        rows[at] = fetched
    return rows


@service(PUSH)
def _serve(context: RequestContext, request: Packet) -> Packet:
    """Apply a peer's push, once however often it is sent."""
    registry = context.run.get(TensorRegistry)
    name = request.fields.get("tensor")
    if (reached := registry.reach(context, name, request)) is None:
        raise CallError(Fault.FORBIDDEN, f"{context.partition.name} has opened no tensor {name!r:.50} for pushes.")
    tensor, places, *_ = reached
    values = request.arrays.get("values")
    shape = (len(places), *tensor.spec.shape)
    if values is None or values.shape != shape or values.dtype != tensor.spec.dtype:
        raise WireError(f"the values are missing, or are not {tensor.spec.dtype} of the shape {shape}")
    ticket = request.fields.get("ticket")
    registry.pushes.once(context.peer, ticket, lambda: tensor.write(context.peer, places, values, request.fields))
    return Packet()


class Pusher:
    """Writes rows of tensors at their owners. Many threads may push at once.

    Each request carries a ticket, by which its owner knows a retry.

    Args:
        partition: This client's partition.
        peers: The way to the owners. None if the partition has no cut edges.
    """

    def __init__(self, partition: Partition, peers: RpcClient | None) -> None:
        self._labels = labels(partition.schema)
        self._peers = peers
        self._sender = secrets.token_hex(8)
        self._numbers = itertools.count(10**9)  # of one width, and so are the requests
        self._lock = threading.Lock()
        self._floors: set[int] = set()  # for each push under way, a number below all of its tickets

    def push(self, spec: TensorSpec, refs: NodeRefs, values: np.ndarray, **fields: Any) -> None:
        """Send the rows that are other clients', and wait until each owner has applied its own, in their order.

        Args:
            spec: The tensor.
            refs: The keys and owners of the rows.
            values: [refs, *spec.shape].
            **fields: Further fields of each request, for the tensor's `write`.
        """
        if self._peers is None:
            return

        def request(at: np.ndarray) -> Packet:
            with self._lock:
                ticket = [self._sender, next(self._numbers), min(self._floors)]
            header = {"kind": PUSH, "tensor": spec.name, "ticket": ticket, **fields}
            return Packet(header, {self._labels[spec.of]: refs.keys[at], "values": values[at]})

        with self._lock:
            self._floors.add(floor := next(self._numbers))
        try:
            list(_ask_owners(self._peers, spec, refs, request, lambda reply, at: reply))
        finally:
            with self._lock:
                self._floors.remove(floor)
