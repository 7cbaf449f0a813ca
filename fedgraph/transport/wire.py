"""The encoding of the payloads of peers' calls: a JSON header, then raw numeric arrays (docs/formats.md)."""

import json
import math
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_LENGTH = struct.Struct("<I")
_ALIGNMENT = 8
_HEADER_BYTES = 1 << 20
_SHORT_HEADER_BYTES = 512
_PADDING = [bytes(size) for size in range(_ALIGNMENT)]
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

dump_json = json.JSONEncoder(separators=(",", ":")).encode  # `json.dumps` would make an encoder for each call


class WireError(ValueError):
    """Bytes from another party that do not follow the protocol."""


@dataclass
class Packet:
    """The content of a request or a reply between peers.

    Attributes:
        fields: Plain JSON data.
        arrays: Boolean, integer and floating-point arrays by name.
    """

    fields: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def integers(self, name: str, length: int | None = None, below: int | None = None) -> np.ndarray:
        """Return a received vector of integers as int64, after checking it.

        Args:
            name: The array's name.
            length: The length that it must have, if any.
            below: If given, every value must be in [0, below).

        Raises:
            WireError: If the array is missing or fails a check.
        """
        array = self.arrays.get(name)
        if array is None or array.ndim != 1 or array.dtype.kind not in "iu" or length not in (None, len(array)):
            raise WireError(f"{name} is missing, or is not a vector of integers of the right length")
        array = array.astype(np.int64, copy=False)
        if below is not None and len(array) and _largest(array.view(np.uint64)) >= below:  # a negative one is huge
            raise WireError(f"{name} holds a value outside 0 to {below - 1}")
        return array


def _largest(array: np.ndarray) -> int:
    """`array.max()`, in a fraction of its time for a short array."""
    return array.item(array.argmax())


def narrow(counts: np.ndarray) -> np.ndarray:
    """Cast the non-negative integers `counts` to the smallest type that holds them, to send fewer bytes."""
    return counts.astype(np.min_scalar_type(_largest(counts) if counts.size else 0))


def encode(packet: Packet) -> bytes:
    """Serialise `packet`. Each array starts at a multiple of 8 bytes, so that `decode` need not copy it."""
    table = _table(tuple([(name, array.dtype, array.shape) for name, array in packet.arrays.items()]))
    header = f"[{dump_json(packet.fields) if packet.fields else '{}'},{table}]".encode()
    parts: list[Any] = [_LENGTH.pack(len(header)), header]
    size = _LENGTH.size + len(header)
    for array in packet.arrays.values():
        padding = -size % _ALIGNMENT
        parts += _PADDING[padding], array.ravel()
        size += padding + array.nbytes
    return b"".join(parts)


@lru_cache(maxsize=1024)  # it costs more than the data of small arrays, whose shapes recur
def _table(arrays: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> str:
    return dump_json([[name, _NAMES[dtype], shape] for name, dtype, shape in arrays])


def load_json(data: bytes | str) -> Any:
    """Parse the JSON `data` from another party. Any failure is a `WireError`."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise WireError("the text is not valid JSON") from None


def decode(payload: bytes) -> Packet:
    """Parse a packet, whose arrays are read-only views of `payload`. It raises `WireError` and nothing else.

    Packets with the same header may share the values of their fields, so do not change those.
    """
    if len(payload) < _LENGTH.size:
        raise WireError("the payload is truncated")
    at = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
    if at > min(len(payload), _HEADER_BYTES):
        raise WireError("the header is truncated or too long")
    read = _read_short_header if at <= _SHORT_HEADER_BYTES else _read_header
    fields, table, size = read(bytes(payload[_LENGTH.size : at]))
    if size != len(payload):
        raise WireError(f"the payload is {'truncated' if size > len(payload) else 'longer than its header says'}")
    arrays = {name: np.ndarray(shape, dtype, payload, start) for name, shape, dtype, start in table}
    return Packet(dict(fields), arrays)


class _Header(NamedTuple):
    """A packet's fields, each array's name, shape, type and position, and the size of the payload."""

    fields: dict[str, Any]
    table: list[tuple[str, list[int], np.dtype, int]]
    size: int


def _read_header(text: bytes) -> _Header:
    match load_json(text):
        case [dict() as fields, list() as entries]:
            at = _LENGTH.size + len(text)
        case _:
            raise WireError("the header is malformed")
    table = []
    for entry in entries:
        match entry:
            case [str() as name, str() as dtype, list() as shape] if dtype in _DTYPES and _is_shape(shape):
                at += -at % _ALIGNMENT
            case _:
                raise WireError("the header describes an array wrongly")
        table.append((name, shape, _DTYPES[dtype], at))
        at += math.prod(shape) * _DTYPES[dtype].itemsize
    return _Header(fields, table, at)


_read_short_header = lru_cache(maxsize=1024)(_read_header)


def _is_shape(shape: list[Any]) -> bool:
    if len(shape) == 1:
        return type(shape[0]) is int and 0 <= shape[0] < 2**48
    if len(shape) > 8 or not all(type(size) is int and size >= 0 for size in shape):
        return False
    return math.prod(filter(None, shape)) < 2**48
