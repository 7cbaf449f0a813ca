"""The code that a GPU runs.

Its values are checked on CPU tensors, and on a GPU if there is one. Its memory and its copies are checked on the meta
device, which has shapes and no values, so that reading one back raises.
"""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedgraph.data.synthetic import Generated
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import EDGE, FEATURES, NODE
from fedgraph.graph.splitting import Assignment, split
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block
from fedgraph.models.ops import by_torch, transfers
from fedgraph.models.ops.linear import Dropout, as_input, project
from fedgraph.models.ops.messages import sddmm, spmm
from fedgraph.models.ops.spmm import CSR, count_flops, product, tensor
from fedgraph.sampling.neighbor import fetch_columns, sample
from fedgraph.training.chunks import ChunkPlanner
from fedgraph.training.tasks import link_prediction

CPU, META = torch.device("cpu"), torch.device("meta")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
MODELS = {"sage": {}, "gcn": {}, "gat": {"heads": 4}}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=ON_GPU)])
def off_kernels(request, monkeypatch):
    """A function that turns the kernels off, shortens the runs of edges, and returns the device to test."""

    def switch():
        monkeypatch.setattr("fedgraph.models.ops.spmm._NUMBERS", {})
        monkeypatch.setattr(by_torch, "_FEWEST_AT_ONCE", 1)
        return torch.device(request.param)

    return switch


class Allocations(TorchDispatchMode):
    """Follows the meta device's memory: the most bytes alive at once, and the bytes that came from the host."""

    alive = peak = uploaded = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.seen.update(x.untyped_storage() for x in given)
        out = func(*args, **(kwargs or {}))
        for x in tree_leaves(out):
            if isinstance(x, torch.Tensor) and x.is_meta and (storage := x.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
                self.uploaded += sum(source.nbytes for source in given if source.is_cpu and source.dim())
        return out

    def count(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


@cache
def whole_graph(nodes, edges, features):
    sizes = {"nodes": nodes, "edges": edges, "features": features, "classes": 4}
    graph = Generated(reader="generated", split=(0.5, 0.25, 0.25), normalize="none", **sizes).load(0)
    (partition,) = split(graph, Assignment(("a",), {NODE: np.zeros(nodes, int)}))
    return partition


def network_and_batch(name, partition, hidden, dropout):
    model = models.parse({"name": name, "layers": 2, "hidden": hidden, "dropout": dropout} | MODELS[name])
    network = model.build(partition.schema, 0)
    graph = DistGraph(partition, None, network.columns, 0)
    return model, network, fetch_columns(graph, sample(graph, NODE, np.arange(partition.nodes[NODE].own), [-1, -1]))


def results(outputs, module):
    gradients = torch.autograd.grad(outputs.sin().sum(), [*module.parameters()])
    return {"outputs": outputs.cpu()} | {
        name: x.cpu() for name, x in zip(dict(module.named_parameters()), gradients, strict=True)
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_that_of_the_kernels_and_of_pyg(off_kernels, name):
    model, network, batch = network_and_batch(name, whole_graph(60, 600, 5), 8, 0.3)
    module = network.module

    def step(device):
        return results(network.forward(network.inputs(batch, device), 7), module.to(device))

    pyg = model.pyg_module(5, 4).eval()
    pyg.load_state_dict(module.state_dict())
    edges = batch.edges[EDGE]
    edge_index = torch.from_numpy(np.stack([edges.sources, segment_ids(edges.indptr)]))
    by_pyg = results(pyg(torch.from_numpy(batch.nodes[NODE].columns[FEATURES]), edge_index), pyg)
    by_kernels = step(CPU)

    module.to(device := off_kernels())
    torch.testing.assert_close(step(device), by_kernels, atol=1e-4, rtol=1e-4)
    module.eval()
    torch.testing.assert_close(step(device), by_pyg, atol=1e-4, rtol=1e-4)


def test_runs_of_edges_and_sparse_features_give_what_the_kernels_do(off_kernels):
    edges = whole_graph(60, 600, 5).edges[EDGE]
    generator = np.random.default_rng(0)
    x, e, w = (generator.standard_normal(shape, np.float32) for shape in ((60, 6), (600, 1), (6, 6)))

    def compute(device):
        csr = CSR(edges.indptr, edges.sources, 60, device)
        rows, values, weight = inputs = [tensor(part, device).requires_grad_() for part in (x, e, w)]
        out = project(as_input(SparseRows.from_dense(x.clip(min=0)), device), weight)
        out = out + spmm(csr, rows, values, "add", "max") + spmm(csr, rows, reduce="min")
        out = out + spmm(csr, rows, values * sddmm(csr, "dot", rows, rows).unsqueeze(1), reduce="mean")
        return [part.cpu() for part in (out, *torch.autograd.grad(out.sin().sum(), inputs))]

    expected = compute(CPU)
    torch.testing.assert_close(compute(off_kernels()), expected, atol=1e-4, rtol=1e-4)


def test_the_count_of_operations_has_the_backward_pass(off_kernels):
    edges = whole_graph(60, 600, 5).edges[EDGE]
    csr = CSR(edges.indptr, edges.sources, 60, device := off_kernels())
    x = torch.ones(60, 6, device=device, requires_grad=True)
    assert count_flops(lambda: product(csr, None, x).sum().backward()) == 2 * (2 * 600 * 6)


def test_dropout_has_the_bits_of_the_kernel(off_kernels):
    keys = np.append(np.random.default_rng(0).integers(-(2**63), 2**63, 500), [0, -1, 2**63 - 1, -(2**63)])
    x = torch.randn(len(keys), 131, generator=torch.Generator().manual_seed(0))
    cases = [(Dropout(rate, seed), seed % 2 == 1) for rate in (1e-3, 0.3, 0.5, 0.9) for seed in range(4)]
    expected = [dropout(x, keys, "a", relu) for dropout, relu in cases]
    x = x.to(off_kernels())
    for (dropout, relu), rows in zip(cases, expected, strict=True):
        assert torch.equal(dropout(x, keys, "a", relu).cpu(), rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_nothing_back_uploads_only_keys_and_has_no_row_for_each_edge(name):
    nodes, edges, width = 2000, 200_000, 256
    _, network, batch = network_and_batch(name, whole_graph(nodes, edges, width), width, 0.5)
    network.module.to(META)
    inputs = network.inputs(batch, META)
    with Allocations() as memory:
        network.forward(inputs, 0).sum().backward()
    assert 4 * width * nodes < memory.peak < 4 * width * edges / 3
    assert 8 * nodes <= memory.uploaded <= 8 * (nodes + 2 * (name == "gat") * (edges + nodes))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_chunk_of_evaluation_stays_within_its_budget(name):
    nodes, edges, width, budget = 2000, 200_000, 256, 2**24
    _, network, batch = network_and_batch(name, whole_graph(nodes, edges, width), width, 0.5)
    network.module.to(META).eval()
    planner = ChunkPlanner(budget, {NODE: 12 * width}, 128)
    with torch.no_grad(), Allocations() as memory:
        for rows, chunk in planner.layer_chunks(NODE, batch.edges[EDGE], nodes, nodes):
            block = Block(chunk, rows, np.ones_like(rows), META)
            network.layer(0, as_input(batch.nodes[NODE].columns[FEATURES][rows], META), block)
    assert 4 * width * nodes / 2 < memory.peak <= budget < 4 * width * edges / 10


def test_other_operations_read_nothing_back_and_have_no_row_for_each_edge():
    edges = whole_graph(2000, 200_000, 256).edges[EDGE]
    csr = CSR(edges.indptr, edges.sources, 2000, META)
    x = torch.empty(2000, 64, device=META, requires_grad=True)
    with Allocations() as memory:
        scores = sddmm(csr, "dot", x, x).unsqueeze(1)
        (spmm(csr, x, scores, "div") + spmm(csr, x, reduce="max")).sum().backward()
    assert 0 < memory.peak < 4 * 64 * 200_000 * 0.75


def test_top_scores_are_those_of_the_whole_matrix(off_kernels, monkeypatch):
    monkeypatch.setattr(link_prediction, "_SCORES_AT_ONCE", 100)
    scores = torch.randn(29, 31, generator=torch.Generator().manual_seed(0))
    taken = tuple(np.random.default_rng(0).integers(0, 29, (2, 200)))
    whole = scores.clone()
    whole[taken] = -torch.inf
    found = link_prediction.top_scores(scores.to(off_kernels()).__getitem__, (29, 31), taken, 3)
    torch.testing.assert_close([part.cpu() for part in found], [*whole.topk(3)])


def test_top_scores_stay_on_the_device():
    rows, taken = torch.empty(10_000, 8, device=META), (np.arange(10_000), np.arange(10_000))
    with Allocations() as memory:
        values, columns = link_prediction.top_scores(lambda at: rows[at] @ rows.T, (10_000, 10_000), taken, 10)
    assert values.is_meta and columns.shape == (10_000, 10) and memory.peak < 4 * 10_000**2 / 5


def test_a_staged_copy_has_the_values_and_type_of_any_array(off_kernels, monkeypatch):
    monkeypatch.setattr(transfers, "_STAGED", 40)
    table = np.arange(63.0).reshape(9, 7)
    table.flags.writeable = False
    for array in (table, table.T, table[::2, 3].astype(np.int32), table > 30, table[:0], np.array(3)):
        torch.testing.assert_close(transfers.staged_copy(array, off_kernels()).cpu(), torch.tensor(array))


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=ON_GPU)])
def test_uploads_from_another_thread_are_whole_while_the_gpu_is_busy(device):
    busy = torch.randn(4096, 4096, device=device)
    sums = []
    with ThreadPoolExecutor(1) as pool:
        for value in range(20):
            rows = pool.submit(tensor, np.full(2 ** (16 + value % 9), value), torch.device(device)).result()
            torch.mm(busy, busy)
            sums.append(rows.sum())
    assert [int(total) for total in sums] == [value * 2 ** (16 + value % 9) for value in range(20)]
