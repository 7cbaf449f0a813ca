"""The calling end of RPCs between clients: fan-out to the owners of some nodes, retries, and what happens when a peer
stays silent.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.graph.schema import Schema
from fedgraph.graph.views import WHOLE, View
from fedgraph.transport.channel import CallError, Channel, Fault, Party, failed, giving_way
from fedgraph.transport.wire import Packet, WireError, decode, encode

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


Places = dict[str, np.ndarray]  # node type -> positions among the nodes asked for


class Counters:
    """Named totals that a client reports with each round, such as bytes and retries. Safe for many threads."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = defaultdict(int)
        self._lock = threading.Lock()

    def add(self, name: str, amount: float = 1) -> None:
        """Add `amount` to the total called `name`."""
        with self._lock:
            self._counts[name] += amount

    def take(self) -> dict[str, float]:
        """Return the totals, and start again from zero."""
        with self._lock:
            counts = dict(self._counts)
            self._counts.clear()
        return counts


class NodeRefs(NamedTuple):
    """Some nodes of one type, wherever they are stored.

    Attributes:
        keys: int64 [nodes] their keys.
        owners: [nodes] each one's owner, as a position in the partition's list of clients.
    """

    keys: np.ndarray
    owners: np.ndarray


def request_for(schema: Schema, nodes: Mapping[str, NodeRefs], places: Places, **fields: Any) -> Packet:
    """Make a request about some nodes, which the owner reads with `RequestContext.own_rows`.

    Args:
        schema: The graph's schema. A type is named by its position in it, since all clients share it.
        nodes: Nodes by type.
        places: Which of them the request is about.
        **fields: The request's header, with its `kind`.
    """
    keys = {str(i): nodes[name].keys[places[name]] for i, name in enumerate(schema.nodes) if name in places}
    return Packet(fields, keys)


@dataclass
class Call:
    """A request that has been started and may be sent again.

    Attributes:
        peer: The recipient's name.
        kind: The kind of RPC.
        payload: The encoded request.
        deadline: The `time.monotonic()` after which it is given up.
        future: The reply to the latest attempt. None if nothing was sent, because the peer is being skipped.
    """

    peer: str
    kind: str
    payload: bytes
    deadline: float
    future: Future[bytes] | None = None

    @property
    def answered(self) -> bool:
        """Whether the latest attempt has succeeded."""
        return self.future is not None and self.future.done() and self.future.exception() is None

    def cancel(self) -> None:
        """Stop waiting for the reply."""
        if self.future is not None:
            self.future.cancel()


@dataclass
class _Round:
    """The current round's number, and the peers that are skipped for the rest of it."""

    number: int = 0
    down: set[str] = field(default_factory=set)


class ExchangeConfig(Protocol):
    """The settings that govern calls to peers. `fedgraph.training.modes` has the exchanges themselves."""

    @property
    def timeout(self) -> float:
        """The seconds for which a call is retried."""

    @property
    def skips(self) -> bool:
        """Whether a client goes on when a peer is away."""

    @property
    def in_step(self) -> bool:
        """Whether clients compute each layer together, so that none can be skipped."""


@dataclass(eq=False)
class RpcClient:
    """Sends one client's requests to its peers. Each passes the client's own gate first.

    Attributes:
        channel: The transport.
        gate: This client's gate.
        clients: The names of all clients, this one included. An owner is a position in this list.
        config: The timeout, and whether a silent peer is skipped.
        counters: Where bytes, calls, retries, waits and skipped nodes are counted.
        stopping: Set when the client shuts down, which ends retries.
        view: The view of their partitions from which owners answer.
        half: Whether owners are asked to send features in half precision.
    """

    channel: Channel
    gate: Gate
    clients: Sequence[str]
    config: ExchangeConfig
    counters: Counters
    stopping: threading.Event
    view: View = WHOLE
    half: bool = False
    _round: _Round = field(default_factory=_Round)  # shared with the copies that `viewing` makes

    @property
    def others(self) -> list[int]:
        """Every owner but this client."""
        return [owner for owner, name in enumerate(self.clients) if name != self.gate.name]

    def viewing(self, view: View) -> Self:
        """Return a client for the same peers and rounds, whose requests are answered from `view`."""
        return replace(self, view=view)

    def begin_round(self, number: int, absent: Iterable[str] = ()) -> None:
        """Start the round `number`. Under `on_failure=skip`, a silent peer is waited for once a round.

        Args:
            number: The round, which each request carries for the owner's ledger.
            absent: The clients that the server knows to be away. Under `skip`, they are not waited for at all.
        """
        self._round.number = number
        self._round.down = set(absent) if self.config.skips else set()

    def start(self, peer: str, request: Packet) -> Call:
        """Send `request` to the client named `peer`, without waiting. Pass the result to `finish`."""
        payload = encode(Packet({"round": self._round.number} | request.fields | self._view_fields, request.arrays))
        call = Call(peer, request.fields["kind"], payload, time.monotonic() + self.config.timeout)
        if peer not in self._round.down:
            self._send(call)
        return call

    def finish(self, call: Call, unpack: Callable[[Packet], T]) -> T | None:
        """Wait for a reply, with retries until the deadline.

        Args:
            call: What `start` returned.
            unpack: Reads the reply, and raises `WireError` if it is malformed.

        Returns:
            What `unpack` returned, or None if the peer is being skipped.

        Raises:
            InputError: An owner does not consent, or its policy withholds the answer and the run does not skip.
            RunError: The peer did not answer properly, and the run does not skip.
        """
        if call.future is None:
            return None
        began = time.monotonic()
        try:
            payload = self._wait(call)
            # The owner's gate counted these bytes too. The caller reports them, as only it knows their round.
            self.counters.add("exchange_bytes", len(payload))
            return unpack(decode(payload))
        except WireError as error:
            problem = f"sent a malformed reply: {error}"
        except TimeoutError:
            call.future.cancel()
            problem = f"did not answer within exchange.timeout={self.config.timeout:g} s"
        except CallError as error:
            if error.fault == Fault.FORBIDDEN:
                raise InputError(str(error)) from None
            if error.fault == Fault.WITHHELD and not self.config.skips:
                raise InputError(f"{error}.{self._or_skip('those nodes')}") from None
            if error.retryable:
                problem = f"was out of reach for exchange.timeout={self.config.timeout:g} s: {error}"
            else:
                problem = f"{'failed' if error.fault == Fault.FAILED else 'refused'} a call: {error}"
        finally:
            self.counters.add("waiting_seconds", time.monotonic() - began)
        if not self.config.skips or self.stopping.is_set():
            raise RunError(f"The peer {call.peer} {problem}.{self._or_skip('it')}")
        if call.peer not in self._round.down:
            self._round.down.add(call.peer)
            log.warning("%s goes on without %s, which %s.", self._log_prefix(), call.peer, problem)
        return None

    def settled(self, call: Call) -> bool:
        """Whether `finish` would return for `call` without waiting. A call that is worth another try is sent again."""
        if call.future is None or not call.future.done():
            return call.future is None
        error = call.future.exception()
        if not isinstance(error, CallError) or not error.retryable:
            return True
        self.counters.add("retries")
        self._send(call)
        return False

    def ask(
        self,
        owners: Mapping[str, np.ndarray],
        wanted: Places,
        limit: int,
        request: Callable[[Places], Packet],
        unpack: Callable[..., T],
        lost: Places,
    ) -> Iterator[tuple[Places, T]]:
        """Send a request about some nodes to each of their owners now, and read the replies lazily.

        Args:
            owners: The owner of each node, by node type.
            wanted: Which of those nodes to ask about. None of them may be this client's.
            limit: The most nodes in one request. An owner with more gets further requests, one at a time.
            request: Makes the request for some of the places in `wanted`.
            unpack: Reads a reply, given those places as `asked`.
            lost: Receives the places whose owner was skipped, as the replies are read.

        Returns:
            The places of each request with its unpacked reply, in the owners' order.
        """
        by_owner: dict[int, Places] = {}
        for node_type, places in wanted.items():
            if len(places):
                held_by = owners[node_type][places]
                for owner in np.bincount(held_by).nonzero()[0].tolist():
                    by_owner.setdefault(owner, {})[node_type] = places[held_by == owner]
        if not by_owner:
            return iter(())
        portions = [[(owner, places) for places in _portions(by_owner[owner], limit)] for owner in sorted(by_owner)]
        # A wave has one request for each owner, and is sent only when the one before has been read.
        waves = (
            [(places, self.start(self.clients[owner], request(places))) for owner, places in filter(None, wave)]
            for wave in zip_longest(*portions)
        )
        first = next(waves, [])
        return self._replies(chain(first, chain.from_iterable(waves)), unpack, lost)

    def ask_owners(self, requests: Mapping[int, Packet], unpack: Callable[..., T]) -> dict[int, T]:
        """Send one request to each of some owners, and return the replies of those that were not skipped.

        Args:
            requests: The request for each owner.
            unpack: Reads a reply, given its sender as `owner`.
        """
        calls = {owner: self.start(self.clients[owner], packet) for owner, packet in requests.items()}
        replies = {}
        for owner, call in calls.items():
            if (reply := self.finish(call, partial(unpack, owner=owner))) is None:
                self.skipped(call.peer, 1)
            else:
                replies[owner] = reply
        return replies

    def skipped(self, peer: str, nodes: int) -> None:
        """Count `nodes` nodes of `peer` that the round goes on without."""
        self.counters.add(f"skipped/{peer}", nodes)

    @cached_property
    def _view_fields(self) -> dict[str, Any]:
        return {} if self.view == WHOLE else {"view": self.view.plain()}

    def _replies(
        self, calls: Iterable[tuple[Places, Call]], unpack: Callable[..., T], lost: Places
    ) -> Iterator[tuple[Places, T]]:
        for places, call in calls:
            if (reply := self.finish(call, partial(unpack, asked=places))) is not None:
                yield places, reply
                continue
            self.skipped(call.peer, sum(map(len, places.values())))
            for node_type, at in places.items():
                lost[node_type] = np.concatenate([lost.get(node_type, at[:0]), at])

    def _or_skip(self, what: str) -> str:
        return "" if self.config.in_step else f" To go on without {what}, set exchange.on_failure=skip."

    def _log_prefix(self) -> str:
        return f"Round {self._round.number}: {self.gate.name}"

    def _send(self, call: Call) -> None:
        try:
            payload = self.gate.release(call.kind, Party.at(call.peer), call.payload)
        except CallError as error:  # this client's own policy
            call.future = failed(error.fault, str(error))
            return
        call.future = self.channel.call(call.peer, payload)
        self.counters.add("exchange_bytes", len(call.payload))
        self.counters.add("calls")

    def _wait(self, call: Call) -> bytes:
        pause = _FIRST_PAUSE
        while True:
            assert call.future is not None
            try:
                return call.future.result(max(0, call.deadline - time.monotonic()))
            except CallError as error:
                if not error.retryable or time.monotonic() + pause > call.deadline:
                    raise
                with giving_way():
                    if self.stopping.wait(pause):
                        raise
                if pause == _FIRST_PAUSE:
                    log.warning("%s tries %s again: %s.", self._log_prefix(), call.peer, error)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self.counters.add("retries")
            self._send(call)


def _portions(places: Places, limit: int) -> Iterator[Places]:
    """Split `places` into parts of at most `limit` nodes."""
    if sum(map(len, places.values())) <= limit:
        yield places
        return
    for node_type, at in places.items():
        for start in range(0, len(at), limit):
            yield {node_type: at[start : start + limit]}
