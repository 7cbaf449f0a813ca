"""Runs that earlier releases left unfinished still open, and resume to the result that those releases reached."""

import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

import fedgraph
from tests.processes import REPOSITORY, lines_of, summary_of

RUNS = sorted(REPOSITORY.glob("tests/samples/interrupted-*/runs/*"))
PERSONAL = {"ditto", "graph-fedbn"}
TOLERANCE = 1e-5  # the samples come from other hardware


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def expected(request, tmp_path, monkeypatch):
    """Copies a run to `run` in the working folder, and returns the folder of what its release made of it."""
    sample = request.param.parents[1]
    shutil.copytree(request.param, tmp_path / "run")
    shutil.copytree(sample / "tables", tmp_path / "tables")
    shutil.copy(sample / "interrupt.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return sample / "expected" / request.param.name


def assert_weights(found, path):
    stored = load_file(path)
    assert found.keys() == stored.keys()
    for name in stored:
        np.testing.assert_allclose(found[name], stored[name], rtol=0, atol=TOLERANCE, err_msg=name)


def assert_predictions(command, path):
    command("predict", "run=run", "out=found.csv", *(["top=1"] if path.parent.name.startswith("link") else []))
    found = pl.read_csv("found.csv")
    stored = pl.read_csv(path)
    assert found.schema == stored.schema
    assert found[:, 0].to_list() == stored[:, 0].to_list()
    scores = [name for name, kind in stored.schema.items() if kind.is_float()]
    assert scores
    np.testing.assert_allclose(found[scores].to_numpy(), stored[scores].to_numpy(), rtol=0, atol=TOLERANCE)


def losses_of(folder):
    return [[line[part]["loss"] for part in ("train", "val", "test")] for line in lines_of(folder)]


@pytest.mark.slow
def test_it_opens(expected, command):
    assert summary_of("run")["status"] == "stopped"
    model = fedgraph.load_model("run", client="a" if expected.name in PERSONAL else None)
    assert_weights(model.state_dict(), expected / "loaded.safetensors")
    assert_predictions(command, expected / "before.csv")
    assert "round" in command("audit", "run=run", "json=true")


@pytest.mark.slow
def test_it_resumes(expected, command):
    printed = command("simulate", "resume=true", "plugins=[interrupt.py]", "out=run")
    assert "after round 2" in printed
    assert summary_of("run")["status"] == "finished"
    assert not summary_of("run")["faults"]
    assert_weights(load_file("run/last.safetensors"), expected / "last.safetensors")
    # These are of the clients' own models, where they have any.
    np.testing.assert_allclose(losses_of("run"), losses_of(expected), rtol=0, atol=TOLERANCE)
    assert_predictions(command, expected / "after.csv")
