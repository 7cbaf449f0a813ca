"""Random walks, and the samplers of `trainer=saint` and `trainer=layer`."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import fedgraph
from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.graph.schema import EDGE, NODE, Target
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import Seeds
from fedgraph.sampling.layerwise import sample_layers
from fedgraph.sampling.neighbor import sample
from fedgraph.sampling.saint import SubgraphCounts, sample_walk_subgraph
from fedgraph.sampling.walks import WalkOptions, walk
from tests.graphs import (
    Network,
    graph_of,
    partitions_of,
    positions_of,
    random_data,
    random_graph,
    rich_graph,
    scattered,
    task_data_for,
)
from tests.sampling.test_options import BOTH, GRAPHS, comparable, eligible, networks


def lengths_of(walks):
    return (walks.types >= 0).sum(-1)


def seeds_at(graph, owners, name, at, times=None):
    return Seeds(graph.keys[name][at], owners[name][at], times)


@GRAPHS
def test_every_combination_of_walks(typed, node_times, edge_times):
    rng = np.random.default_rng([typed, node_times, edge_times])
    graph = rich_graph(rng, typed, node_times, edge_times)
    owners, start, names, types = scattered(rng, graph, 4), next(iter(graph.nodes)), [*graph.nodes], [*graph.edges]
    pooled, paths = {name: of * 0 for name, of in owners.items()}, [(), ("rev_buys", "buys")][: 1 + typed]
    one, many = networks(graph, owners, halo_hops=2)
    with one, many:
        for timed, restart, weight, path in product(BOTH, (0, 0.3), (None, "weight"), paths):
            at, times = rng.integers(14, size=4), rng.integers(10, size=4) if timed else None
            options = WalkOptions(3, 2, restart, weight, path, edge_ids=True)
            if (timed and not (node_times or edge_times)) or (typed and weight and not path):
                with pytest.raises(InputError, match=r"A time for each seed|weight cannot choose"):
                    walk(many.dist_graphs[0], start, seeds_at(graph, owners, start, at, times), options)
                continue
            found, expected = (
                walk(dist_graph, start, seeds_at(graph, of, start, at, times), options, seed=3)
                for dist_graph, of in ((many.dist_graphs[1], owners), (one.dist_graphs[0], pooled))
            )
            np.testing.assert_equal(found._replace(owners=None), expected._replace(owners=None))
            assert (found.keys[:, :, 0] == graph.keys[start][at, None]).all() and lengths_of(found).max() > 1
            for seed, trace, hop in np.argwhere(found.types[:, :, :-1] >= 0):
                here, after = (seed, trace, hop), (seed, trace, hop + 1)
                (node,) = positions_of(graph, name := names[found.types[here]], found.keys[here][None])
                assert found.owners[here] == owners[name][node]
                offers = {
                    (types.index(one_type), edge): graph.keys[one_type.source][graph.edges[one_type].sources[edge]]
                    for one_type in types
                    if one_type.target == name and (not path or one_type.relation == path[hop % 2])
                    for edge in eligible(graph, one_type, node, times[seed] if timed else None, weight)
                }
                if found.types[after] < 0:
                    assert (restart or not offers) and (found.types[seed, trace, hop + 1 :] < 0).all()
                else:
                    assert offers[found.edge_types[here], found.edge_ids[here]] == found.keys[after]


def test_a_step_is_uniform_over_all_types_and_restarts_end_walks_geometrically():
    graph = rich_graph(rng := np.random.default_rng(0), typed=True)
    owners = scattered(rng, graph, 3)
    with Network(partitions_of(graph, owners)) as many:
        dist_graph, seeds = many.dist_graphs[0], seeds_at(graph, owners, "user", [0])
        steps = walk(dist_graph, "user", seeds, WalkOptions(1, 4000, edge_ids=True))
        many.counters[0].take()
        lengths = lengths_of(walk(dist_graph, "user", seeds, WalkOptions(3, 4000, 0.4, metapath=("rev_buys", "buys"))))
        assert many.counters[0].take()["calls"] <= 3 * 2
        with pytest.raises(InputError, match="Step 2 of metapath"):
            walk(dist_graph, "user", seeds, WalkOptions(2, metapath=("rev_buys",)))
    counts = Counter(zip(steps.edge_types.ravel(), steps.edge_ids.ravel(), strict=True))
    assert len(counts) == sum((of.targets == 0).sum() for name, of in graph.edges.items() if name.target == "user")
    assert len({kind for kind, _ in counts}) == 2 and chisquare(list(counts.values())).pvalue > 1e-3
    assert chisquare(np.bincount(lengths.ravel())[1:], 4000 * np.array([0.4, 0.24, 0.144, 0.216])).pvalue > 1e-3


@pytest.mark.parametrize("typed", BOTH)
def test_many_clients_take_the_layers_and_subgraphs_that_one_does(typed):
    graph = rich_graph(rng := np.random.default_rng(2), typed)
    owners, name = scattered(rng, graph, 3), next(iter(graph.nodes))
    at, batches = np.flatnonzero(owners[name] == 0), []
    one, many = networks(graph, owners)
    with one, many:
        for dist_graph in (one.dist_graphs[0], many.dist_graphs[0]):
            book = dist_graph.partition.nodes[name].book
            rows = book.find(graph.keys[name][at])
            layers = sample_layers(dist_graph, {name: Seeds(book.keys[rows[:3]], book.owners[rows[:3]])}, [3, 2], ["x"])
            batches.append(
                [layers, sample_walk_subgraph(dist_graph, name, rows[:3], np.sort(rows), WalkOptions(2), 2, ["x"])]
            )
    np.testing.assert_equal(*(list(map(comparable, pair)) for pair in batches))
    layers, subgraph = batches[1]
    assert np.sum([nodes.counts for nodes in layers.nodes.values()], axis=0).tolist() == [3, 3, 2]
    inside = {of_type: positions_of(graph, of_type, nodes.keys) for of_type, nodes in subgraph.nodes.items()}
    assert set(inside[name][: len(subgraph.seeds)]) == set(inside[name]) & set(at)
    for edge_type, edges in graph.edges.items():
        among = np.isin(edges.sources, inside[edge_type.source]) & np.isin(edges.targets, inside[edge_type.target])
        assert sorted(subgraph.edges[edge_type].columns["x"][:, 0]) == np.flatnonzero(among).tolist()


def mean_weights(graph, batch, scaled):
    """[targets, sources] in the whole graph's numbering: what a mean layer gives each message."""
    at, edges, weights = positions_of(graph, NODE, batch.nodes[NODE].keys), batch.edges[EDGE], np.zeros((30, 30))
    rows = segment_ids(edges.indptr)
    np.add.at(weights, (at[rows], at[edges.sources]), (edges.scales if scaled else 1) / np.diff(edges.indptr)[rows])
    return weights


def whole_mean_weights(graph):
    weights = np.zeros((30, 30))
    np.add.at(weights, (graph.edges[EDGE].targets, graph.edges[EDGE].sources), 1)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1)


def test_saints_scales_undo_its_bias():
    graph = random_graph(np.random.default_rng(0), 30, 200)
    with Network(partitions_of(graph, np.zeros(30, int))) as one:
        everyone, rng, frequencies = np.arange(30), np.random.default_rng(0), SubgraphCounts([NODE], [EDGE])
        roots = [rng.permutation(30)[:6] for _ in range(500)]
        drawn = [
            sample_walk_subgraph(one.dist_graphs[0], NODE, of, everyone, WalkOptions(2), 1, step=i)
            for i, of in enumerate(roots)
        ]
    for batch in drawn[:250]:
        frequencies.add(batch)
    batches, seen, loss = [frequencies.scaled(batch) for batch in drawn[250:]], np.zeros((30, 1)), np.zeros(30)
    for batch in batches:
        at = positions_of(graph, NODE, batch.nodes[NODE].keys)
        seen[at] += 1
        loss[at] += 1 / frequencies.chances(NODE, batch.nodes[NODE].keys) / len(batches)
    scaled, plain = (
        abs(sum(mean_weights(graph, batch, scaled) for batch in batches) / seen - whole_mean_weights(graph))
        .sum(1)
        .mean()
        for scaled in (True, False)
    )
    assert scaled < 0.15 and scaled < plain / 2 and abs(loss - 1).mean() < 0.15 < abs(seen / seen.mean() - 1).mean()


def test_a_layers_scales_undo_the_preference_for_shared_neighbours():
    graph = random_graph(np.random.default_rng(0), 30, 200)
    with Network(partitions_of(graph, np.zeros(30, int))) as one:
        seeds = {NODE: Seeds(graph.keys[NODE][:5], np.zeros(5, int))}
        batches = [sample_layers(one.dist_graphs[0], seeds, [10], step=step) for step in range(300)]
    scaled, plain = (
        abs(sum(mean_weights(graph, batch, scaled) for batch in batches) / 300 - whole_mean_weights(graph))[:5].sum()
        for scaled in (True, False)
    )
    assert scaled < plain / 2


@pytest.mark.parametrize("model", ["sage", "gcn", "gat"])
def test_a_layer_counts_a_message_by_its_scale(model):
    """An edge with the scale 2, beside others with 1, weighs as two edges do."""
    (twice,), (once,) = (partitions_of(graph_of(3, of, [0] * len(of)), [0, 0, 0]) for of in ([1, 2, 2], [1, 2]))
    data = task_data_for(twice, f"model={model}", "model.layers=1", "model.dropout=0")
    seeds, keys = twice.nodes[NODE].book.find_ids(np.array([0])), graph_of(3, [], []).keys[NODE]

    def output(partition, scales=None):
        batch = sample(DistGraph(partition, None, [], 0), NODE, seeds, [-1])
        if scales:
            doubled = batch.nodes[NODE].keys[batch.edges[EDGE].sources] == keys[2]
            batch = replace(batch, edges={EDGE: replace(batch.edges[EDGE], scales=np.float32(scales)[doubled * 1])})
        return data.network.forward(data.prepare(batch).inputs, 0)

    # A mean over two edges gives each 1/2, and GCN scales two up to three. Attention normalises for itself.
    scales = [1, 2] if model == "gat" else [2 / 3, 4 / 3]
    assert torch.allclose(output(once, scales), output(twice), atol=1e-6)
    assert not torch.allclose(output(once, [1, 1]), output(twice), atol=1e-4)


def test_with_room_for_every_neighbour_the_trainers_take_the_full_batchs_steps(tmp_path):
    def trained(trainer, *settings):
        out = tmp_path / trainer
        fedgraph.simulate(random_data(), f"trainer={trainer}", *settings, "optimizer=sgd", **common, out=out)
        return fedgraph.load_model(out / "last.safetensors").state_dict()

    common = {"clients": 3, "partition": "random", "rounds": 2, "quiet": True}
    expected = trained("full_batch")
    torch.testing.assert_close(trained("saint", "trainer.traces=2000", "trainer.coverage=2"), expected)
    torch.testing.assert_close(trained("layer", "trainer.nodes=60"), expected)
    with pytest.raises(InputError, match="trainer=saint serves task=node"):
        trained("saint", "task=link", "overwrite=true")


@pytest.mark.parametrize("settings", [("trainer=saint", "trainer.metapath=[rev_buys,buys]"), ("trainer=layer",)])
def test_the_trainers_serve_typed_graphs(settings):
    graph = rich_graph(np.random.default_rng(0), typed=True)
    graph.nodes["user"].columns |= {"y": np.arange(14) % 2, "split": np.ones(14, np.uint8)}
    graph.target = Target(node_type="user", kind="class", names=("a", "b"))
    (partition,) = partitions_of(graph, {name: np.zeros(len(of), int) for name, of in graph.nodes.items()})
    data = task_data_for(partition, *settings, "trainer.batch_size=3")
    (prepared,) = data.loader().batches(1, 1)
    data.backward(prepared, torch.nn.functional.cross_entropy, 0)
    assert all(len(edges.scales) == len(edges.sources) for edges in prepared.batch.edges.values())
    assert len(prepared.batch.nodes["item"].keys) and any(one.grad.any() for one in data.network.module.parameters())
