import csv
import gzip
import os
import pickle

import numpy as np
import pytest
from torch_geometric.io import read_planetoid_data

from fedgraph.data.base import sources
from fedgraph.data.conversion import from_pyg
from fedgraph.data.planetoid import read_planetoid
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, NODE, EdgeType
from tests.data.tables.support import edge_rows
from tests.graphs import dense


@pytest.mark.parametrize("name", ["Cora", "CiteSeer"])
def test_planetoid_is_read_as_pyg_reads_it(real_data, name):
    ours = read_planetoid(real_data / "planetoid", name)
    theirs = from_pyg(read_planetoid_data(str(real_data / "planetoid" / name / "raw"), name))
    assert ours.schema == theirs.schema
    np.testing.assert_equal(vars(ours.edges[EDGE]), vars(theirs.edges[EDGE]))
    for column, values in ours.nodes[NODE].columns.items():
        assert np.array_equal(dense(values), dense(theirs.nodes[NODE].columns[column]))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_planetoid_files_run_no_code(tmp_path):
    assert read_planetoid(tmp_path, "Cora") is None
    (raw := tmp_path / "Cora/raw").mkdir(parents=True)
    for part in ("allx", "tx", "y", "ally", "ty", "graph", "test.index"):
        (raw / f"ind.cora.{part}").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    with pytest.raises(InputError, match=r"holds a .*mkdir"):
        read_planetoid(tmp_path, "Cora")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("root", ["temporal", "temporal/movielens", "temporal/movielens/raw/ml-latest-small"])
def test_movielens(real_data, root):
    settings = {"reader": "movielens", "root": str(real_data / root), "label": "rating", "normalize": "none"}
    graph = sources.parse(settings | {"split": None}).load(0)
    with (real_data / "temporal/movielens/raw/ml-latest-small/ratings.csv").open() as file:
        expected = np.array(list(csv.reader(file))[1:], float)
    back = graph.edges[EdgeType("movie", "rev_rates", "user")]
    ends = graph.nodes["user"].ids[back.targets], graph.nodes["movie"].ids[back.sources]
    assert np.array_equal(np.column_stack([*ends, back.columns["y"], back.columns["time"]]), expected)
    assert np.bincount(back.columns["split"])[[1, 2, 4]] / len(back) == pytest.approx([0.7, 0.15, 0.15], abs=1e-3)
    # Toy Story (1995) has a decade and five genres.
    assert graph.nodes["movie"].columns["x"][0].tolist().count(1) == 6


def test_collegemsg(tmp_path):
    source = sources.parse({"reader": "collegemsg", "root": str(tmp_path), "split": [0.5, 0.25, 0.25]})
    with pytest.raises(InputError, match=r"snap\.stanford\.edu"):
        source.load(0)
    (tmp_path / "CollegeMsg.txt.gz").write_bytes(gzip.compress(b"7 9 10\n7 9 20\n9 3 30\n3 7 40\n"))
    graph = source.load(0)
    assert edge_rows(graph, EDGE, "time", "split") == [(3, 7, 40, 4), (7, 9, 10, 1), (7, 9, 20, 1), (9, 3, 30, 2)]
    assert edge_rows(graph, EDGE.reverse(), "split") == [(3, 9, 2), (7, 3, 4), (9, 7, 1), (9, 7, 1)]
    (tmp_path / "CollegeMsg.txt").write_text("source target time\n7 9 10\n")
    with pytest.raises(InputError, match="not as its publisher wrote it"):
        source.load(0)
