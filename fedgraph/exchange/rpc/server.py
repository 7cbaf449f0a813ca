"""The kinds of peer call that an owner answers. A module of this package adds one with `@service`.

The owner's end. It needs to know no run, so it answers between rounds, and straight after a restart.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import CONSENT, Gate
from fedgraph.exchange.run_context import RunContext
from fedgraph.graph.partition import Partition
from fedgraph.graph.views import WHOLE, View
from fedgraph.settings import parse
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, Party, oversized
from fedgraph.transport.wire import Packet, WireError, decode, encode


@dataclass(frozen=True)
class RequestContext:
    """One call at its owner. `partition` is in the view that the call names, and `stored` is as it was opened."""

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
        """Local ids for the keys that `calls.request_for` packed."""
        named = {name: str(i) for i, name in enumerate(self.partition.schema.nodes) if str(i) in request.arrays}
        keys = {name: request.integers(place) for name, place in named.items()}
        if (count := sum(map(len, keys.values()))) > limits.IDS_A_REQUEST:
            raise WireError(f"the request names {count} ids, and the limit is {limits.IDS_A_REQUEST}")
        return {name: self.find(name, of_type) for name, of_type in keys.items()}

    def find(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """Local ids for keys that the peer names. Every service looks them up here."""
        nodes = self.partition.nodes[node_type]
        found = nodes.book.find(keys)
        if not self.gate.policy.confirm_ids and not _bordering(self.partition, self.peer, node_type)[found].all():
            # One answer, whether the ids exist or not.
            why = f"{self.partition.name} answers only for ends of its cut edges with {self.peer} (policy.confirm_ids)"
            raise CallError(Fault.WITHHELD, why)
        if strays := np.count_nonzero((found < 0) | (found >= nodes.own)):
            raise WireError(f"{strays} of the ids are not among the nodes of {self.partition.name}")
        return found

    def disclose(self, node_type: str, rows: np.ndarray, columns: Sequence[str] = ()) -> None:
        """A service calls this for the own nodes that its reply tells about, with the columns that it draws on."""
        self.gate.disclose_rows(self.kind, self.sender, node_type, rows, columns)


_BORDERS: WeakKeyDictionary[Partition, dict[tuple[str, str], np.ndarray]] = WeakKeyDictionary()


def _bordering(partition: Partition, peer: str, node_type: str) -> np.ndarray:
    """Marks, by local id, the own nodes with an edge from one of `peer`'s. One more at the end is for -1."""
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
    """Answer calls of this kind, for a client that allows an exchange whose `services` list it."""

    def add(answer: Answer) -> Answer:
        SERVICES[kind] = Service(answer, needs_cut_edges)
        return answer

    return add


def check_size(size: int) -> None:
    """Refuse a reply before it is built."""
    if size > limits.MESSAGE_BYTES:
        raise oversized(size, "the reply")


class RpcServer:
    def __init__(self, partition: Partition, gate: Gate) -> None:
        self.gate = gate
        self._stored, self._viewing = partition, threading.Lock()
        self.serve(partition)

    @property
    def run(self) -> RunContext:
        """The client's current run, in which services keep their state."""
        return self.gate.run

    def serve(self, partition: Partition) -> None:
        """An imported partition is replaced by the joined one once its cut edges are resolved."""
        with self._viewing:
            self._partition, self._viewed = partition, (WHOLE, partition)

    def viewed(self, view: View) -> Partition:
        """The latest view is kept."""
        with self._viewing:
            if view != WHOLE and self._viewed[0] != view:
                self._viewed = (view, view.of(self._partition))
            return self._partition if view == WHOLE else self._viewed[1]

    def answer(self, sender: str, payload: bytes) -> bytes:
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
        visit = RequestContext(peer, kind, self.viewed(view), self._stored, self.gate, self.run)
        return self.gate.release(kind, peer, encode(SERVICES[kind].answer(visit, request)), _round_of(request))


def _round_of(request: Packet) -> int | None:
    number = request.fields.get("round")
    return number if type(number) is int and 0 <= number < 2**31 else None
