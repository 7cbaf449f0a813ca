"""The sparse operations against plain PyTorch, one edge at a time."""

import itertools
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fedgraph.kernels import runtime
from fedgraph.models.ops.linear import Dropout
from fedgraph.models.ops.messages import attention, sddmm, softmax, spmm
from fedgraph.models.ops.spmm import CSR, count_flops, product

CPU = torch.device("cpu")
# Bipartite, with empty rows first, between and last, a repeated edge, and a source that nothing reads.
INDPTR, SOURCES = [0, 0, 6, 7, 7, 9, 9], [2, 0, 2, 1, 4, 0, 1, 4, 0]
TARGETS = np.repeat(range(6), np.diff(INDPTR))
ROWS = {"source": (5, SOURCES), "edge": (9, list(range(9))), "target": (6, TARGETS)}
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": lambda *a: torch.max(*a)[0],
    "min": lambda *a: torch.min(*a)[0],
}
SHAPES = [((), ()), ((13,), (13,)), ((13,), ()), ((1,), (5,)), ((2, 9), (2, 1)), ((3, 1), (1, 4)), ((2, 1, 3), (2, 3))]


@pytest.fixture(params=["float32 int32", "float64 int64", "float64 int32 torch"])
def case(request, monkeypatch):
    """A CSR matrix, and a maker of operands. With `torch`, the operations take the path that they take on a GPU."""
    number, index, *by_torch = request.param.split()
    if by_torch:
        monkeypatch.setattr("fedgraph.models.ops.spmm._NUMBERS", {})
    generator = torch.Generator().manual_seed(0)

    def rows(place, shape):
        values = torch.randn(ROWS[place][0], *shape, generator=generator, dtype=getattr(torch, number))
        return (values + values.sign() / 2).requires_grad_()

    return CSR(np.array(INDPTR, index), np.array(SOURCES, index), 5, CPU), rows


def edge_by_edge(function, *operands):
    return torch.stack([function(*(x[ROWS[place][1][edge]] for x, place in operands)) for edge in range(9)])


def reduced(messages, reduce):
    return torch.stack(
        [
            REDUCTIONS[reduce](messages[start:end], 0) if end > start else torch.zeros_like(messages[0])
            for start, end in itertools.pairwise(INDPTR)
        ]
    )


def assert_alike(found, expected, *inputs):
    torch.testing.assert_close(found, expected, equal_nan=True)
    grad = torch.randn(found.shape, generator=torch.Generator().manual_seed(1), dtype=found.dtype)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (found, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_spmm_and_segments(case, reduce):
    csr, rows = case
    for left, right in SHAPES:
        x, e = rows("source", left), rows("edge", right)
        assert_alike(spmm(csr, x, reduce=reduce), reduced(x[SOURCES], reduce), x)
        assert_alike(spmm(csr, edge=e, reduce=reduce), reduced(e, reduce), e)
        segments = CSR(csr.indptr, np.arange(len(e)), len(e), e.device)
        assert_alike(spmm(segments, e, reduce=reduce), reduced(e, reduce), e)
        for op, function in OPERATIONS.items():
            expected = reduced(edge_by_edge(function, (x, "source"), (e, "edge")), reduce)
            assert_alike(spmm(csr, x, e, op, reduce), expected, x, e)
        expected = reduced(edge_by_edge(operator.mul, (x, "source"), (e.detach(), "edge")), reduce)
        assert_alike(spmm(csr, x, e.detach(), "mul", reduce), expected, x)


def test_sddmm(case):
    csr, rows = case
    functions = OPERATIONS | {"dot": lambda a, b: (a * b).sum(-1)}
    for (a_at, b_at), (left, right) in itertools.product(itertools.product(ROWS, ROWS), SHAPES):
        a, b = rows(a_at, left), rows(b_at, right)
        assert_alike(sddmm(csr, "copy", a, a_at=a_at), a[ROWS[a_at][1]], a)
        for op, function in functions.items():
            assert_alike(sddmm(csr, op, a, b, a_at, b_at), edge_by_edge(function, (a, a_at), (b, b_at)), a, b)


def test_dividing_by_the_zero_of_an_empty_row_does_no_harm(case):
    csr, rows = case
    e = rows("edge", (2,))
    sums = spmm(csr, edge=e).detach().requires_grad_()
    assert_alike(sddmm(csr, "div", e, sums, "edge"), e / sums[TARGETS], e, sums)


def test_a_maximum_keeps_nan_and_infinity(case):
    csr, rows = case
    e = rows("edge", (2,)).detach()
    e[2, 0], e[6] = torch.nan, -torch.inf
    assert_alike(spmm(csr, edge=e.requires_grad_(), reduce="max"), reduced(e, "max"), e)


@pytest.mark.slow
def test_softmax_and_attention(case):
    csr, rows = case

    def normalised(scores):
        return torch.cat([part.softmax(0) for part in scores.split(np.diff(INDPTR).tolist())])

    for shape, size in (((), 1), ((2, 3), 1), ((4,), 1e4)):
        scores = rows("edge", shape)
        assert_alike(softmax(csr, scores * size), normalised(scores * size), scores)
    sending, receiving = rows("source", (3,)), rows("target", (3,))
    expected = normalised(torch.nn.functional.leaky_relu(sending[SOURCES] + receiving[TARGETS], 0.2))
    assert_alike(attention(csr, sending, receiving), expected, sending, receiving)


def test_no_edges_give_zeros(case):
    x = case[1]("source", (3,))
    empty = CSR(np.zeros(3, int), np.zeros(0, int), 5, CPU)
    for reduce, edge in itertools.product(REDUCTIONS, (None, x[:0])):
        out = spmm(empty, x, edge, reduce=reduce)
        assert out.tolist() == [[0] * 3] * 2 and not torch.autograd.grad(out.sum(), x)[0].any()
    assert softmax(empty, sddmm(empty, "dot", x, x[:2])).shape == (0,)


def test_what_would_read_out_of_bounds_is_refused():
    for indptr, indices, rows in (([0, 1], [3], 3), ([0, 1], [-1], 3), ([0, 2], [0], 3), ([0, 1], [0], 2)):
        with pytest.raises(ValueError):
            spmm(CSR(np.array(indptr), np.array(indices), 3, CPU), torch.ones(rows, 2))


def test_dropout_follows_keys_and_has_its_rate(monkeypatch):
    keys, x = np.arange(2000), torch.randn(2000, 37, generator=torch.Generator().manual_seed(0), requires_grad=True)
    dropout = Dropout(0.25, 1)
    mask = dropout(torch.ones_like(x), keys, "a")
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3]) and (mask.mean(0) - 1).abs().max() < 0.06
    assert (mask.T.corrcoef() - torch.eye(37)).abs().max() < 0.1
    assert torch.equal(dropout(torch.ones_like(x), keys[::-1], "a"), mask.flip(0))
    assert not torch.equal(Dropout(0.25, 2)(torch.ones_like(x), keys, "a"), mask)
    assert_alike(dropout(x, keys, "a"), x * mask, x)
    assert_alike(dropout(x, keys, "a", relu=True), x.relu() * mask, x)
    monkeypatch.setattr("fedgraph.models.ops.linear.on_kernels", lambda x: False)
    assert_alike(dropout(x, keys, "a", relu=True), x.relu() * mask, x)


def test_any_number_of_threads_and_of_callers_gives_the_same_bits(monkeypatch):
    generator, count = np.random.default_rng(0), 4500  # enough rows for the kernels to prefetch
    indptr = np.concatenate([[0], generator.integers(0, 6, 300).cumsum()])
    csr = CSR(indptr, generator.integers(0, count, indptr[-1]) ** 2 // count, count, CPU)
    features = torch.from_numpy(generator.standard_normal((count, 4, 16), np.float32))

    def results(_=None):
        x = features.clone().requires_grad_()
        shares = Dropout(0.5, 0)(attention(csr, x[:, :, 0], x[:300, :, 1]), np.arange(indptr[-1]), "a", relu=True)
        out = spmm(csr, x, shares.unsqueeze(2)) + spmm(csr, x, reduce="mean") + spmm(csr, x, reduce="max")
        return out, *torch.autograd.grad(out.square().sum(), x)

    expected, submit, submitted = results(), runtime._pool.submit, []
    monkeypatch.setattr(runtime, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(runtime._pool, "submit", lambda *job: submitted.append(job) or submit(*job))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with ThreadPoolExecutor(4) as callers:
        for found in callers.map(results, range(8)):
            assert all(map(torch.equal, found, expected))
    assert len(submitted) >= 8 * 2


def test_flops_are_those_worked_out_by_hand(case):
    csr = case[0]
    x, weight = torch.ones(5, 3), torch.ones(3, 7, requires_grad=True)
    dense, sparse = 2 * 5 * 3 * 7, 2 * 9 * 7
    assert count_flops(lambda: product(csr, torch.ones(9), x @ weight).sum().backward()) == 2 * (dense + sparse)
