"""Deduplication and relabelling: keys to contiguous numbers, in order of first appearance."""

import numpy as np

from fedgraph.kernels import frozen, kernel
from fedgraph.kernels.hashing import GOLDEN


@kernel
def _slot(slots: np.ndarray, known: np.ndarray, key: int) -> int:
    """Where `key` is in the open-addressed table, or the free slot where it belongs."""
    mask = len(slots) - 1
    slot = np.int64((np.uint64(key) * GOLDEN) >> np.uint64(32)) & mask
    while slots[slot] >= 0 and known[slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@kernel
def _add(
    slots: np.ndarray, known: np.ndarray, size: int, keys: np.ndarray, numbers: np.ndarray, firsts: np.ndarray
) -> int:
    added = 0
    for i in range(len(keys)):
        slot = _slot(slots, known, keys[i])
        if slots[slot] < 0:
            slots[slot] = size + added
            known[size + added] = keys[i]
            firsts[added] = i
            added += 1
        numbers[i] = slots[slot]
    return added


@kernel
def _find(slots: np.ndarray, known: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> None:
    for i in range(len(keys)):
        numbers[i] = slots[_slot(slots, known, keys[i])]


class KeyTable:
    """Numbers keys from 0 as they arrive. Many threads may `find` while none adds."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self._slots = np.full(2, -1, np.int32)
        self._known = np.empty(1, np.int64)
        self._size = 0
        if keys is not None:
            self.add(keys)

    def __len__(self) -> int:
        return self._size

    @property
    def keys(self) -> np.ndarray:
        return self._known[: self._size]

    def add(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's number, and the positions in `keys` at which new ones first appear."""
        needed = self._size + len(keys)
        if needed > len(self._known):
            earlier, capacity = self.keys, 1 << (needed - 1).bit_length()
            self._slots = np.full(2 * capacity, -1, np.int32)
            self._known = np.empty(capacity, np.int64)
            self._size = 0
            self.add(earlier)
        numbers, firsts = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        added = _add(self._slots, self._known, self._size, frozen(keys, np.int64), numbers, firsts)
        self._size += added
        return numbers, firsts[:added]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or -1."""
        numbers = np.empty(len(keys), np.int64)
        _find(self._slots, self._known, frozen(keys, np.int64), numbers)
        return numbers
