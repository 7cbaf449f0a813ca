"""What earlier releases stored still opens, whole."""

import shutil

import numpy as np
import polars as pl
import pytest

from fedgraph.federation.client.membership import recall
from fedgraph.graph.schema import EDGE, NODE
from fedgraph.graph.splitting import assemble
from fedgraph.graph.storage import open_partition, open_partitions
from tests.processes import REPOSITORY, lines_of, summary_of


@pytest.fixture(params=sorted(REPOSITORY.glob("tests/samples/format-*")), ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_partitions_hold_their_tables(sample):
    graph, nodes = assemble(open_partitions(sample / "parts")), pl.read_csv(sample / "tables/nodes.csv")
    assert graph.nodes[NODE].ids.tolist() == nodes["id"].to_list() and len(graph.edges[EDGE]) == 24
    assert graph.nodes[NODE].scopes.tolist() == nodes["owner"].to_list()
    assert [graph.target.names[label] for label in graph.nodes[NODE].columns["y"]] == nodes["label"].to_list()
    assert set(graph.keys[NODE]) == {
        key for part in open_partitions(sample / "parts") for key in part.nodes[NODE].book.keys
    }
    joined = recall(open_partition(sample / "imported/a"), sample / "state/a").partition
    assert np.array_equal(joined.nodes[NODE].book.keys, open_partition(sample / "parts/a").nodes[NODE].book.keys)


@pytest.mark.parametrize("data", [[], ["data.nodes=tables/nodes.csv", "data.edges=tables/edges.csv"]])
def test_the_model_predicts_as_it_did(sample, command, data):
    command("predict", "run=run", "out=again.csv", *data)
    found, expected = (pl.read_csv(name).sort("id")[:, 2:].to_numpy() for name in ("again.csv", "predictions.csv"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_run_resumes_with_its_clients_state(sample, command):
    command("simulate", "resume=true", "rounds=3", "out=run")
    assert [line["round"] for line in lines_of("run")] == [1, 2, 3] and not summary_of("run")["faults"]


def test_the_schema_imports_tables(sample, command):
    command(
        "import",
        "name=a",
        "data.nodes=tables/nodes-a.csv",
        "data.edges=tables/edges.csv",
        "schema=schema.yaml",
        "data.unknown_nodes=drop",
        "out=again",
    )
    assert open_partition(sample / "again").schema == open_partition(sample / "imported/a").schema
