"""The one place where anything leaves a client."""

import threading
from collections import Counter
from collections.abc import Iterable

from fedgraph.exchange import FEATURES, NONE
from fedgraph.transport.channel import CallError, Fault

SAMPLE, PULL, MEET, ROUND = "sample", "pull", "meet", "round"

# The consent that each kind of payload needs, whether it asks or answers. Joining a run is the consent
# to answer its server.
CONSENT = {SAMPLE: FEATURES, PULL: FEATURES, MEET: FEATURES, ROUND: NONE}


class Gate:
    def __init__(self, name: str, allow: Iterable[str]) -> None:
        self.name = name
        self._allowed = {NONE, *allow}
        self._sent: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def require(self, consent: str) -> None:
        if consent not in self._allowed:
            raise CallError(
                Fault.FORBIDDEN,
                f"{self.name} does not allow exchange={consent}. "
                f"Start that client with allow={consent}, or the server with exchange=none.",
            )

    def release(self, kind: str, recipient: str, payload: bytes) -> bytes:
        self.require(CONSENT[kind])
        with self._lock:
            self._sent[recipient, kind] += len(payload)
        return payload

    def sent(self) -> dict[tuple[str, str], int]:
        """Bytes so far, by recipient and kind."""
        with self._lock:
            return dict(self._sent)
