"""The tensors that an owner holds beside its partition, and what peers may do with them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedgraph.exchange.kvstore.shard import BUILT_IN, Handler, Shard, TensorSpec, Type
from fedgraph.exchange.rpc.server import RequestContext
from fedgraph.graph.schema import EdgeType, Schema
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError

_SENDERS_A_PEER = 256


def labels(schema: Schema) -> dict[Type, str]:
    """What a call names each type's arrays. Types go by their place in the schema, which all clients share."""
    named: dict[Type, str] = {name: str(i) for i, name in enumerate(schema.nodes)}
    return named | {edges.type: f"e{i}" for i, edges in enumerate(schema.edges)}


class Held(Protocol):
    """A tensor as a peer's call reaches it. `fields` are the call's."""

    @property
    def spec(self) -> TensorSpec: ...

    def read(self, places: np.ndarray, fields: dict[str, Any]) -> np.ndarray: ...

    def write(self, sender: str, places: np.ndarray, values: np.ndarray, fields: dict[str, Any]) -> None: ...


@dataclass
class RegisteredTensor:
    """`opened` says, for each kind of push, which peers may make it. `nodes` has each row's own node."""

    shard: Shard
    nodes: np.ndarray
    private: bool
    handlers: dict[str, Handler] = field(default_factory=lambda: dict(BUILT_IN))
    opened: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def spec(self) -> TensorSpec:
        return self.shard.spec

    def read(self, places: np.ndarray, fields: dict[str, Any]) -> np.ndarray:
        return self.shard.read(places)

    def write(self, sender: str, places: np.ndarray, values: np.ndarray, fields: dict[str, Any]) -> None:
        if not isinstance(how := fields.get("how"), str) or sender not in self.opened.get(how, ()):
            raise CallError(
                Fault.FORBIDDEN,
                f"The owner has not opened {self.spec.name} to {sender} for pushes of the kind {how!r:.50}.",
            )
        self.shard.write(places, values, self.handlers[how])


class Receipts:
    """Which pushes were applied. A sender numbers its pushes, and says below which number it retries none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._senders: dict[str, OrderedDict[str, tuple[int, set[int]]]] = {}

    def once(self, peer: str, ticket: Any, apply: Callable[[], None]) -> None:
        match ticket:
            case [str() as sender, int() as number, int() as floor] if len(sender) <= 64:
                pass
            case _:
                raise WireError("the push has no ticket")
        with self._lock:
            senders = self._senders.setdefault(peer, OrderedDict())
            earlier, applied = senders.pop(sender, (0, set()))
            floor = max(floor, earlier)
            senders[sender] = floor, (applied := {one for one in applied if one >= floor})
            if len(senders) > _SENDERS_A_PEER:
                senders.popitem(last=False)
            if number >= floor and number not in applied:
                apply()
                applied.add(number)


class TensorRegistry:
    """`finders` stand for tensors that are looked up by a call's fields, such as a run's embeddings."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Type], RegisteredTensor] = {}
        self.finders: dict[str, Callable[[Type, dict[str, Any]], Held]] = {}
        self.receipts = Receipts()

    def shown(self) -> list[TensorSpec]:
        return [entry.spec for entry in list(self.entries.values()) if not entry.private]

    def reach(
        self, visit: RequestContext, name: Any, request: Packet
    ) -> tuple[Held, np.ndarray, str, np.ndarray] | None:
        """The tensor that a call names and its rows, then the type and local ids of the own nodes concerned.

        None if there is no such tensor. A private one looks the same to a peer.
        """
        named = [(of, label) for of, label in labels(visit.partition.schema).items() if label in request.arrays]
        if len(named) != 1 or not isinstance(name, str):
            return None
        ((of, label),) = named
        entry = self.entries.get((name, of))
        if name in self.finders and isinstance(of, str):
            held = self.finders[name](of, request.fields)
        elif entry is not None and not entry.private:
            held = entry
        else:
            return None
        if not isinstance(of, EdgeType):
            rows = visit.own_rows(request)[of]
            return held, rows, of, rows
        assert entry is not None
        if len(keys := request.integers(label)) > limits.IDS_A_REQUEST:
            raise WireError(f"the request names {len(keys)} ids, and the limit is {limits.IDS_A_REQUEST}")
        places = entry.shard.find(keys)
        if strays := np.count_nonzero(places < 0):
            raise WireError(f"{strays} of the ids are not among the edges of {visit.partition.name}")
        return held, places, of.target, entry.nodes[places]
