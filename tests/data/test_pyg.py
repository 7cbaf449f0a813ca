import numpy as np
import pytest
import torch

from fedgraph.data.pyg import from_pyg
from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import EDGE, NODE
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
