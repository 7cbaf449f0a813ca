import numpy as np
import pytest
import torch
from torch_geometric.utils import softmax as pyg_softmax

from fedgraph.models.flops import count_flops
from fedgraph.models.sparse import Pattern, product, product_by_torch, softmax

PATTERN = Pattern(np.array([0, 0, 3, 4, 4]), np.array([2, 0, 2, 1]), 3, torch.device("cpu"))


@pytest.mark.parametrize("multiply", [product, product_by_torch])
def test_the_product_and_its_gradients(multiply):
    generator = torch.Generator().manual_seed(0)
    values, x = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in ([4], [3, 5])
    )
    matrix = torch.zeros(4, 3, dtype=torch.float64).index_put((PATTERN.rows, PATTERN.columns), values, accumulate=True)
    torch.testing.assert_close(multiply(PATTERN, values, x), matrix @ x)
    assert torch.autograd.gradcheck(lambda *inputs: multiply(PATTERN, *inputs), (values, x))


def test_softmax_is_pygs_even_for_huge_scores():
    scores = torch.tensor([[1e4, 0], [1e4 - 1, -1e4], [0, 2], [-1e4, 3]])
    torch.testing.assert_close(softmax(PATTERN, scores), pyg_softmax(scores, PATTERN.rows))


def test_flops_are_those_worked_out_by_hand():
    x, weight = torch.ones(3, 5), torch.ones(5, 7, requires_grad=True)
    dense, sparse = 2 * 3 * 5 * 7, 2 * 4 * 7
    assert count_flops(lambda: product(PATTERN, torch.ones(4), x @ weight).sum().backward()) == 2 * (dense + sparse)
