import numpy as np
import pytest
import torch

from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, SPLIT, Target
from fedgraph.training.objectives.classification import Classification
from fedgraph.training.trainers.neighbor import balanced
from tests.graphs import task_data_for

LABELS = np.array([0] * 115 + [2] * 5)


def batches(ids, round_number=1):
    """An epoch at one client whose nodes stand in the order `ids`, as (the seeds' ids, their label counts)."""
    columns = {FEATURES: ids[:, None].astype(np.float32), LABEL: LABELS[ids], SPLIT: np.ones(len(ids), np.uint8)}
    edges = {EDGE: Edges(np.arange(len(ids)), np.roll(np.arange(len(ids)), 1))}
    graph = Graph({NODE: Nodes(ids, columns)}, edges, Target(node_type=NODE, kind="class", names=("a", "b", "c")))
    (partition,) = partitioners.parse({"name": "random", "halo_hops": 1}).split(graph, 1, 0)
    own = partition.nodes[NODE].columns
    loader = task_data_for(partition, "model.layers=1", "trainer.batch_size=40", "trainer.balance=true").loader()
    return [
        (np.asarray(own[FEATURES])[one.batch.seeds, 0].astype(int).tolist(), one.labels.tolist())
        for one in loader.batches(round_number, len(loader))
    ]


def test_every_batch_is_balanced_and_repeats_only_the_rare_class():
    epoch = batches(np.arange(120))
    assert len(epoch) == 3
    for seeds, counts in epoch:
        assert len(set(seeds)) == len(seeds) == 25
        assert np.sum(counts, axis=0).tolist() == [20, 0, 20]
        assert np.argmax(counts, axis=1).tolist() == LABELS[seeds].tolist()
    assert len({seed for seeds, _ in epoch for seed in seeds}) == 65


def test_draws_follow_keys_and_the_round():
    epoch = batches(np.arange(120))
    assert batches(np.random.default_rng(0).permutation(120)) == epoch
    assert batches(np.arange(120), round_number=2) != epoch


@pytest.mark.parametrize("classes", [[4], [1, 1, 1], [0, 5, 5, 5, 5, 2, 5], [0] * 50 + [1]])
@pytest.mark.parametrize("first", [0, 2**64 - 1])
def test_classes_and_their_members_take_equal_turns(classes, first):
    classes = np.array(classes)
    draws = np.bincount(balanced(classes, first), minlength=len(classes))
    members = [draws[classes == one] for one in set(classes)]
    assert draws.sum() == len(classes)
    assert np.ptp([one.sum() for one in members]) <= 1 and all(np.ptp(one) <= 1 for one in members)


@pytest.mark.parametrize("weights", [None, np.array([1.0, 3.0])])
def test_a_counted_label_is_a_repeated_example(weights):
    objective, outputs = Classification(2, weights), torch.tensor([[0.3, 1.0], [2.0, -1.0]])
    counted, rows = torch.tensor([[1.0, 0], [0, 3]]), torch.tensor([0, 1, 1, 1])
    assert objective.loss(outputs, counted) == pytest.approx(objective.loss(outputs[rows], rows))
    assert objective.weight(counted) == objective.weight(rows)
