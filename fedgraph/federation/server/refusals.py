"""The clients that a waiting server has refused, and whether anybody is left to wait for."""

import threading
import time
from collections.abc import Collection

# The seconds after the last refusal in which a corrected client may still join. A lone attempt may be a stranger's.
_GRACE_SECONDS = 5
_LONE_GRACE_SECONDS = 30

_MOST_KEPT = 10_000
_MOST_SHOWN = 5


class Refusals:
    """The latest reason for which each client was refused, unless it was admitted since. Safe for many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._refused: dict[str, tuple[str, float]] = {}
        self._admitted: set[str] = set()

    def refused(self, name: str, reason: str) -> None:
        """Note that the client `name` was refused for `reason`. A client that repeats its attempt counts once."""
        with self._lock:
            if name in self._refused or len(self._refused) < _MOST_KEPT:
                _, first = self._refused.get(name, ("", time.monotonic()))
                self._refused[name] = (reason, first)

    def admitted(self, name: str) -> None:
        """Note that the client `name` was admitted."""
        with self._lock:
            self._refused.pop(name, None)
            self._admitted.add(name)

    def leave_nobody(self, names: Collection[str], count: int | None, at_once: bool) -> bool:
        """Return whether every client has been refused, and none has come back in time. Ask while none is connected.

        Args:
            names: The run's clients, if they are known. Attempts under other names then count for nothing.
            count: Otherwise their number. If that is unknown too, it takes two.
            at_once: Whether to leave them no time to come back.
        """
        with self._lock:
            times = [when for name, (_, when) in self._refused.items() if not names or name in names]
            if not names and self._admitted - self._refused.keys():
                return False
        if len(times) < (len(names) or count or 2):
            return False
        certain = len(times) > 1 and bool(names or count)
        return at_once or time.monotonic() - max(times) >= (_GRACE_SECONDS if certain else _LONE_GRACE_SECONDS)

    def reasons(self, names: Collection[str]) -> str:
        """Return an indented line for each refused client among `names`, or for any if that is empty."""
        with self._lock:
            found = sorted((name, why) for name, (why, _) in self._refused.items() if not names or name in names)
        return "".join(f"\n  {name:.100}: {why:.600}" for name, why in found[:_MOST_SHOWN])
