"""Safetensors files with a versioned JSON header: models, checkpoints and clients' state (docs/formats.md)."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fedgraph.errors import InputError
from fedgraph.files import check_format, write_file

Arrays = dict[str, np.ndarray]

_HEADER = "fedgraph"
_DTYPES = {np.dtype(bool): "BOOL", np.dtype("<c8"): "C64"} | {
    np.dtype(f"<{code}"): f"{code[0].upper()}{8 * int(code[1])}"
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
}
_dump_strict = json.JSONEncoder(allow_nan=False).encode
_dump_compact = json.JSONEncoder(separators=(",", ":")).encode


def save_arrays(
    path: Path | str,
    version: int,
    header: dict[str, Any],
    arrays: Arrays,
    sync: bool = True,
    recycled: str | None = None,
) -> None:
    """Write named arrays and a header to one file, atomically.

    Args:
        path: The file to write or replace.
        version: The format version, which is stored in the header as `format`.
        header: Plain JSON data, without NaN.
        arrays: The arrays by name.
        sync: Whether to fsync the file.
        recycled: As for `write_file`.
    """
    order, table = _table(tuple([(name, array.dtype, array.shape) for name, array in arrays.items()]))
    metadata = _dump_compact(_dump_strict({"format": version, **header}))
    text = f'{{"__metadata__":{{"{_HEADER}":{metadata}}}{table}}}'.encode()
    text += b" " * (-len(text) % 8)
    # The library's `save` would copy the arrays twice.
    parts: list[bytes | memoryview] = [len(text).to_bytes(8, "little"), text]
    parts += [arrays[name].ravel().data for name in order]
    write_file(path, parts, sync=sync, recycled=recycled)


@lru_cache(maxsize=16)  # a state has the same arrays in each round, and at each client
def _table(arrays: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> tuple[list[str], str]:
    """The stored order of arrays of these names, types and shapes, and their entries in a safetensors header."""
    table = {}
    end = 0
    for name, dtype, shape in sorted(arrays, key=lambda array: (-array[1].itemsize, array[0])):  # so each is aligned
        start = end
        end += math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": (start, end)}
    return list(table), f",{_dump_compact(table)[1:-1]}" if table else ""


def load_arrays(path: Path, version: int) -> tuple[dict[str, Any], Arrays]:
    """Read the header and the arrays of a file that `save_arrays` wrote.

    Args:
        path: The file.
        version: The format version that the caller reads.

    Raises:
        InputError: If the file is unreadable, damaged or of another format.
    """
    with _opened(path) as file:
        header = json.loads((file.metadata() or {})[_HEADER])
        check_format(header.pop("format"), version, path)
        return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def check_array_file(path: Path) -> None:
    """Raise `InputError` if the file `path` is truncated or its header is damaged. No array is read."""
    with _opened(path):
        pass


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    except (SafetensorError, ValueError, KeyError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not from fedgraph ({error}). Restore it from a copy, or train anew."
        ) from None


def load_header(path: Path) -> dict[str, Any]:
    """Read only the header of the file at `path`, whatever its format. Raises `InputError` if that fails."""
    try:
        with safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})[_HEADER])
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the header of {path}: {error}.") from None


def grouped(groups: Mapping[str, Arrays]) -> Arrays:
    """Flatten the dicts of arrays in `groups` into one whose keys are `<group>/<name>`, to store them in one file."""
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def group(arrays: Arrays, name: str) -> Arrays:
    """Return those of `arrays` that `grouped` put under the group `name`, with their original keys."""
    prefix = f"{name}/"
    length = len(prefix)
    return {key[length:]: array for key, array in arrays.items() if key[:length] == prefix}
