"""The transport of a simulation: every party is in this process."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from fedgraph.transport.channel import SERVER, CallError, Desk, Fault, failed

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


class LocalDesk(Desk):
    """A desk among hundreds in one process, whose threads would otherwise spend their time fighting for the GIL.

    Clients take `turns` at the server's messages, and a peer's call is answered on the caller's thread. That
    cannot deadlock while an owner's answer waits for nothing, and a client that waits for another gives way.
    """

    def __init__(self, name: str, handle: Callable[[str, bytes], bytes], turns: threading.Semaphore) -> None:
        super().__init__(name, handle)
        self._turns = turns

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
    desks: dict[str, Desk]

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        if to not in self.desks:
            return failed(Fault.UNREACHABLE, "it is not part of this simulation")
        return self.desks[to].submit(self.sender, payload)

    def connected(self) -> set[str]:
        return set(self.desks)
