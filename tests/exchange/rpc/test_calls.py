import threading

import numpy as np
import pytest

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.exchange.services.features import RowCache
from fedgraph.graph.schema import EDGE, NODE
from fedgraph.sampling.neighbor import fetch_columns, sample
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Dispatcher, Fault
from fedgraph.transport.wire import Packet, decode, encode
from tests.graphs import Network, partitions_of, random_graph


@pytest.fixture(scope="module")
def partitions():
    return partitions_of(random_graph(np.random.default_rng(0), 30, 300), np.arange(30) % 3)


def whole_batch(network):
    dist_graph = network.dist_graphs[0]
    return fetch_columns(
        dist_graph, sample(dist_graph, NODE, np.arange(dist_graph.partition.nodes[NODE].own), [-1, -1])
    )


@pytest.fixture
def misbehaving():
    release = threading.Event()
    yield {
        "failed a call: it raised ZeroDivisionError": lambda *_: 1 / 0,
        "did not answer within exchange.timeout=2 s": lambda *_: release.wait(60) and b"",
        "sent a malformed reply": lambda *_: encode(Packet({}, {"0.counts": np.zeros(999, np.uint8)})),
    }
    release.set()


def test_a_peer_that_misbehaves_is_named(partitions, misbehaving):
    for problem, handle in misbehaving.items():
        with Network(partitions, timeout=2) as network:
            network.dispatchers["client-2"] = Dispatcher("client-2", handle)
            with pytest.raises(RunError, match=f"The peer client-2 {problem}"):
                whole_batch(network)


def test_a_skipped_peers_nodes_send_no_message_and_are_counted(partitions, caplog):
    with Network(partitions, timeout=2, on_failure="skip") as network:
        dispatcher = network.dispatchers.pop("client-2")
        batch = whole_batch(network).without_lost()
        nodes, counts = batch.nodes[NODE], network.counters[0].take()
        assert np.array_equal(nodes.lost, nodes.owners == 2) and nodes.lost.any()
        assert set(nodes.owners[batch.edges[EDGE].sources]) == {0, 1}
        assert counts["skipped/client-2"] >= nodes.lost.sum() and counts["retries"] > 0
        assert caplog.text.count("goes on without client-2") == 1

        network.dispatchers["client-2"] = dispatcher
        network.peers[0].begin_round(2)
        assert whole_batch(network).complete


def test_a_peer_that_comes_back_in_time_is_retried(partitions):
    with Network(partitions) as network:
        timer = threading.Timer(0.3, network.dispatchers.__setitem__, ("client-2", network.dispatchers.pop("client-2")))
        timer.start()
        assert whole_batch(network).complete


def test_an_owner_without_consent_serves_nothing_even_under_skip(partitions):
    gate = Gate(partitions[1], ["none"])
    with Network(partitions, on_failure="skip") as network:
        network.dispatchers["client-1"] = Dispatcher("client-1", RpcServer(partitions[1], gate).answer)
        with pytest.raises(InputError, match=r"client-1 does not allow exchange=features.*allow=features"):
            whole_batch(network)
    assert not gate.sent()


def test_bad_requests_are_refused_and_the_owner_goes_on(partitions):
    nodes = partitions[1].nodes[NODE]
    own, halo = nodes.book.keys[:2], nodes.book.keys[nodes.own :][:1]
    pull, draw = {"kind": "pull", "columns": ["x"]}, {"kind": "sample", "draws": [[2, False, 0]]}
    refused = {
        "only the columns": Packet(pull | {"columns": ["y"]}, {"0": own}),
        "1 of the ids are not among": Packet(pull, {"0": halo}),
        "2 of the ids are not among": Packet(draw, {"0": np.array([-1, 2**62])}),
        "not a vector of integers": Packet(pull, {"0": own.astype(np.float64)}),
        "ids, and the limit is": Packet(pull, {"0": np.resize(own, limits.IDS_PER_REQUEST + 1)}),
        "the fan-out is": Packet(draw | {"draws": [[limits.FANOUT + 1, True, 0]]}, {"0": own}),
        "a draw is malformed": Packet(draw | {"draws": [[2, False, -1]]}, {"0": own}),
        "the reply has": Packet(draw | {"draws": [[limits.FANOUT, True, 0]]}, {"0": np.resize(own, 200_000)}),
        "no call of the kind": Packet({"kind": ["eval"]}),
        "cannot join imported ones": Packet({"kind": "meet"}),
    }
    with Network(partitions) as network:
        dispatcher = network.dispatchers["client-1"]
        for cause, request in refused.items():
            with pytest.raises(CallError, match=cause) as caught:
                dispatcher.submit("client-0", encode(request)).result(30)
            assert caught.value.fault == Fault.REFUSED
        reply = decode(dispatcher.submit("client-0", encode(Packet(pull, {"0": own}))).result(30))
    assert list(reply.arrays) == ["0.x"] and np.array_equal(reply.arrays["0.x"], nodes.columns["x"][:2])


def test_calls_in_flight_are_limited_for_each_caller():
    release = threading.Event()
    dispatcher = Dispatcher("owner", lambda *_: release.wait(60) and b"done")
    calls = [dispatcher.submit("greedy", b"") for _ in range(limits.CALLS_IN_FLIGHT + 1)]
    other = dispatcher.submit("modest", b"")
    assert calls.pop().exception(0).fault == Fault.BUSY
    release.set()
    assert {call.result(30) for call in [*calls, other]} == {b"done"}


def test_the_cache_stops_at_its_limit():
    cache, rows = RowCache(1000), np.arange(400, dtype=np.float32).reshape(100, 4)
    for start in range(0, 100, 10):
        cache.add(NODE, np.arange(100), {"x": rows}, np.arange(start, start + 10))
    kept = cache.columns(NODE)["x"]
    assert 0 < kept.nbytes <= cache.bytes <= 1000 and np.array_equal(kept, rows[: len(kept)])
    assert cache.find(NODE, np.array([len(kept) - 1, len(kept)])).tolist() == [len(kept) - 1, -1]
