"""Rows of varying length, laid end to end in one array."""

import numpy as np

from fedgraph.kernels.lanes import copy, prefetch
from fedgraph.kernels.runtime import frozen, kernel


def offsets(lengths: np.ndarray) -> np.ndarray:
    indptr = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=indptr[1:])
    return indptr


def segment_ids(indptr: np.ndarray) -> np.ndarray:
    """For each element, the row that it belongs to."""
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def segment_positions(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of `rows` laid end to end, and the positions of their elements."""
    starts = indptr[rows].astype(np.int64)
    lengths = indptr[rows + 1] - starts
    return offsets(lengths), ranges(starts, lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[i]` consecutive numbers from `starts[i]` on, for every i, end to end."""
    packed = offsets(lengths)
    return np.repeat(starts - packed[:-1], lengths) + np.arange(packed[-1])


def filter_offsets(indptr: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The offsets that remain when only the elements marked in `keep` do."""
    return offsets(keep)[indptr]


@kernel
def _copy(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, places: np.ndarray, size: int
) -> None:
    for i in range(len(starts)):
        if i + 8 < len(starts):
            prefetch(source, starts[i + 8] * size, min(lengths[i + 8] * size, 512))
        copy(out, places[i] * size, source, starts[i] * size, lengths[i] * size)


@kernel
def _pick(values: np.ndarray, positions: np.ndarray, out: np.ndarray) -> bool:
    for i in range(len(positions)):
        if i + 64 < len(positions):
            prefetch(values, positions[i + 64], 1)
        if np.uint64(positions[i]) >= np.uint64(len(values)):
            return False
        out[i] = values[np.uint64(positions[i])]
    return True


def pick(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`values[positions]` for positions from 0 on. Far apart, they are read several times as fast as by NumPy."""
    if len(positions) < 4096:
        return values.take(positions)
    out = np.empty(len(positions), values.dtype)
    if not _pick(frozen(values), frozen(positions), out):
        raise IndexError(f"a position is not among the {len(values)} values")
    return out


def copy_segments(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    """`out[places[i]:][:lengths[i]] = source[starts[i]:][:lengths[i]]` along the first axis, for every i."""
    if out.size == 0 or source.size == 0:
        return
    # Bytes, so that one compilation serves every dtype.
    read, write = frozen(source, out.dtype).reshape(-1).view(np.uint8), out.reshape(-1).view(np.uint8)
    starts, lengths, places = (frozen(array, np.int64) for array in (starts, lengths, places))
    _copy(read, starts, lengths, write, places, out.nbytes // len(out))
