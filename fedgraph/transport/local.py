"""The transport of a simulation: every party is in this process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from fedgraph.transport.channel import SERVER, CallError, Desk, Fault, failed


class LocalDesk(Desk):
    """A desk among hundreds in one process, whose threads would otherwise spend their time fighting for the GIL.

    Clients take `turns` at the server's messages, and a peer's call is answered on the caller's thread. That
    cannot deadlock while an owner's answer waits for nothing.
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
            return super()._answer(sender, payload)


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
