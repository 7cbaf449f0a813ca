import numpy as np
import pytest
from safetensors.numpy import load_file

import fedgraph
from fedgraph.federation.client.app import Client
from fedgraph.federation.client.session import Session
from fedgraph.federation.updates import compressed
from fedgraph.transport.wire import WireError
from tests.processes import PLUGIN, summary_of


@pytest.fixture
def simulate(command, parts):
    def run(out, *overrides):
        settings = ("data=partitions", f"data.root={parts}", "trainer=full_batch", "optimizer=sgd", "rounds=10")
        command("simulate", *settings, "model.hidden=512", PLUGIN, f"out={out}", *overrides)
        return np.concatenate([array.ravel() for array in load_file(f"{out}/last.safetensors").values()])

    return run


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedsgd"])
def test_compressed_runs_stay_close_and_send_less(simulate, strategy):
    settings = (f"strategy={strategy}", "eval.every=10")
    start, plain = simulate("start", "rounds=0"), simulate("none", *settings)
    for kind, error, share in (("half", 1e-3, 0.6), ("int8", 1e-2, 0.35)):
        found = simulate(kind, *settings, f"compression.model={kind}")
        assert 0 < np.linalg.norm(found - plain) < error * np.linalg.norm(plain - start)
        assert summary_of(kind)["bytes"]["model"] < share * summary_of("none")["bytes"]["model"]
    simulate("again", "rounds=0", "init=int8")
    assert summary_of("again")["test"] == summary_of("int8")["test"]


def test_what_rounding_loses_is_sent_later(simulate):
    """Each round moves one weight by 1000, beside which a step of 1 rounds to nothing, at the client and the server."""

    @fedgraph.register_method("lopsided")
    class Lopsided(fedgraph.Method):
        def train(self, client):
            bias = client.model.get_parameter("convs.0.lin_l.bias").data
            bias[0] += 1000 * (-1) ** client.round
            bias[1] += 1

    moved = simulate("run", "strategy=lopsided", "compression.model=int8", "rounds=24", "eval.every=24")
    assert np.sort(moved - simulate("start", "rounds=0"))[-1] == pytest.approx(24, abs=8)


def test_a_client_that_restarts_or_sits_out_is_sent_the_whole_model(simulate, monkeypatch):
    settings = ("compression.model=int8", "strategy.fraction=0.67", "eval.every=5")
    undisturbed, handle = simulate("a", *settings), Client.handle

    def forgetful(client, payload):
        if client.round % 2:
            client.gate.run.state.pop(Session, None)
        return handle(client, payload)

    monkeypatch.setattr(Client, "handle", forgetful)
    assert np.array_equal(simulate("b", *settings), undisturbed)
    assert summary_of("b")["bytes"]["model"] > summary_of("a")["bytes"]["model"] and not summary_of("b")["faults"]


def test_a_damaged_change_is_refused():
    packed = compressed.encode(np.ones(300, np.float32), "int8")
    assert compressed.decode(packed, "int8", 300) == pytest.approx(1)
    for bad, size in ((packed, 299), (packed, 301), ({}, 300), (packed | {"values": packed["scales"]}, 300)):
        with pytest.raises(WireError):
            compressed.decode(bad, "int8", size)
