import json
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedgraph.transport import limits
from fedgraph.transport.frames import Frame, Kind, read_frames
from fedgraph.transport.wire import Packet, WireError, decode, encode

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=["too_slow"])

DTYPES = ["bool", "uint8", "uint16", "int32", "int64", "float16", "float32", "float64"]
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from([*DTYPES, "object"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)
some_array = arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
packets = st.builds(
    Packet,
    st.dictionaries(st.text(max_size=3), plain, max_size=2),
    st.dictionaries(st.text(max_size=3), some_array, max_size=3),
)


@pytest.mark.slow
@seeded
@given(packets)
def test_a_packet_comes_back_whole_and_no_part_of_one_passes(packet):
    payload = encode(packet)
    found = decode(payload)
    assert found.fields == packet.fields and list(found.arrays) == list(packet.arrays)
    for name, array in packet.arrays.items():
        np.testing.assert_array_equal(found.arrays[name], array, strict=True)
    for damaged in [payload + b"\0", *(payload[:end] for end in range(len(payload)))]:
        with pytest.raises(WireError):
            decode(damaged)


@seeded
@given(
    st.lists(
        st.tuples(st.text(max_size=2), st.sampled_from([*DTYPES, "O"]), st.lists(st.integers(), max_size=3)) | plain,
        max_size=3,
    ),
    st.binary(max_size=40),
)
def test_a_header_cannot_claim_more_than_was_sent(table, body):
    header = json.dumps([{}, table]).encode()
    with suppress(WireError):
        found = decode(struct.pack("<I", len(header)) + header + body)
        assert sum(array.nbytes for array in found.arrays.values()) <= len(body)


def test_changed_bytes_raise_nothing_but_wire_errors():
    rng, refused = np.random.default_rng(0), 0
    payload = encode(Packet({"kind": "pull"}, {"a": np.arange(3), "b": np.ones((2, 0)), "c": np.ones(2, np.uint8)}))
    (chunk,) = Frame(Kind.CALL, payload, "client-1", 7).chunks()
    for _ in range(4000):
        changed = np.frombuffer(chunk, np.uint8).copy()
        changed[rng.integers(len(changed), size=2)] = rng.choice(list(b'0123456789-[]",e.\xff\x00'), 2)
        try:
            decode(next(read_frames([changed.tobytes()])).payload)
        except WireError:
            refused += 1
    assert 2000 < refused < 4000
    with pytest.raises(WireError):
        decode(struct.pack("<I", 100_000) + b"[" * 100_000)


@pytest.mark.parametrize("size", [0, 1, limits.CHUNK_BYTES, limits.CHUNK_BYTES + 1, 3 * limits.CHUNK_BYTES])
def test_frames_of_any_size_come_back(size):
    frames = [Frame(Kind.REPLY, np.random.default_rng(0).bytes(size), "bänk", 2**63), Frame(Kind.END, b"x")]
    assert list(read_frames(chunk for frame in frames for chunk in frame.chunks())) == frames
