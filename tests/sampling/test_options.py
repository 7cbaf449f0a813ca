"""Every combination of the sampler's options: many clients give what one does, and brute force agrees."""

from collections import Counter
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
from scipy.stats import chisquare

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.graph import Edges, Graph
from fedgraph.graph.neighbors import DrawOptions, EdgeOrder
from fedgraph.graph.schema import EDGE, NODE
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import SamplerOptions, Seeds
from fedgraph.sampling.neighbor import fetch_columns, sample_from
from tests.graphs import Network, partitions_of, positions_of, rich_graph, scattered

BOTH = (False, True)
GRAPHS = pytest.mark.parametrize(("typed", "node_times", "edge_times"), list(product(BOTH, BOTH, BOTH)))


def networks(graph, owners, halo_hops=1):
    pooled = {name: of_type * 0 for name, of_type in owners.items()}
    return Network(partitions_of(graph, pooled), ["x"]), Network(partitions_of(graph, owners, halo_hops), ["x"])


def seeds_of(graph, owners, positions, times=None, groups=None):
    return {
        name: Seeds(graph.keys[name][at], owners[name][at], times and times[name], groups and groups[name])
        for name, at in positions.items()
    }


def listed(value):
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def comparable(batch):
    nodes = {name: {**vars(of_type), "owners": None} for name, of_type in batch.nodes.items()}
    return listed(nodes), listed({name: vars(of_type) for name, of_type in batch.edges.items()}), listed(batch.places)


def times_of(graph, edge_type):
    """When each edge can first be sampled, or None."""
    edges = graph.edges[edge_type]
    found = [edges.columns["time"]] if "time" in edges.columns else []
    if "time" in (columns := graph.nodes[edge_type.source].columns):
        found.append(columns["time"][edges.sources])
    return np.max(found, axis=0) if found else None


def eligible(graph, edge_type, target, until, weighted):
    edges, times = graph.edges[edge_type], times_of(graph, edge_type)
    keep = edges.targets == target
    if until is not None and times is not None:
        keep &= times <= until
    if weighted and "weight" in edges.columns:
        keep &= edges.columns["weight"] > 0
    return np.flatnonzero(keep)


def triples(graph, batch, name):
    """(source, target, id) for each edge, with the ends as places in the batch."""
    edges = batch.edges[name]
    return list(zip(edges.sources.tolist(), segment_ids(edges.indptr).tolist(), edges.ids.tolist(), strict=True))


def check_directional(graph, batch, options):
    at = {name: positions_of(graph, name, nodes.keys) for name, nodes in batch.nodes.items()}
    reached = {name: set(range(nodes.within[0])) for name, nodes in batch.nodes.items()}
    for name, edges in batch.edges.items():
        whole, sources, targets = graph.edges[name], batch.nodes[name.source], batch.nodes[name.target]
        rows, times = segment_ids(edges.indptr), times_of(graph, name)
        assert np.array_equal(whole.sources[edges.ids], at[name.source][edges.sources])
        assert np.array_equal(edges.columns["x"][:, 0], edges.ids)
        assert edges.counts == tuple(np.diff(edges.indptr[[0, *targets.within[:-1]]]))
        assert targets.batch is None or np.array_equal(targets.batch[rows], sources.batch[edges.sources])
        reached[name.source] |= set(edges.sources.tolist())
        for row in range(targets.within[-2]):
            fanout = options.fanout[name][np.searchsorted(targets.within, row, side="right")]
            until = None if targets.times is None else targets.times[row]
            real, drawn = eligible(graph, name, at[name.target][row], until, options.weight), edges.ids[rows == row]
            assert edges.degrees[row] == len(real) and set(drawn) <= set(real)
            if options.replace and fanout >= 0:
                assert len(drawn) == fanout * bool(len(real))
                continue
            assert len(set(drawn)) == len(drawn) == (len(real) if fanout < 0 else min(fanout, len(real)))
            if options.strategy == "last" and times is not None:
                assert sorted(times[drawn]) == sorted(times[real])[len(real) - len(drawn) :]
    for name, nodes in batch.nodes.items():
        groups = np.zeros(len(nodes.keys)) if nodes.batch is None else nodes.batch
        assert len(set(zip(groups, nodes.keys, strict=True))) == len(nodes.keys) == len(reached[name])
        assert np.array_equal(nodes.columns["x"][:, 0], at[name]) and tuple(np.cumsum(nodes.counts)) == nodes.within


def check_induced(graph, batch, directional):
    for name in batch.edges:
        sources, targets = batch.nodes[name.source], batch.nodes[name.target]
        groups = [np.zeros(len(of.keys)) if of.batch is None else of.batch for of in (sources, targets)]
        known = zip(groups[0], positions_of(graph, name.source, sources.keys), strict=True)
        places = {node: place for place, node in enumerate(known)}
        expected = [
            (places[node], row, edge)
            for row, target in enumerate(positions_of(graph, name.target, targets.keys))
            for edge in eligible(graph, name, target, None if targets.times is None else targets.times[row], False)
            if (node := (groups[1][row], graph.edges[name].sources[edge])) in places
        ]
        assert sorted(triples(graph, batch, name)) == sorted(expected)


def check_bidirectional(graph, batch, directional):
    for name in batch.edges:
        own = triples(graph, directional, name)
        other = triples(graph, directional, name.reverse()) if name.reverse() in batch.edges else own
        joined = {edge[:2] for edge in own}
        mirrors = [(target, source, edge) for source, target, edge in other if (target, source) not in joined]
        assert sorted(triples(graph, batch, name)) == sorted(own + mirrors)


@pytest.mark.slow
@GRAPHS
def test_every_combination(typed, node_times, edge_times):
    rng = np.random.default_rng([typed, node_times, edge_times])
    graph = rich_graph(rng, typed, node_times, edge_times)
    owners, has_times, tried = scattered(rng, graph, 3), node_times or edge_times, 0
    one, many = networks(graph, owners, halo_hops=2)
    with one, many:
        for case, (timed, grouping, strategy, weight, again) in enumerate(
            product(BOTH, (None, "seeds", "groups"), ("uniform", "last"), (None, "weight"), BOTH)
        ):
            at = {name: rng.integers(len(nodes), size=3) for name, nodes in graph.nodes.items() if len(nodes)}
            groups = {name: rng.integers(3, size=3) for name in at} if grouping == "groups" else None
            times = {name: groups[name] * 4.0 if groups else rng.integers(10, size=3) for name in at} if timed else None
            hops = rng.integers(1, 4)
            fanout = {name: rng.choice([-1, 0, 1, 2, 3, 5], hops).tolist() for name in graph.edges}
            settings = fanout, again, bool(grouping), strategy, weight
            arguments = graph, many, one, owners, at, times, groups, case
            if (strategy == "last" and (again or weight or not has_times)) or (timed and not has_times):
                with pytest.raises(InputError, match=r"strategy=last|A time for each seed"):
                    sampled_alike(SamplerOptions(*settings), *arguments)
                continue
            options = SamplerOptions(*settings, edge_columns=("x", "time"), edge_ids=True)
            directional = sampled_alike(options, *arguments)
            check_directional(graph, fetch_columns(many.dist_graphs[case % 3], directional), options)
            for name, given in at.items():
                nodes, places = directional.nodes[name], directional.places[name]
                assert np.array_equal(nodes.keys[places], graph.keys[name][given])
                assert not timed or np.array_equal(nodes.times[places], times[name])
            if not timed and strategy == "uniform":  # without columns, stored halo edges take the place of calls
                bare = sampled_alike(replace(options, edge_columns=()), *arguments)
                assert all(np.array_equal(bare.edges[name].ids, of.ids) for name, of in directional.edges.items())
            for subgraph, check in (("bidirectional", check_bidirectional), ("induced", check_induced)):
                if subgraph == "induced" and again:
                    with pytest.raises(InputError, match="subgraph=induced"):
                        replace(options, subgraph=subgraph)
                    continue
                batch = sampled_alike(replace(options, subgraph=subgraph), *arguments)
                assert all(np.array_equal(batch.nodes[name].keys, of.keys) for name, of in directional.nodes.items())
                assert all(np.array_equal(of.columns["x"][:, 0], of.ids) for of in batch.edges.values())
                check(graph, batch, directional)
            tried += 1
    assert tried == (30 if has_times else 12)


def sampled_alike(options, graph, many, one, owners, at, times, groups, case):
    pooled = {name: of_type * 0 for name, of_type in owners.items()}
    found, expected = (
        sample_from(dist_graph, seeds_of(graph, of, at, times, groups), options, seed=case, step=(1, 2))
        for dist_graph, of in ((many.dist_graphs[case % 3], owners), (one.dist_graphs[0], pooled))
    )
    assert comparable(found) == comparable(expected)
    for name, nodes in found.nodes.items():
        assert np.array_equal(nodes.owners, owners[name][positions_of(graph, name, nodes.keys)])
    return found


def subgraph_of(batch, number):
    nodes, edges = batch.nodes[NODE], batch.edges[EDGE]
    keep = nodes.batch[edges.sources] == number
    ends = nodes.keys[edges.sources[keep]], nodes.keys[segment_ids(edges.indptr)[keep]]
    return [array.tolist() for array in (*ends, edges.columns["x"][keep])]


@pytest.mark.parametrize("how", [{}, {"replace": True}, {"weight": "weight"}, {"strategy": "last"}])
@pytest.mark.parametrize("node_times", BOTH)
def test_a_subgraph_ignores_later_events_and_the_rest_of_its_batch(how, node_times):
    rng = np.random.default_rng(1)
    graph = rich_graph(rng, node_times=node_times, edge_times=True)
    edges, owners = graph.edges[EDGE], scattered(rng, graph, 3)
    earlier = times_of(graph, EDGE) <= 6
    columns = {name: column[earlier] for name, column in edges.columns.items()}
    past = Graph(graph.nodes, {EDGE: Edges(edges.sources[earlier], edges.targets[earlier], columns)})
    options = SamplerOptions((3, 2), edge_columns=("x",), **how)
    with Network(partitions_of(graph, owners)) as whole, Network(partitions_of(past, owners)) as cut:
        crowd = seeds_of(graph, owners, {NODE: np.array([3, 1, 0])}, {NODE: np.array([9, 2, 6])})
        alone = seeds_of(graph, owners, {NODE: np.array([0])}, {NODE: np.array([6])})
        expected = subgraph_of(sample_from(cut.dist_graphs[1], alone, options), 0)
        assert subgraph_of(sample_from(whole.dist_graphs[0], crowd, options), 2) == expected and len(expected[0]) > 3


@pytest.mark.parametrize("weights", [[1, 0, 2, 3, 4], [500, 1, 0, 2, 3]])
@pytest.mark.parametrize("again", BOTH)
def test_weighted_draws_follow_the_weights(weights, again):
    weights, count = np.array(weights, float), 20_000
    order, draw = EdgeOrder.of(np.array([0, 5]), None, weights), DrawOptions(3, again, 7)
    drawn = order.draw(order.choice(np.zeros(count, np.int64), None, draw), np.arange(count), draw)
    if again:
        found, expected = Counter(drawn.tolist()), {edge: weights[edge] for edge in np.flatnonzero(weights)}
    else:
        found, expected = Counter(map(frozenset, drawn.reshape(-1, 3).tolist())), Counter()
        for edges in permutations(np.flatnonzero(weights).tolist(), 3):
            taken = weights[list(edges)]
            expected[frozenset(edges)] += np.prod(taken / (weights.sum() - taken.cumsum() + taken))
    shares = np.array(list(expected.values())) / sum(expected.values())
    assert found.keys() <= expected.keys()
    assert chisquare([found[key] for key in expected], shares * found.total()).pvalue > 1e-3


@pytest.mark.parametrize("draw", [DrawOptions(1, False, 0, columns=("y",)), DrawOptions(1, False, 0, weight="y")])
def test_an_owner_neither_serves_labels_nor_draws_by_them(draw):
    graph, owners = rich_graph(np.random.default_rng(0)), np.arange(20) % 2
    with pytest.raises(InputError, match="never leaves its owner"):
        SamplerOptions((1,), weight=draw.weight, edge_columns=draw.columns)
    with Network(partitions_of(graph, owners)) as network, pytest.raises(RunError, match="only the edge columns"):
        network.dist_graphs[0].neighbors({NODE: NodeRefs(graph.keys[NODE][1:2], owners[1:2])}, {EDGE: draw})


def test_fanouts_by_relation():
    schema = rich_graph(np.random.default_rng(0), typed=True).schema
    found = SamplerOptions({"default": (1, 1), ("user", "buys", "item"): (4, 5), "buys": (2, 3)}).fanouts(schema)
    assert {name.relation: hops for name, hops in found.items()} == {
        "buys": (4, 5),
        "rev_buys": (1, 1),
        "knows": (1, 1),
    }
    for fanout, message in [({"buy": (1,)}, "Did you mean buys"), ({"buys": (1,)}, "no entry for rev_buys, knows")]:
        with pytest.raises(InputError, match=message):
            SamplerOptions(fanout).fanouts(schema)


def test_a_skipped_owners_nodes_have_no_time_and_the_batch_says_so():
    rng = np.random.default_rng(0)
    graph, owners = rich_graph(rng, node_times=True), {NODE: np.arange(20) % 3}
    seeds = seeds_of(graph, owners, {NODE: np.array([0])}, {NODE: np.array([9])})
    with Network(partitions_of(graph, owners), on_failure="skip") as network:
        network.peers[0].begin_round(1, ["client-2"])
        short = sample_from(network.dist_graphs[0], seeds, SamplerOptions((-1,)))
        network.peers[0].begin_round(2)
        whole = sample_from(network.dist_graphs[0], seeds, SamplerOptions((-1,)))
    assert whole.complete and set(whole.nodes[NODE].owners) == {0, 1, 2}
    assert not short.complete and set(short.nodes[NODE].owners) == {0, 1}
