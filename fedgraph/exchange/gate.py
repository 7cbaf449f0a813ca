"""The one place where anything leaves a client."""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fedgraph.exchange import NONE
from fedgraph.transport.channel import CallError, Fault

ROUND = "round"

# For each kind of payload, the exchanges of which a client must allow one, whether it asks or answers. Services
# add their own kinds. Joining a run is the consent to answer its server.
CONSENT: dict[str, tuple[str, ...]] = {ROUND: (NONE,)}


class Gate:
    def __init__(self, name: str, allow: Iterable[str]) -> None:
        self.name = name
        self._allowed = {NONE, *allow}
        self._sent: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def require(self, consent: str, *alternatives: str) -> None:
        if self._allowed.isdisjoint([consent, *alternatives]):
            raise CallError(
                Fault.FORBIDDEN,
                f"{self.name} does not allow exchange={consent}. "
                f"Start that client with allow={consent}, or the server with exchange=none.",
            )

    def disclose(self, kind: str, peer: str, node_type: str, keys: np.ndarray, columns: Sequence[str]) -> None:
        """Called before something about these own nodes leaves for `peer` in a payload of the kind `kind`."""

    def release(self, kind: str, recipient: str, payload: bytes) -> bytes:
        self.require(*CONSENT[kind])
        with self._lock:
            self._sent[recipient, kind] += len(payload)
        return payload

    def sent(self) -> dict[tuple[str, str], int]:
        """Bytes so far, by recipient and kind."""
        with self._lock:
            return dict(self._sent)
