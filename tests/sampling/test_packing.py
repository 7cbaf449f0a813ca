from dataclasses import fields

import numpy as np
import pytest

from fedgraph.data.graphs.lists import to_small_graphs
from fedgraph.sampling.packing import Budget, Packing, Packs
from tests.small_graphs import positions, run_config_of, some_graphs, task_data_of


def plain_packing(sizes, budget, strategy):
    """The packs as lists, by the textbook."""
    packs = []
    order = sorted(range(len(sizes)), key=lambda i: tuple(-sizes[i])) if strategy == "best_fit" else range(len(sizes))
    for graph in order:
        candidates = {"best_fit": packs, "streaming": packs[-1:], "pad_to_max": []}[strategy]
        fitting = [
            pack
            for pack in candidates
            if len(pack) < budget.graphs and (sizes[[*pack, graph]].sum(axis=0) <= budget[:2]).all()
        ]
        if fitting:
            # Of equally full packs, the one that was added to last.
            chosen = max(reversed(fitting), key=lambda pack: sizes[pack, 0].sum())
            packs.remove(chosen)
        packs.append([*chosen, graph] if fitting else [graph])
    return packs


@pytest.mark.parametrize("strategy", ["best_fit", "streaming", "pad_to_max"])
@pytest.mark.parametrize("budget", [Budget(30, 1000, 100), Budget(30, 45, 100), Budget(40, 70, 3)])
def test_packs_are_those_of_the_textbook(strategy, budget):
    sizes = np.random.default_rng(1).integers((1, 0), (21, 41), (80, 2))
    packing = Packing.of(sizes, np.arange(80), budget, strategy)
    found = [part.tolist() for part in np.split(packing.members, packing.starts[1:-1])]
    assert sorted(found) == sorted(plain_packing(sizes, budget, strategy))
    assert (packing.loads(sizes) <= budget).all()


def test_the_packs_a_batch_change_without_repacking_and_every_batch_has_one_shape():
    graphs, budget = to_small_graphs(some_graphs(), None)[0], Budget(16, 48, 4)
    packing = Packing.of(graphs.sizes, np.arange(24), budget, "best_fit")
    for count in (1, 4, 50):
        batches = [Packs.of(graphs, batch, budget, count) for batch in packing.batches(count)]
        assert len(batches) == -(-len(packing) // count)
        assert np.concatenate([packs.members for packs in batches]).tolist() == packing.members.tolist()
        for packs in batches:
            lengths = [len(getattr(packs, field.name)) // count for field in fields(packs)[1:]]
            assert lengths == [16] * 3 + [48] * 4 + [4] * 2
            ends = np.stack([packs.sources, packs.targets])[:, packs.edge_mask]
            real = packs.edge_rows[packs.edge_mask]
            assert packs.node_mask[ends].all() and (ends[0] // 16 == ends[1] // 16).all()
            assert (packs.node_graphs[ends[0]] == packs.node_graphs[ends[1]]).all()
            assert (packs.node_rows[ends] == [graphs.sources[real], graphs.targets[real]]).all()
            assert [packs.node_mask.sum(), len(real)] == graphs.sizes[packs.members].sum(axis=0).tolist()


def test_each_epoch_has_every_graph_once_in_a_new_order_and_is_counted():
    data = task_data_of(some_graphs(), run_config_of("trainer.nodes=16", "trainer.packs=2", "trainer.accumulate=2"))
    loader = data.loader()

    def epochs(round_number):
        steps = list(loader.batches(round_number, 2 * len(loader)))
        assert max(len(step.inputs) for step in steps) == 2
        return np.concatenate([one.packs.members for step in steps for one in step.inputs]).reshape(2, 24).tolist()

    first, second = epochs(1)
    counts, sizes = data.context.counters.take(), data.sizes.sum(axis=0)
    assert sorted(first) == sorted(second) == list(range(24)) and first != second
    assert epochs(1) == [first, second] and epochs(2)[0] not in (first, second)
    assert [counts["packed_nodes"], counts["packed_edges"], counts["packed_graphs"]] == [*(2 * sizes), 48]
    assert counts["packed_node_slots"] == 2 * 16 * len(data.packings["train"])


def test_evaluation_sees_each_graph_once_whether_or_not_its_batch_is_kept():
    graphs = some_graphs()
    plan = run_config_of("trainer.strategy=pad_to_max", "trainer.packs=5", "eval.chunk_mb=0.001")
    data = task_data_of(graphs, plan, (0.25, 0.5, 0.25))
    module = data.network.module.eval()
    for _ in range(2):
        for split, (outputs, labels) in data.evaluate().items():
            chosen = [graphs[i] for i in positions(data, data.examples[split])]
            assert labels.tolist() == [int(data.y == 1) for data in chosen]
            np.testing.assert_allclose(outputs.detach(), module(chosen).detach(), atol=1e-6)
    assert [len(kept) for kept in data._kept.values()] == [1, 0]
