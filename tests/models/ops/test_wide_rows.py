"""The kernels on rows that need vectors of every length, against torch in double precision."""

import numpy as np
import pytest
import torch

from fedgraph.kernels import runtime
from fedgraph.models.ops.linear import project
from fedgraph.models.ops.messages import attention, spmm
from fedgraph.models.ops.spmm import CSR, count_flops, product

WIDTH = 2 * 64 + 16 + 8 + 4 + 3


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def with_gradients(function, *inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, random(*out.shape).to(out.dtype))]


def check(monkeypatch, function, oracle, *inputs):
    monkeypatch.setattr(runtime, "WORK_PER_THREAD", 1)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(with_gradients(function, *inputs))
    assert all(map(torch.equal, *found))
    for ours, expected in zip(found[0], with_gradients(oracle, *(x.double() for x in inputs)), strict=True):
        assert (ours - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize(("heads", "width"), [(1, WIDTH), (3, WIDTH), (29, 2)])
def test_attention_and_means(monkeypatch, heads, width):
    generator = np.random.default_rng(0)
    counts = generator.integers(0, 9, 60)
    sources, targets = generator.integers(0, 2000, counts.sum()), torch.tensor(np.repeat(range(60), counts))
    csr = CSR(np.r_[0, counts.cumsum()], sources, 2000, torch.device("cpu"))

    def summed(messages):
        return messages.new_zeros(60, *messages.shape[1:]).index_add(0, targets, messages)

    def attended(x, sending, receiving):
        powers = torch.nn.functional.leaky_relu(sending[sources] + receiving[targets], 0.2).exp()
        return summed(x[sources] * (powers / summed(powers)[targets]).unsqueeze(2))

    inputs = random(2000, heads, width), random(2000, heads), random(60, heads)
    check(monkeypatch, lambda x, *terms: spmm(csr, x, attention(csr, *terms).unsqueeze(2)), attended, *inputs)
    degrees = torch.tensor(counts.clip(1)).view(-1, 1, 1)
    check(monkeypatch, lambda x: spmm(csr, x, reduce="mean"), lambda x: summed(x[sources]) / degrees, inputs[0])


@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(7001, 131, WIDTH), (6605, WIDTH, 17)])
def test_dense_products_on_any_processor(monkeypatch, rows, inputs, outputs, on_kernels):
    monkeypatch.setattr("fedgraph.models.ops.linear._WIDE_VECTORS", on_kernels)
    x, weight, onto = random(rows, inputs), random(outputs, inputs), random(rows, outputs)
    check(monkeypatch, project, lambda x, weight: x @ weight.T, x, weight)
    check(
        monkeypatch,
        lambda x, weight, onto, bias: project(x, weight, onto * 1, bias),
        lambda x, weight, onto, bias: x @ weight.T + onto + bias,
        *(x, weight, onto, random(outputs)),
    )
    assert count_flops(lambda: with_gradients(project, x, weight)) == 3 * 2 * rows * inputs * outputs
    with pytest.raises(RuntimeError):
        project(x, weight[:, 1:])


def test_threads_share_the_gradient_of_a_matrix_with_many_rows(monkeypatch):
    generator = np.random.default_rng(0)
    counts = generator.integers(0, 4, 5000)
    sources, targets = generator.integers(0, 100, counts.sum()), torch.tensor(np.repeat(range(5000), counts))
    csr = CSR(np.r_[0, counts.cumsum()], sources, 100, torch.device("cpu"))
    values = random(len(sources))

    def weighted_means(x):
        sums = x.new_zeros(5000, 256).index_add(0, targets, x[sources] * values.detach().unsqueeze(1))
        return sums / torch.tensor(counts.clip(1)).unsqueeze(1)

    check(monkeypatch, lambda x: product(csr, values.detach(), x, mean=True), weighted_means, random(100, 256))
