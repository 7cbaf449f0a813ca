"""Counts that a client reports with each round.

Calling peers: the deadline, the retries, and what happens when one stays silent.

Asking about nodes: one call to each of their owners.
"""

import copy
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.graph.schema import Schema
from fedgraph.graph.views import WHOLE, View
from fedgraph.transport.channel import CallError, Channel, Fault, Party, failed, giving_way
from fedgraph.transport.wire import Packet, WireError, decode, encode


class Counters:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._counts[name] += amount  # type: ignore[assignment]

    def take(self) -> dict[str, float]:
        """The counts since the last call."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return dict(counts)


log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


Keys = Mapping[str, np.ndarray]
Places = dict[str, np.ndarray]  # node type -> positions among the nodes asked for


class NodeRefs(NamedTuple):
    """Nodes of one type."""

    keys: np.ndarray
    owners: np.ndarray


def request_for(schema: Schema, keys: Keys, **fields: Any) -> Packet:
    """Types go by their place in the schema, which all clients share."""
    return Packet(fields, {str(i): keys[name] for i, name in enumerate(schema.nodes) if name in keys})


@dataclass
class Call:
    peer: str
    kind: str
    payload: bytes
    deadline: float
    future: Future[bytes] | None = None

    @property
    def answered(self) -> bool:
        return self.future is not None and self.future.done() and self.future.exception() is None

    def cancel(self) -> None:
        if self.future is not None:
            self.future.cancel()


@dataclass
class _Round:
    number: int = 0
    down: set[str] = field(default_factory=set)


class ExchangeConfig(Protocol):
    """The settings that govern calls to peers. `fedgraph.training.modes` has the exchanges themselves."""

    @property
    def name(self) -> str:
        """The value of `allow` by which an owner consents."""

    @property
    def timeout(self) -> float:
        """The seconds for which a call is retried."""

    @property
    def skips(self) -> bool:
        """Whether a client goes on when a peer is away."""

    @property
    def in_step(self) -> bool:
        """Whether clients compute each layer together, so that none can be skipped."""


class RpcClient:
    """`stopping` ends retries when the client shuts down. Owners answer from `view` of their partitions.

    With `half`, they are asked to send features in half precision.
    """

    def __init__(
        self,
        channel: Channel,
        gate: Gate,
        clients: Sequence[str],
        settings: ExchangeConfig,
        counters: Counters,
        stopping: threading.Event,
        view: View = WHOLE,
        half: bool = False,
    ) -> None:
        self._view = {} if view == WHOLE else {"view": view.plain()}
        self._channel, self.gate, self._settings, self.stopping = channel, gate, settings, stopping
        self.name, self.counters, self.half = gate.name, counters, half
        self.clients = clients
        self._round = _Round()

    def viewing(self, view: View) -> Self:
        """The same peers, in the same round, answering from another view."""
        other = copy.copy(self)
        other._view = {} if view == WHOLE else {"view": view.plain()}
        return other

    def begin_round(self, number: int, absent: Iterable[str] = ()) -> None:
        """Under `skip`, a peer is waited for once a round, and not at all if the server knows that it is away."""
        self._round.number = number
        self._round.down = set(absent) if self._settings.skips else set()

    def start(self, peer: str, request: Packet) -> Call:
        payload = encode(Packet({"round": self._round.number} | request.fields | self._view, request.arrays))
        call = Call(peer, request.fields["kind"], payload, time.monotonic() + self._settings.timeout)
        if peer not in self._round.down:
            self._send(call)
        return call

    def finish(self, call: Call, unpack: Callable[[Packet], T]) -> T | None:
        """The reply, or None if the peer is being skipped."""
        if call.future is None:
            return None
        began = time.monotonic()
        try:
            payload = self._wait(call)
            # The owner's gate counted these bytes too. The asker reports them, as only it knows their round.
            self.counters.add("exchange_bytes", len(payload))
            return unpack(decode(payload))
        except WireError as error:
            problem = f"sent a malformed reply: {error}"
        except TimeoutError:
            call.future.cancel()
            problem = f"did not answer within exchange.timeout={self._settings.timeout:g} s"
        except CallError as error:
            if error.fault == Fault.FORBIDDEN:
                raise InputError(str(error)) from None
            if error.fault == Fault.WITHHELD and not self._settings.skips:
                raise InputError(f"{error}.{self._or_skip('those nodes')}") from None
            if error.passing:
                problem = f"was out of reach for exchange.timeout={self._settings.timeout:g} s: {error}"
            else:
                problem = f"{'failed' if error.fault == Fault.FAILED else 'refused'} a call: {error}"
        finally:
            self.counters.add("waiting_seconds", time.monotonic() - began)
        if not self._settings.skips or self.stopping.is_set():
            raise RunError(f"The peer {call.peer} {problem}.{self._or_skip('it')}")
        if call.peer not in self._round.down:
            self._round.down.add(call.peer)
            log.warning("Round %d: %s goes on without %s, which %s.", self._round.number, self.name, call.peer, problem)
        return None

    def settled(self, call: Call) -> bool:
        """Whether `finish` would not wait. A call that is worth another try is sent again."""
        if call.future is None or not call.future.done():
            return call.future is None
        error = call.future.exception()
        if not isinstance(error, CallError) or not error.passing:
            return True
        self.counters.add("retries")
        self._send(call)
        return False

    def ask(
        self,
        nodes: Mapping[str, NodeRefs],
        wanted: Places,
        most: int,
        request: Callable[..., Packet],
        unpack: Callable[..., T],
        lost: Places,
        beside: Mapping[str, Keys] | None = None,
    ) -> Iterator[tuple[Places, T]]:
        """Send one call to each owner now, and return the replies, in the owners' order, as they are read.

        An owner with more than `most` nodes gets further calls, one at a time. `request` is given an owner's
        keys and, if there are arrays `beside` the nodes, its part of those.
        """
        by_owner: dict[int, Places] = {}
        for node_type, places in wanted.items():
            owners = nodes[node_type].owners[places]
            for owner in np.flatnonzero(np.bincount(owners)):
                by_owner.setdefault(int(owner), {})[node_type] = places[owners == owner]
        if not by_owner:
            return iter(())
        names = [self.clients[owner] for owner in sorted(by_owner)]
        waves = zip_longest(*(_portions(by_owner[owner], most) for owner in sorted(by_owner)))

        def packet(places: Places) -> Packet:
            keys = {kind: nodes[kind].keys[at] for kind, at in places.items()}
            if not beside:
                return request(keys)
            return request(keys, {name: {k: of[k][at] for k, at in places.items()} for name, of in beside.items()})

        def start(wave: Sequence[Places | None]) -> list:
            return [(at, self.start(name, packet(at))) for name, at in zip(names, wave, strict=True) if at]

        def replies(calls: list) -> Iterator[tuple[Places, T]]:
            while calls:
                for places, call in calls:
                    if (reply := self.finish(call, partial(unpack, asked=places))) is not None:
                        yield places, reply
                        continue
                    self.skipped(call.peer, sum(map(len, places.values())))
                    for node_type, at in places.items():
                        lost[node_type] = np.concatenate([lost.get(node_type, at[:0]), at])
                calls = start(next(waves, [None] * len(names)))

        return replies(start(next(waves)))

    @property
    def others(self) -> list[int]:
        """The owners that can be called."""
        return [owner for owner, name in enumerate(self.clients) if name != self.name]

    def ask_owners(self, requests: Mapping[int, Packet], unpack: Callable[..., T]) -> dict[int, T]:
        """One call to each of these owners. Those that were skipped are left out."""
        replies = {}
        calls = {owner: self.start(self.clients[owner], packet) for owner, packet in requests.items()}
        for owner, call in calls.items():
            if (reply := self.finish(call, partial(unpack, owner=owner))) is None:
                self.skipped(call.peer, 1)
            else:
                replies[owner] = reply
        return replies

    def skipped(self, peer: str, nodes: int) -> None:
        self.counters.add(f"skipped/{peer}", nodes)

    def _or_skip(self, what: str) -> str:
        return "" if self._settings.in_step else f" To go on without {what}, set exchange.on_failure=skip."

    def _send(self, call: Call) -> None:
        try:
            payload = self.gate.release(call.kind, Party.at(call.peer), call.payload)
        except CallError as error:  # this client's own policy
            call.future = failed(error.fault, str(error))
            return
        call.future = self._channel.call(call.peer, payload)
        self.counters.add("exchange_bytes", len(call.payload))
        self.counters.add("calls")

    def _pause(self, seconds: float) -> bool:
        """Whether the client is shutting down."""
        with giving_way():
            return self.stopping.wait(seconds)

    def _wait(self, call: Call) -> bytes:
        pause = _FIRST_PAUSE
        while True:
            assert call.future is not None
            try:
                return call.future.result(max(0, call.deadline - time.monotonic()))
            except CallError as error:
                if not error.passing or time.monotonic() + pause > call.deadline or self._pause(pause):
                    raise
                if pause == _FIRST_PAUSE:
                    log.warning("Round %d: %s tries %s again: %s.", self._round.number, self.name, call.peer, error)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self.counters.add("retries")
            self._send(call)


def _portions(places: Places, most: int) -> Iterator[Places]:
    if sum(map(len, places.values())) <= most:
        yield places
        return
    for node_type, at in places.items():
        for start in range(0, len(at), most):
            yield {node_type: at[start : start + most]}
