"""One owner's rows of a named tensor, in memory that all processes of that client can map."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from fedgraph.errors import InputError, RunError
from fedgraph.files import writing
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.relabel import KeyTable
from fedgraph.settings import Count, Settings

Type = str | EdgeType  # of nodes or of edges

# Changes `rows[places]` in place, given `values`. Places may repeat.
Handler = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

Dtype = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
]

_LOCK_SECONDS = 60


class TensorSpec(Settings):
    """`of` is the type of node or edge that has a row each, and `shape` is that of one row."""

    name: str
    of: Type
    dtype: Dtype
    shape: tuple[Count, ...]

    def fit(self, values: Any, count: int) -> np.ndarray:
        """A caller's values as `count` rows of this tensor. One number stands for all."""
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


def assign(rows: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
    """Of repeated places, the last one wins."""
    distinct, from_end = np.unique(places[::-1], return_index=True)
    rows[distinct] = values[len(places) - 1 - from_end]


BUILT_IN: dict[str, Handler] = {"assign": assign, "add": np.add.at}


class Shard:
    """`rows` and `keys` are mapped from files in `folder`. A copy sent to another process maps the same memory."""

    def __init__(self, folder: Path, spec: TensorSpec) -> None:
        self.folder, self.spec = folder, spec
        try:
            self.rows = np.asarray(np.load(folder / "rows.npy", mmap_mode="r+"))
            self.keys = np.asarray(np.load(folder / "keys.npy", mmap_mode="r"))
        except FileNotFoundError:
            raise self._gone() from None
        self._table: KeyTable | None = None

    @classmethod
    def create(cls, folder: Path, spec: TensorSpec, keys: np.ndarray, rows: np.ndarray) -> Self:
        with writing(folder):
            np.save(folder / "keys.npy", keys)
            np.save(folder / "rows.npy", np.ascontiguousarray(rows))
        return cls(folder, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.folder, self.spec)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place in `rows`, or -1."""
        if self._table is None:
            self._table = KeyTable(self.keys)
        return self._table.find(keys)

    def pull(self, keys: Any) -> np.ndarray:
        return self.read(self._places(keys))

    def push(self, keys: Any, values: Any, how: str | Handler = "assign") -> None:
        if isinstance(how, str) and how not in BUILT_IN:
            raise InputError(f"A shard takes {' or '.join(BUILT_IN)}, or a handler itself, not {how!r}.")
        places = self._places(keys)
        self.write(places, self.spec.fit(values, len(places)), BUILT_IN[how] if isinstance(how, str) else how)

    def read(self, places: np.ndarray) -> np.ndarray:
        with self._locked(fcntl.LOCK_SH):
            return self.rows.take(places, axis=0)

    def write(self, places: np.ndarray, values: np.ndarray, handler: Handler) -> None:
        with self._locked(fcntl.LOCK_EX):
            handler(self.rows, places, values)

    def _places(self, keys: Any) -> np.ndarray:
        places = self.find(np.asarray(keys, np.int64).reshape(-1))
        if strays := np.count_nonzero(places < 0):
            raise InputError(f"{strays} of the keys are not among this client's rows of {self.spec.name}.")
        return places

    def _gone(self) -> InputError:
        return InputError(f"The tensor {self.spec.name} was deleted, or its store was closed.")

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """The file is opened anew each time, so that threads and forked processes exclude each other too."""
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            file = (self.folder / "keys.npy").open("rb", buffering=0)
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
