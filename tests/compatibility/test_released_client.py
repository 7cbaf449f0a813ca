"""The client of an earlier release joins today's server beside today's clients, as real processes under mutual TLS.

That release also made the partitions and the certificates. Today's simulation of those folders is the oracle.
"""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from tests.processes import lines_of, summary_of

pytestmark = pytest.mark.slow

OWNERS = ("a", "b", "c")
OLD = "b"  # has a peer on either side, wherever the order of names matters
COMMANDS = """
import sys
import fedgraph
from fedgraph.cli.main import run
print("Running", fedgraph.__file__)
sys.exit(any(run(line.split()) for line in sys.argv[1:]))
"""
CLIENT = """
import fedgraph
from fedgraph.cli.main import main
print("Running", fedgraph.__file__, flush=True)
main("client")
"""
SAMPLED = "trainer.batch_size=8 trainer.fanout=[3,2]"
# Each run's folder of partitions, its exchange and its further settings.
RUNS = {
    "imported-sampled-compressed": (
        "imported",
        "features",
        f"{SAMPLED} strategy=fedadam compression.model=int8 compression.features=half",
    ),
    "activations-secure": ("split", "activations", "privacy.secure_aggregation=true"),
    "aggregates-method": ("split", "aggregates", "model=gcn strategy=kindred strategy.group=2"),
    "links-embeddings": (
        "timed",
        "features",
        "task=link task.embedding.width=4 model.layers=1 trainer.fanout=3 trainer.batch_size=32",
    ),
}


def environment_of(release):
    """One in which Python finds the release's package before today's."""
    return os.environ | {"PYTHONPATH": str(release / "site")}


def assert_ran(release, printed):
    assert f"Running {release / 'site/fedgraph/__init__.py'}" in printed


def write_tables(folder):
    random = np.random.default_rng(0)
    owner = np.array(OWNERS)[np.arange(90) % 3]
    height, width = random.normal(size=(2, 90)).round(2)
    label = np.where(height > 0, "yes", "no")
    nodes = pl.DataFrame({"id": np.arange(90), "owner": owner, "height": height, "width": width, "label": label})
    source = random.integers(90, size=400)
    target = (source + random.integers(1, 90, size=400)) % 90
    ends = {"source": source, "target": target, "source_owner": owner[source], "target_owner": owner[target]}
    edges = pl.DataFrame(ends)
    nodes.write_csv(folder / "nodes.csv")
    edges.write_csv(folder / "edges.csv")
    edges.with_columns(ts=random.permutation(400)).write_csv(folder / "events.csv")
    for name in OWNERS:
        nodes.filter(owner=name).write_csv(folder / f"nodes-{name}.csv")
        listed = (pl.col("source_owner") == name) | (pl.col("target_owner") == name)
        # Each owner leaves some edges for the other end to list.
        edges.filter(listed).head(180).write_csv(folder / f"edges-{name}.csv")


@pytest.fixture(scope="session")
def federation(release, tmp_path_factory):
    """Partitions and certificates, as the release wrote them. Do not change them."""
    folder = tmp_path_factory.mktemp("federation")
    write_tables(folder)
    split = "partition data=tables partition=column partition.column=owner data.nodes=nodes.csv"
    lines = [
        "certs names=[a,b,c] hosts=[127.0.0.1] out=certs",
        f"{split} data.edges=edges.csv out=split",
        f"{split} data.edges=events.csv task=link data.time=ts data.features=[] out=timed",
        "schema data.nodes=nodes.csv data.edges=edges.csv out=schema.yaml",
    ]
    for name in OWNERS:
        tables = f"data.nodes=nodes-{name}.csv data.edges=edges-{name}.csv"
        lines.append(f"import name={name} {tables} schema=schema.yaml out=imported/{name}")
    command = [sys.executable, "-c", COMMANDS, *lines]
    done = subprocess.run(command, cwd=folder, env=environment_of(release), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_ran(release, done.stdout)
    return folder


def recipients_of(command, name):
    """The peers to which a client's ledger says that it sent something."""
    (ledger,) = json.loads(command("audit", f"run=runs/{name}", "json=true"))["ledgers"]
    return {entry["recipient"] for entry in ledger["entries"]} - {None}


@pytest.mark.parametrize("run", RUNS)
def test_a_mixed_federation_gives_the_simulations_result(run, release, federation, processes, command):
    parts, exchange, further = RUNS[run]
    plugin = f"plugins=[{release}/examples/method/kindred.py]"
    settings = (f"exchange={exchange}", "rounds=3", "model.hidden=8", plugin, *further.split())

    def options_of(name):
        return f"certs={federation / 'certs' / name}", f"allow=[features,{exchange}]", plugin, "threads=1"

    joining = (f"folder={federation / parts / OLD}", f"address={processes.address}", *options_of(OLD))
    old = processes.start(sys.executable, "-c", CLIENT, *joining, "listen=127.0.0.1:0", env=environment_of(release))
    # Calls to a and b go directly, and those to c through the relay.
    listening = processes.client(federation / parts / "a", *options_of("a"), "listen=127.0.0.1:0")
    relayed = processes.client(federation / parts / "c", *options_of("c"))
    server = processes.server(f"certs={federation / 'certs/server'}", "clients=3", *settings, "out=deployed")
    command("simulate", "data=partitions", f"data.root={federation / parts}", *settings, "threads=1", "out=simulated")
    for process in (server, listening, relayed, old):
        process.exits(0)
    assert_ran(release, old.output)

    deployed = summary_of("deployed")
    assert not deployed["faults"]
    assert deployed["calls"]["direct"] > 0
    for name in OWNERS:
        assert recipients_of(command, name) == set(OWNERS) - {name}

    # Not to the bit: a later release may order its sums differently from the old client.
    for file in ("model.safetensors", "last.safetensors"):
        found = load_file(f"deployed/{file}")
        simulated = load_file(f"simulated/{file}")
        assert found.keys() == simulated.keys()
        for name in simulated:
            np.testing.assert_allclose(found[name], simulated[name], rtol=0, atol=1e-6, err_msg=name)
    losses = ([line["val"]["loss"] for line in lines_of(folder)] for folder in ("deployed", "simulated"))
    np.testing.assert_allclose(*losses, atol=1e-5)
    assert len(pl.read_csv(f"runs/{OLD}/predictions.csv")) >= 30
