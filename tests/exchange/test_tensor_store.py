"""The tensor store, against plain arrays that hold all rows."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters, NodeRefs, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.exchange.services.features import RowFetcher
from fedgraph.exchange.tensor_store import TensorStore
from fedgraph.graph.schema import EDGE, NODE
from fedgraph.training.modes.features import FeatureExchange
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Dispatcher, Fault, LocalChannel
from fedgraph.transport.wire import Packet, encode
from tests.graphs import dense, partitions_of, random_graph

COUNT = 30
GRAPH = random_graph(np.random.default_rng(0), COUNT, 120, sparse=True)
OWNERS = np.arange(COUNT) % 3


def refs(ids=slice(None)):
    return NodeRefs(GRAPH.keys[NODE][ids], OWNERS[ids])


class Clients(list):
    """A store for each partition."""

    def __init__(self, partitions, half=False):
        self.dispatchers, self.peers = {}, []
        settings = FeatureExchange(name="features", timeout=10, on_failure="fail")
        for partition in partitions:
            owner = RpcServer(partition, Gate(partition, ["features"]))
            self.dispatchers[partition.name] = Dispatcher(partition.name, owner.answer)
            channel = LocalChannel(partition.name, self.dispatchers)
            self.peers.append(
                RpcClient(channel, owner.gate, partition.clients, settings, Counters(), threading.Event(), half=half)
            )
            self.append(TensorStore(owner, self.peers[-1]))

    def create(self, name, *arguments, how=("assign", "add"), **options):
        for store in self:
            store.create(name, *arguments, **options)
            store.open(name, how)


@pytest.fixture
def stores():
    clients = Clients(partitions_of(GRAPH, OWNERS))
    yield clients
    for store, dispatcher in zip(clients, clients.dispatchers.values(), strict=True):
        store.close()
        dispatcher.close()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", np.int32, torch.int64, "float16", torch.float32, float])
def test_pushes_with_repeated_ids_match_a_loop(stores, dtype, monkeypatch):
    monkeypatch.setattr(limits, "IDS_PER_REQUEST", 7)
    stores.create("t", (2, 3), dtype, 1)
    rng, expected = np.random.default_rng(1), np.ones((COUNT, 2, 3), stores[0].describe("t").dtype)
    for store, how in zip(stores, ("add", "assign", "add"), strict=True):
        ids, values = rng.integers(COUNT, size=50), rng.integers(5, size=(50, 2, 3)).astype(expected.dtype)
        store.push("t", ids, torch.from_numpy(values), how)
        for one, row in zip(ids, values, strict=True):
            expected[one] = expected[one] + row if how == "add" else row
    found = stores[1].pull("t", refs(ids))
    assert found.dtype == expected.dtype and np.array_equal(found, expected[ids])
    assert stores[0].pull("t", []).shape == (0, 2, 3)


def test_an_edge_has_its_row_at_the_owner_of_its_target(stores):
    owners, ids = OWNERS[GRAPH.edges[EDGE].targets], np.random.default_rng(0).integers(120, size=200)
    stores.create("t", (), "int64", lambda own: 1000 * own, of=EDGE)
    stores[0].push("t", ids, 1, "add")
    assert np.array_equal(stores[2].pull("t", (ids, owners[ids])), 1000 * ids + np.bincount(ids)[ids])
    assert sorted(stores[1].shard("t").ids) == np.flatnonzero(owners == 1).tolist()
    with pytest.raises(InputError, match="No client has an edge of that type at position 120"):
        stores[0].pull("t", [120])
    with pytest.raises(RunError, match="not among the edges of"):
        stores[0].pull("t", (np.flatnonzero(owners == 2)[:1], [1]))


def test_features_are_tensors_too_and_labels_are_not(stores):
    ids = np.array([4, 4, 0, 29, 2])
    assert np.array_equal(stores[0].pull("x", refs(ids))[:, 0], ids)
    stores[1].create("secret", private=True)
    stores[1].create("shown", 4, "int8")
    assert [spec.name for spec in stores[0].tensors("client-1")] == ["x", "degree", "shown"]
    assert stores[0].describe("shown", owner="client-1").shape == (4,)
    assert stores[0].pull("shown", [1]).shape == (1, 4)
    stores[0].create("secret")
    with pytest.raises(RunError, match="the tensors that it lists"):
        stores[0].pull("secret", [1])
    with pytest.raises(InputError, match="has no tensor y"):
        stores[0].pull("y", [1])
    stores[1].delete("shown")
    with pytest.raises(InputError, match="has no tensor shown"):
        stores[0].pull("shown", [1])


@pytest.mark.parametrize(("law", "mean", "deviation"), [("normal", 0, 1), ("uniform", 0.5, 12**-0.5)])
def test_random_rows_follow_keys_and_not_owners(stores, law, mean, deviation):
    stores.create("t", 200, init=law, seed=3)
    (alone,) = Clients(partitions_of(GRAPH, np.zeros(COUNT, int)))
    alone.create("t", 200, init=law, seed=3)
    rows = stores[0].pull("t", refs())
    assert np.array_equal(rows, alone.pull("t", range(COUNT)))
    assert abs(rows.mean() - mean) < 0.05 and abs(rows.std() - deviation) < 0.03
    alone.close()


def test_a_peer_makes_only_the_pushes_that_were_opened_to_it(stores):
    owner = stores[1]
    shard = owner.create("peak", init=5)
    owner.register("peak", "max", np.maximum.at)
    with pytest.raises(InputError, match="has not opened peak to client-0"):
        stores[0].push("peak", [1], 9, "max")
    owner.open("peak", "max", peers=["client-0"])
    for store, how in ((stores[0], "assign"), (stores[2], "max")):
        with pytest.raises(InputError, match="has not opened peak"):
            store.push("peak", [1], 100, how)
    stores[0].push("peak", [1, 1, 4], [9, 7, 2], "max")
    assert shard.pull([1, 4]).tolist() == [9, 5]

    header = {"kind": "push", "tensor": "peak", "how": "max", "ticket": ["a", 1, 0]}
    arrays = {"0": refs([1]).keys, "values": np.full(1, 99, np.float32)}
    for cause, request in {
        "opened no tensor 'x'": Packet(header | {"tensor": "x"}, arrays),
        "are not float32": Packet(header, arrays | {"values": np.ones(1)}),
        "not among the nodes": Packet(header, arrays | {"0": refs([0]).keys}),
        "no ticket": Packet(header | {"ticket": None}, arrays),
    }.items():
        with pytest.raises(CallError, match=cause):
            stores.dispatchers["client-1"].submit("client-0", encode(request)).result(30)
    assert shard.rows.max() == 9


def test_mistakes_are_named(stores):
    store = stores[0]
    stores.create("t", 2, "int8")
    for cause, mistake in {
        "is taken": lambda: store.create("t"),
        "dtype='bfloat16'": lambda: store.create("u", dtype=torch.bfloat16),
        "does not fit int8": lambda: store.create("u", dtype="int8", init="normal"),
        "one of the types": lambda: store.create("u", of="user"),
        "needs values of the shape": lambda: store.push("t", [1], [1, 2, 3]),
        "values do not fit": lambda: store.push("t", [1], [[1, 300]]),
        "Register 'mul' first": lambda: store.push("t", [0], 1, "mul"),
        "read-only": lambda: store.push("x", [0], 1),
        "a vector of integers": lambda: store.pull("t", [1.5]),
        "not among its rows": lambda: store.pull("t", (refs([1]).keys, [0])),
        "at position 99": lambda: store.pull("x", [99]),
        "is not a client": lambda: store.open("t", "add", ["client-9"]),
    }.items():
        with pytest.raises(InputError, match=cause):
            mistake()


def test_a_push_whose_reply_is_lost_applies_once(stores):
    stores.create("t", dtype="int64")
    dispatcher, calls = stores.dispatchers["client-1"], []

    def losing(sender, payload):
        calls.append(payload)
        reply = dispatcher.submit(sender, payload).result(30)
        if len(calls) < 3:
            raise CallError(Fault.UNREACHABLE, "the connection broke")
        return reply

    stores.dispatchers["client-1"] = Dispatcher("client-1", losing)
    for _ in range(2):
        stores[0].push("t", refs([1]), 1, "add")
    dispatcher.submit("client-0", calls[0]).result(30)  # a copy that was held up on its way
    assert len(calls) == 4 and stores[1].pull("t", [1]) == [2]


@pytest.mark.slow
def test_processes_share_a_shard_and_their_pushes_add_up_with_the_peers(stores):
    stores.create("t", 50, "int64")
    shard, context = stores[1].shard("t"), multiprocessing.get_context("spawn")
    children = [context.Process(target=shard.push, args=(np.tile(shard.ids, 2000), 1, "add")) for _ in range(2)]
    for child in children:
        child.start()

    def push(store):
        pushes = 0
        while not pushes or any(child.exitcode is None for child in children):
            store.push("t", refs(), 1, "add")
            pushes += 1
            children[0].join(0.25)
        return pushes

    with ThreadPoolExecutor(3) as pool:
        pushes = sum(pool.map(push, stores))
    assert (shard.rows == 4000 + pushes).all() and (stores[0].shard("t").rows == pushes).all()
    stores[1].close()
    assert not shard.folder.exists()


def test_a_barrier_waits_for_all_and_names_who_is_missing(stores):
    with pytest.raises(RunError, match=r"client-1, client-2 did not reach barrier 1 within 0\.05 s"):
        stores[0].barrier(0.05)
    stores.create("t", dtype="int64")

    def work(store):
        seen = []
        for _ in range(5):
            store.push("t", [0], 1, "add")
            store.barrier()
            seen.append(int(store.pull("t", [0])[0]))
            store.barrier()
        return seen

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, stores)) == [[3, 6, 9, 12, 15]] * 3


@pytest.mark.parametrize(("scale", "halved"), [(1 / 3, True), (1e5 / 3, False)])
def test_features_travel_in_half_precision_if_they_fit(scale, halved):
    graph = random_graph(np.random.default_rng(0), COUNT, 120)
    features = graph.nodes[NODE].columns["x"] = np.arange(COUNT * 64, dtype=np.float32).reshape(COUNT, 64) * scale
    partitions = partitions_of(graph, OWNERS)
    peers = Clients(partitions, half=True).peers[0]
    rows, _ = RowFetcher(partitions[0], peers, ["x"], 0).rows({NODE: refs()})
    expected = np.where(OWNERS[:, None] == 0, features, features.astype(np.float16)) if halved else features
    assert rows[NODE]["x"].dtype == np.float32 and np.array_equal(dense(rows[NODE]["x"]), expected)
    assert (peers.counters.take()["exchange_bytes"] < 20 * 64 * 3) == halved
