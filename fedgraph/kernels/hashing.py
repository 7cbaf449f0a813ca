"""Hashes of 64-bit keys: as seeds, as counter-based random numbers, and as a table from keys to row numbers.

A random number here is a function of a key and a seed, with no generator state, so every client draws the same for the
same node. Stored partitions depend on `hash_text` never changing.
"""

import hashlib
import json

import numpy as np

from fedgraph.kernels.runtime import frozen, inlined, kernel
from fedgraph.kernels.vectors import prefetch

GOLDEN = np.uint64(0x9E3779B97F4A7C15)

_dump_json = json.JSONEncoder(default=int).encode  # `json.dumps` would make an encoder for each call


def stream(*parts: object) -> np.uint64:
    """Return the 64-bit seed of one purpose, such as `stream("sample", seed, step, hop, edge_type)`.

    Args:
        *parts: A label and whatever else the draws depend on, as values that JSON can hold or NumPy integers.
    """
    digest = hashlib.blake2b(_dump_json(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@kernel
def mix(value: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finaliser, a bijection of 64-bit integers.

    Args:
        value: The integer to scramble.
    """
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def unit(base: np.uint64, counter: int) -> float:
    """Return one number of a random sequence, in [0, 1).

    Args:
        base: The sequence's seed.
        counter: The position in the sequence.
    """
    return float(np.int64(mix(base + np.uint64(counter + 1) * GOLDEN) >> np.uint64(11)) * 2.0**-53)


@kernel
def below(base: np.uint64, counter: int, bound: int) -> int:
    """Return the draw of `unit` as an integer in [0, bound).

    Args:
        base: The sequence's seed.
        counter: The position in the sequence.
        bound: The number of possible results.
    """
    return int(unit(base, counter) * bound)


@kernel
def _combine(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    out = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        out[i] = mix(mix(np.uint64(keys[i]) + GOLDEN) ^ np.uint64(others[i]))
    return out


def combine(keys: np.ndarray, others: np.ndarray | np.uint64) -> np.ndarray:
    """Hash each key with a second value, giving int64 keys. The order of the two arguments matters.

    Args:
        keys: [n] integers.
        others: [n] integers, or one seed for all keys.
    """
    partners = np.empty(keys.shape, np.int64)
    partners[...] = np.asarray(others).astype(np.int64, copy=False)
    return _combine(frozen(keys, np.int64), frozen(partners))


def uniform(keys: np.ndarray, seed: np.ndarray | np.uint64) -> np.ndarray:
    """Return a random number in [0, 1) for each key.

    Args:
        keys: [n] integers.
        seed: A seed from `stream`, or [n] integers with one for each key.
    """
    return (combine(keys, seed).view(np.uint64) >> np.uint64(11)) * 2.0**-53


def shuffled(keys: np.ndarray, seed: np.uint64) -> np.ndarray:
    """Return the positions of `keys` in a random order that depends on the keys and not on their positions.

    Args:
        keys: [n] integers.
        seed: A seed from `stream`.
    """
    return combine(keys, seed).argsort(kind="stable")


@kernel
def _hash_text(data: np.ndarray, indptr: np.ndarray, salt: np.uint64) -> np.ndarray:
    out = np.empty(len(indptr) - 1, np.int64)
    for row in range(len(out)):
        state = salt
        for at in range(indptr[row], indptr[row + 1]):
            state = mix(state + GOLDEN + np.uint64(data[at]))
        out[row] = mix(state)
    return out


def hash_text(data: np.ndarray, indptr: np.ndarray, salt: np.uint64) -> np.ndarray:
    """Hash byte strings to one int64 each.

    Args:
        data: The strings' bytes, end to end.
        indptr: [strings + 1] offsets into `data`.
        salt: A seed that keeps equal strings of different meaning apart.
    """
    return _hash_text(frozen(data), frozen(indptr, np.int64), salt)


_BLOCK = 256  # keys whose memory is asked for together, before any of them is searched for
_AT_ONCE = 2**20  # room is made for so many keys at a time, since most of a long list may be repeats
_FIRST_ROOM = 128  # so that a small table never has to grow
_NO_SLOTS = np.full(2 * _FIRST_ROOM, -1, np.int32)


@inlined
def _first_slots(slots: np.ndarray, known: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    """Write where the search for each key begins in the open-addressed table, and prefetch what it will read."""
    for i in range(len(keys)):
        out[i] = (np.uint64(keys[i]) * GOLDEN >> np.uint64(32)) & np.uint64(len(slots) - 1)
        prefetch(slots, out[i], 1)
    for i in range(len(keys)):
        prefetch(known, slots[out[i]], 1)


@kernel
def _add(
    slots: np.ndarray, known: np.ndarray, size: int, keys: np.ndarray, numbers: np.ndarray, firsts: np.ndarray
) -> int:
    """Insert keys after the `size` known ones, fill `numbers` and `firsts`, and return how many were new.

    Every key is first written down as the next new one, so that no branch depends on whether it is.
    """
    end = size
    first_slots = np.empty(_BLOCK, np.uint64)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        _first_slots(slots, known, block, first_slots)
        for i in range(len(block)):
            key = block[i]
            slot = first_slots[i]
            known[np.uint64(end)] = key
            firsts[np.uint64(end - size)] = start + i
            while True:
                found = slots[slot]
                number = np.uint64(end if found < 0 else found)
                if known[number] == key:
                    break
                slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
            slots[slot] = numbers[np.uint64(start + i)] = number
            end += found < 0
    return end - size


@kernel
def _find(slots: np.ndarray, known: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> None:
    """Write each key's number, or -1, to `numbers`.

    The keys of a block each try one slot, and those that met another key then try their next, so none waits for memory.
    """
    next_slots = np.empty(_BLOCK, np.uint64)
    searching = np.empty(_BLOCK, np.uint64)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        _first_slots(slots, known, block, next_slots)
        count = len(block)
        for i in range(count):
            searching[i] = start + i
        while count:
            unsettled = 0
            for i in range(count):
                position = searching[i]
                found = numbers[position] = slots[next_slots[i]]
                searching[np.uint64(unsettled)] = position
                next_slots[np.uint64(unsettled)] = (next_slots[i] + np.uint64(1)) & np.uint64(len(slots) - 1)
                unsettled += (found >= 0) & (known[np.uint64(max(found, 0))] != keys[position])
            count = unsettled
            for i in range(count):
                prefetch(known, slots[next_slots[i]], 1)


class KeyTable:
    """A hash table that numbers int64 keys from 0, in order of first appearance.

    It deduplicates and relabels nodes. Many threads may call `find` while none calls `add`.

    Args:
        keys: The keys to add first, if any.
    """

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self._slots = _NO_SLOTS.copy()
        self._known = np.empty(_FIRST_ROOM, np.int64)
        self._size = 0
        if keys is not None:
            self.add(keys)

    def __len__(self) -> int:
        return self._size

    @property
    def keys(self) -> np.ndarray:
        """The distinct keys, in the order of their numbers."""
        return self._known[: self._size]

    def add(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give a number to each key that has none yet.

        Args:
            keys: [n] integers, which may repeat.

        Returns:
            Each key's number, and the positions in `keys` at which the new ones first appear.
        """
        if len(keys) > _AT_ONCE:
            numbers = np.empty(len(keys), np.int64)
            found = []
            for start in range(0, len(keys), _AT_ONCE):
                numbers[start : start + _AT_ONCE], firsts = self.add(keys[start : start + _AT_ONCE])
                found.append(firsts + start)
            return numbers, np.concatenate(found)
        needed = self._size + len(keys)
        if needed > len(self._known):
            earlier = self.keys
            capacity = 1 << (needed - 1).bit_length()
            self._slots = np.empty(2 * capacity, np.int32)
            self._slots.fill(-1)
            self._known = np.empty(capacity, np.int64)
            self._size = 0
            self.add(earlier)
        numbers = np.empty(len(keys), np.int64)
        firsts = np.empty(len(keys), np.int64)
        added = _add(self._slots, self._known, self._size, frozen(keys, np.int64), numbers, firsts)
        self._size += added
        return numbers, firsts[:added]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's number, or -1 for a key that was never added.

        Args:
            keys: [n] integers.
        """
        numbers = np.empty(len(keys), np.int64)
        _find(self._slots, self._known, frozen(keys, np.int64), numbers)
        return numbers
