"""Sizes that cannot fit get one line and status 2, in a process that may use 4 GB (docs/limits.md)."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Data

import fedgraph
from fedgraph.config.help import CONF
from fedgraph.settings import LARGEST_SIZE

BILLION = 10**9
SMALL = "simulate data.nodes=2000 rounds=1 clients=2 partition=random"
EMBEDDED = f"{SMALL} task.embedding.types=[node]"
REFUSED = {
    "simulate model.hidden=100000000": "model.hidden=100000000 is above the limit of 10,000,000",
    f"simulate task=link task.amount={BILLION}": f"task.amount={BILLION} is above the limit",
    f"simulate task=link task.ranked={BILLION}": f"task.ranked={BILLION} is above the limit",
    "simulate data.nodes=100000000000": "data.nodes=100000000000 is above the limit",
    "simulate data=generated data.nodes=100000000000": "data.nodes=100000000000 is above the limit",
    f"simulate trainer.fanout={BILLION}": f"trainer.fanout={BILLION} is above the limit of 10,000.",
    f"simulate trainer.fanout=[5,{BILLION}]": f"trainer.fanout={BILLION} is above the limit of 10,000.",
    f"simulate eval.fanout={BILLION}": f"eval.fanout={BILLION} is above the limit of 10,000.",
    f"simulate model.layers={BILLION}": "limit of 64",
    f"simulate model=gat model.heads={BILLION}": "model.heads",
    f"simulate trainer=saint trainer.walk_length={BILLION}": "trainer.walk_length",
    f"simulate trainer.epochs={BILLION}": "trainer.epochs",
    f"simulate threads={BILLION}": "threads",
    f"simulate clients={BILLION}": "clients",
    f"compose clients={BILLION}": "limit of 1,024",
    f"compare seeds={BILLION}": "seeds",
    # Within the limits, but not within 4 GB.
    "simulate data.nodes=100000000": "Lower data.nodes",
    "simulate data=generated data.edges=10000000000": "Lower data.nodes, data.edges or data.features",
    f"{SMALL} model.hidden=50000 model.layers=3": "weights of model.hidden=50000 would need at least",
    f"{SMALL} model=gat model.hidden=50000 model.heads=50000": "weights of model.hidden=50000 model.heads=50000",
    f"{SMALL} model=gin model.hidden=50000": "weights of model.hidden=50000",
    f"{SMALL} model.hidden=1000000": "nodes with model.hidden=1000000 would need at least",
    f"{SMALL} task=link task.amount=1000000": "Lower task.amount",
    f"{SMALL} task=link task.ranked=1000000": "Lower task.ranked",
    f"{EMBEDDED} task.embedding.width=1000000 model.hidden=2": "Lower task.embedding.width",
    f"{SMALL} trainer=saint trainer.traces=1000000": "Lower trainer.walk_length or trainer.traces",
    f"{SMALL} trainer=saint trainer.coverage=10000000": "Lower trainer.coverage",
    f"{SMALL} trainer.epochs=10000000": "Lower trainer.epochs or trainer.steps",
}

# One process serves all, since loading torch takes longer than any refusal.
_CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
from fedgraph.cli.main import run
results = {}
for number, command in enumerate(sys.argv[1:]):
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
        began = time.process_time()
        status = run([*command.split(), f"out={number}"])
    results[command] = status, errors.getvalue(), time.process_time() - began
print(json.dumps(results))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce a cap on memory")
def test_sizes_that_cannot_fit_are_refused_in_one_line(tmp_path):
    environment = os.environ | {"MALLOC_ARENA_MAX": "2", "OMP_NUM_THREADS": "1"}  # each reserves addresses
    command = [sys.executable, "-c", _CAPPED, *REFUSED]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    wrong = {}
    for command, (status, printed, _) in json.loads(done.stdout).items():
        _, _, message = printed.partition("Error: ")
        if status != 2 or "Traceback" in printed or REFUSED[command] not in message or message.count("\n") != 1:
            wrong[command] = status, printed
    assert wrong == {}


@pytest.mark.parametrize(
    "overrides",
    [
        f"trainer.batch_size={BILLION} trainer.fanout=10000 patience={BILLION}",
        f"trainer=layer trainer.nodes={BILLION}",
        "model.hidden=2048",
    ],
)
def test_large_values_that_fit_still_train(command, overrides):
    command("simulate", "data.nodes=60", "rounds=1", "clients=2", *overrides.split())


@pytest.mark.parametrize("setting", ["nodes", "edges", "graphs", "packs"])
def test_packs_that_cannot_fit_are_refused(tmp_path, setting):
    edge = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(torch.ones(2, 1), edge, y=torch.tensor([number % 2])) for number in range(30)]
    with pytest.raises(fedgraph.InputError, match=f"padded packs would need .*trainer.{setting}"):
        fedgraph.simulate(graphs, f"trainer.{setting}={10**13}", rounds=1, out=tmp_path)


def test_the_manual_states_the_limit():
    assert f"{LARGEST_SIZE:,}" in (CONF.parent / "docs/limits.md").read_text()


@pytest.mark.parametrize("file", ["table.safetensors", "rows-1.safetensors"])
def test_a_truncated_file_of_embeddings_is_named_in_one_line(command, tmp_path, file):
    embedded = ("task.embedding.types=[node]", "task.embedding.width=4")
    command("simulate", "data.nodes=60", "rounds=1", *embedded, "out=run")
    (path,) = tmp_path.glob(f"run/clients/client-1/*/embeddings/node/{file}")
    os.truncate(path, path.stat().st_size // 2)
    for arguments in (("predict", "run=run", "out=scores.csv"), ("simulate", "out=run", "resume=true", "rounds=2")):
        printed = command(*arguments, status=2)
        assert "Traceback" not in printed
        assert f"{file} is truncated" in printed.splitlines()[-1]
