"""The RPC interface of every transport: send bytes to a named party, and get bytes back.

A caller holds a `Channel`, and each client answers through a `Dispatcher`. `LocalChannel` and `LocalDispatcher` are
the transport of a simulation, where every party is in this process.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from typing import Literal, NamedTuple, Protocol, get_args

from fedgraph.errors import FedgraphError, InputError
from fedgraph.machine import OUT_OF_MEMORY, is_out_of_memory
from fedgraph.transport import limits
from fedgraph.transport.wire import WireError
from fedgraph.workers import DaemonThreadPool

log = logging.getLogger(__name__)

SERVER = ""  # no client has the empty name

# A client holds a partition. A computing party works on secret shares and holds no data.
Role = Literal["client", "compute"]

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
    @lru_cache(maxsize=4096)
    def at(cls, address: str) -> "Party":
        """The party that has this `address`."""
        if _SEPARATOR not in address:
            return cls(address)
        match address.split(_SEPARATOR):
            case [name, role, rank] if role in get_args(Role) and rank.isdecimal():
                return cls(name, role, int(rank))  # type: ignore[arg-type]
        return cls(address)

    def __str__(self) -> str:
        details = ([self.role] if self != Party(self.name) else []) + ([f"rank {self.rank}"] if self.rank else [])
        return f"{self.name} ({', '.join(details)})" if details else self.name


SERVER_PARTY = Party("server", "compute")  # the server, as one of the computing parties


class Fault(IntEnum):
    """Why a call failed, like a gRPC status code. The values go on the wire."""

    UNREACHABLE = 1  # worth trying again
    BUSY = 2  # worth trying again
    REFUSED = 3  # malformed, or past a limit
    FORBIDDEN = 4  # the owner does not consent
    FAILED = 5  # the other side raised
    WITHHELD = 6  # the owner's policy keeps back what this call needs


class CallError(Exception):
    """The failure of a call.

    Args:
        fault: Its cause.
        message: The text for the caller, in which "it" is the callee.
    """

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault

    @property
    def retryable(self) -> bool:
        """Whether the fault may be transient, so that the call is worth retrying."""
        return self.fault in (Fault.UNREACHABLE, Fault.BUSY)


class Channel(Protocol):
    """The calling side of a transport."""

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Send `payload` to the party whose address is `to`, and return a future of the reply.

        It never waits for the other party. The future fails with `CallError`; cancel it to give up.
        """


def failed(fault: Fault, message: str) -> Future[bytes]:
    """Return a future that has already failed with a `CallError` of this `fault` and `message`."""
    future: Future[bytes] = Future()
    future.set_exception(CallError(fault, message))
    return future


def oversized(size: int, what: str) -> CallError:
    """Return the error for a message of `size` bytes that is over the limit. `what` names it, as in "the call"."""
    return CallError(Fault.REFUSED, f"{what} has {size} bytes, and the limit is {limits.MESSAGE_BYTES}")


class Dispatcher:
    """The answering side of a transport: it runs a client's handlers for incoming calls.

    The server's calls are handled one at a time, in order. Peers' calls are handled on other threads, so that a client
    answers them while it trains.

    Args:
        name: The client's name, for threads and the log.
        answer_peer: Maps a sender's address and its payload to the reply.
        answer_server: Maps the server's payload to the reply. Without it, the server's calls go to `answer_peer` too.
        threads: How many peers' calls are handled at once.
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
        self._server_worker = DaemonThreadPool(1, name)
        self._peer_workers = DaemonThreadPool(threads, f"{name} serving")
        self._in_flight: Counter[str] = Counter()
        self._idle = threading.Condition()

    def submit(self, sender: str, payload: bytes) -> Future[bytes]:
        """Queue the `payload` of a call from `sender`, and return a future of the reply. It fails with `CallError`."""
        if len(payload) > limits.MESSAGE_BYTES:
            return failed(Fault.REFUSED, str(oversized(len(payload), "the call")))
        with self._idle:
            if self._in_flight[sender] >= limits.CALLS_IN_FLIGHT:
                return failed(Fault.BUSY, f"it takes at most {limits.CALLS_IN_FLIGHT} calls in flight from one caller")
            self._in_flight[sender] += 1
        future = (self._server_worker if sender == SERVER else self._peer_workers).submit(self.answer, sender, payload)
        future.add_done_callback(lambda _: self._finished(sender))
        return future

    def close(self, patience: float = 0) -> bool:
        """Stop the threads, wait up to `patience` seconds for the server's calls in flight, and say if they ended."""
        self._server_worker.close()
        self._peer_workers.close()
        with self._idle:
            return self._idle.wait_for(lambda: not self._in_flight[SERVER], patience)

    def _finished(self, sender: str) -> None:
        with self._idle:
            self._in_flight[sender] -= 1
            self._idle.notify_all()

    def answer(self, sender: str, payload: bytes) -> bytes:
        """Return the reply to `sender`'s `payload`, made right here, or raise a `CallError` that is safe to send."""
        try:
            reply = self._answer_server(payload) if sender == SERVER else self.answer_peer(sender, payload)
            if len(reply) > limits.MESSAGE_BYTES:
                raise oversized(len(reply), "the reply")
            return reply
        except (CallError, WireError) as error:
            log.warning("%s refused a call from %s: %s", self._name, sender or "the server", error)
            raise CallError(error.fault if isinstance(error, CallError) else Fault.REFUSED, str(error)) from None
        except FedgraphError as error:
            log.warning("%s could not answer %s: %s", self._name, sender or "the server", error)
            # The caller then fails with the status that the owner would, whichever of them comes to it first.
            fault = Fault.WITHHELD if isinstance(error, InputError) else Fault.FAILED
            raise CallError(fault, f"{self._name} cannot use one of its own files, which its log names") from None
        except Exception as error:
            if is_out_of_memory(error):
                log.warning("%s could not answer %s. %s", self._name, sender or "the server", OUT_OF_MEMORY)
                raise CallError(Fault.FAILED, "its memory ran out") from None
            # The error's text could quote the owner's data, so it stays in the owner's log.
            log.exception("%s could not answer %s", self._name, sender or "the server")
            raise CallError(Fault.FAILED, f"it raised {type(error).__name__}; its log has the details") from None


_held = threading.local()  # `turns` is the semaphore of a `LocalDispatcher`, while this thread holds it


@contextmanager
def giving_way() -> Iterator[None]:
    """Wrap a wait for other clients' work. In a simulation, they get this thread's turn meanwhile."""
    turns = getattr(_held, "turns", None)
    _held.turns = None
    if turns is not None:
        turns.release()
    try:
        yield
    finally:
        if turns is not None:
            turns.acquire()  # the round's deadline covers this wait
        _held.turns = turns


class LocalDispatcher(Dispatcher):
    """The dispatcher of a simulated client, one of perhaps hundreds whose threads would otherwise fight for the GIL.

    Clients take turns at the server's messages, and a peer's call is answered on the caller's thread. That cannot
    deadlock as long as an owner's answer waits for nothing, and a client that waits for another uses `giving_way`.

    Args:
        name: As for `Dispatcher`.
        answer_peer: As for `Dispatcher`.
        answer_server: As for `Dispatcher`.
        turns: A semaphore that all clients share, which limits how many handle the server's calls at once.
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
            future.set_result(super().answer(sender, payload))
        except CallError as error:
            future.set_exception(error)
        return future

    def answer(self, sender: str, payload: bytes) -> bytes:
        with self._turns:  # the round's deadline covers this wait
            _held.turns = self._turns
            try:
                return super().answer(sender, payload)
            finally:
                _held.turns = None


@dataclass(frozen=True)
class LocalChannel:
    """A channel that hands calls straight to dispatchers in this process.

    Attributes:
        sender: The address of the party that calls.
        dispatchers: The dispatcher of each address. All parties share this one dictionary.
    """

    sender: str
    dispatchers: dict[str, Dispatcher]

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Hand `payload` to the dispatcher of the party `to`, in this process. See `Channel.call`."""
        if to not in self.dispatchers:
            return failed(Fault.UNREACHABLE, "it is not part of this simulation")
        return self.dispatchers[to].submit(self.sender, payload)

    def connected(self) -> set[str]:
        """Return the addresses that can be called."""
        return set(self.dispatchers)

    @contextmanager
    def attach(self, party: Party, dispatcher: Dispatcher) -> Iterator[Channel]:
        """Have `dispatcher` answer for a further `party` during the block, and yield that party's channel."""
        self.dispatchers[party.address] = dispatcher
        try:
            yield LocalChannel(party.address, self.dispatchers)
        finally:
            del self.dispatchers[party.address]
