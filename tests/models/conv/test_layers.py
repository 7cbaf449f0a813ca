import numpy as np
import pytest
import torch
from torch_geometric.nn import SAGEConv

from fedgraph.graph.columns import SparseRows
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.conv.gcn import GcnConv
from fedgraph.models.conv.hetero import MeanConv
from fedgraph.models.conv.sage import SageConv
from fedgraph.models.conv.stack import Block, Conv
from fedgraph.models.ops.linear import Dropout, as_input
from fedgraph.models.ops.spmm import count_flops
from fedgraph.models.ops.torch_modes import Bfloat16Products
from fedgraph.sampling.base import SampledEdges

INDPTR, SOURCES = np.array([0, 4, 4, 9]), np.array([5, 1, 7, 7, 0, 2, 3, 6, 4])


@pytest.fixture(params=["small", "large"])
def layer(request, monkeypatch):
    """Functions for a layer's output and gradients: ours, on either of its paths, and PyG's."""
    if request.param == "large":
        monkeypatch.setattr("fedgraph.models.ops.linear.LARGE", 1)
    ours, theirs = SageConv(6, 5), SAGEConv(6, 5)
    theirs.load_state_dict(ours.state_dict())
    block, dropout = Block(SampledEdges(INDPTR, SOURCES), np.arange(8), None, torch.device("cpu")), Dropout(0, 0)
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    edge_index = torch.from_numpy(np.stack([SOURCES, segment_ids(INDPTR)]))

    def results(out, module):
        return out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])

    return (
        lambda: results(dropout(ours(x, block, dropout), np.arange(3), "", relu=True), ours),
        lambda: results(theirs(x, edge_index)[:3].relu(), theirs),
    )


def test_sage_is_pygs_and_all_its_products_are_counted(layer):
    ours, theirs = layer
    torch.testing.assert_close(ours(), theirs())
    assert count_flops(ours) == 2 * (2 * 9 * 6) + 6 * (2 * 3 * 6 * 5)


def test_bfloat16_changes_the_last_digits_of_outputs_and_gradients(layer):
    ours, theirs = layer
    with Bfloat16Products():
        found = ours()
    for rounded, exact in zip(found, theirs(), strict=True):
        assert rounded.dtype == torch.float32 and (rounded - exact).norm() <= 0.05 * exact.norm()
        assert not exact.any() or (rounded - exact).norm() > 1e-5 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sparse_features_give_what_dense_ones_do(dtype):
    features = np.random.default_rng(0).standard_normal((8, 37), np.float32).clip(min=0)
    block = Block(SampledEdges(INDPTR, SOURCES), np.arange(8), np.arange(4, 12), torch.device("cpu"))
    inputs = as_input(SparseRows.from_dense(features), block.device), torch.from_numpy(features).to(dtype)
    for conv in (SageConv(37, 19).to(dtype), GcnConv(37, 19).to(dtype)):
        outputs = [conv(x, block, Dropout(0, 0)) for x in inputs]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), [*conv.parameters()]) for out in outputs))


@pytest.mark.parametrize("kind", [SageConv, GcnConv, MeanConv])
def test_a_fused_layer_is_its_message_aggregate_and_update(kind):
    degrees = np.array([4, 0, 4, 1, 2, 3, 5, 7])  # the targets' are their edges here, less node 2's self-loop
    block = Block(SampledEdges(INDPTR, SOURCES), np.arange(8), degrees, torch.device("cpu"))
    conv = kind(6, 5)
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(conv(x, block, Dropout(0, 0)), Conv.propagate(conv, x, x[:3], block, Dropout(0, 0)))
