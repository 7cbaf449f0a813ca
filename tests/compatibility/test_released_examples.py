"""The examples of earlier releases run unchanged on today's code."""

import runpy
import sys

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

import fedgraph
from tests.processes import summary_of

SMALL = ("data.nodes=200", "partition=random", "rounds=2", "model.hidden=8", "threads=1")


def distance(first, second):
    """Between the best models of two runs."""
    one = fedgraph.load_model(first).state_dict()
    other = fedgraph.load_model(second).state_dict()
    return torch.cat([(one[name] - other[name]).flatten() for name in one]).norm()


@pytest.mark.slow
def test_the_own_loop_learns(release):
    assert runpy.run_path(str(release / "examples/own_loop.py"))["accuracy"] > 0.7


def test_the_method_in_one_file_gives_each_client_its_own_model(release, command):
    plugin = f"plugins=[{release}/examples/method/kindred.py]"
    command("simulate", plugin, "strategy=kindred", "strategy.group=1", *SMALL, "out=run")
    assert summary_of("run")["status"] == "finished"
    first, second = (next(fedgraph.load_model("run", client=f"client-{i}").parameters()) for i in (0, 1))
    assert not torch.allclose(first, second)


def test_the_plug_in_package_is_found_and_clips(release, command, tmp_path, monkeypatch):
    (wheel,) = WheelBuilder(str(release / "examples/plugin")).build(directory=str(tmp_path), versions=["standard"])
    monkeypatch.setattr(sys, "path", [wheel, *sys.path])
    # Other tests import today's example under the same name.
    sys.modules.pop("fedgraph_clipped", None)
    try:
        for name, limit in (("still", 1e-9), ("clipped", 0.01)):
            command("simulate", "strategy=clipped", f"strategy.limit={limit}", *SMALL, f"out={name}")
        assert sys.modules["fedgraph_clipped"].__file__.startswith(wheel)
    finally:
        sys.modules.pop("fedgraph_clipped", None)
    assert 0.001 < distance("still", "clipped") <= 2 * 0.01


@pytest.mark.slow
def test_the_banks_find_their_mules_with_the_recipe(release, command, monkeypatch):
    example = release / "examples/fraud"
    monkeypatch.setattr(sys, "argv", ["generate.py", "banks", "--accounts", "9000"])
    runpy.run_path(str(example / "generate.py"), run_name="__main__")
    banks = ("bank-a", "bank-b", "bank-c")
    tables = {
        bank: (f"data.nodes=banks/{bank}/accounts.csv", f"data.edges=banks/{bank}/transfers.csv") for bank in banks
    }
    for bank in banks:
        command("schema", *tables[bank], "data.edge_id=ref", f"out={bank}.yaml")
    command("schema", "merge=[bank-a.yaml,bank-b.yaml,bank-c.yaml]", "out=schema.yaml")
    for bank in banks:
        command("import", f"name={bank}", *tables[bank], "schema=schema.yaml", f"out=parts/{bank}")
    recipe = ("--config-dir", example / "conf", "experiment=fraud")
    command("simulate", *recipe, "data=partitions", "data.root=parts", "threads=1", "out=run")
    summary = summary_of("run")
    assert (summary["status"], summary["rounds"], summary["metric"]) == ("finished", 30, "ap")
    assert summary["val"]["auc"] > 0.9
