"""The transport of a simulation: every party is in this process."""

from concurrent.futures import Future
from dataclasses import dataclass

from fedgraph.transport.channel import Desk, Fault, failed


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
