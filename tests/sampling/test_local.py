"""The sampler's shortcut gives the batch of the general path. The other tests here hold both to brute force."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.sampling import neighbor
from fedgraph.sampling.base import SamplerOptions, Seeds
from tests.graphs import partitions_of, rich_graph, scattered
from tests.sampling.test_options import listed


@pytest.mark.parametrize("case", range(24))
def test_a_client_without_peers_samples_the_same_by_local_id_as_by_key(case, monkeypatch):
    rng = np.random.default_rng(case)
    graph = rich_graph(rng, case % 2, False, True)
    partition = partitions_of(graph, scattered(rng, graph, 1 + case % 3))[0]
    dist_graph = DistGraph(partition.without_cut_edges() if case % 4 < 2 else partition, None, [], 0)
    seeds = {}
    for name, nodes in partition.nodes.items():
        ids = np.tile(rng.permutation(len(nodes.book))[:4], 2)  # with repeats, and with nodes of the halo
        seeds[name] = Seeds(nodes.book.keys[ids], nodes.book.owners[ids])
    fanout = rng.choice([-1, 0, 1, 2, 5], case % 4).tolist()
    options = SamplerOptions(fanout, replace=case % 5 == 0, edge_columns=("x", "time"), edge_ids=True)

    by_key = SimpleNamespace(partition=dist_graph.partition, neighbors=dist_graph.neighbors)
    expected = neighbor.sample_from(by_key, seeds, options, step=case)
    monkeypatch.delattr(neighbor, "SubgraphBuilder")
    found = neighbor.sample_from(dist_graph, seeds, options, step=case)

    def plain(batch):
        parts = {name: vars(part) for name, part in (batch.nodes | batch.edges).items()}
        return listed(vars(batch) | {"nodes": parts, "edges": None})

    assert plain(found) == plain(expected)
