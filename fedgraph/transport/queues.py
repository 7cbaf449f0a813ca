"""What both ends of a stream keep: the frames that wait to be sent, and the calls that wait for an answer."""

import itertools
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Protocol

from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, failed, oversized
from fedgraph.transport.frames import Frame, Kind

# What a queued frame costs beyond its payload, so that a flood of empty ones is bounded too.
_FRAME_OVERHEAD = 1024


class Receiver(Protocol):
    """Whatever takes a client's incoming calls: a `Dispatcher`, or a wrapper around one."""

    def submit(self, sender: str, payload: bytes) -> Future[bytes]:
        """Take the `payload` of a call from `sender`, and return a future of the reply."""


class Outbox:
    """The send queue of one connection. Adding a frame never blocks, so a slow reader stalls nobody else."""

    def __init__(self) -> None:
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._backlog = 0
        self._closed = False

    def put(self, frame: Frame) -> bool:
        """Queue `frame`. Return False if the connection has closed or is too far behind."""
        with self._lock:
            if self._closed or self._backlog + frame.size > limits.BACKLOG_BYTES:
                return False
            self._backlog += frame.size + _FRAME_OVERHEAD
            self._frames.put(frame)
            return True

    def close(self, last: Frame | None = None) -> None:
        """End the stream after the queued frames, and after `last` if it is given."""
        with self._lock:
            if last is not None and not self._closed:
                self._frames.put(last)
            self._closed = True
            self._frames.put(None)

    def chunks(self) -> Iterator[bytes]:
        """Yield the queued frames as gRPC messages until `close`, which the end of the connection brings about."""
        while (frame := self._frames.get()) is not None:
            yield from frame.chunks()
            with self._lock:
                self._backlog -= frame.size + _FRAME_OVERHEAD
            del frame  # it may be large, and the next one far off


class PendingCalls:
    """The futures of the calls that await an answer, by callee and call number."""

    def __init__(self) -> None:
        # A random start, so that a restarted process never takes an answer meant for its predecessor.
        self._numbers = itertools.count(secrets.randbits(62))
        self._waiting: dict[tuple[str, int], Future[bytes]] = {}

    def start(self, outbox: Outbox | None, callee: str, party: str, payload: bytes) -> Future[bytes]:
        """Send a call, and return a future of its reply.

        Args:
            outbox: The connection to send it on. If it is None or refuses the frame, the future fails.
            callee: The address from which the answer must come.
            party: The frame's `party`.
            payload: The request.
        """
        if len(payload) > limits.MESSAGE_BYTES:
            return failed(Fault.REFUSED, str(oversized(len(payload), "the call")))
        key = (callee, next(self._numbers))
        future: Future[bytes] = Future()
        self._waiting[key] = future
        future.add_done_callback(lambda _: self._waiting.pop(key, None))
        if outbox is None or not outbox.put(Frame(Kind.CALL, payload, party, key[1])):
            _fail(future, CallError(Fault.UNREACHABLE, "there is no connection to it"))
        return future

    def settle(self, callee: str, frame: Frame) -> None:
        """Complete the call that `frame` from `callee` answers, if it is still waiting."""
        if (future := self._waiting.get((callee, frame.call))) is not None:
            resolve(future, frame.result)

    def abandon(self, lost: Callable[[str], bool], why: str) -> None:
        """Fail the calls to each callee for which `lost` is true as UNREACHABLE, with the message `why`."""
        for (callee, _), future in self._waiting.copy().items():
            if lost(callee):
                _fail(future, CallError(Fault.UNREACHABLE, why))


def resolve(future: Future[bytes], get_reply: Callable[[], bytes]) -> None:
    """Complete `future` with the result of `get_reply`, or with its `CallError`, unless the future is done already."""
    with suppress(InvalidStateError):
        try:
            future.set_result(get_reply())
        except CallError as error:
            future.set_exception(error)


def _fail(future: Future[bytes], error: CallError) -> None:
    with suppress(InvalidStateError):
        future.set_exception(error)
