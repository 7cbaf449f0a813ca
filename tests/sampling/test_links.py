import numpy as np
import pytest
from scipy.stats import chisquare

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.schema import NODE
from fedgraph.sampling.links import negatives
from fedgraph.transport.wire import Packet, WireError, encode
from tests.graphs import Network, graph_of, partitions_of, positions_of

COUNT = 150
OWNERS = np.random.default_rng(0).choice([0, 1, 3], COUNT, p=[0.05, 0.8, 0.15])  # client 2 has no node
ANCHORS = np.arange(3000)


def graph_with(times):
    graph = graph_of(COUNT, [0], [1])
    if times:
        graph.nodes[NODE].columns["time"] = np.append(np.arange(COUNT - 1.0) // 2, np.nan)
    return graph


def assert_uniform(graph, drawn, among):
    positions = positions_of(graph, NODE, drawn.keys)
    counts = np.bincount(positions, minlength=COUNT)
    assert np.array_equal(drawn.owners, OWNERS[positions]) and not counts[~among].any()
    assert chisquare(counts[among]).pvalue > 1e-3


def test_negatives_are_uniform_and_the_same_for_any_owners():
    graph = graph_with(times=False)
    with Network(partitions_of(graph, OWNERS)) as many, Network(partitions_of(graph, OWNERS * 0)) as one:
        drawn = negatives(many.dist_graphs[2], NODE, ANCHORS, 2, seed=1, step=5)
        assert np.array_equal(
            negatives(one.dist_graphs[0], NODE, ANCHORS[7:9], 2, seed=1, step=5).keys, drawn.keys[14:18]
        )
        assert np.array_equal(negatives(one.dist_graphs[0], NODE, ANCHORS, 2, seed=1, step=5).keys, drawn.keys)
        assert (negatives(many.dist_graphs[2], NODE, ANCHORS, 2, seed=1, step=6).keys != drawn.keys).mean() > 0.9
        everyone = many.dist_graphs[0].directory.all_nodes(NODE)
    assert_uniform(graph, drawn, np.ones(COUNT, bool))
    assert np.array_equal(everyone.keys, np.sort(graph.keys[NODE]))
    assert np.array_equal(everyone.owners, OWNERS[graph.key_orders[NODE]])


def test_negatives_exist_by_their_time():
    graph, times = graph_with(times=True), np.array([4.0, 50, np.inf])
    with Network(partitions_of(graph, OWNERS)) as many:
        drawn = negatives(many.dist_graphs[0], NODE, ANCHORS, 2, np.repeat(times, 1000))
        with pytest.raises(InputError, match="exists by the time -1"):
            negatives(many.dist_graphs[0], NODE, ANCHORS[:1], 1, np.array([-1.0]))
    for i, time in enumerate(times):
        part = type(drawn)(*(array[2000 * i : 2000 * (i + 1)] for array in drawn))
        assert_uniform(graph, part, graph.nodes[NODE].columns["time"] <= time)


@pytest.mark.parametrize("timed", [False, True])
def test_negatives_come_from_the_owners_that_can_be_reached(timed):
    graph = graph_with(timed)
    parts, times = partitions_of(graph, OWNERS), np.full(3000, 99.0)
    exists = np.arange(COUNT) < COUNT - timed
    assert_uniform(graph, negatives(DistGraph(parts[3], None, [], 0), NODE, ANCHORS, 1, times), exists & (OWNERS == 3))
    with Network(parts, on_failure="skip") as many:
        negatives(many.dist_graphs[0], NODE, ANCHORS[:1], 1, times[:1])
        many.peers[0].begin_round(1, ["client-1"])
        assert_uniform(graph, negatives(many.dist_graphs[0], NODE, ANCHORS, 1, times), exists & (OWNERS != 1))


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({"question": "sizes", "bits": 40}, [0]),
        ({"question": "buckets", "bits": 2}, [4]),
        ({"question": "ranks"}, [COUNT]),
        ({"question": "until"}, [1]),
        ({"question": "positions"}, [12345]),
        ({"question": "labels"}, [0]),
        ({"question": "sizes", "type": ["node"]}, [0]),
    ],
)
def test_a_malformed_question_is_refused(fields, given):
    partition = partitions_of(graph_with(times=True), OWNERS)[1]
    request = Packet({"kind": "census", "type": NODE, "bits": 0} | fields, {"given": np.array(given)})
    with pytest.raises(WireError):
        RpcServer(partition, Gate(partition, ["features"])).answer("client-0", encode(request))
