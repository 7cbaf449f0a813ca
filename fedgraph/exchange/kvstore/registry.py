"""The tensors that an owner holds beside its partition, and what peers may do with them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedgraph.exchange.kvstore.shard import BUILT_IN, Handler, Shard, TensorSpec, Type
from fedgraph.exchange.rpc.server import RequestContext, check_count
from fedgraph.graph.schema import EdgeType, Schema
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError

_SENDERS_A_PEER = 256


def labels(schema: Schema) -> dict[Type, str]:
    """Return the name that a request gives each type's arrays: its position in `schema`, which all clients share."""
    named: dict[Type, str] = {name: str(i) for i, name in enumerate(schema.nodes)}
    return named | {edges.type: f"e{i}" for i, edges in enumerate(schema.edges)}


class ServedTensor(Protocol):
    """A tensor as a peer's request reaches it."""

    @property
    def spec(self) -> TensorSpec:
        """The tensor's description."""

    def read(self, places: np.ndarray, fields: dict[str, Any]) -> np.ndarray:
        """Return the rows at `places`, for a request with the header `fields`."""

    def write(self, sender: str, places: np.ndarray, values: np.ndarray, fields: dict[str, Any]) -> None:
        """Apply the `values` that the peer `sender` pushes to `places`, in a request with the header `fields`."""


@dataclass
class RegisteredTensor:
    """A tensor that a user made through `TensorStore`, as a `ServedTensor`.

    Attributes:
        shard: This client's rows.
        nodes: [rows] the local id of each row's node, or of its edge's target, for the ledger.
        private: Whether it is hidden from peers.
        handlers: The function for each kind of push.
        opened: For each kind of push, the peers that may make it.
    """

    shard: Shard
    nodes: np.ndarray
    private: bool
    handlers: dict[str, Handler] = field(default_factory=lambda: dict(BUILT_IN))
    opened: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def spec(self) -> TensorSpec:
        """The spec of the tensor's shard."""
        return self.shard.spec

    def read(self, places: np.ndarray, fields: dict[str, Any]) -> np.ndarray:
        """Return a copy of the rows at `places`. The request's `fields` make no difference."""
        return self.shard.read(places)

    def write(self, sender: str, places: np.ndarray, values: np.ndarray, fields: dict[str, Any]) -> None:
        """Apply `values` at `places` by the kind of push in `fields`, if the owner has opened that kind to `sender`."""
        if not isinstance(how := fields.get("how"), str) or sender not in self.opened.get(how, ()):
            raise CallError(
                Fault.FORBIDDEN,
                f"The owner has not opened {self.spec.name} to {sender} for pushes of the kind {how!r:.50}.",
            )
        self.shard.write(places, values, self.handlers[how])


class PushLog:
    """Remembers which pushes were applied, so that one that is sent again is not applied twice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._senders: dict[str, OrderedDict[str, tuple[int, set[int]]]] = {}

    def once(self, peer: str, ticket: Any, apply: Callable[[], None]) -> None:
        """Call `apply`, unless the push with this `ticket` from `peer` has been applied.

        A ticket holds the id of a `Pusher`, the push's number, and a number below which that one retries none.
        """
        match ticket:
            case [str(sender), int(number), int(floor)] if len(sender) <= 64:
                pass
            case _:
                raise WireError("the push has no ticket")
        with self._lock:
            senders = self._senders.setdefault(peer, OrderedDict())
            earlier, applied = senders.pop(sender, (0, set()))
            floor = max(floor, earlier)
            applied = {done for done in applied if done >= floor}
            senders[sender] = floor, applied
            if len(senders) > _SENDERS_A_PEER:
                senders.popitem(last=False)
            if number >= floor and number not in applied:
                apply()
                applied.add(number)


class TensorRegistry:
    """The tensors that a client serves in one run.

    Attributes:
        entries: The user's tensors, by name and type.
        finders: By name, the functions that look a tensor up from a request's fields, as for a run's embeddings.
        pushes: The pushes that were applied.
    """

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Type], RegisteredTensor] = {}
        self.finders: dict[str, Callable[[Type, dict[str, Any]], ServedTensor]] = {}
        self.pushes = PushLog()

    def shown(self) -> list[TensorSpec]:
        """Return the specs of the user's tensors that are not private."""
        return [entry.spec for entry in list(self.entries.values()) if not entry.private]

    def reach(
        self, context: RequestContext, name: Any, request: Packet
    ) -> tuple[ServedTensor, np.ndarray, str, np.ndarray] | None:
        """Find the tensor called `name`, and the rows of it that a peer's `request` names, in the owner's `context`.

        Returns:
            The tensor, the places of those rows, and the type and local ids of the own nodes concerned. None if there
                is no such tensor. A private one looks the same to a peer.
        """
        named = [(of, label) for of, label in labels(context.partition.schema).items() if label in request.arrays]
        if len(named) != 1 or not isinstance(name, str):
            return None
        ((of, label),) = named
        entry = self.entries.get((name, of))
        if name in self.finders and isinstance(of, str):
            tensor = self.finders[name](of, request.fields)
        elif entry is not None and not entry.private:
            tensor = entry
        else:
            return None
        if not isinstance(of, EdgeType):
            rows = context.own_rows(request)[of]
            return tensor, rows, of, rows
        assert entry is not None
        keys = request.integers(label)
        check_count(len(keys))
        places = entry.shard.find(keys)
        if strays := np.count_nonzero(places < 0):
            raise WireError(f"{strays} of the ids are not among the edges of {context.partition.name}")
        return tensor, places, of.target, entry.nodes[places]
