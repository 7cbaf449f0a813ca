"""The owner's end. It needs to know no run, so it answers between rounds, and straight after a restart."""

import threading
from typing import Any

from fedgraph.errors import InputError
from fedgraph.exchange import exchanges
from fedgraph.exchange.gate import Gate
from fedgraph.exchange.meeting import MEET
from fedgraph.exchange.services import SERVICES, Visit
from fedgraph.graph.partition import Partition
from fedgraph.graph.views import WHOLE, View
from fedgraph.settings import parse
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError, decode, encode


class Owner:
    """`attached` holds, by name, the objects of services that keep state."""

    def __init__(self, partition: Partition, gate: Gate) -> None:
        exchanges.load()  # imports every module of the package, and so every service
        self.gate = gate
        gate.guard(partition)
        self.attached: dict[str, Any] = {}
        self._stored, self._viewing = partition, threading.Lock()
        self.serve(partition)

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

    def answer(self, peer: str, payload: bytes) -> bytes:
        request = decode(payload)
        kind = request.fields.get("kind")
        if not isinstance(kind, str) or kind not in SERVICES:
            raise WireError(f"there is no call of the kind {kind!r:.50}")
        # Before the ids are looked up: that one exists is already something to consent to.
        self.gate.admit(kind, peer)
        if kind != MEET and self._partition.pending:
            raise CallError(Fault.BUSY, "it has not resolved its cut edges yet")
        try:
            view = parse(View, request.fields["view"]) if "view" in request.fields else WHOLE
        except InputError:
            raise WireError("the view is malformed") from None
        visit = Visit(peer, kind, self.viewed(view), self._stored, self.gate, self.attached)
        return self.gate.release(kind, peer, encode(SERVICES[kind](visit, request)), _round_of(request))


def _round_of(request: Packet) -> int | None:
    number = request.fields.get("round")
    return number if type(number) is int and 0 <= number < 2**31 else None
