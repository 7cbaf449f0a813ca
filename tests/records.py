"""Record what many small runs compute, and check later that a refactoring changed none of it.

    python -m tests.records write FOLDER [-k SUBSTRING ...]    before the change
    python -m tests.records check FOLDER [-k SUBSTRING ...]    after it, on the same machine
    python -m tests.records list [-k SUBSTRING ...]

A record holds a case's weights, byte and call counts, flops, scores, ledgers and predictions, and never times or run
ids. `check` calls a case `same` if all are equal to the bit, `close` if floats differ by at most 1e-6, and otherwise
`DIFFERENT`. Integers and text must always be equal. Losses travel to the server as text, so a change in their last bits
can also move the bytes of a ledger's `round` entry by a few; `check` marks such a difference.

This file uses only the public API, the commands and the stored formats, so one copy runs on both sides of a change.
"""

import argparse
import contextlib
import hashlib
import io
import json
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
import yaml
from safetensors.numpy import load_file
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GIN
from torch_geometric.utils import to_undirected

import fedgraph
from fedgraph.cli import main as cli

TOLERANCE = 1e-6
VOLATILE = {"seconds", "client_seconds", "started", "out", "run"}  # keys of times, paths and run ids
SMALL = {"rounds": "2", "clients": "3", "partition": "random", "model.hidden": "8", "threads": "1"}
CASES = {}


# The data


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def plain():
    """An undirected graph with three classes of nodes."""
    random = seeded()
    x = torch.randn(60, 5, generator=random)
    edges = torch.randint(60, (2, 200), generator=random)
    return Data(x=x, edge_index=to_undirected(edges[:, edges[0] != edges[1]]), y=x[:, :3].argmax(1))


def changed(**makers):
    """`plain`, with each attribute set to what its maker returns for the graph and a generator."""

    def make():
        data = plain()
        for name, maker in makers.items():
            data[name] = maker(data, seeded(1)) if maker else None
        return data

    return make


def edge_features(data, random):
    return torch.randn(data.num_edges, 2, generator=random)


def edge_times(data, random):
    return torch.randperm(data.num_edges, generator=random)


def edge_classes(data, random):
    return data.edge_index.sum(0) % 2


directed = changed(edge_index=lambda data, random: torch.randint(60, (2, 250), generator=random))
sparse = changed(x=lambda data, random: (torch.rand(60, 30, generator=random) < 0.15).float())
numbers = changed(y=lambda data, random: data.x[:, 0] * 3 + 10)
several = changed(y=lambda data, random: (data.x[:, :3] > 0).float())
rare = changed(y=lambda data, random: (data.x[:, 0] > 1.0).long())
featured = changed(edge_attr=edge_features)
weighted = changed(edge_weight=lambda data, random: (data.edge_index.sum(0) % 5).float())
node_timed = changed(time=lambda data, random: torch.randperm(60, generator=random))
links = changed(y=None)
featureless = changed(y=None, x=None, num_nodes=lambda data, random: 60)
timed_links = changed(y=None, edge_time=edge_times)
rated_links = changed(y=None, edge_label=lambda data, random: data.edge_index.sum(0) / 7)
edges = changed(y=None, edge_label=edge_classes)
timed_edges = changed(y=None, edge_label=edge_classes, edge_attr=edge_features, edge_time=edge_times)


def typed(labels=True):
    """Users with features, and items without."""
    random = seeded()
    data = HeteroData()
    data["user"].x = torch.randn(45, 4, generator=random)
    if labels:
        data["user"].y = data["user"].x[:, :2].argmax(1)
    data["item"].num_nodes = 20
    ends = [torch.randint(count, (150,), generator=random) for count in (45, 20)]
    data["user", "buys", "item"].edge_index = torch.stack(ends).unique(dim=1)
    data["user", "knows", "user"].edge_index = to_undirected(torch.randint(45, (2, 60), generator=random))
    return data


def small_graphs(regression=False):
    random = seeded()
    graphs = []
    for number in range(48):
        count = 4 + number % 5
        ring = torch.stack([torch.arange(count), torch.arange(count).roll(1)])
        edge_index = to_undirected(ring)
        x = torch.randint(4, (count, 2), generator=random)
        graphs.append(
            Data(
                x=x,
                edge_index=edge_index,
                edge_attr=edge_index.sum(0)[:, None] % 3,
                pos=torch.randn(count, 3, generator=random),
                y=x.float().mean().reshape(1) if regression else x[:1, 0] % 2,
            )
        )
    return graphs


def write_tables():
    """Accounts and transfers of three banks: pooled, and as each bank holds them."""
    random = np.random.default_rng(0)
    bank = np.array(["a", "b", "c"])[np.arange(60) % 3]
    account = np.array([f"n{number:02}" for number in range(60)])
    nodes = pl.DataFrame(
        {
            "id": account,
            "owner": bank,
            "balance": [None if number % 11 == 0 else round(random.normal(900, 300), 2) for number in range(60)],
            "opened": np.datetime64("2024-01-01") + random.integers(300, size=60).astype("timedelta64[D]"),
            "region": random.choice(["north", "south", "west"], 60),
            "products": random.choice(["card|loan", "card", "loan|fund"], 60),
            "label": random.choice(["no", "yes"], 60),
        }
    )
    source = random.integers(60, size=200)
    target = (source + random.integers(1, 60, size=200)) % 60
    transfers = pl.DataFrame(
        {
            "source": account[source],
            "target": account[target],
            "source_owner": bank[source],
            "target_owner": bank[target],
            "tx": [f"t{number}" for number in range(200)],
            "ts": random.permutation(200),
            "amount": random.lognormal(3, 1, 200).round(2),
            "flagged": random.choice(["no", "yes"], 200),
        }
    )
    nodes.write_csv("nodes.csv")
    transfers.write_csv("transfers.csv")
    transfers[:, :4].write_csv("edges.csv")
    for name in "abc":
        nodes.filter(owner=name).drop("owner").write_csv(f"nodes-{name}.csv")
        listed = (pl.col("source_owner") == name) | (pl.col("target_owner") == name)
        transfers.filter(listed)[:, :4].write_csv(f"edges-{name}.csv")


def register_plugins():
    fedgraph.register_model("recorded_gin", GIN, dropout=0.3)
    fedgraph.register_model("recorded_normed", GIN, norm="batch_norm")

    @fedgraph.register_hook("recorded_decay")
    class Decay(fedgraph.Hook):
        def on_round_start(self, state):
            state.lr *= 0.5**state.round

        def on_gradients(self, state):
            torch.nn.utils.clip_grad_norm_(state.model.parameters(), 0.1)

    @fedgraph.register_method("recorded_method")
    class Mixing(fedgraph.Method):
        """Has a loss, state at both ends, payloads both ways and a model for each client."""

        pull: float = 0.5

        def train(self, client):
            def loss(task_loss, outputs, labels):
                mix = outputs.softmax(1).mean(0)
                client.state["mix"] = client.state.get("mix", mix).lerp(mix, 0.5).detach()
                return task_loss + self.pull * (mix - client.received.get("mix", mix)).square().sum()

            client.fit(loss=loss)
            client.reply["mix"] = client.state["mix"]

        def aggregate(self, server, updates):
            super().aggregate(server, updates)
            server.state["mix"] = torch.stack([update.payload["mix"] for update in updates.values()]).mean(0)
            for name, update in updates.items():
                server.state[name] = server.average([*updates.values(), update])

        def model_for(self, server, name):
            return server.state.get(name, server.weights)

        def payload_for(self, server, name):
            return {"mix": server.state["mix"]} if "mix" in server.state else {}


# What a case leaves behind. Each case runs in an empty folder.


def command(line):
    """Run a fedgraph command, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.run(line.split())
    if status:
        raise RuntimeError(f"`fedgraph {line}` exited with {status}")
    return printed.getvalue()


def overrides(line):
    """`SMALL`, and over it the settings of `line`. A key with no value is left out."""
    settings = SMALL | dict(word.split("=", 1) for word in line.split())
    return [f"{key}={value}" for key, value in settings.items() if value]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_table(path):
    table = pl.read_parquet(path)
    return {one.name: one.to_numpy() if one.dtype.is_numeric() else str(one.to_list()) for one in table}


def checksums(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}


def read_run(folder="run"):
    """The summary, the rounds, the ledgers and the tensors of every model, checkpoint and client's state."""
    folder = Path(folder)
    run_id = str(yaml.safe_load((folder / "config.yaml").read_text())["id"])
    files = {path.relative_to(folder).as_posix().replace(run_id, "ID"): path for path in folder.rglob("*.safetensors")}
    return {
        "summary": read_json(folder / "summary.json"),
        "rounds": [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()],
        "ledgers": json.loads(command(f"audit run={folder} json=true").replace(run_id, "ID")),
        "tensors": {name: load_file(path) for name, path in files.items()},
    }


def predictions(data, line=""):
    fedgraph.predict(data, "run=run", "out=scores.parquet", "threads=1", *line.split(), quiet=True)
    return read_table("scores.parquet")


def trained(make, line, predict=""):
    """Train on the graph that `make` returns, and predict."""
    data = make()
    fedgraph.simulate(data, *overrides(line), "out=run", quiet=True)
    return read_run() | {"predictions": predictions(data, predict)}


def resumed(make, line):
    data = make()
    fedgraph.simulate(data, *overrides(line), "out=run", quiet=True)
    fedgraph.simulate(data, "resume=true", "rounds=4", "out=run", quiet=True)
    return read_run()


def case(name, function, *arguments):
    assert name not in CASES, name
    CASES[name] = partial(function, *arguments)


def recorded(name):
    return partial(case, name)


# Every accepted task, trainer and exchange

TRIPLES = {
    ("node", "full_batch"): "none features activations aggregates",
    ("node", "neighbor"): "none features aggregates",
    ("node", "saint"): "none features",
    ("node", "layer"): "none features",
    ("edge", "full_batch"): "none features activations",
    ("edge", "neighbor"): "none features",
    ("link", "full_batch"): "none features",
    ("link", "neighbor"): "none features",
    ("graph", "packed"): "none",
}
DATA = {"node": plain, "edge": edges, "link": links, "graph": small_graphs}
BATCHES = {
    "full_batch": "",
    "neighbor": "trainer.batch_size=32 trainer.fanout=3",
    "saint": "trainer.batch_size=5 trainer.coverage=3",
    "layer": "trainer.batch_size=8 trainer.nodes=10",
    "packed": "trainer.batch_size=6 trainer.nodes=16",
}
SAMPLED = "trainer.batch_size=8 trainer.fanout=3"

for (task, trainer), exchanges in TRIPLES.items():
    for exchange in exchanges.split():
        batches = SAMPLED if (task, trainer) == ("node", "neighbor") else BATCHES[trainer]
        line = f"task={task} trainer={trainer} exchange={exchange} {batches}"
        case(f"triple-{task}-{trainer}-{exchange}", trained, DATA[task], line)

# Strategies and optimisers

for strategy, line in {
    "alone": "exchange=none",
    "ditto": "",
    "fedadam": "rounds=3",
    "fedavg": "strategy.fraction=0.6 rounds=3 optimizer=adamw",
    "fedavgm": "rounds=3 optimizer=sgd optimizer.momentum=0.5",
    "fedbn": "model=recorded_normed",
    "fedprox": "strategy.mu=1",
    "fedpub": "model=gcn_head strategy.l1=0.001",
    "fedsgd": "rounds=3",
    "fedyogi": "rounds=3",
    "finetune": "strategy.epochs=1",
    "krum": "clients=5 strategy.malicious=1",
    "local_head": "",
    "median": "",
    "recorded_method": "rounds=3",
    "scaffold": "rounds=3 optimizer=sgd",
    "trimmed_mean": "clients=5",
}.items():
    case(f"strategy-{strategy}", trained, plain, f"strategy={strategy} {SAMPLED} {line}")
GCFL = "strategy=gcfl strategy.warmup=1 strategy.length=2 strategy.eps1=100 strategy.eps2=0.0001 rounds=4 clients=4"
case("strategy-gcfl", trained, small_graphs, GCFL)
case("strategy-hook-patience", trained, plain, "hooks=[recorded_decay] patience=1 rounds=6 trainer.steps=2")

# Models. Dropout is on by default.

for model in ("sage", "gcn", "gat", "gcn_head", "mlp", "gin", "recorded_gin"):
    case(f"model-{model}-neighbor", trained, plain, f"model={model} {SAMPLED}")
for model in ("gcn", "gat", "gin"):
    case(f"model-{model}-full_batch", trained, plain, f"model={model} trainer=full_batch")
for model, encoder in {"gcn": "linear", "gat": "nonlinear", "sage": "none"}.items():
    line = f"model={model} exchange=activations exchange.encoder={encoder}"
    case(f"model-{model}-activations", trained, plain, line)
case("model-gcn-aggregates", trained, sparse, "model=gcn exchange=aggregates exchange.min_group=1 exchange.clip=2")
case("model-gcn-saint", trained, plain, f"model=gcn trainer=saint {BATCHES['saint']}")
case("model-gat-layer", trained, plain, f"model=gat trainer=layer {BATCHES['layer']}")
case("model-sage-chunks", trained, sparse, "model.layers=3 eval.chunk_mb=0.01", "embeddings=true eval.chunk_mb=0.01")
case("model-sage-bfloat16", trained, plain, "precision=bfloat16")
GINE = "model=gine model.inputs=[laplacian,random_walk,degree,differences,bond_lengths] model.eigenvectors=2"
GPS = "model=gps model.inputs=[shortest_paths,distances] model.mask_groups=[[],[distances]] model.norm=layer"
case("model-gine-graph", trained, small_graphs, f"{GINE} model.noisy_nodes=0.1 model.noisy_edges=0.1 model.dropout=0.2")
case("model-gps-graph", trained, partial(small_graphs, True), f"{GPS} trainer.strategy=streaming", "embeddings=true")
case("model-gat-graph", trained, small_graphs, "model=gat trainer.batch_size=4 trainer.accumulate=2")

# Kinds of graph, label and sample

TIMED = "model.layers=1 trainer.fanout=3 trainer.steps=2 trainer.batch_size=16"
case("typed-node-neighbor", trained, typed, "trainer.fanout={buys:2,default:3} trainer.batch_size=8", "embeddings=true")
case("typed-node-gat-full_batch", trained, typed, "model=gat trainer=full_batch")
case("typed-node-activations", trained, typed, "exchange=activations")
case("typed-node-saint", trained, typed, f"trainer=saint {BATCHES['saint']}")
case("typed-node-layer", trained, typed, f"trainer=layer {BATCHES['layer']}")
case("typed-node-embeddings", trained, typed, "task.embedding.width=4 rounds=3")
case("typed-link-embeddings", trained, partial(typed, False), "task=link task.edge_type=buys task.embedding.width=4")
case("typed-edge_features-neighbor", trained, featured, SAMPLED)
case("typed-edge_features-gat-activations", trained, featured, "model=gat exchange=activations")
case("timed-link-last", trained, timed_links, f"task=link {TIMED} trainer.temporal=last", "top=2")
case("timed-link-window", trained, timed_links, "task=link trainer=full_batch task.window=[20,350]", "top=2")
case("timed-edge-uniform", trained, timed_edges, f"task=edge {TIMED} model.layers=2", "embeddings=true")
case("timed-edge-activations", trained, timed_edges, "task=edge exchange=activations")
case("timed-node", trained, node_timed, f"{SAMPLED} trainer.temporal=uniform")
case("labels-regression", trained, numbers, "partition=metis")
case("labels-multilabel", trained, several, "partition=louvain")
case("labels-rare-weighted", trained, rare, "task.class_weight=balanced task.alert_budget=3")
case("labels-rare-balanced", trained, rare, f"trainer.balance=true {SAMPLED}")
case("link-triplet", trained, links, "task=link task.negatives=triplet task.amount=2 model=sage trainer.fanout=3")
case("link-labels", trained, rated_links, "task=link task.negatives=none")
case("link-embeddings", trained, featureless, "task=link task.embedding.width=4 task.amount=2 rounds=3", "top=3")
case("sampling-induced", trained, plain, f"{SAMPLED} trainer.subgraph=induced partition.halo_hops=2 cache_mb=0")
case("sampling-bidirectional", trained, directed, f"{SAMPLED} trainer.subgraph=bidirectional trainer.replace=true")
case("sampling-weighted", trained, weighted, f"{SAMPLED} trainer.weight=weight trainer.disjoint=true eval.fanout=2")

# How updates travel

case("updates-half", trained, plain, "compression.model=half compression.features=half rounds=3")
case("updates-int8", trained, plain, "compression.model=int8 strategy=fedadam strategy.fraction=0.6 rounds=3")
case("updates-secure", trained, plain, "privacy.secure_aggregation=true")
case("updates-dp-clip", trained, plain, "privacy.dp.noise=1e-30 privacy.dp.clip=0.05")
case("policy-columns", trained, plain, "policy.columns=[0-2] policy.show_labels=false policy_of=client-0")
case("policy-skip", trained, plain, "policy.peers=[client-1] policy_of=client-0 exchange.on_failure=skip")


def noisy(line):
    """Noise comes from the system's entropy, so only what the run says of its privacy repeats."""
    summary = fedgraph.simulate(plain(), *overrides(line), "out=run", quiet=True)
    return {key: summary.get(key) for key in ("privacy", "calls", "flops", "aggregates")}


case("updates-dp-epsilon", noisy, "privacy.dp.noise=2 strategy.fraction=0.7 rounds=3")
case("updates-dp-secure-epsilon", noisy, "privacy.dp.noise=2 privacy.secure_aggregation=true")
case("updates-aggregates-epsilon", noisy, "exchange=aggregates exchange.clip=2 exchange.noise=1")

# Resuming, and starting from a model

case("resume-fedadam-int8", resumed, plain, f"strategy=fedadam compression.model=int8 {SAMPLED}")
case("resume-scaffold", resumed, plain, "strategy=scaffold")
case("resume-ditto", resumed, plain, "strategy=ditto")
case("resume-activations", resumed, plain, "exchange=activations")
case("resume-link-embeddings", resumed, featureless, "task=link task.embedding.width=4")


@recorded("resume-init-load_model")
def started_from_a_model():
    data = plain()
    fedgraph.simulate(data, *overrides("model=gat"), "out=first", quiet=True)
    fedgraph.simulate(data, *overrides("model=gat strategy=local_head init=first"), "out=run", quiet=True)
    models = {"shared": fedgraph.load_model("first"), "personal": fedgraph.load_model("run", client="client-1")}
    with torch.no_grad():
        return read_run() | {name: model(data.x, data.edge_index) for name, model in models.items()}


# Tables, and the other commands

TABLES = "data=tables data.nodes=nodes.csv partition=column partition.column=owner"


def from_tables(line):
    write_tables()
    command(f"simulate {' '.join(overrides(f'{TABLES} clients= {line}'))} out=run")
    command("schema run=run out=frozen.yaml")
    return read_run() | {"predictions": predictions(None), "schema": yaml.safe_load(Path("frozen.yaml").read_text())}


case("tables-node", from_tables, "data.edges=edges.csv")
TRANSFERS = "data.edges=transfers.csv data.label=flagged data.time=ts data.edge_id=tx"
case("tables-edge", from_tables, f"task=edge {TRANSFERS} trainer.fanout=3")


@recorded("tables-schema-import-join")
def imported():
    write_tables()
    for name in "abc":
        command(f"schema data.nodes=nodes-{name}.csv data.edges=edges-{name}.csv out=draft-{name}.yaml")
    command("schema merge=[draft-a.yaml,draft-b.yaml,draft-c.yaml] out=schema.yaml")
    for name in "abc":
        command(f"import name={name} data.nodes=nodes-{name}.csv data.edges=edges-{name}.csv schema=schema.yaml")
    command(f"simulate {' '.join(overrides('data=partitions data.root=parts clients= partition='))} out=run")
    files = {"schema": Path("schema.yaml").read_text(), "parts": checksums("parts")}
    return read_run() | files | {"predictions": predictions(None)}


@recorded("tables-partition")
def partitioned():
    write_tables()
    command(f"partition {TABLES} data.edges=edges.csv out=parts/column")
    for name in ("metis", "random", "louvain", "dirichlet"):
        command(f"partition data.nodes=120 partition={name} partition.halo_hops=2 out=parts/{name}")
    return checksums("parts")


@recorded("audit-preview")
def previewed():
    command("partition data.nodes=120 partition=random out=parts")
    lines = [
        "exchange=none",
        "allow=features policy.max_rows=5 policy.columns=[0-3]",
        "allow=features task=link privacy.secure_aggregation=true",
        "allow=features trainer=saint policy.require=[dp]",
        "allow=features exchange=activations",
        "allow=activations exchange=activations exchange.encoder=linear policy.require=[encoder]",
        "allow=aggregates exchange=aggregates policy.min_group=3 policy.min_noise=1",
    ]
    return {line: json.loads(command(f"audit folder=parts/client-0 json=true {line}")) for line in lines}


@recorded("compare-arms")
def compared():
    return fedgraph.compare(plain(), *overrides("seeds=2 clients=2"), "out=compared", quiet=True)


@recorded("compare-table-tuned")
def tuned():
    settings = " ".join(overrides("data.nodes=90 clients=2 rounds=1"))
    command(f"table methods=[fedprox] datasets=[demo] seeds=1 trials=4 {settings} out=table")
    return {"table": read_json("table/table.json"), "csv": Path("table/table.csv").read_text()}


# The samplers of a loop of one's own


def sampled(make, draw):
    """The batches of the loaders that `draw` makes of one client's sampler."""
    sampler = fedgraph.samplers(make(), clients=3, partition="random")[1]
    return {name: [batch.to_dict() for batch in loader] for name, loader in draw(sampler).items()}


def node_loaders(sampler):
    options = {
        "plain": {},
        "replace": {"replace": True},
        "weight": {"weight": "weight"},
        "disjoint": {"disjoint": True},
        "induced": {"subgraph": "induced"},
        "bidirectional": {"subgraph": "bidirectional"},
    }
    return {name: sampler.nodes([3, 2], "train", batch_size=8, shuffle=True, **one) for name, one in options.items()}


def link_loaders(sampler):
    hiding = sampler.holding_out()
    kinds = ("binary", "triplet")
    return {kind: hiding.links([2, 2], "train", negatives=kind, amount=2, batch_size=64) for kind in kinds}


def timed_loaders(sampler):
    return {
        "last": sampler.nodes([2, 2], [0, 1, 2], times=[100, 200, 300], strategy="last"),
        "links": sampler.links([2], times=True, negatives="binary", batch_size=64),
    }


def typed_loaders(sampler):
    return {
        "nodes": sampler.nodes({"buys": [2, 1], "default": [3, 2]}, node_type="user", batch_size=8),
        "links": sampler.links([2, 2], edge_type=("user", "buys", "item"), negatives="triplet"),
    }


case("samplers-nodes", sampled, weighted, node_loaders)
case("samplers-links", sampled, links, link_loaders)
case("samplers-timed", sampled, timed_links, timed_loaders)
case("samplers-typed", sampled, typed, typed_loaders)


@recorded("samplers-walks")
def walked():
    sampler = fedgraph.samplers(weighted(), clients=3, partition="random")[1]
    walks = [sampler.walks(4, [0, 1, 2], traces=3, restart=0.2), sampler.walks(3, weight="weight", step=1)]
    fields = ("n_id", "node_type", "e_id", "edge_type", "lengths")
    return [{field: getattr(walk, field) for field in fields} for walk in walks]


@recorded("samplers-store")
def stored():
    stores = [sampler.store for sampler in fedgraph.samplers(plain(), clients=3, partition="random")]
    for store in stores:
        store.create("rows", shape=2, init="normal")
        store.open("rows", "add")
    stores[0].push("rows", [7, 7, 41], np.ones((3, 2)), "add")
    found = {name: stores[1].pull(name, np.arange(60)) for name in ("rows", "x", "degree")}
    for store in stores:
        store.close()
    return found


# Writing and checking


def flatten(value, path=""):
    """Nested results as arrays by path, without the keys in `VOLATILE`."""
    if isinstance(value, list | tuple) and value:
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        parts = [flatten(one, f"{path}/{key}") for key, one in value.items() if key not in VOLATILE]
        return {name: array for part in parts for name, array in part.items()}
    if isinstance(value, np.ndarray | torch.Tensor | int | float):
        return {path: np.asarray(value)}
    return {path: np.asarray(str(value))}


def run_case(name):
    """Run a case in an empty folder. What it prints is shown only if it fails."""
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                return flatten(CASES[name]())
        except Exception:
            print(printed.getvalue(), end="")
            raise


def save(record, path):
    """As JSON, which keeps every bit of a float and can be read by eye."""
    entries = {name: [array.dtype.str, array.shape, array.ravel().tolist()] for name, array in record.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(path):
    return {name: np.array(values, dtype).reshape(shape) for name, (dtype, shape, values) in read_json(path).items()}


def gap_between(old, new):
    """The largest difference of two float arrays, relative where a value is above 1."""
    old = old.astype(float)
    new = new.astype(float)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(old - new) / np.maximum(1, np.abs(old))
    equal = (old == new) | (np.isnan(old) & np.isnan(new))
    return float(np.where(equal, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)).max(initial=0))


def verdict(old, new):
    """`same`, `close` or `DIFFERENT`, with the details."""
    problems = [f"{name}: is gone" for name in old if name not in new]
    problems += [f"{name}: is new" for name in new if name not in old]
    gaps = {}
    for name in sorted(old.keys() & new.keys()):
        before = old[name]
        after = new[name]
        values = f"{before} -> {after}"[:200] if before.ndim == after.ndim == 0 else "the values differ"
        if before.shape != after.shape or (before.dtype != after.dtype and before.dtype.kind != "U"):
            problems.append(f"{name}: {before.dtype}{list(before.shape)} -> {after.dtype}{list(after.shape)}")
        elif before.dtype.kind == "f":
            gaps[name] = gap_between(before, after)
            if gaps[name] > TOLERANCE:
                problems.append(f"{name}: {values}, by {gaps[name]:.1e}")
        elif not np.array_equal(before, after):
            to_server = name.endswith("/bytes") and old.get(name.removesuffix("bytes") + "kind") == "round"
            problems.append(f"{name}: {values}" + " (to the server; includes losses as text)" * bool(to_server))
    if problems:
        more = [f"and {len(problems) - 8} more"] if len(problems) > 8 else []
        return "DIFFERENT", "".join(f"\n    {line}" for line in problems[:8] + more)
    if any(gaps.values()):
        worst = max(gaps, key=gaps.get)
        return "close", f"  {gaps[worst]:.1e} at {worst}"
    return "same", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check", "list"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("-k", nargs="+", action="extend", metavar="SUBSTRING", help="only cases with any of these")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in arguments.k or [""])]
    if not names:
        parser.error("no case has such a name")
    if arguments.action == "list":
        print(*names, sep="\n")
        return 0
    if arguments.folder is None:
        parser.error("give the folder of the records")

    print(f"fedgraph is {Path(fedgraph.__file__).parent}")
    torch.set_num_threads(1)
    register_plugins()
    outcomes = []
    for name in names:
        path = arguments.folder / f"{name}.json"
        started = time.process_time()
        try:
            if arguments.action == "write":
                arguments.folder.mkdir(parents=True, exist_ok=True)
                save(run_case(name), path)
                outcome, details = "written", f"  {time.process_time() - started:.1f} s"
            else:
                outcome, details = verdict(load(path), run_case(name))
        except Exception:
            outcome, details = "ERROR", "\n" + traceback.format_exc(limit=-6)
        print(f"{outcome:<10}{name}{details}", flush=True)
        outcomes.append(outcome)
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
    print(f"{counts}, in {time.process_time():.0f} s of CPU")
    return int("ERROR" in outcomes or "DIFFERENT" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
