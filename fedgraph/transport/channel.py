"""What every transport offers: send bytes to a named party, and get bytes back.

The transport of a simulation: every party is in this process.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Literal, NamedTuple, Protocol, get_args

from fedgraph.transport import limits
from fedgraph.transport.wire import WireError
from fedgraph.workers import Workers

log = logging.getLogger(__name__)

SERVER = ""  # no client has the empty name

# A client holds a partition. A computing party works on secret shares and holds no data. An operator submits jobs.
Role = Literal["client", "compute", "operator"]

_SEPARATOR = "\0"  # the relay admits no name that holds it


class Party(NamedTuple):
    """The identity of a process that connects to the server.

    Attributes:
        name: Its organisation's name, as in its certificate.
        role: What it does in the federation.
        rank: Which of the organisation's workers it is, counting from 0.
    """

    name: str
    role: Role = "client"
    rank: int = 0

    @property
    def address(self) -> str:
        """The string by which channels and frames name the party. For a client's first worker, it is the name."""
        return self.name if self == Party(self.name) else _SEPARATOR.join(map(str, self))

    @classmethod
    def at(cls, address: str) -> "Party":
        """The party that has this `address`."""
        match address.split(_SEPARATOR):
            case [name, role, rank] if role in get_args(Role) and rank.isdecimal():
                return cls(name, role, int(rank))  # type: ignore[arg-type]
        return cls(address)

    def __str__(self) -> str:
        return self.name if self == Party(self.name) else f"{self.name} ({self.role}, rank {self.rank})"


class Fault(IntEnum):
    UNREACHABLE = 1  # worth trying again
    BUSY = 2  # worth trying again
    REFUSED = 3  # malformed, or past a limit
    FORBIDDEN = 4  # the owner does not consent
    FAILED = 5  # the other side raised
    WITHHELD = 6  # the owner's policy keeps back what this call needs


class CallError(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault

    @property
    def passing(self) -> bool:
        return self.fault in (Fault.UNREACHABLE, Fault.BUSY)


class Channel(Protocol):
    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Never waits for the other party. The future fails with `CallError`; cancel it to give up."""


def failed(fault: Fault, message: str) -> Future[bytes]:
    future: Future[bytes] = Future()
    future.set_exception(CallError(fault, message))
    return future


def oversized(size: int, what: str) -> CallError:
    return CallError(Fault.REFUSED, f"{what} has {size} bytes, and the limit is {limits.MESSAGE_BYTES}")


class Dispatcher:
    """Where a client's incoming calls land.

    The server's are handled one at a time, in order. Peers' are handled on other threads, so that a client
    answers them while it trains. Without `answer_server`, the server's calls go to `answer_peer` too.
    """

    def __init__(
        self,
        name: str,
        answer_peer: Callable[[str, bytes], bytes],
        answer_server: Callable[[bytes], bytes] | None = None,
        threads: int = 4,
    ) -> None:
        self._name = name
        self.answer_peer = answer_peer
        self._answer_server = answer_server or partial(answer_peer, SERVER)
        self._rounds, self._peers = Workers(1, name), Workers(threads, f"{name} serving")
        self._in_flight: Counter[str] = Counter()
        self._idle = threading.Condition()

    def submit(self, sender: str, payload: bytes) -> Future[bytes]:
        if len(payload) > limits.MESSAGE_BYTES:
            return failed(Fault.REFUSED, str(oversized(len(payload), "the call")))
        with self._idle:
            if self._in_flight[sender] >= limits.CALLS_IN_FLIGHT:
                return failed(Fault.BUSY, f"it takes at most {limits.CALLS_IN_FLIGHT} calls in flight from one caller")
            self._in_flight[sender] += 1
        future = (self._rounds if sender == SERVER else self._peers).submit(self._answer, sender, payload)
        future.add_done_callback(lambda _: self._finished(sender))
        return future

    def schedule(self, job: Callable[[], None]) -> Future[None]:
        """Run `job` in turn with the server's calls: after those that have come, and before any other."""
        return self._rounds.submit(job)

    def close(self, patience: float = 0) -> None:
        self._rounds.close()
        self._peers.close()
        with self._idle:
            self._idle.wait_for(lambda: not self._in_flight[SERVER], patience)

    def _finished(self, sender: str) -> None:
        with self._idle:
            self._in_flight[sender] -= 1
            self._idle.notify_all()

    def _answer(self, sender: str, payload: bytes) -> bytes:
        try:
            reply = self._answer_server(payload) if sender == SERVER else self.answer_peer(sender, payload)
            if len(reply) > limits.MESSAGE_BYTES:
                raise oversized(len(reply), "the reply")
            return reply
        except (CallError, WireError) as error:
            log.warning("%s refused a call from %s: %s", self._name, sender or "the server", error)
            raise CallError(error.fault if isinstance(error, CallError) else Fault.REFUSED, str(error)) from None
        except Exception as error:
            # The error's text could quote the owner's data, so it stays in the owner's log.
            log.exception("%s could not answer %s", self._name, sender or "the server")
            raise CallError(Fault.FAILED, f"it raised {type(error).__name__}; its log has the details") from None


_held = threading.local()


@contextmanager
def giving_way() -> Iterator[None]:
    """For a wait on other clients' work. In a simulation, they get this thread's turn meanwhile."""
    turns, _held.turns = getattr(_held, "turns", None), None
    if turns is not None:
        turns.release()
    try:
        yield
    finally:
        if turns is not None:
            turns.acquire()  # the round's deadline covers this wait
        _held.turns = turns


class LocalDispatcher(Dispatcher):
    """A desk among hundreds in one process, whose threads would otherwise spend their time fighting for the GIL.

    Clients take `turns` at the server's messages, and a peer's call is answered on the caller's thread. That
    cannot deadlock while an owner's answer waits for nothing, and a client that waits for another gives way.
    """

    def __init__(
        self,
        name: str,
        answer_peer: Callable[[str, bytes], bytes],
        answer_server: Callable[[bytes], bytes] | None = None,
        turns: threading.Semaphore | None = None,
    ) -> None:
        super().__init__(name, answer_peer, answer_server)
        self._turns = turns or threading.Semaphore()

    def submit(self, sender: str, payload: bytes) -> Future[bytes]:
        if sender == SERVER:
            return super().submit(sender, payload)
        future: Future[bytes] = Future()
        try:
            future.set_result(super()._answer(sender, payload))
        except CallError as error:
            future.set_exception(error)
        return future

    def _answer(self, sender: str, payload: bytes) -> bytes:
        with self._turns:  # the round's deadline covers this wait
            _held.turns = self._turns
            try:
                return super()._answer(sender, payload)
            finally:
                _held.turns = None


@dataclass(frozen=True)
class LocalChannel:
    """The channel of `sender`. All parties share one dictionary of desks."""

    sender: str
    dispatchers: dict[str, Dispatcher]

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        if to not in self.dispatchers:
            return failed(Fault.UNREACHABLE, "it is not part of this simulation")
        return self.dispatchers[to].submit(self.sender, payload)

    def connected(self) -> set[str]:
        return set(self.dispatchers)
