import copy
from dataclasses import replace

import networkx
import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch
from torch_geometric.transforms import AddRandomWalkPE
from torch_geometric.utils import get_laplacian, to_dense_adj, to_networkx

from fedgraph.data.graphs.lists import to_small_graphs
from fedgraph.errors import InputError
from fedgraph.models.graph_level.inputs import regularised
from fedgraph.models.graph_level.ops import PackedOps
from fedgraph.models.graph_level.positional import UNREACHABLE, PositionalInputs
from fedgraph.sampling.packing import Packs
from tests.small_graphs import EVERY_INPUT, positions, run_config_of, some_graphs, task_data_of

CPU, ONE_BATCH = torch.device("cpu"), ("trainer.nodes=20", "trainer.packs=15")
NOISE = ("model.noisy_nodes=0.2", "model.noisy_edges=0.2", "model.dropout=0.3")


def loss_of(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, reduction="sum") / 24


def step(data, batch):
    """The loss, the gradients and the buffers after one step's backward pass from the first weights."""
    module = data.network.module
    before = copy.deepcopy(module.state_dict())
    module.zero_grad()
    loss = data.backward(batch, loss_of, step_seed=7)
    found = {name: one.grad for name, one in module.named_parameters()} | dict(module.named_buffers())
    found = {"loss": loss, **{name: one.clone() for name, one in found.items()}}
    module.load_state_dict(before)
    return found


def in_plain_pyg(module, batch, readout):
    def encoded(encoder, codes):
        return nn.functional.embedding(codes + encoder.firsts, encoder.weight).sum(dim=1)

    x = encoded(module.nodes["atoms"], batch.x)
    edges = [] if module.edges is None else [encoded(module.edges["bonds"], batch.edge_attr)]
    for layer in module.layers:
        norm = layer.norm
        if hasattr(norm, "running_mean"):
            norm = nn.BatchNorm1d(8)
            for name in layer.norm.state_dict():
                setattr(norm, name, getattr(layer.norm, name))
        conv = (pyg.GINEConv if edges else pyg.GINConv)(nn.Identity())
        conv.nn = nn.Sequential(layer.inner, norm, nn.ReLU(), layer.outer)
        x = x + conv(x, batch.edge_index, *edges)
    pool = {"sum": pyg.global_add_pool, "mean": pyg.global_mean_pool, "max": pyg.global_max_pool}[readout]
    return module.head(module.hidden(pool(x, batch.batch) / (16 if readout == "sum" else 1)).relu())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "norm", "readout"),
    [("gin", "batch", "sum"), ("gine", "batch", "mean"), ("gine", "layer", "max"), ("gin", "none", "max")],
)
def test_packs_give_the_outputs_loss_gradients_and_statistics_of_plain_pyg(model, norm, readout):
    graphs = some_graphs()
    data = task_data_of(
        graphs, run_config_of(f"model={model}", f"model.norm={norm}", f"model.readout={readout}", *ONE_BATCH)
    )
    (batch,) = data.loader().batches(1, 1)
    (inputs,) = batch.inputs
    assert not inputs.packs.node_mask[-20:].any()
    peer = copy.deepcopy(data.network.module)
    chosen = [graphs[i] for i in positions(data, inputs.packs.members)]
    outputs = in_plain_pyg(peer, Batch.from_data_list(chosen, exclude_keys=["pos"]), readout)
    (loss := loss_of(outputs, batch.labels)).backward()
    expected = {"loss": loss, **{name: one.grad for name, one in peer.named_parameters()}, **dict(peer.named_buffers())}
    torch.testing.assert_close(step(data, batch), expected)
    # Torch's own operations, which a GPU uses.
    plain = replace(inputs, ops=PackedOps(inputs.packs, CPU))
    torch.testing.assert_close(step(data, batch._replace(inputs=[plain])), expected)
    torch.testing.assert_close(data.network.forward(batch.inputs, 0), outputs)


@pytest.mark.parametrize(
    "model",
    [
        ("model=gps", EVERY_INPUT, *NOISE, "model.mask_groups=[[],[atoms,distances],[laplacian]]"),
        ("model=gcn", "model.dropout=0"),
    ],
)
def test_packed_is_unpacked_with_attention_and_every_regulariser(model):
    data = task_data_of(some_graphs(), run_config_of(*model, *ONE_BATCH))
    (batch,) = data.loader().batches(1, 1)
    whole = data.collator.inputs(Packs.unpadded(data.collator.graphs), CPU)
    unpacked = batch._replace(inputs=[whole], labels=torch.tensor(data.labels))
    found = step(data, batch)
    torch.testing.assert_close(found, step(data, unpacked))
    assert all(found[name].any() for name, _ in data.network.module.named_parameters())


def test_the_bias_of_attentions_keys_has_no_gradient_for_adam_to_magnify():
    data = task_data_of(some_graphs(), run_config_of("model=gps", *ONE_BATCH))
    (batch,) = data.loader().batches(1, 1)
    of_queries, of_keys, of_values = step(data, batch)["attentions.0.inner.bias"].chunk(3)
    assert of_queries.any() and of_values.any() and not of_keys.any()


def test_a_graphs_output_does_not_depend_on_its_neighbours_in_the_pack():
    graphs = some_graphs()
    module = task_data_of(graphs, run_config_of("model=gps", EVERY_INPUT, *NOISE)).network.module.eval()
    torch.testing.assert_close(module(graphs[:6]), torch.cat([module(data) for data in graphs[:6]]))
    # Graph 3 has no coordinates, so the spatial inputs' weights cannot matter to it.
    before = module(graphs[3:5])
    with torch.no_grad():
        module.pairs.tables["distances"].normal_()
        module.edges["bond_lengths"].weight.normal_()
    assert (module(graphs[3:5]) == before).all(dim=1).tolist() == [True, False]


def test_accumulated_gradients_are_those_of_one_large_batch():
    settings = ("model=gine", "model.norm=layer", *NOISE, "trainer.nodes=20")
    found = []
    for batching in (["trainer.packs=15"], ["trainer.packs=3", "trainer.accumulate=5"]):
        data = task_data_of(some_graphs(), run_config_of(*settings, *batching))
        (batch,) = data.loader().batches(1, 1)
        found.append(step(data, batch))
    assert len(batch.inputs) > 2
    torch.testing.assert_close(*found)


def test_the_regularisers_draw_at_their_rates():
    masking = ("model.inputs=[degree]", "model.mask_groups=[[],[degree],[degree,bonds]]", "model.mask_weights=[1,2,1]")
    data = task_data_of(some_graphs(), run_config_of("model=gine", *NOISE, *masking))
    module, clean = data.network.module, data.collator.inputs(Packs.unpadded(data.collator.graphs), CPU)
    draws = [regularised(clean, module.config, module.forms, noise) for noise in range(60)]
    for group, highest in (("atoms", [3, 1]), ("bonds", [2])):
        codes = torch.stack([one.groups[group] for one in draws])
        np.testing.assert_allclose((codes != clean.groups[group]).float().mean(dim=(0, 1)), 0.2, atol=0.02)
        assert codes.amax(dim=(0, 1)).tolist() == highest and draws[0].clean[group] is clean.groups[group]
    ends = list(zip(clean.packs.sources, clean.packs.targets, strict=True))
    bonds = dict(zip(ends, draws[0].groups["bonds"].tolist(), strict=True))
    assert all(bonds[source, target] == bonds[target, source] for source, target in ends)
    degree, bond = (torch.stack([one.shown[group] for one in draws]) for group in ("degree", "bonds"))
    assert [degree.mean(), bond.mean()] == pytest.approx([0.25, 0.75], abs=0.04) and (degree <= bond).all()
    assert 0 < degree[0].sum() < 24

    # The auxiliary loss of a decoder that knows nothing is the log of the number of categories.
    for parameter in module.decoders.parameters():
        nn.init.zeros_(parameter)
    (batch,) = data.loader().batches(1, 1)
    assert float(data.backward(batch, lambda *_: 0, 0)) == pytest.approx(np.log([4, 2]).mean() + np.log(3))
    assert not module.eval().step(clean, 1).reconstruction
    assert module.step(clean, 1).outputs.equal(module.run(clean).outputs)


def test_computed_inputs_are_those_of_pyg_and_networkx():
    given = some_graphs(12)
    graphs = to_small_graphs(given, None)[0]
    found = PositionalInputs.of(graphs, ("laplacian", "random_walk", "degree", "shortest_paths", "bond_lengths"), 3, 4)
    hops = found.packed_hops(graphs, Packs.unpadded(graphs))[0]
    for index, data in enumerate(given):
        nodes, count = slice(*graphs.node_starts[index : index + 2]), data.num_nodes
        graph = to_networkx(data, to_undirected=True)
        walks = AddRandomWalkPE(4)(data).random_walk_pe
        np.testing.assert_allclose(found.nodes["random_walk"][nodes], walks, atol=1e-6)
        if count > 1:
            np.testing.assert_allclose(found.nodes["degree"][nodes, 0], [*networkx.degree_centrality(graph).values()])
        paths = np.nan_to_num(networkx.floyd_warshall_numpy(graph), posinf=UNREACHABLE)
        assert (hops[nodes, nodes] == paths).all() and (hops[nodes, nodes.stop :] == UNREACHABLE).all()
        ends, weights = get_laplacian(data.edge_index, normalization="sym", num_nodes=count)
        matrix = to_dense_adj(ends, edge_attr=weights, max_num_nodes=count)[0].numpy()
        (vectors, values), known = np.split(found.nodes["laplacian"][nodes], 2, axis=1), min(3, count - 1)
        np.testing.assert_allclose(values[0, :known], np.linalg.eigvalsh(matrix)[1:4], atol=1e-5)
        np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-5)
        np.testing.assert_allclose(np.square(vectors).sum(axis=0), np.arange(3) < known, atol=1e-5)
        lengths = np.sort(found.edges["bond_lengths"][slice(*graphs.edge_starts[index : index + 2]), 0])
        if data.pos is not None and data.num_edges:
            actual = (data.pos[data.edge_index[0]] - data.pos[data.edge_index[1]]).norm(dim=1).sort().values
            np.testing.assert_allclose(lengths, actual / actual.mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.inputs=[distances]"], "Use model=gps"),
        (["model.noisy_edges=0.1"], "Use model=gine"),
        (["model.mask_groups=[[],[degree]]"], "not in model.inputs"),
        (["model.mask_groups=[[],[atoms]]", "model.mask_weights=[1]"], "a weight for each"),
        (["exchange=features"], "nothing to send"),
        (["trainer=neighbor"], "trainer=neighbor"),
    ],
)
def test_settings_without_a_use_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        run_config_of(*overrides)
