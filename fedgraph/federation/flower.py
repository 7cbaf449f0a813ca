"""Every use of a name that Flower keeps private. tests/federation/test_flower.py holds the contract."""

import io
import logging
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto, recorddict_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.recorddict_pb2 import Array as ArrayProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedgraph.training.weights import Arrays
from fedgraph.transport.wire import WireError

__all__ = ["Run"]

_RUN_ID, _SERVER_NODE = 1, 1
_NUMPY = "numpy.ndarray"

# Flower's strategies log every round at INFO, on a handler of their own.
logging.getLogger("flwr").setLevel(logging.ERROR)


def begin_run() -> Run:
    """Outside Flower's runtime, a `Message` can be made only after this."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = _RUN_ID, 1, _SERVER_NODE
    return Run.create_empty(_RUN_ID)


def empty_context(node_id: int = _SERVER_NODE) -> Context:
    return Context(_RUN_ID, node_id, {}, RecordDict(), {})


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


def serialise(message: Message) -> bytes:
    return message_to_proto(message).SerializeToString()


def content_size(message: Message) -> int:
    """The bytes of the serialised content, without the envelope, whose size varies with the clock."""
    content = message.content
    others = RecordDict({name: record for name, record in content.items() if not isinstance(record, ArrayRecord)})
    size = recorddict_to_proto(others).ByteSize()
    for name, record in content.array_records.items():  # measured without copying them
        arrays = sum(_item_size(key, array.dtype, tuple(array.shape), len(array.data)) for key, array in record.items())
        size += _field(_field(len(name.encode())) + _field(arrays))
    return size


def _field(length: int) -> int:
    """The size of a protobuf field that holds so many bytes."""
    return 1 + max(1, -(-length.bit_length() // 7)) + length


@lru_cache(maxsize=4096)
def _item_size(key: str, dtype: str, shape: tuple[int, ...], length: int) -> int:
    array = ArrayProto(dtype=dtype, shape=shape, stype=_NUMPY).ByteSize() + _field(length)
    return _field(_field(len(key.encode())) + _field(array))


def deserialise(payload: bytes) -> Message:
    try:
        return message_from_proto(MessageProto.FromString(payload))
    except Exception as error:
        raise WireError(f"the payload is not a Flower message ({type(error).__name__})") from None


@lru_cache(maxsize=4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord(
        {
            name: Array(
                array.dtype.name,
                array.shape,
                _NUMPY,
                _npy_header(array.dtype.name, array.shape) + array.tobytes(),
            )
            for name, array in arrays.items()
        }
    )


def from_record(record: ArrayRecord) -> Arrays:
    """Read-only views. `Array.numpy` would believe a header that came over the network, and copy."""
    arrays = {}
    for name, array in record.items():
        try:
            header = _npy_header(array.dtype, tuple(array.shape))
            if np.dtype(array.dtype).kind not in "biuf" or not array.data.startswith(header):
                raise ValueError(array.dtype)
            arrays[name] = np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)
        except (ValueError, TypeError, SyntaxError):
            raise WireError(f"the tensor {name!r:.100} is malformed") from None
    return arrays
