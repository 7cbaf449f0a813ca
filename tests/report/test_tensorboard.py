import struct
import sys

import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.processes import lines_of

SMALL = ("simulate", "clients=1", "data.nodes=120", "partition=random", "out=run")


def scalars(run, tag):
    """An event file is records of a length, a checksum, an event and another checksum."""
    found = []
    for path in sorted((run / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return found


def test_each_round_appears_once_however_the_run_was_resumed(command, tmp_path):
    run = tmp_path / "run"
    command(*SMALL, "rounds=2", "tensorboard=true")
    earlier = (run / "checkpoint.safetensors").read_bytes()
    command(*SMALL, "rounds=3", "tensorboard=true", "resume=true")
    # As after a crash between a round's line and its checkpoint.
    (run / "checkpoint.safetensors").write_bytes(earlier)
    command(*SMALL, "rounds=4", "tensorboard=true", "resume=true")
    steps, values = zip(*scalars(run, "val/accuracy"), strict=True)
    assert steps == (1, 2, 3, 4)
    assert values == pytest.approx([line["val"]["accuracy"] for line in lines_of(run)])

    command(*SMALL, "rounds=1", "overwrite=true")
    assert not scalars(run, "val/accuracy")


def test_a_missing_library_is_named_before_the_run_begins(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert "pip install tensorboardX" in command(*SMALL, "tensorboard=true", status=2)
    assert not (tmp_path / "run").exists()
