"""Flower's messages and arrays as bytes, with fewer copies than its own functions make, and outside its runtime."""

import io
import logging
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.app.message import make_message
from flwr.common.serde import message_from_proto, message_to_proto, recorddict_from_proto, recorddict_to_proto
from flwr.common.serde_utils import metadata_from_proto, metadata_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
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
    return Context(_RUN_ID, node_id, {}, RecordDict(), {})


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message the id that Flower's SuperLink would.

    Args:
        message: The message, which is changed.
        message_id: What its reply will name.
    """
    message.metadata.__dict__["_message_id"] = message_id


def serialise(message: Message) -> bytes:
    """Return the bytes of `message_to_proto(message)`, which would copy each array once a level of nesting.

    Args:
        message: With content or with an error.
    """
    if message.has_error():
        return message_to_proto(message).SerializeToString()
    proto = MessageProto(metadata=metadata_to_proto(message.metadata))
    proto.content.SetInParent()
    for name, record in message.content.items():
        if not isinstance(record, ArrayRecord):
            proto.content.items.extend(recorddict_to_proto(RecordDict({name: record})).items)
            continue
        arrays = proto.content.items.add(key=name).array_record
        arrays.SetInParent()
        for key, array in record.items():
            value = arrays.items.add(key=key).value
            value.dtype = array.dtype
            value.stype = array.stype
            value.data = array.data
            value.shape.extend(array.shape)
    return proto.SerializeToString()


def content_size(message: Message) -> int:
    """Return the bytes of a message's serialised content, without the envelope, whose size varies with the clock.

    Args:
        message: One with content.
    """
    content = message.content
    others = RecordDict({name: record for name, record in content.items() if not isinstance(record, ArrayRecord)})
    size = recorddict_to_proto(others).ByteSize()
    for name, record in content.items():  # arrays are measured without copying them
        if not isinstance(record, ArrayRecord):
            continue
        arrays = sum(_item_size(key, array.dtype, tuple(array.shape), len(array.data)) for key, array in record.items())
        size += _field(_field(len(name.encode())) + _field(arrays))
    return size


def _field(length: int) -> int:
    """The size of a protobuf field that holds so many bytes."""
    return 1 + max(1, -(-length.bit_length() // 7)) + length


@lru_cache(maxsize=4096)
def _item_size(key: str, dtype: str, shape: tuple[int, ...], length: int) -> int:
    """The size of one entry of an `ArrayRecord`, whose data has `length` bytes."""
    array = ArrayProto(dtype=dtype, shape=shape, stype=_NUMPY).ByteSize() + _field(length)
    return _field(_field(len(key.encode())) + _field(array))


def deserialise(payload: bytes) -> Message:
    """Return the message that `serialise` wrote, or raise `WireError`.

    Args:
        payload: Bytes from another party.
    """
    try:
        proto = MessageProto.FromString(payload)
        records = {}
        for item in proto.content.items:
            if item.HasField("array_record"):
                records[item.key] = record = ArrayRecord()
                for entry in item.array_record.items:
                    value = entry.value
                    record[entry.key] = _Array(value.dtype, tuple(value.shape), value.stype, value.data)
        others = [item for item in proto.content.items if item.key not in records]
        content = RecordDict({**records, **recorddict_from_proto(RecordsProto(items=others))})
        if proto.HasField("error") or not proto.HasField("content"):
            return message_from_proto(proto)
        return make_message(metadata_from_proto(proto.metadata), content)
    except Exception as error:
        raise WireError(f"the payload is not a Flower message ({type(error).__name__})") from None


@lru_cache(maxsize=4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


class _Array(Array):
    """Made without the base's slow choice among constructors, and read without parsing its header."""

    def __init__(self, dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> None:
        vars(self).update(dtype=dtype, shape=shape, stype=stype, data=data)

    def numpy(self) -> np.ndarray:
        return _view(self).copy()


def _view(array: Array) -> np.ndarray:
    header = _npy_header(array.dtype, tuple(array.shape))
    if np.dtype(array.dtype).kind not in "biuf" or not array.data.startswith(header):
        raise ValueError(array.dtype)
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)


_dtype_name = lru_cache(lambda dtype: dtype.name)  # NumPy works it out anew each time


def to_record(arrays: Arrays) -> ArrayRecord:
    """Return a copy of arrays as an `ArrayRecord`, with the bytes that Flower's own `Array` would hold.

    Args:
        arrays: By name.
    """
    record = ArrayRecord()
    for name, array in arrays.items():
        dtype = _dtype_name(array.dtype)
        record[name] = _Array(dtype, array.shape, _NUMPY, _npy_header(dtype, array.shape) + array.tobytes())
    return record


def from_record(record: ArrayRecord) -> Arrays:
    """Return a record's arrays as read-only views, or raise `WireError`.

    `Array.numpy` would believe a header that came over the network, and copy.

    Args:
        record: Perhaps from another party.
    """
    arrays = {}
    for name, array in record.items():
        try:
            arrays[name] = _view(array)
        except (ValueError, TypeError, SyntaxError):
            raise WireError(f"the tensor {name!r:.100} is malformed") from None
    return arrays
