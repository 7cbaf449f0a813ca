"""What we rely on in Flower beyond its public API."""

import ast
import os
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto, recorddict_to_proto

import fedgraph
from fedgraph.federation.flower import serde
from fedgraph.transport.wire import WireError

ARRAYS = {"matrix": np.float32([[1, 2], [3, 4]]).T, "scalar": np.array(7), "empty": np.zeros((0, 3))}


def test_a_message_survives_the_wire_and_its_reply_names_it():
    serde.begin_run()
    message = Message(
        RecordDict({"arrays": serde.to_record(ARRAYS), "none": ArrayRecord(), "note": ConfigRecord({"a": 1})}),
        5,
        "train",
    )
    serde.set_message_id(message, "42")
    received = serde.deserialise(payload := serde.serialise(message))
    assert payload == message_to_proto(message).SerializeToString()
    assert received.content["note"]["a"] == 1 and not received.content["none"]
    assert 0 < len(payload) - serde.content_size(message) < 100
    assert serde.content_size(message) == recorddict_to_proto(message.content).ByteSize()
    np.testing.assert_equal(serde.from_record(received.content["arrays"]), ARRAYS)
    reply = Message(RecordDict(), reply_to=received).metadata
    assert (reply.reply_to_message_id, reply.src_node_id) == ("42", 5)


def test_our_reply_has_the_envelope_of_flowers():
    serde.begin_run()
    message = Message(RecordDict(), 5, "query.keys", ttl=60, group_id="7")
    serde.set_message_id(message, "42")
    flowers = Message(RecordDict(), reply_to=message)
    forged = serde.serialise(Message(RecordDict(), 9, "train"))
    for ours in (serde.reply(RecordDict(), message), serde.deserialise(forged, reply_to=message)):
        assert vars(ours).keys() == vars(flowers).keys()
        assert vars(ours.metadata) == pytest.approx(vars(flowers.metadata), abs=30)
        assert ours.metadata.created_at + ours.metadata.ttl == pytest.approx(message.metadata.created_at + 60, abs=1e-3)
        assert (ours.metadata.src_node_id, ours.metadata.dst_node_id) == (5, message.metadata.src_node_id)
        assert serde.serialise(ours) == message_to_proto(ours).SerializeToString()


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 2**21])
def test_records_of_any_kind_and_size_have_flowers_bytes(size):
    serde.begin_run()
    records = {
        "": serde.to_record({"": np.zeros(size, np.uint8), "é": np.ones((2, 0), bool)}),
        "bare": ArrayRecord({"a": Array(dtype="", shape=(), stype="other", data=bytes(size))}),
        "texts": serde.text_record({"json": "ü" * size, "": ""}),
        "nothing": ConfigRecord(),
        "mixed": ConfigRecord({"text": "a", "list": ["b"], "number": 0.5}),
        "scalars": ConfigRecord({"one": 1, "yes": True, "below": -size, "huge": 2**63, "real": 1.0, "raw": b"a"}),
        "metrics": MetricRecord({"n": size}),
    }
    message = Message(serde.record_dict(records), 5, "train")
    payload = serde.serialise(message)
    assert payload == message_to_proto(message).SerializeToString()
    assert serde.content_size(message) == recorddict_to_proto(message.content).ByteSize()
    received = serde.deserialise(payload)
    assert message_to_proto(received).SerializeToString() == payload
    with pytest.raises(TypeError):
        received.content["texts"]["a"] = object()


def test_a_received_array_is_passed_on_without_a_copy_and_a_part_of_it_with_one():
    record = serde.to_record({"w": np.arange(4.0).reshape(2, 2)})
    view = serde.from_record(record)["w"]
    assert serde.to_record({"w": view})["w"].data is record["w"].data
    for other in (view.T, view[1:], view[::-1], view.ravel(), view.view(np.int64)):
        assert serde.to_record({"w": other})["w"].data == Array(np.array(other, order="C")).data


def test_our_arrays_are_flowers():
    for name, array in ARRAYS.items():
        assert serde.to_record(ARRAYS)[name].data == Array(np.array(array, order="C")).data


@pytest.mark.parametrize("change", [{"shape": (2, 3)}, {"dtype": "object"}, {"dtype": "("}, {"data": b"\x93NUMPY"}])
def test_an_array_that_belies_its_description_is_refused(change):
    array = Array(np.ones((2, 2)))
    fields = {"dtype": array.dtype, "shape": array.shape, "stype": array.stype, "data": array.data}
    with pytest.raises(WireError):
        serde.from_record(ArrayRecord({"w": Array(**fields | change)}))


def test_flower_reports_nothing():
    from flwr.supercore import telemetry

    assert telemetry.FLWR_TELEMETRY_ENABLED == "0" and os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"


def test_only_the_flower_package_imports_more_than_flowers_public_api():
    public = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
    for path in Path(fedgraph.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
        modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        private = {module for module in modules if module.split(".")[0] == "flwr"} - public
        assert path.parent.name == "flower" or not private, path
