"""Rows of varying length, laid end to end in one array. Row i is `values[indptr[i]:indptr[i + 1]]`, as in CSR."""

import numpy as np

from fedgraph.kernels.runtime import frozen, kernel
from fedgraph.kernels.vectors import copy, prefetch


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the [rows + 1] int64 offsets of rows laid end to end.

    Args:
        lengths: Each row's length.
    """
    indptr = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=indptr[1:])
    return indptr


def segment_ids(indptr: np.ndarray) -> np.ndarray:
    """Return, for each element, the row that it belongs to.

    Args:
        indptr: [rows + 1] offsets.
    """
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def segment_positions(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locate the elements of some rows.

    Args:
        indptr: The offsets of all rows.
        rows: The rows wanted.

    Returns:
        The offsets of those rows laid end to end, and the positions of their elements in the whole array.
    """
    starts = indptr[rows].astype(np.int64)
    lengths = indptr[rows + 1] - starts
    return offsets(lengths), ranges(starts, lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate ranges of consecutive integers.

    Args:
        starts: Each range's first number.
        lengths: Each range's length.
    """
    packed = offsets(lengths)
    return np.repeat(starts - packed[:-1], lengths) + np.arange(packed[-1])


def filter_offsets(indptr: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Return the offsets that remain when some elements are removed.

    Args:
        indptr: [rows + 1] offsets.
        keep: [elements] mask of those that stay.
    """
    return offsets(keep)[indptr]


@kernel
def rises_to(indptr: np.ndarray, end: int) -> bool:
    """Return whether `indptr` holds offsets from 0 to `end` that never fall."""
    falls = False
    for row in range(len(indptr) - 1):
        falls |= indptr[row + 1] < indptr[row]
    return len(indptr) > 0 and indptr[0] == 0 and indptr[-1] == end and not falls


@kernel
def all_below(numbers: np.ndarray, bound: int) -> bool:
    """Return whether all `numbers` are in [0, `bound`)."""
    if not len(numbers):
        return True
    low = high = numbers[0]
    for i in range(len(numbers)):
        low = min(low, numbers[i])
        high = max(high, numbers[i])
    return low >= 0 and high < bound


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
    """Fill `out`, or return False at the first position that is out of range."""
    for i in range(len(positions)):
        if i + 64 < len(positions):
            prefetch(values, positions[i + 64], 1)
        if np.uint64(positions[i]) >= np.uint64(len(values)):
            return False
        out[i] = values[np.uint64(positions[i])]
    return True


def pick(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `values[positions]`. Positions that lie far apart are read several times as fast as by NumPy.

    Args:
        values: A one-dimensional array.
        positions: Positions in it, none negative.

    Raises:
        IndexError: If a position is out of range.
    """
    if len(positions) < 4096:
        return values.take(positions)
    out = np.empty(len(positions), values.dtype)
    if not _pick(frozen(values), frozen(positions), out):
        raise IndexError(f"a position is not among the {len(values)} values")
    return out


@kernel
def _mark(bits: np.ndarray, numbers: np.ndarray, new: np.ndarray) -> int:
    count = 0
    for number in numbers:
        if 0 <= number < 8 * len(bits) and not bits[number >> 3] >> (number & 7) & 1:
            bits[number >> 3] |= 1 << (number & 7)
            new[count] = number
            count += 1
    return count


def mark(bits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Add numbers to a set, and return those that were not in it, each once.

    Args:
        bits: uint8, the set as a bit for each number, the lowest first. It is changed.
        numbers: The numbers to add. Any for which there is no bit are ignored.
    """
    new = np.empty(len(numbers), np.int64)
    return new[: _mark(bits, frozen(numbers, np.int64), new)]


def copy_segments(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    """Copy runs of rows: `out[places[i]:][:lengths[i]] = source[starts[i]:][:lengths[i]]` for every i.

    Args:
        source: The array to read, along its first axis.
        starts: Where each run begins in `source`.
        lengths: Each run's length.
        out: The contiguous array to write, with rows of the same shape.
        places: Where each run begins in `out`.
    """
    if out.size == 0 or source.size == 0:
        return
    # Bytes, so that one compilation serves every dtype.
    read = frozen(source, out.dtype).reshape(-1).view(np.uint8)
    write = out.reshape(-1).view(np.uint8)
    size = out.nbytes // len(out)
    _copy(read, frozen(starts, np.int64), frozen(lengths, np.int64), write, frozen(places, np.int64), size)
