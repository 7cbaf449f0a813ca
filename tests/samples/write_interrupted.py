"""Write a sample of interrupted runs into a new folder, with the fedgraph that is installed.

    python tests/samples/write_interrupted.py FOLDER

Each run is stopped by SIGINT in the third of its four rounds. `expected/` holds what that release then loaded and
predicted, and the weights and predictions that it reached when it resumed a copy of the run.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.torch import load_file, save_file

import fedgraph
from fedgraph.cli import main

# A resumed run keeps its hooks, so this file is part of the sample.
PLUGIN = '''"""The hook that interrupted these runs. It does nothing unless the file `interrupt` exists."""

import os
import signal
import time
from pathlib import Path

import fedgraph


@fedgraph.register_hook("sample_interrupt")
class Interrupt(fedgraph.Hook):
    def on_round_end(self, state):
        if (state.client, state.round) == ("b", 3) and Path("interrupt").exists():
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)
'''
SHARED = "rounds=4 threads=1 model.hidden=3 model.layers=1 partition=column partition.column=owner"
NODES = "data=tables data.nodes=tables/nodes.csv data.edges=tables/edges.csv optimizer.lr=0.1"
RUNS = {
    "fedadam-int8": f"{NODES} strategy=fedadam strategy.lr=0.2 compression.model=int8 compression.features=half",
    "fedavgm-aggregates": f"{NODES} strategy=fedavgm exchange=aggregates exchange.min_group=1 model=gcn",
    "scaffold": f"{NODES} strategy=scaffold optimizer=sgd trainer.batch_size=3 trainer.fanout=2",
    "ditto": f"{NODES} strategy=ditto",
    "fedsgd-activations": f"{NODES} exchange=activations",
    "link-embeddings": f"{NODES} task=link data.features=[] task.embedding.width=2 task.split=[0.6,0.2,0.2]",
    "graph-fedbn": "data=smiles data.file=tables/molecules.csv strategy=fedbn optimizer=sgd model.hidden=2",
}


def write_tables():
    random = np.random.default_rng(0)
    owner = np.array(["a", "b"])[np.arange(24) % 2]
    split = np.array(["train", "train", "val", "test"])[np.arange(24) // 2 % 4]
    height, width = random.normal(size=(2, 24)).round(2)
    label = np.where(height + width > 0, "yes", "no")
    shared = {"id": np.arange(24), "owner": owner, "split": split, "label": label}
    source = random.integers(24, size=48)
    target = (source + random.integers(1, 24, size=48)) % 24
    smiles = ["C" * (1 + number // 4) + ("O" if one == "yes" else "N") for number, one in enumerate(label)]
    Path("tables").mkdir()
    pl.DataFrame(shared | {"height": height, "width": width}).write_csv("tables/nodes.csv")
    pl.DataFrame({"source": source, "target": target}).write_csv("tables/edges.csv")
    pl.DataFrame(shared | {"smiles": smiles}).write_csv("tables/molecules.csv")


def command(line, status=0):
    assert main.run(line.split()) == status, line


def write_run(name, line):
    run = Path("runs", name)
    expected = Path("expected", name)
    expected.mkdir(parents=True)
    settings = dict(word.split("=") for word in f"{SHARED} {line}".split())
    overrides = " ".join(f"{key}={value}" for key, value in settings.items())
    Path("interrupt").touch()
    command(f"simulate {overrides} plugins=[interrupt.py] hooks=[sample_interrupt] out={run}", status=130)
    Path("interrupt").unlink()
    (run / "report.html").unlink(missing_ok=True)
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))

    shutil.copytree(run, "copy")
    top = "top=1" if "task=link" in line else ""
    personal = "strategy=ditto" in line or "strategy=fedbn" in line
    loaded = fedgraph.load_model("copy", client="a" if personal else None).state_dict()
    save_file({key: tensor.contiguous() for key, tensor in loaded.items()}, expected / "loaded.safetensors")
    command(f"predict run=copy {top} out={expected}/before.csv")
    command("simulate resume=true plugins=[interrupt.py] out=copy")
    command(f"predict run=copy {top} out={expected}/after.csv")
    save_file(load_file("copy/last.safetensors"), expected / "last.safetensors")
    shutil.copy("copy/metrics.jsonl", expected)
    shutil.rmtree("copy")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    Path("interrupt.py").write_text(PLUGIN)
    write_tables()
    for name, line in RUNS.items():
        write_run(name, line)
    shutil.rmtree("__pycache__", ignore_errors=True)
