import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData, TemporalData

from fedgraph.data.base import sources
from fedgraph.data.conversion import from_pyg
from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import EDGE, NODE
from tests.data.tables.support import edge_rows
from tests.graphs import dense, random_data


def changed(**changes):
    data = random_data(density=0.2)
    for name, value in changes.items():
        data[name] = value(data) if value else None
    return data


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.double(), lambda x: x.to_sparse()])
def test_sparse_features_stay_sparse_and_unchanged(form):
    features = from_pyg(changed(x=lambda data: form(data.x))).nodes[NODE].columns["x"]
    assert isinstance(features, SparseRows) and np.array_equal(dense(features), changed().x)


def test_other_spellings_and_columns_are_kept():
    graph = from_pyg(
        changed(
            edge_index=lambda data: data.edge_index.int().numpy(),
            valid_mask=lambda data: data.val_mask,
            val_mask=None,
            age=lambda data: torch.ones(60, dtype=torch.bfloat16),
        )
    )
    assert np.array_equal(graph.nodes[NODE].columns["split"] == 2, changed().val_mask)
    assert graph.nodes[NODE].columns["age"].sum() == 60 and len(graph.edges[EDGE]) == 240


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": lambda data: data.x[:, :0]}, "features\\], or None"),
        ({"x": lambda data: data.x / 0}, "NaN or infinite"),
        ({"y": lambda data: data.y[0]}, "for each of the 60 nodes"),
        ({"y": lambda data: ["a"] * 60}, "tensor of numbers"),
        ({"train_mask": None}, "no train_mask"),
        ({"train_mask": lambda data: torch.arange(5)}, "one boolean for each"),
        ({"edge_index": lambda data: data.edge_index.T}, r"shape \[2, edges\]"),
        ({"adj_t": lambda data: torch.eye(60).to_sparse(), "edge_index": None}, "ToSparseTensor"),
    ],
)
def test_what_would_be_misread_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        from_pyg(changed(**changes))


def prepared(data, trained=None, **settings):
    return sources.parse({"reader": "object", "split": None, "normalize": "none"} | settings).graph_of(data, 0, trained)


def transfers(**columns):
    return Data(edge_index=torch.tensor([[0, 0, 1, 2], [1, 1, 2, 0]]), edge_attr=torch.arange(4.0), **columns)


def test_directed_edges_with_contents_are_stored_from_both_ends():
    data = transfers(edge_label=torch.tensor([0, 1, -1, 1]), time=torch.arange(4), edge_weight=torch.arange(4.0))
    graph = prepared(data, split=[0.5, 0.25, 0.25])
    assert edge_rows(graph, EDGE.reverse(), "id", "x", "time", "weight", "y", "split") == [
        (0, 2, "3", [3], 3, 3, 1, 4),
        (1, 0, "0", [0], 0, 0, 0, 1),
        (1, 0, "1", [1], 1, 1, 1, 1),
        (2, 1, "2", [2], 2, 2, -1, 4),
    ]
    assert graph.edges[EDGE].columns["y"].tolist() == [-1] * 4 and graph.structural == (NODE,)
    del data.edge_label
    assert graph.schema.difference(prepared(data, graph.schema).schema) is None


def test_both_copies_of_an_undirected_edge_share_a_split_and_one_label():
    index, labels = torch.tensor([[0, 1, 2, 1, 2], [1, 2, 1, 0, 2]]), torch.tensor([0, 1, 1, 0, 1])
    graph = prepared(Data(edge_index=index, y=labels, train_mask=torch.tensor([1, 0, 1, 0, 1]).bool()))
    assert list(graph.edges) == [EDGE]
    assert edge_rows(graph, EDGE, "id", "y", "split", "reversed") == [
        (0, 1, "0", -1, 1, False),
        (1, 0, "0", 0, 1, True),
        (1, 2, "1", -1, 0, False),
        (2, 1, "1", 1, 0, True),
        (2, 2, "4", 1, 1, True),
    ]


@pytest.mark.parametrize(("task", "level"), [("node", "node"), ("edge", "edge")])
def test_the_task_chooses_between_labels(task, level):
    data = transfers(y=torch.tensor([0, 1, 0]), edge_label=torch.tensor([0, 1, 0, 1]))
    assert prepared(data, task=task).target.level == level


@pytest.mark.parametrize(("amounts", "types"), [([5, 5], 1), ([5, 7], 2)])
def test_edges_that_differ_by_direction_are_directed(amounts, types):
    data = Data(edge_index=torch.tensor([[0, 1], [1, 0]]), edge_attr=torch.tensor(amounts))
    assert len(prepared(data).edges) == types


def test_typed_graphs_get_their_reverse_types():
    data = HeteroData()
    data["user"].num_nodes = 2
    data["item"].update({"x": torch.ones(3, 2), "y": torch.tensor([0, 1, 0]), "time": torch.tensor([9, 1, 5])})
    data["user", "buys", "item"].edge_index = torch.tensor([[0, 1], [2, 0]])
    data["item", "bought_by", "user"].edge_index = torch.tensor([[0, 2], [1, 0]])
    data["user", "views", "item"].edge_index = torch.tensor([[0], [1]])
    graph = prepared(data, split=[0.34, 0.33, 0.33])
    assert {name.relation: edge_rows(graph, name) for name in graph.edges} == {
        "buys": [(0, 2), (1, 0)],
        "rev_buys": [(0, 1), (2, 0)],
        "views": [(0, 1)],
        "rev_views": [(1, 0)],
    }
    assert graph.nodes["item"].columns["split"].tolist() == [4, 1, 2]
    assert graph.nodes["user"].columns["x"][:, 1] == pytest.approx(np.log1p([2, 1]))


def test_temporal_data_is_a_graph_of_events():
    graph = prepared(TemporalData(src=torch.tensor([0, 2]), dst=torch.tensor([1, 1]), t=torch.tensor([5, 7])))
    assert edge_rows(graph, EDGE.reverse(), "time") == [(1, 0, 5), (1, 2, 7)]
    assert not graph.nodes[NODE].columns
