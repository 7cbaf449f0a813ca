"""Keys and counter-based random draws. Stored partitions depend on `hash_text` never changing."""

import hashlib
import json

import numpy as np

from fedgraph.kernels import frozen, kernel

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def stream(*parts: object) -> np.uint64:
    """A 64-bit seed for one purpose, such as `stream("sample", seed, step, hop, edge_type)`."""
    digest = hashlib.blake2b(json.dumps(parts, default=int).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@kernel
def mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser, a bijection of 64-bit integers."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def unit(base: np.uint64, counter: int) -> float:
    """Draw number `counter` of the sequence `base`: a number in [0, 1)."""
    return float(np.int64(mix(base + np.uint64(counter + 1) * GOLDEN) >> np.uint64(11)) * 2.0**-53)


@kernel
def below(base: np.uint64, counter: int, bound: int) -> int:
    """The same draw as an integer in [0, bound)."""
    return int(unit(base, counter) * bound)


@kernel
def _combine(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    out = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        out[i] = mix(mix(np.uint64(keys[i]) + GOLDEN) ^ np.uint64(others[i]))
    return out


def combine(keys: np.ndarray, others: np.ndarray | np.uint64) -> np.ndarray:
    """Hash each key with its partner in `others`, or with one stream. The order of the two matters."""
    partners = np.broadcast_to(np.asarray(others).astype(np.int64), keys.shape)
    return _combine(frozen(keys, np.int64), frozen(partners))


def uniform(keys: np.ndarray, seed: np.uint64) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return (combine(keys, seed).view(np.uint64) >> np.uint64(11)) * 2.0**-53


def shuffled(keys: np.ndarray, seed: np.uint64) -> np.ndarray:
    """Positions of `keys` in a random order that depends on the keys and not on their positions."""
    return np.argsort(combine(keys, seed), kind="stable")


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
    """One int64 for each byte string `data[indptr[i]:indptr[i + 1]]`."""
    return _hash_text(frozen(data), frozen(indptr, np.int64), salt)
