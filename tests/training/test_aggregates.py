import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

import fedgraph
from fedgraph.exchange.noise import gaussian_epsilon, keyed_normal
from tests.graphs import random_data

ONE_LAYER = ("exchange=aggregates", "partition=random", "clients=3", "model.layers=1", "rounds=2")


@pytest.mark.parametrize(("model", "trainer", "density"), [("gcn", "full_batch", 0.2), ("sage", "neighbor", 1)])
def test_the_first_layer_is_that_of_the_pooled_graph(tmp_path, model, trainer, density):
    data, settings = random_data(density=density), (f"model={model}", f"trainer={trainer}", "exchange.min_group=1")
    fedgraph.simulate(data, *ONE_LAYER, *settings, out=tmp_path / "run", quiet=True)
    fedgraph.predict(data, run=tmp_path / "run", out=tmp_path / "p.csv", quiet=True)
    found = pl.read_csv(tmp_path / "p.csv").select("^probability.*$").to_numpy()
    expected = fedgraph.load_model(tmp_path / "run")(data.x, data.edge_index).softmax(1)
    torch.testing.assert_close(torch.tensor(found).float(), expected)


def test_small_groups_are_withheld_and_counted(tmp_path):
    data = random_data()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    data.bank = torch.arange(60) % 3
    settings = (*ONE_LAYER, "partition=column", "partition.column=bank", "exchange.min_group=3")
    summary = fedgraph.simulate(data, *(one for one in settings if one != "partition=random"), out=tmp_path, quiet=True)
    groups = {}
    for source, target in data.edge_index.T.tolist():
        if source % 3 != target % 3:
            groups.setdefault((source % 3, target), []).append(source)
    withheld = sum(len(sources) for sources in groups.values() if len(set(sources)) < 3)
    assert 0 < summary["aggregates"]["withheld_edges"] == withheld < summary["graph"]["cut_edges"]


def test_noise_does_not_follow_the_seed(tmp_path):
    data = random_data()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    noisy = (*ONE_LAYER, "exchange.clip=1", "exchange.noise=4")
    first, second = (fedgraph.simulate(data, *noisy, out=tmp_path / name, quiet=True) for name in "ab")
    assert first["val"]["loss"] != second["val"]["loss"]
    assert first["aggregates"]["epsilon"] == pytest.approx(1.9931, abs=1e-3)


def test_keyed_noise_is_normal_and_fixed_for_a_key():
    keys = np.arange(400) * 7919
    noise = keyed_normal(bytes(32), keys, 25)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert (keyed_normal(bytes(32), keys[::-1], 25) == noise[::-1]).all()


def test_epsilon_agrees_with_an_accountant():
    from dp_accounting import get_epsilon_gaussian

    assert gaussian_epsilon(2, 1e-5) == pytest.approx(get_epsilon_gaussian(2, 1e-5), rel=1e-5)
