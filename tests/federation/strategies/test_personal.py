"""Each method for unlike clients, against its paper's update written out in plain PyTorch and PyG.

The comparison is of `fedgraph predict`, so it also shows that each client predicts with its own model.
"""

import math
import sys
from functools import cache
from itertools import combinations

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch_geometric.data import Data
from torch_geometric.utils import subgraph

import fedgraph
from fedgraph.federation.strategies.fedpub import probe
from fedgraph.federation.strategies.gcfl import Gcfl, halves, warped_distance
from tests.processes import REPOSITORY

LR, ROUNDS, SIZES = 0.5, 3, (8, 12, 16)
RUN = f"""partition=column partition.column=site trainer=full_batch trainer.epochs=2 exchange=none rounds={ROUNDS}
optimizer=sgd optimizer.lr={LR} optimizer.weight_decay=0""".split()
GCN = ["model=gcn_head", "model.hidden=6", "model.dropout=0"]


@fedgraph.register_model("normalised")
class Normalised(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(in_channels, 6), nn.BatchNorm1d(6), nn.Linear(6, out_channels)

    def forward(self, x, edge_index):
        return self.last(self.norm(self.first(x)).relu())


class World:
    """Three unlike clients. Every node is trained and tested on, and without validation data the last round counts."""

    def __init__(self, folder, model):
        generator, count = torch.Generator().manual_seed(0), sum(SIZES)
        site, everyone = torch.arange(3).repeat_interleave(torch.tensor(SIZES)), torch.ones(count, dtype=torch.bool)
        x, edges = torch.randn(count, 5, generator=generator), torch.randint(count, (2, 150), generator=generator)
        edges, y = edges[:, edges[0] != edges[1]].unique(dim=1), (site + (x[:, 0] > 0.5)) % 3
        self.data = Data(x=x + site[:, None], edge_index=edges, y=y, site=site, train_mask=everyone, test_mask=everyone)
        self.parts = [
            (self.data.x[site == k], subgraph(site == k, edges, relabel_nodes=True)[0], y[site == k]) for k in range(3)
        ]
        self.folder, self.model = folder, model
        self.module = fedgraph.load_model(self.run("rounds=0"))
        self.first = {name: one.detach() for name, one in self.module.named_parameters()}

    def run(self, *overrides):
        out = self.folder / "run"
        return fedgraph.simulate(self.data, *RUN, *self.model, *overrides, out=out, overwrite=True, quiet=True)["out"]

    def outputs(self, k, weights, training=False):
        return functional_call(self.module.train(training), weights, self.parts[k][:2])

    def descend(self, k, weights, steps=2, penalty=lambda weights: 0, used=lambda weights: weights):
        for _ in range(steps):
            weights = {name: one.detach().requires_grad_() for name, one in weights.items()}
            loss = nn.functional.cross_entropy(self.outputs(k, used(weights), True), self.parts[k][2])
            gradients = torch.autograd.grad(loss + penalty(weights), list(weights.values()))
            weights = {name: (one - LR * g).detach() for (name, one), g in zip(weights.items(), gradients, strict=True)}
        return weights

    def check(self, models, *overrides, resumed=False):
        run = self.run(*overrides, f"rounds={ROUNDS - resumed}")
        if resumed:
            fedgraph.simulate(self.data, out=run, resume=True, rounds=ROUNDS, quiet=True)
        fedgraph.predict(self.data, run=run, out=self.folder / "p.csv", quiet=True)
        found = pl.read_csv(self.folder / "p.csv").sort("id").select("^probability_.*$").to_numpy()
        expected = torch.cat([self.outputs(k, weights) for k, weights in enumerate(models)]).softmax(1)
        np.testing.assert_allclose(found, expected, atol=2e-4)


def average(models, shares=SIZES):
    return {name: sum(s * one[name] for s, one in zip(shares, models, strict=True)) / sum(shares) for name in models[0]}


def distance(weights, other):
    return sum((weights[name] - one).square().sum() for name, one in other.items())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("personal"), GCN)


def test_fine_tuning_trains_a_copy_of_the_shared_model(world):
    shared = world.first
    for _ in range(ROUNDS):
        shared = average([world.descend(k, shared) for k in range(3)])
    world.check([world.descend(k, shared, steps=4) for k in range(3)], "strategy=finetune", "strategy.epochs=4")


def test_ditto_pulls_personal_models_towards_the_shared_one(world):
    shared, personal = world.first, [world.first] * 3
    for _ in range(ROUNDS):
        personal = [world.descend(k, personal[k], penalty=lambda v, w=shared: 0.35 * distance(v, w)) for k in range(3)]
        shared = average([world.descend(k, shared) for k in range(3)])
    world.check(personal, "strategy=ditto", "strategy.mu=0.7", resumed=True)


def test_a_local_head_is_never_averaged(world):
    models = [world.first] * 3
    for _ in range(ROUNDS):
        models = [world.descend(k, models[k]) for k in range(3)]
        body = {name: one for name, one in average(models).items() if name.startswith("convs.0.")}
        models = [own | body for own in models]
    world.check(models, "strategy=local_head")
    with pytest.raises(fedgraph.InputError, match=r"names out, which the model lacks"):
        world.run("strategy=local_head", "strategy.head=[out]")


def test_fedbn_keeps_each_clients_normalisation(world, tmp_path):
    with pytest.raises(fedgraph.InputError, match="needs a model with batch normalisation"):
        world.run("strategy=fedbn")
    world = World(tmp_path, ["model=normalised", "model.layers=1"])
    models = [world.first] * 3
    statistics = [{name: one.clone() for name, one in world.module.named_buffers()} for _ in range(3)]
    for _ in range(ROUNDS):
        models = [world.descend(k, models[k], used=lambda weights, k=k: weights | statistics[k]) for k in range(3)]
        shared = {name: one for name, one in average(models).items() if not name.startswith("norm.")}
        models = [own | shared for own in models]
    world.check([own | kept for own, kept in zip(models, statistics, strict=True)], "strategy=fedbn")


def test_fedpub_averages_by_functional_similarity_and_learns_masks(world):
    x, edges = probe(0, 5)
    assert (edges // 100).diff(dim=0).eq(0).all() and edges.shape[1] / (5 * 100 * 99) == pytest.approx(0.1, abs=0.01)

    def masked(both):
        return {name: both[name] * both.get(f"mask {name}", 1) for name in world.first}

    sent = [world.first] * 3
    masks = [{f"mask {name}": torch.ones_like(one) for name, one in world.first.items() if one.dim() == 2}] * 3
    for _ in range(ROUNDS):

        def penalty(both, start):
            return 0.02 * sum(both[name].abs().sum() for name in both if name not in start) + 0.1 * distance(
                both, start
            )

        both = [world.descend(k, sent[k] | masks[k], 2, lambda w, s=sent[k]: penalty(w, s), masked) for k in range(3)]
        masks = [{name: one[name] for name in masks[0]} for one in both]
        acts = [functional_call(world.module.eval(), masked(one), (x, edges)).mean(0) for one in both]
        shares = [[math.exp(2 * a.dot(b) / (a.norm() * b.norm())) for b in acts] for a in acts]
        sent = [average([{name: one[name] for name in world.first} for one in both], row) for row in shares]
    models = list(map(masked, both))
    world.check(models, "strategy=fedpub", "strategy.sharpness=2", "strategy.l1=0.02", "strategy.mu=0.1", resumed=True)


def test_gcfl_cuts_where_warped_sequences_are_least_alike():
    def brute(a, b):
        @cache
        def cost(i, j):
            if min(i, j) < 0:
                return 0 if i == j else math.inf
            return (a[i] - b[j]) ** 2 + min(cost(i - 1, j), cost(i, j - 1), cost(i - 1, j - 1))

        return math.sqrt(cost(len(a) - 1, len(b) - 1))

    assert warped_distance([1, 1, 5, 2], [1, 5, 5, 2]) == 0 and warped_distance([0, 0], [3, 4]) == 5
    assert halves({"a": [1, 5, 1, 1], "b": [9, 9, 9, 9], "c": [1, 1, 5, 1], "d": [9, 9, 8, 9]}) == [
        ["a", "c"],
        ["b", "d"],
    ]
    norms = dict(zip("abcdef", np.random.default_rng(0).random((6, 5)).tolist(), strict=True))
    apart = {(a, b): brute(norms[a], norms[b]) for a, b in combinations(norms, 2)}

    def cut(side):
        return sum(max(apart.values()) - value for (a, b), value in apart.items() if (a in side) != (b in side))

    sides = [side for size in (1, 2, 3) for side in combinations(norms, size)]
    assert cut(halves(norms)[0]) == pytest.approx(min(map(cut, sides)))


def test_gcfl_splits_when_updates_cancel_and_then_averages_within_clusters():
    method, sizes = Gcfl(name="gcfl", eps1=0.5, eps2=2, length=2, warmup=0), {"a": 1, "b": 1, "c": 3, "d": 3}
    server = fedgraph.ServerRound(0, 0, sizes, ("w",), {"w": torch.zeros(1)}, {})

    def after(*steps):
        server.round += 1
        starts = {name: method.model_for(server, name) for name in sizes}
        ends = {name: {"w": starts[name]["w"] + step} for name, step in zip(sizes, steps, strict=True)}
        method.aggregate(server, {name: fedgraph.Update(ends[name], starts[name], sizes[name], {}) for name in sizes})
        return [float(method.model_for(server, name)["w"]) for name in sizes]

    assert after(3, 3, -1, -1) == [0] * 4  # the sequences are too short
    assert after(5, 5, 1, 1) == [2] * 4  # the mean update is still large
    assert after(1.5, 1.5, -0.5, -0.5) == [2] * 4  # no update is large
    assert after(3, 3, -1, -1) == [5, 5, 1, 1]
    assert after(0, 2, 4, 0) == [6, 6, 3, 3]


def test_gcfl_gives_each_cluster_a_model(tmp_path):
    x = torch.randn(30, 3, 2, generator=torch.Generator().manual_seed(0))
    graphs = [Data(x=x[k], edge_index=torch.tensor([[0, 1], [1, 0]]), y=torch.tensor([k % 2])) for k in range(30)]
    eager = {"name": "gcfl", "eps1": 1000, "eps2": 0, "length": 1, "warmup": 0}
    fedgraph.simulate(graphs, "data.split=[0.8,0,0.2]", strategy=eager, rounds=2, out=tmp_path, quiet=True)
    heads = {tuple(fedgraph.load_model(tmp_path, client=f"client-{k}").head.bias.tolist()) for k in range(3)}
    assert len(heads) == 2


def test_the_method_in_one_file(world):
    """With a group of one and no pull it is training alone, whatever its payloads."""
    plugin = f"plugins=[{REPOSITORY}/examples/method/kindred.py]"
    alone = [world.descend(k, world.first, steps=2 * ROUNDS) for k in range(3)]
    world.check(alone, plugin, "strategy=kindred", "strategy.group=1", "strategy.pull=0")
    with pytest.raises(AssertionError, match="Not equal"):
        world.check(alone, plugin, "strategy=kindred", "strategy.group=1", "strategy.pull=5")


def test_the_plug_in_package(world, tmp_path, monkeypatch):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(REPOSITORY / "examples/plugin")).build(directory=str(tmp_path), versions=["standard"])
    monkeypatch.setattr(sys, "path", [wheel, *sys.path])
    moved = fedgraph.load_model(world.run("strategy=clipped", "strategy.limit=0.01")).state_dict()
    assert 0.001 < distance(moved, world.first).sqrt() <= ROUNDS * 0.01
