"""One owner's rows of a named tensor, in memory that all processes of that client can map."""

import fcntl
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from fedgraph.errors import InputError, RunError
from fedgraph.files import writing
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, combine, stream
from fedgraph.settings import Count, Settings

Type = str | EdgeType  # of nodes or of edges

# Changes `rows[places]` in place, given `values`. Places may repeat.
Handler = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

Dtype = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
]

_LOCK_SECONDS = 60


class TensorSpec(Settings):
    """The description of a named tensor, which all owners share.

    Attributes:
        name: Its name.
        of: The node type or edge type that has a row each.
        dtype: The name of its NumPy dtype.
        shape: The shape of one row.
    """

    name: str
    of: Type
    dtype: Dtype
    shape: tuple[Count, ...]

    @property
    def row_bytes(self) -> int:
        """The size of one row in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def fit(self, values: Any, count: int) -> np.ndarray:
        """Return a user's `values` as `count` rows of this tensor. One number stands for all.

        Raises:
            InputError: The shape is wrong, or the cast would change an integer or overflow.
        """
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        shape = (count, *self.shape)
        if array.shape not in (shape, ()):
            raise InputError(f"{self.name} needs values of the shape {shape} for {count} ids, not {array.shape}.")
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                cast = array.astype(self.dtype, copy=False)
            kept = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind == "f" else cast == array
            if kept.all():
                return np.broadcast_to(cast, shape)
        raise InputError(f"{self.name} holds {self.dtype}, and these {array.dtype} values do not fit in that.")

    def random(self, law: str, ids: np.ndarray, seed: int) -> np.ndarray:
        """Return random rows. Each follows the tensor's name, its id and the seed, and not its owner.

        Args:
            law: "uniform" for [0, 1), or "normal" for the standard normal distribution.
            ids: The rows' positions in the input.
            seed: The seed.
        """
        if law not in ("uniform", "normal") or not self.dtype.startswith("float"):
            raise InputError(f"init={law!r} does not fit {self.dtype}. Floats may be 'uniform' or 'normal'.")
        width = math.prod(self.shape)

        def uniform(column: int, draw: int, bits: int = 53) -> np.ndarray:
            hashes = combine(ids, stream("tensor", self.name, seed, column, draw)).view(np.uint64)
            return (hashes >> np.uint64(64 - bits)) * 2.0**-bits

        rows = np.empty((len(ids), width), self.dtype)
        for i in range(width):
            if law == "uniform":
                rows[:, i] = uniform(i, 0, np.finfo(self.dtype).nmant + 1)
            else:
                rows[:, i] = np.sqrt(-2 * np.log1p(-uniform(i, 0))) * np.cos(2 * np.pi * uniform(i, 1))
        return rows.reshape(len(ids), *self.shape)


def dtype_name(dtype: Any) -> str:
    """Return the name of `dtype`, which is NumPy's, torch's, or a name already."""
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(dtype if isinstance(dtype, type) else name).name
    except TypeError:
        return name


def id_vector(ids: Any) -> np.ndarray:
    """Return a user's `ids` as an int64 vector. Raises `InputError` if they are not a vector of integers."""
    array = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError("Ids are a vector of integers: positions in the input, as in a batch's n_id and e_id.")
    return array.astype(np.int64, copy=False)


def assign(rows: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
    """The handler that sets `rows` at `places` to `values`. Of repeated places, the last one wins."""
    distinct, from_end = np.unique(places[::-1], return_index=True)
    rows[distinct] = values[len(places) - 1 - from_end]


BUILT_IN: dict[str, Handler] = {"assign": assign, "add": np.add.at}


class Shard:
    """One owner's rows of a tensor, mapped from files. A copy that is sent to another process maps the same memory.

    Args:
        folder: Where `create` wrote the files.
        spec: The tensor.

    Attributes:
        rows: [own, *spec.shape] the values.
        ids: [own] each row's position in the input.
    """

    def __init__(self, folder: Path, spec: TensorSpec) -> None:
        self.folder = folder
        self.spec = spec
        try:
            self.rows = np.asarray(np.load(folder / "rows.npy", mmap_mode="r+"))
            self.ids = np.asarray(np.load(folder / "ids.npy", mmap_mode="r"))
        except FileNotFoundError:
            raise self._gone() from None

    @classmethod
    def create(cls, folder: Path, spec: TensorSpec, ids: np.ndarray, rows: np.ndarray) -> Self:
        """Write the `ids` and `rows` of the tensor `spec` into `folder`, and map them."""
        with writing(folder):
            np.save(folder / "ids.npy", ids)
            np.save(folder / "rows.npy", np.ascontiguousarray(rows))
        return cls(folder, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.folder, self.spec)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the place in `rows` of each of `ids`, or -1."""
        return self._table.find(ids)

    def pull(self, ids: Any) -> np.ndarray:
        """Return a copy of the rows of `ids`, which must all be this client's."""
        return self.read(self.places(ids))

    def push(self, ids: Any, values: Any, how: str | Handler = "assign") -> None:
        """Write `values` to the rows of `ids`. `how` is "assign", "add" or a handler."""
        if isinstance(how, str) and how not in BUILT_IN:
            raise InputError(f"A shard takes {' or '.join(BUILT_IN)}, or a handler itself, not {how!r}.")
        places = self.places(ids)
        self.write(places, self.spec.fit(values, len(places)), BUILT_IN[how] if isinstance(how, str) else how)

    def read(self, places: np.ndarray) -> np.ndarray:
        """Return a copy of the rows at `places`, under a shared lock."""
        with self._locked(fcntl.LOCK_SH):
            return self.rows.take(places, axis=0)

    def write(self, places: np.ndarray, values: np.ndarray, handler: Handler) -> None:
        """Have `handler` apply `values` to the rows at `places`, under the exclusive lock."""
        with self._locked(fcntl.LOCK_EX):
            handler(self.rows, places, values)

    def places(self, ids: Any) -> np.ndarray:
        """Return the place in `rows` of each of a user's `ids`. Raises `InputError` if one is not this client's."""
        places = self.find(id_vector(ids))
        if strays := np.count_nonzero(places < 0):
            raise InputError(f"{strays} of the ids are not among this client's rows of {self.spec.name}.")
        return places

    @cached_property
    def _table(self) -> KeyTable:
        return KeyTable(self.ids)

    def _gone(self) -> InputError:
        return InputError(f"The tensor {self.spec.name} was deleted, or its store was closed.")

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """The file is opened anew each time, so that threads and forked processes exclude each other too."""
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            file = (self.folder / "ids.npy").open("rb", buffering=0)
        except FileNotFoundError:
            raise self._gone() from None
        with file:
            while True:
                try:
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise RunError(f"Another process has held {self.spec.name} for {_LOCK_SECONDS} s.") from None
                    time.sleep(0.0005)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past the close
