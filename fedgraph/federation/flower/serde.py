"""Flower's messages and arrays as bytes, with fewer copies than its own functions make, and outside its runtime."""

import io
import logging
import math
import time
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, Metadata, RecordDict
from flwr.common.serde import (
    config_record_to_proto,
    message_from_proto,
    message_to_proto,
    recorddict_from_proto,
    recorddict_to_proto,
)
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.message_pb2 import Metadata as MetadataProto
from flwr.proto.recorddict_pb2 import Array as ArrayProto
from flwr.proto.recorddict_pb2 import RecordDict as RecordsProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedgraph.training.weights import Arrays
from fedgraph.transport.wire import WireError

__all__ = ["Run"]

_RUN_ID = 1
_SERVER_NODE = 1
_NUMPY = "numpy.ndarray"
_SCALARS = frozenset({"double", "sint64", "uint64", "bool", "string", "bytes"})  # the kinds of value that are no list
_NO_RECORDS, _NO_ARRAYS, _NO_CONFIG = RecordDict(), ArrayRecord(), ConfigRecord()

R = TypeVar("R", RecordDict, ArrayRecord, ConfigRecord)

# Flower's strategies log every round at INFO, on a handler of their own.
logging.getLogger("flwr").setLevel(logging.ERROR)


def begin_run() -> Run:
    """Give this process the identity of a Flower task, and return its `Run`.

    Outside Flower's runtime, a `Message` that is not a reply can be made only after this.
    """
    TaskIdentity.run_id = _RUN_ID
    TaskIdentity.task_id = 1
    TaskIdentity.node_id = _SERVER_NODE
    return Run.create_empty(_RUN_ID)


def empty_context(node_id: int = _SERVER_NODE) -> Context:
    """Return a `Context` to call a `ServerApp` or a `ClientApp` with.

    Args:
        node_id: The node that it claims to be.
    """
    return Context(_RUN_ID, node_id, {}, record_dict({}), {})


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message the id that Flower's SuperLink would.

    Args:
        message: The message, which is changed.
        message_id: What its reply will name.
    """
    message.metadata.__dict__["_message_id"] = message_id


def reply(content: RecordDict, to: Message) -> Message:
    """Return `Message(content, reply_to=to)`, made without its checks.

    Args:
        content: The reply's records.
        to: The message that it answers.
    """
    asked = to.metadata.__dict__
    metadata = object.__new__(Metadata)
    now = time.time()
    metadata.__dict__.update(
        asked,
        _message_id="",
        _reply_to_message_id=asked["_message_id"],
        _src_node_id=asked["_dst_node_id"],
        _dst_node_id=asked["_src_node_id"],
        _src_task_id=asked["_dst_task_id"],
        _dst_task_id=asked["_src_task_id"],
        _created_at=now,
        _ttl=asked["_created_at"] + asked["_ttl"] - now,
    )
    return _message(metadata, content)


def _message(metadata: Metadata, content: RecordDict) -> Message:
    message = object.__new__(Message)
    metadata.__dict__["_delivered_at"] = ""
    message.__dict__.update(_metadata=metadata, _content=content, _error=None)
    return message


def _entries(record: RecordDict | ArrayRecord | ConfigRecord) -> dict[str, Any]:
    """The dictionary inside a record. Flower's own accessors take microseconds a call, to check and cast."""
    return record.__dict__["_data"]


def _like(empty: R, entries: dict[str, Any]) -> R:
    """A record of the type of `empty` that holds `entries`, unchecked."""
    record = object.__new__(type(empty))
    record.__dict__.update(empty.__dict__, _data=entries)
    return record


def _opening(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of the protobuf field with this `number`."""
    opening = [number << 3 | 2]
    while length > 127:
        opening.append(length & 127 | 128)
        length >>= 7
    return bytes([*opening, length])


def _field(number: int, value: bytes) -> bytes:
    return _opening(number, len(value)) + value


@lru_cache(maxsize=4096)
def _before_value(key: str, number: int, length: int) -> bytes:
    """An entry of a record or of a `RecordDict`, up to the `length` bytes of its value, the field with `number`."""
    item = (_field(1, key.encode()) if key else b"") + _opening(number, length)
    return _opening(1, len(item) + length) + item


@lru_cache(maxsize=4096)
def _before_data(key: str, dtype: str, shape: tuple[int, ...], stype: str, length: int) -> bytes:
    """An entry of an `ArrayRecord`, up to the `length` bytes of data with which it ends."""
    array = ArrayProto(dtype=dtype, shape=shape, stype=stype).SerializeToString()
    array += _opening(4, length) if length else b""
    return _before_value(key, 2, len(array) + length) + array


def _setting(key: str, value: Any) -> bytes:
    """An entry of a `ConfigRecord`."""
    if type(value) is str:
        text = _field(5, value.encode())
        return _before_value(key, 2, len(text)) + text
    return (_whole_number if type(value) is int else _by_flower)(key, value)


def _by_flower(key: str, value: Any) -> bytes:
    return config_record_to_proto(ConfigRecord({key: value})).SerializeToString()


_whole_number = lru_cache(_by_flower)  # each client is told the same round


def _content(content: RecordDict) -> list[bytes]:
    """The bytes of `recorddict_to_proto(content)`, in parts. No array is copied."""
    parts: list[bytes] = []
    for name, record in _entries(content).items():
        value: list[bytes] = []
        if type(record) is ArrayRecord:
            for key, array in _entries(record).items():
                value += _before_data(key, array.dtype, tuple(array.shape), array.stype, len(array.data)), array.data
            parts += _before_value(name, 2, sum(map(len, value))), *value
        elif type(record) is ConfigRecord:
            for key, setting in _entries(record).items():
                value.append(_setting(key, setting))
            parts += _before_value(name, 4, sum(map(len, value))), *value
        else:
            parts.append(recorddict_to_proto(RecordDict({name: record})).SerializeToString())
    return parts


def serialise(message: Message) -> bytes:
    """Return the bytes of `message_to_proto(message)`, which would copy each array once a level of nesting.

    Args:
        message: With content or with an error.
    """
    return b"".join(serialise_in_parts(message))


def serialise_in_parts(message: Message) -> list[bytes]:
    """Return the bytes of `serialise` in parts. Messages that hold the same array share its part.

    Args:
        message: With content or with an error.
    """
    if message.has_error():
        return [message_to_proto(message).SerializeToString()]
    fields = {name[1:]: value for name, value in message.metadata.__dict__.items() if name != "_delivered_at"}
    metadata = MetadataProto(**fields).SerializeToString()
    content = _content(message.content)
    return [_field(1, metadata), _opening(2, sum(map(len, content))), *content]


def content_size(message: Message) -> int:
    """Return the bytes of a message's serialised content, without the envelope, whose size varies with the clock.

    Args:
        message: One with content.
    """
    return sum(map(len, _content(message.content)))


def deserialise(payload: bytes, reply_to: Message | None = None) -> Message:
    """Return the message that `serialise` wrote, or raise `WireError`.

    Args:
        payload: Bytes from another party.
        reply_to: The message that it answers. The envelope is then made from that one, whatever the payload says.
    """
    try:
        proto = MessageProto.FromString(payload)
        if proto.HasField("error") or not proto.HasField("content"):
            message = message_from_proto(proto)
            if reply_to is None:
                return message
            return Message(message.error if message.has_error() else message.content, reply_to=reply_to)
        content = _like(_NO_RECORDS, {item.key: _record(item) for item in proto.content.items})
        if reply_to is None:
            return _message(metadata_from_proto(proto.metadata), content)
        return reply(content, reply_to)
    except Exception as error:
        raise WireError(f"the payload is not a Flower message ({type(error).__name__})") from None


def _record(item: RecordsProto.Item) -> Any:
    entries: dict[str, Any] = {}
    if item.HasField("array_record"):
        for entry in item.array_record.items:
            array = entry.value
            entries[entry.key] = _Array(array.dtype, tuple(array.shape[:]), array.stype, array.data)
        return _like(_NO_ARRAYS, entries)
    if item.HasField("config_record"):
        for entry in item.config_record.items:
            if (kind := entry.value.WhichOneof("value")) not in _SCALARS:
                break
            entries[entry.key] = getattr(entry.value, kind)
        else:
            return _like(_NO_CONFIG, entries)
    return recorddict_from_proto(RecordsProto(items=[item]))[item.key]


def text_record(texts: dict[str, str]) -> ConfigRecord:
    """Return a `ConfigRecord` of `texts`, made without its checks."""
    return _like(_NO_CONFIG, texts)


def record_dict(records: dict[str, Any]) -> RecordDict:
    """Return a `RecordDict` of `records`, made without its checks."""
    return _like(_NO_RECORDS, dict(records))


def record_in(content: RecordDict, name: str) -> Any:
    """Return the record called `name` in `content`, or None."""
    return _entries(content).get(name)


class _Layout(NamedTuple):
    """The `.npy` form of the arrays of one type and shape: the type and its name, the header, and the size with it."""

    dtype: np.dtype
    name: str
    header: bytes
    size: int


@lru_cache(maxsize=4096)
def _layout(kind: str | np.dtype, shape: tuple[int, ...]) -> _Layout:
    dtype = np.dtype(kind)
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    header = buffer.getvalue()
    return _Layout(dtype, dtype.name, header, len(header) + math.prod(shape) * dtype.itemsize)


class _Array(Array):
    """Made without the base's slow choice among constructors, and read without parsing its header."""

    def __init__(self, dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> None:
        self.__dict__.update(dtype=dtype, shape=shape, stype=stype, data=data)

    def numpy(self) -> np.ndarray:
        return _view(self).copy()


def _view(array: Array) -> np.ndarray:
    dtype, _, header, size = _layout(array.dtype, tuple(array.shape))
    if dtype.kind not in "biuf" or len(array.data) != size or not array.data.startswith(header):
        raise ValueError(array.dtype)
    return np.ndarray(array.shape, dtype, array.data, len(header))


def values_of(array: Array) -> np.ndarray:
    """Return the values of an `array` that a strategy made, as a read-only view if they are laid out as ours."""
    try:
        return _view(array)
    except ValueError:
        return array.numpy()


def to_record(arrays: Arrays) -> ArrayRecord:
    """Return a copy of arrays as an `ArrayRecord`, with the bytes that Flower's own `Array` would hold.

    Args:
        arrays: By name.
    """
    entries = {}
    for name, array in arrays.items():
        _, dtype, header, size = _layout(array.dtype, array.shape)
        data: Any = array.base  # for a view that `from_record` made, the bytes that are wanted
        if not (type(data) is bytes and len(data) == size and array.flags.c_contiguous and data.startswith(header)):
            data = b"".join([header, array.ravel().data])
        entries[name] = _Array(dtype, array.shape, _NUMPY, data)
    return _like(_NO_ARRAYS, entries)


def from_record(record: ArrayRecord) -> Arrays:
    """Return a record's arrays as read-only views, or raise `WireError`.

    `Array.numpy` would believe a header that came over the network, and copy.

    Args:
        record: Perhaps from another party.
    """
    arrays = {}
    for name, array in _entries(record).items():
        try:
            arrays[name] = _view(array)
        except (ValueError, TypeError, SyntaxError):
            raise WireError(f"the tensor {name!r:.100} is malformed") from None
    return arrays
