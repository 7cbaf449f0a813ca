import numpy as np
import pytest

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.schema import EDGE, NODE

OWNERS = ["=1+1", "<script>", "a/b c", "=1+1"]


def split(column, clients=None):
    columns = {"bank": Text.of(OWNERS), "site": np.array([10, 2, 2, 10]), "x": np.zeros((4, 2), np.float32)}
    graph = Graph({NODE: Nodes(np.arange(4), columns)}, {EDGE: Edges(np.array([0]), np.array([1]))})
    partitions = partitioners.parse({"name": "column", "column": column, "halo_hops": 1}).split(graph, clients, 0)
    return [(partition.name, sorted(partition.nodes[NODE].rows)) for partition in partitions]


def test_values_name_the_clients():
    assert split("bank") == split("bank", 3) == [("<script>", [1]), ("=1+1", [0, 3]), ("a/b c", [2])]
    assert split("site") == [("2", [1, 2]), ("10", [0, 3])]


@pytest.mark.parametrize(
    ("column", "clients", "message"),
    [("bank", 2, "names 3 owners"), ("x", None, "not a node column"), ("nope", None, "not a node column")],
)
def test_refusals(column, clients, message):
    with pytest.raises(InputError, match=message):
        split(column, clients)
