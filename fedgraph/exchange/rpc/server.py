"""The owner's end of RPCs between clients: it checks consent, and hands each request to the service of its kind.

It needs to know no run, so it answers between rounds and straight after a restart. A module of
`fedgraph.exchange.services` adds a kind of RPC with `@service`.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import CONSENT, Gate
from fedgraph.exchange.run_context import RunContext
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.graph.views import WHOLE, View
from fedgraph.settings import parse
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, Party, oversized
from fedgraph.transport.wire import Packet, WireError, decode, encode


class RequestContext(NamedTuple):
    """What a service may use to answer one request.

    Attributes:
        sender: Who sent the request.
        kind: The kind of RPC.
        partition: The owner's partition, in the view that the request names.
        stored: The partition as it was opened: in no view, and before any cut edges were resolved.
        gate: The owner's gate.
        run: The owner's current run, in which a service keeps its state.
    """

    sender: Party
    kind: str
    partition: Partition
    stored: Partition
    gate: Gate
    run: RunContext

    @property
    def peer(self) -> str:
        """The name of the sender. All workers of a client count as that client."""
        return self.sender.name

    def own_rows(self, request: Packet) -> dict[str, np.ndarray]:
        """Return, by node type, the local ids of the nodes in a `request` that `request_for` made."""
        keys = {}
        for i, name in enumerate(self.partition.schema.nodes):
            if str(i) in request.arrays:
                keys[name] = request.integers(str(i))
        check_count(sum(map(len, keys.values())))
        return {name: self.find(name, of_type) for name, of_type in keys.items()}

    def find(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """Return the local ids of the own nodes of `node_type` with these `keys`. Every service looks keys up here.

        Raises:
            CallError: The policy confirms no ids, and a key is not an end of a cut edge with this peer.
            WireError: A key is not an own node's.
        """
        nodes = self.partition.nodes[node_type]
        found = nodes.book.find(keys)
        if not self.gate.policy.confirm_ids and not _bordering(self.partition, self.peer, node_type)[found].all():
            # One answer, whether the ids exist or not.
            why = f"{self.partition.name} answers only for ends of its cut edges with {self.peer} (policy.confirm_ids)"
            raise CallError(Fault.WITHHELD, why)
        if strays := np.count_nonzero(found.view(np.uint64) >= nodes.own):  # -1 is then huge
            raise WireError(f"{strays} of the ids are not among the nodes of {self.partition.name}")
        return found

    def disclose(self, node_type: str, rows: np.ndarray, columns: Sequence[str] = ()) -> None:
        """Pass the gate with what the reply will tell. A service calls this before it answers about single nodes.

        Args:
            node_type: The type of the nodes.
            rows: The local ids of the own nodes that the reply tells about.
            columns: The columns that it draws on.
        """
        self.gate.disclose_rows(self.kind, self.sender, node_type, rows, columns)

    def show_edges(self, edge_type: EdgeType, positions: np.ndarray) -> None:
        """Pass the gate with the edges of `edge_type` that the reply will show, by their `positions` in `partition`."""
        self.gate.show_edges(self.kind, self.sender, self.partition, edge_type, positions)


_BORDERS: WeakKeyDictionary[Partition, dict[tuple[str, str], np.ndarray]] = WeakKeyDictionary()


def _bordering(partition: Partition, peer: str, node_type: str) -> np.ndarray:
    """A mask, by local id, of the own nodes with an edge from one of `peer`'s. One more entry at the end is for -1."""
    known = _BORDERS.setdefault(partition, {})
    if (peer, node_type) not in known:
        marks = np.zeros(len(partition.nodes[node_type].book) + 1, bool)
        for edge_type, edges in partition.edges.items():
            if edge_type.target == node_type and peer in partition.clients:
                owners = partition.nodes[edge_type.source].book.owners[edges.sources[: partition.own_edges(edge_type)]]
                cut = np.flatnonzero(owners == partition.clients.index(peer))
                marks[np.searchsorted(edges.indptr, cut, side="right") - 1] = True
        known[peer, node_type] = marks
    return known[peer, node_type]


def check_count(count: int) -> None:
    """Refuse a request that names `count` ids, if that is too many."""
    if count > limits.IDS_PER_REQUEST:
        raise WireError(f"the request names {count} ids, and the limit is {limits.IDS_PER_REQUEST}")


def array_in(packet: Packet, name: str, dtype: str, *shape: int) -> np.ndarray:
    """Return the array `name` of a received `packet`. Raises `WireError` unless it has this `dtype` and `shape`."""
    array = packet.arrays.get(name)
    if array is None or array.shape != shape or array.dtype != dtype:
        raise WireError(f"{name} is missing, or is not {dtype} of the shape {shape}")
    return array


def check_size(size: int) -> None:
    """Refuse a request before its reply is built, if that reply's `size` in bytes is over the limit."""
    if size > limits.MESSAGE_BYTES:
        raise oversized(size, "the reply")


Answer = Callable[[RequestContext, Packet], Packet]


class Service(NamedTuple):
    """The owner's end of one kind of RPC.

    Attributes:
        answer: Makes the reply to a request.
        needs_cut_edges: Whether requests must wait until an imported partition has resolved its cut edges.
    """

    answer: Answer
    needs_cut_edges: bool


SERVICES: dict[str, Service] = {}


def service(kind: str, needs_cut_edges: bool = True) -> Callable[[Answer], Answer]:
    """Return a decorator that registers a function as the `Service` for requests of the kind `kind`.

    A client answers them if it allows an exchange whose `services` list that kind. See `Service` for `needs_cut_edges`.
    """

    def add(answer: Answer) -> Answer:
        SERVICES[kind] = Service(answer, needs_cut_edges)
        return answer

    return add


class RpcServer:
    """Answers the requests of a client's peers from its partition. Safe for many threads.

    Args:
        partition: The client's partition, as it was opened.
        gate: The client's gate, which each request and reply passes.
    """

    def __init__(self, partition: Partition, gate: Gate) -> None:
        self.gate = gate
        self._stored = partition
        self._lock = threading.Lock()
        self.serve(partition)

    @property
    def run(self) -> RunContext:
        """The client's current run, in which services keep their state."""
        return self.gate.run

    def serve(self, partition: Partition) -> None:
        """Answer from `partition` from now on. An imported one is replaced by the joined one in this way."""
        with self._lock:
            self._partition = partition
            self._viewed = (WHOLE, partition)
            self.gate.serve(partition)

    def store(self, imported: Partition) -> None:
        """From now on, meet peers with the partition `imported`, which is the opened one in a run's schema."""
        self._stored = imported

    def viewed(self, view: View) -> Partition:
        """Return the served partition in `view`. The latest view is cached."""
        if view is WHOLE:
            return self._partition
        with self._lock:
            if view != WHOLE and self._viewed[0] != view:
                self._viewed = (view, view.of(self._partition))
            return self._partition if view == WHOLE else self._viewed[1]

    def answer(self, sender: str, payload: bytes) -> bytes:
        """Return the encoded reply to the request `payload` of the party at the address `sender`.

        Raises:
            CallError: The gate or the service refuses, for now or for good.
            WireError: The request is malformed.
        """
        peer = Party.at(sender)
        request = decode(payload)
        kind = request.fields.get("kind")
        if not isinstance(kind, str) or kind not in CONSENT:
            raise WireError(f"there is no call of the kind {kind!r:.50}")
        # Before the ids are looked up: that one exists is already something to consent to.
        self.gate.admit(kind, peer)
        if SERVICES[kind].needs_cut_edges and self._partition.pending:
            raise CallError(Fault.BUSY, "it has not resolved its cut edges yet")
        try:
            view = parse(View, request.fields["view"]) if "view" in request.fields else WHOLE
        except InputError:
            raise WireError("the view is malformed") from None
        context = RequestContext(peer, kind, self.viewed(view), self._stored, self.gate, self.run)
        reply = encode(SERVICES[kind].answer(context, request))
        number = request.fields.get("round")
        return self.gate.release(kind, peer, reply, number if type(number) is int and 0 <= number < 2**31 else None)
