"""The RPCs that read and write rows of a named tensor at their owners."""

import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from fedgraph.exchange.kvstore.registry import TensorRegistry, labels
from fedgraph.exchange.kvstore.shard import TensorSpec
from fedgraph.exchange.rpc.client import NodeRefs, RpcClient
from fedgraph.exchange.rpc.server import RequestContext, service
from fedgraph.exchange.services.features import PULL
from fedgraph.exchange.services.neighbors import array_in
from fedgraph.graph.partition import Partition
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError

T = TypeVar("T")

PUSH = "push"


def rows_per_call(spec: TensorSpec) -> int:
    return max(1, min(limits.IDS_A_REQUEST, limits.MESSAGE_BYTES // 2 // spec.row_bytes))


def ask_about(
    partition: Partition,
    peers: RpcClient | None,
    spec: TensorSpec,
    refs: NodeRefs,
    request: Callable[[np.ndarray], Packet],
    unpack: Callable[[Packet, np.ndarray], T],
) -> Iterator[tuple[np.ndarray, T]]:
    """Call the other owners of a tensor's rows. Both functions take the positions in `refs` that a call is about."""
    if peers is None:
        return iter(())
    positions = {spec.name: NodeRefs(np.arange(len(refs.keys)), refs.owners)}
    remote = {spec.name: np.flatnonzero(refs.owners != partition.index)}
    replies = peers.ask(
        positions,
        remote,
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
    """A row for each of `refs`. `read_own` takes keys. The rows of an owner that is skipped are zero."""
    label = labels(partition.schema)[spec.of]
    replies = ask_about(
        partition,
        peers,
        spec,
        refs,
        lambda at: Packet({"kind": PULL, "columns": [spec.name], **fields}, {label: refs.keys[at]}),
        lambda reply, at: array_in(reply, "rows", spec.dtype, len(at), *spec.shape),
    )
    rows = np.zeros((len(refs.keys), *spec.shape), spec.dtype)
    if len(own := np.flatnonzero(refs.owners == partition.index)):
        rows[own] = read_own(refs.keys[own])
    for at, fetched in replies:
        rows[at] = fetched
    return rows


@service(PUSH)
def _serve(visit: RequestContext, request: Packet) -> Packet:
    shelf, name = visit.run.get(TensorRegistry), request.fields.get("tensor")
    if (reached := shelf.reach(visit, name, request)) is None:
        raise CallError(Fault.FORBIDDEN, f"{visit.partition.name} has opened no tensor {name!r:.50} for pushes.")
    held, places, *_ = reached
    values, shape = request.arrays.get("values"), (len(places), *held.spec.shape)
    if values is None or values.shape != shape or values.dtype != held.spec.dtype:
        raise WireError(f"the values are missing, or are not {held.spec.dtype} of the shape {shape}")
    ticket = request.fields.get("ticket")
    shelf.receipts.once(visit.peer, ticket, lambda: held.write(visit.peer, places, values, request.fields))
    return Packet()


class Pusher:
    """Each call carries a ticket, by which its owner knows a retry. Many threads may push at once."""

    def __init__(self, partition: Partition, peers: RpcClient | None) -> None:
        self._partition, self._peers, self._sender = partition, peers, secrets.token_hex(8)
        self._numbers, self._lock = itertools.count(10**9), threading.Lock()  # of one width, and so are the calls
        self._floors: set[int] = set()

    def push(self, spec: TensorSpec, refs: NodeRefs, values: np.ndarray, **fields: Any) -> None:
        """Send the rows that are other clients'. Each owner applies its rows in their order."""
        label = labels(self._partition.schema)[spec.of]

        def request(at: np.ndarray) -> Packet:
            with self._lock:
                ticket = [self._sender, next(self._numbers), min(self._floors)]
            header = {"kind": PUSH, "tensor": spec.name, "ticket": ticket, **fields}
            return Packet(header, {label: refs.keys[at], "values": values[at]})

        with self._lock:
            self._floors.add(floor := next(self._numbers))
        try:
            list(ask_about(self._partition, self._peers, spec, refs, request, lambda reply, at: reply))
        finally:
            with self._lock:
                self._floors.remove(floor)
