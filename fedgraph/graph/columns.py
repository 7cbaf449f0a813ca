"""Columns: attributes with one row for each node or edge, stored as a dense array, sparse rows or text.

The functions here take a column of any layout, so that their callers need not tell the three apart.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from fedgraph.kernels.runtime import allocate
from fedgraph.kernels.segments import copy_segments, offsets, segment_ids
from fedgraph.settings import Natural, Settings

# Up to this share of non-zeros, indices and values take less room than the dense matrix.
SPARSE_BELOW = 0.4
_SCATTERED_FROM = 2**23  # bytes of a matrix, from which it pays to put off merging it


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse matrix in CSR form.

    Attributes:
        indptr: int64 [rows + 1]. Row i has the entries from `indptr[i]` to `indptr[i + 1]`.
        indices: int32 [entries], the position of each entry in its row.
        values: [entries].
        width: The length of a row.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    width: int

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> Self:
        """Keep the non-zeros of a [rows, width] `matrix`."""
        rows, columns = np.nonzero(matrix)
        indptr = offsets(np.bincount(rows, minlength=len(matrix)))
        return cls(indptr, columns.astype(np.int32), matrix[rows, columns], matrix.shape[1])

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def dense(self) -> np.ndarray:
        """Return the [rows, width] matrix with its zeros filled in."""
        matrix = np.zeros((len(self), self.width), self.values.dtype)
        matrix[segment_ids(self.indptr), self.indices] = self.values
        return matrix


@dataclass(frozen=True, eq=False)
class Text:
    """A column of strings, stored end to end as UTF-8 bytes.

    Attributes:
        indptr: int64 [rows + 1]. String i has the bytes from `indptr[i]` to `indptr[i + 1]`.
        values: uint8 [bytes].
    """

    indptr: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        """Encode Python `strings` as UTF-8."""
        encoded = [string.encode() for string in strings]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls(offsets(lengths), np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def of_integers(cls, integers: np.ndarray) -> Self:
        """Write `integers` in decimal, without making a Python string of each."""
        digits = integers.astype("S20").view(np.uint8).reshape(-1, 20)
        return cls(offsets(np.count_nonzero(digits, axis=1)), digits[digits != 0])

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def tolist(self) -> list[str]:
        """Decode the rows to Python strings."""
        data = self.values.tobytes()
        return [data[start:end].decode() for start, end in pairwise(self.indptr.tolist())]


Column = np.ndarray | SparseRows | Text
AnyColumn = TypeVar("AnyColumn", bound=Column)


class ColumnSpec(Settings):
    """The type of a column: what all its rows have in common.

    Attributes:
        layout: Whether it is an `ndarray`, `SparseRows` or `Text`.
        dtype: NumPy's name for the type of its values.
        shape: The shape of one row.
    """

    layout: Literal["dense", "sparse", "text"]
    dtype: str
    shape: tuple[Natural, ...]


def spec_of(column: Column) -> ColumnSpec:
    """Return the layout, dtype and row shape of `column`."""
    if isinstance(column, SparseRows):
        return ColumnSpec(layout="sparse", dtype=column.values.dtype.name, shape=(column.width,))
    if isinstance(column, Text):
        return ColumnSpec(layout="text", dtype="uint8", shape=())
    return ColumnSpec(layout="dense", dtype=column.dtype.name, shape=column.shape[1:])


def dense(column: Column) -> np.ndarray:
    """Return a numeric `column` as a dense array."""
    return column.dense() if isinstance(column, SparseRows) else np.asarray(column)


def compact(matrix: np.ndarray) -> np.ndarray | SparseRows:
    """Return `matrix` in whichever layout, dense or sparse, suits its share of zeros."""
    return SparseRows.from_dense(matrix) if np.count_nonzero(matrix) < SPARSE_BELOW * matrix.size else matrix


def to_arrays(column: Column) -> dict[str, np.ndarray]:
    """Return the arrays that make up `column`, by name, to store or send them. Nothing is copied."""
    if isinstance(column, np.ndarray):
        return {"values": column}
    return {name: part for name, part in vars(column).items() if isinstance(part, np.ndarray)}


def from_arrays(spec: ColumnSpec, arrays: Mapping[str, np.ndarray]) -> Column:
    """Rebuild a column of type `spec` from the `arrays` that `to_arrays` gave."""
    if spec.layout == "sparse":
        return SparseRows(arrays["indptr"], arrays["indices"], arrays["values"], spec.shape[0])
    return Text(arrays["indptr"], arrays["values"]) if spec.layout == "text" else arrays["values"]


def size_of(column: Column) -> int:
    """Return the bytes that the arrays of `column` take."""
    return sum(array.nbytes for array in to_arrays(column).values())


class Piece(NamedTuple):
    """One input of `merge`, which sets `merged[places] = column[rows]`.

    Attributes:
        column: The column to copy from.
        rows: [n] the rows to read.
        places: [n] the rows of the merged column to write.
    """

    column: Column
    rows: np.ndarray
    places: np.ndarray


def _covers(count: int, pieces: Sequence[Piece]) -> bool:
    filled = np.zeros(count, bool)
    for piece in pieces:
        filled[piece.places] = True
    return bool(filled.all())


def merge(count: int, pieces: Sequence[Piece]) -> Column:
    """Build a column of `count` rows from `pieces` of one layout. Rows that no piece fills are zero or empty."""
    first = pieces[0].column
    sources = [to_arrays(piece.column) for piece in pieces]
    if isinstance(first, np.ndarray):
        out = allocate((count, *first.shape[1:]), first.dtype, zeroed=not _covers(count, pieces))
        for piece, source in zip(pieces, sources, strict=True):
            copy_segments(source["values"], piece.rows, np.ones(len(piece.rows), np.int64), out, piece.places)
        return out
    lengths = np.zeros(count, np.int64)
    for piece, source in zip(pieces, sources, strict=True):
        lengths[piece.places] = source["indptr"][piece.rows + 1] - source["indptr"][piece.rows]
    indptr = offsets(lengths)
    merged = {name: np.empty(indptr[-1], part.dtype) for name, part in sources[0].items() if name != "indptr"}
    for piece, source in zip(pieces, sources, strict=True):
        starts = source["indptr"][piece.rows]
        sizes = lengths[piece.places]
        places = indptr[piece.places]
        for name, out in merged.items():
            copy_segments(source[name], starts, sizes, out, places)
    return from_arrays(spec_of(first), {"indptr": indptr, **merged})


class ScatteredRows:
    """A dense float32 matrix whose rows are left where they are stored: in a partition, a cache and peers' replies.

    Copying a large batch's rows together takes longer than the first layer's sums over them, and more memory.

    Row i is the `shape[1]` numbers from `origin[starts[i]]` on. Most starts are beyond the ends of `origin`, in another
    of the arrays, so only a kernel can follow them. This object keeps all the arrays alive.

    Args:
        count: The number of rows.
        pieces: Contiguous, aligned float32 matrices that together fill every row.

    Attributes:
        shape: The numbers of rows and columns.
        origin: The largest of the arrays, flattened.
        starts: [rows] where each row begins, counted in numbers from the beginning of `origin`.
    """

    def __init__(self, count: int, pieces: Sequence[Piece]) -> None:
        self._locate(count, pieces)

    def _locate(self, count: int, pieces: Sequence[Piece]) -> None:
        self._arrays = [np.asarray(piece.column) for piece in pieces]
        self.shape = (count, self._arrays[0].shape[1])
        self.origin = max(self._arrays, key=len).reshape(-1)
        self.starts = np.empty(count, np.int64)
        for array, piece in zip(self._arrays, pieces, strict=True):
            first = (array.ctypes.data - self.origin.ctypes.data) // array.itemsize
            self.starts[piece.places] = first + piece.rows * self.shape[1]

    def take(self, rows: np.ndarray | slice, out: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of some `rows` as one matrix. It is written to `out`, a contiguous array, if that is given."""
        starts = self.starts[rows]
        width = self.shape[1]
        out = allocate((len(starts), width), np.float32) if out is None else out
        places = np.arange(len(starts)) * width
        copy_segments(self.origin, starts, np.full(len(starts), width), out.reshape(-1), places)
        return out

    def merge(self) -> np.ndarray:
        """Return all rows as one matrix, in which they lie from now on. So a hook that changes it is heeded."""
        matrix = self.take(slice(None))
        rows = np.arange(len(matrix))
        self._locate(len(matrix), [Piece(matrix, rows, rows)])
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the rows themselves, since `starts` is right only for these very arrays."""
        rows = np.arange(self.shape[0])
        return ScatteredRows, (len(rows), [Piece(self.take(rows), rows, rows)])


class _LazyColumns(MutableMapping[str, Column]):
    """Columns by name, of which the scattered ones are merged when they are first read."""

    def __init__(self, stored: dict[str, Column | ScatteredRows]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> Column:
        if isinstance(column := self.stored[name], ScatteredRows):
            column = self.stored[name] = column.merge()
        return column

    def __setitem__(self, name: str, column: Column) -> None:
        self.stored[name] = column

    def __delitem__(self, name: str) -> None:
        del self.stored[name]

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _can_stay(count: int, pieces: Sequence[Piece]) -> bool:
    first = pieces[0].column
    if not isinstance(first, np.ndarray) or first.ndim != 2 or 4 * count * first.shape[1] < _SCATTERED_FROM:
        return False
    arrays = [np.asarray(piece.column) for piece in pieces]
    is_plain = all(x.dtype == np.float32 and x.flags.c_contiguous and x.flags.aligned for x in arrays)
    return is_plain and _covers(count, pieces)


def merge_columns(count: int, pieces: Mapping[str, Sequence[Piece]]) -> Mapping[str, Column]:
    """Return the `merge` of each name's `pieces` into `count` rows. A large matrix is merged when it is first read."""
    stored: dict[str, Column | ScatteredRows] = {}
    for name, parts in pieces.items():
        stored[name] = ScatteredRows(count, parts) if _can_stay(count, parts) else merge(count, parts)
    return _LazyColumns(stored)


def as_stored(columns: Mapping[str, Column]) -> Mapping[str, Column | ScatteredRows]:
    """Return `columns` without merging those that `merge_columns` has left scattered."""
    return columns.stored if isinstance(columns, _LazyColumns) else columns


def concatenate(columns: Sequence[Column]) -> Column:
    """Join `columns`, which have one layout, end to end."""
    if len(columns) == 1:
        return columns[0]
    parts = [to_arrays(column) for column in columns]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0] if name != "indptr"}
    if "indptr" in parts[0]:
        joined["indptr"] = offsets(np.concatenate([np.diff(part["indptr"]) for part in parts]))
    return from_arrays(spec_of(columns[0]), joined)


def take(column: AnyColumn | ScatteredRows, rows: np.ndarray) -> AnyColumn:
    """Return a copy of the given `rows` of `column`, in the same layout."""
    if isinstance(column, ScatteredRows):
        return column.take(rows)  # type: ignore[return-value]
    if isinstance(column, np.ndarray):
        return np.take(column, rows, axis=0)  # type: ignore[return-value]
    return merge(len(rows), [Piece(column, rows, np.arange(len(rows)))])  # type: ignore[return-value]
