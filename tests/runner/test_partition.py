"""Seeds apart, and published partitions and splits."""

import gzip
import json
import pickle

import numpy as np
import pytest

from fedgraph.config import compose
from fedgraph.data.pyg import largest_component
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.node_lists import read_groups
from fedgraph.graph.schema import EDGE, NODE, SPLIT
from fedgraph.runner.partition import SplitConfig
from fedgraph.settings import pick

IDS = Text.of(["10", "20", "30", "40", "50"])
OWNERS = np.array([1, 0, 0, 1, 1])
FORMS = {
    "metis.part.2": "1\n0\n0\n1\n1\n",
    "savetxt.txt": "".join(f"{owner:.18e}\n" for owner in OWNERS),
    "pairs.txt": "50 1\n10  1\n20 0\n30 0\n40 1",
    "excel.csv": "\ufeffclient;node_id\r\n1;10\r\n0;20\r\n0;30\r\n1;40\r\n1;50\r\n;\r\n",
    "pandas.csv": ",id,client\n0,10,1\n1,20,0\n2,30,0\n3,40,1\n4,50,1\n",
    "lists.json": "[[20, 30], [10, 40, 50]]",
    "positions.json": '{"0": [1, 2], "1": [0, 3, 4]}',
    "by_id.json": '{"10": 1, "20": 0, "30": 0, "40": 1, "50": 1}',
    "vector.json": "[1, 0, 0, 1, 1]",
    "vector.npy": lambda path: np.save(path, OWNERS),
    "masks.npz": lambda path: np.savez(path, **{"0": OWNERS == 0, "1": OWNERS == 1}),
    "folder": lambda path: (
        path.mkdir(),
        (path / "0.csv.gz").write_bytes(gzip.compress(b"20\n30\n")),
        np.save(path / "1.npy", [10, 40, 50]),
    ),
}
MISTAKES = {
    "short.txt": ("1\n0\n", "2 entries, and the graph has 5"),
    "stray.json": ("[[10, 20], [77]]", "no node '77'"),
    "twice.json": ('{"a": [10, 20], "b": [20]}', "20 is in both a and b"),
    "broken.json": ('{"a": [10,', "Cannot read"),
    "split.bin": (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
    "objects.npy": (lambda path: np.save(path, np.array([{}], object)), "allow_pickle=False"),
    "folds.npz": (lambda path: np.savez(path, train=np.ones((5, 3), bool), test=np.zeros((5, 3), bool)), "columns"),
}


def written(path, content):
    content(path) if callable(content) else path.write_bytes(content.encode())
    return str(path)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_groups(name, tmp_path):
    groups = read_groups(written(tmp_path / name, FORMS[name]), "path", IDS)
    assert {name: places.tolist() for name, places in groups.items()} == {"0": [1, 2], "1": [0, 3, 4]}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(name, tmp_path):
    content, message = MISTAKES[name]
    with pytest.raises(InputError, match=message):
        read_groups(written(tmp_path / name, content), "path", IDS)


def drawn(*overrides):
    (job,) = compose.expand("partition", ["data.nodes=40", "partition=random", *overrides])
    splitting = pick(SplitConfig, job.config)
    graph = splitting.graph()
    return splitting.assign(graph).owners[NODE].tolist(), graph.nodes[NODE].columns[SPLIT].tolist()


def test_partition_and_split_are_seeded_apart():
    (owners, flags), (other_owners, other_flags) = drawn("seed=0"), drawn("seed=1")
    assert owners != other_owners and flags != other_flags
    assert drawn("seed=1", "partition_seed=0") == (owners, other_flags)
    assert drawn("seed=1", "split_seed=0") == (other_owners, flags)


def test_a_run_takes_published_files(command, tmp_path):
    (tmp_path / "owners.txt").write_text("0\n" * 30 + "1\n" * 10)
    parts = {"idx_train": [0, 1, 2, 35], "valid": [3, 36, 37], "te": [4, 5]}
    (tmp_path / "role.json").write_text(json.dumps(parts))
    files = ["partition=file", "partition.path=owners.txt", "split_file=role.json"]
    command("simulate", "data.nodes=40", "model=mlp", "rounds=1", "out=run", *files)
    clients = json.loads((tmp_path / "run/summary.json").read_text())["clients"]
    assert {name: (one["nodes"], *one["examples"].values()) for name, one in clients.items()} == {
        "client-0": (30, 3, 1, 2),
        "client-1": (10, 1, 2, 0),
    }
    assert "leave out split_seed" in command("simulate", "data.nodes=40", *files, "split_seed=1", status=2)


def test_the_largest_component_keeps_its_ids():
    edges = Edges(np.array([0, 4, 1]), np.array([2, 3, 3]), {"x": np.array([7, 8, 9])})
    part = largest_component(Graph({NODE: Nodes(IDS, {"y": np.arange(5)})}, {EDGE: edges}))
    nodes, edges = part.nodes[NODE], part.edges[EDGE]
    assert (nodes.ids.tolist(), nodes.columns["y"].tolist()) == (["20", "40", "50"], [1, 3, 4])
    assert (edges.sources.tolist(), edges.targets.tolist(), edges.columns["x"].tolist()) == ([2, 0], [1, 1], [8, 9])
