import pytest
from torch import nn
from torch_geometric.nn import GAT, SAGEConv

import fedgraph
from fedgraph.data.conversion import from_pyg
from fedgraph.models.base import models
from tests.graphs import random_data


class Lazy(nn.Module):
    def __init__(self, hidden_channels, num_classes):
        super().__init__()
        self.first, self.second = SAGEConv(-1, hidden_channels), SAGEConv(-1, num_classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def built(name, **settings):
    return models.parse({"name": name, **settings}).build(from_pyg(random_data()).schema, 0).module


def test_a_constructors_arguments_become_settings():
    fedgraph.register_model("lazy", Lazy)
    assert built("lazy", hidden=7).first.lin_l.weight.shape == (7, 5)
    with pytest.raises(fedgraph.InputError, match=r"Unknown setting model\.dropout"):
        built("lazy", dropout=0.1)
    fedgraph.register_model("their_gat", GAT, heads=2)
    assert (built("their_gat").convs[0].heads, built("their_gat", heads=4).convs[0].heads) == (2, 4)


def test_a_model_that_reads_further_than_its_layers_gets_a_warning(caplog):
    fedgraph.register_model("lazy", Lazy)
    built("lazy", layers=2)
    assert not caplog.text
    built("lazy", layers=1)
    assert "more than model.layers=1 hops away" in caplog.text


def test_a_built_in_name_is_refused():
    with pytest.raises(fedgraph.InputError, match="built-in"):
        fedgraph.register_model("gcn", Lazy)
