"""Accuracy on public graphs. benchmarks/accuracy.py has the whole table, which takes too long for the tests."""

import pytest

import fedgraph


@pytest.fixture
def run(real_data, tmp_path):
    def simulate(data, *overrides):
        root = real_data / ("amazon" if data == "photo" else "planetoid")
        return fedgraph.simulate(data, *overrides, f"data.root={root}", out=tmp_path, overwrite=True, quiet=True)

    return simulate


@pytest.mark.slow
def test_the_fedgcn_recipe_on_cora(run):
    summary = run("cora", "experiment=fedgcn")
    assert summary["test"]["accuracy"] >= 0.79 and summary["bytes"]["exchange"] < 5e6
    assert (summary["graph"]["nodes"], summary["graph"]["edges"]) == (2708, 10556)


@pytest.mark.slow
def test_sampling_across_ten_random_clients_learns_cora_in_a_few_rounds(run):
    summary = run("cora", "clients=10", "partition=random", "rounds=25", "eval.every=5")
    assert summary["test"]["accuracy"] >= 0.77 and summary["graph"]["cut_edges"] > 0.89 * 10556


def test_photo_gets_a_60_20_20_split(run):
    summary = run("photo", "clients=2", "rounds=1")
    counts = [sum(one["examples"][split] for one in summary["clients"].values()) for split in ("train", "val", "test")]
    assert counts == [4590, 1530, 1530] and summary["graph"]["edges"] == 238162
