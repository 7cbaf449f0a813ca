"""What large graphs rely on, at a small size."""

import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedgraph
from fedgraph.data.synthetic import Generated
from fedgraph.graph import splitting
from fedgraph.graph.schema import EDGE, LABEL, NODE


def generated(nodes, edges, classes=4):
    sizes = {"nodes": nodes, "edges": edges, "features": 3, "classes": classes}
    return Generated(reader="generated", split=(0.5, 0.25, 0.25), normalize="none", **sizes).load(0)


@pytest.mark.parametrize(("nodes", "classes"), [(4, 2), (7, 3), (3001, 16)])
def test_the_generated_graph_is_undirected_and_has_no_loops(nodes, classes):
    edges = generated(nodes, 6000, classes).edges[EDGE]
    assert len(edges) == 6000 and (edges.sources != edges.targets).all()
    assert sorted(zip(edges.sources, edges.targets, strict=True)) == sorted(
        zip(edges.targets, edges.sources, strict=True)
    )


def test_its_degrees_are_heavy_tailed_and_its_edges_follow_classes():
    graph = generated(10_000, 200_000)
    edges, labels = graph.edges[EDGE], graph.nodes[NODE].columns[LABEL]
    degrees = np.bincount(edges.targets)
    assert degrees.max() > 50 * np.median(degrees)
    assert (labels[edges.sources] == labels[edges.targets]).mean() == pytest.approx(0.5 + 0.5 / 4, abs=0.02)


@pytest.mark.parametrize("halo_hops", [1, 2])
def test_splitting_in_small_pieces_gives_the_same_partitions(monkeypatch, halo_hops):
    graph = generated(300, 800)
    assignment = splitting.Assignment(("a", "b"), {NODE: np.arange(300) % 2})
    expected = list(splitting.split(graph, assignment, halo_hops))
    monkeypatch.setattr(splitting, "_EDGES_AT_ONCE", 7)
    for found, whole in zip(splitting.split(graph, assignment, halo_hops), expected, strict=True):
        assert found.partitioning == whole.partitioning
        np.testing.assert_equal(vars(found.edges[EDGE]), vars(whole.edges[EDGE]))
        np.testing.assert_equal(found.nodes[NODE].hops, whole.nodes[NODE].hops)


def test_layers_that_go_to_disk_give_the_same_scores(tmp_path, monkeypatch):
    opened = []

    def spy(**how):
        opened.append(tempfile.TemporaryFile(**how))  # noqa: SIM115
        return opened[-1]

    monkeypatch.setattr("fedgraph.training.chunks.tempfile", SimpleNamespace(TemporaryFile=spy))
    graph = ("data.nodes=200", "data.edges=1000", "data.features=4", "data.classes=3", "data.split=[0.2,0.1,0.1]")
    run = (*graph, "partition=random", "clients=2", "rounds=1", "model.layers=3", "eval.fanout=[4,3,2]")
    whole = fedgraph.simulate("generated", *run, out=tmp_path / "whole", quiet=True)
    assert not opened
    chunked = fedgraph.simulate("generated", *run, "eval.chunk_mb=0.01", out=tmp_path / "chunked", quiet=True)
    assert len(opened) == 4 and all(file.closed for file in opened)
    assert chunked["test"] == pytest.approx(whole["test"], rel=1e-5)


def test_bfloat16_trains_to_other_weights_with_the_same_loss(tmp_path):
    run, precisions = ("data.nodes=100", "clients=2", "partition=random", "rounds=2"), ("float32", "bfloat16")
    losses = [
        fedgraph.simulate(None, *run, precision=of, out=tmp_path / of, quiet=True)["val"]["loss"] for of in precisions
    ]
    exact, rounded = (load_file(tmp_path / of / "last.safetensors") for of in precisions)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert all(rounded[name].dtype == np.float32 and (rounded[name] != exact[name]).any() for name in exact)
