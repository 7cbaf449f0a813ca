"""Test accuracy on public graphs with 10 clients, beside the same model in plain PyG on the pooled graph.

    FEDGRAPH_DATA=DIR python benchmarks/accuracy.py [WORD ...]

Prints the table in docs/results.md, or its rows that hold every WORD. Exits with 1 if a row misses its target.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from torch_geometric import datasets, nn

import fedgraph
from fedgraph.cli import jobs
from fedgraph.data import sources
from fedgraph.graph.schema import NODE, SPLIT, SPLITS

SEEDS = (0, 1, 2)
ROOTS = {"cora": "planetoid", "citeseer": "planetoid", "photo": "amazon"}
RANDOM = "clients=10 partition=random"
ROWS = [
    ("cora", "experiment=fedgcn", 0.80),
    ("cora", "experiment=fedgcn exchange=none", None),
    ("citeseer", "experiment=fedgcn", 0.68),
    ("citeseer", "experiment=fedgcn exchange=none", None),
    ("cora", f"{RANDOM} trainer=full_batch", 0.79),
    ("cora", f"{RANDOM} trainer=neighbor", 0.79),
    ("photo", f"{RANDOM} trainer=full_batch", 0.91),
    ("photo", f"{RANDOM} trainer=neighbor", 0.91),
]


def pooled(config: dict[str, Any], scratch: Path) -> float:
    """As many full-batch steps as a client takes, on the same split, scored at the best validation round."""
    data, model, settings = config["data"], config["model"], config["optimizer"]
    shutil.copytree(
        Path(data["root"], data["name"]), scratch / data["name"], dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    graph = getattr(datasets, data["kind"])(str(scratch), data["name"])[0]
    flags = torch.from_numpy(sources.parse(data).load(config["seed"]).nodes[NODE].columns[SPLIT])
    train, val, test = (flags & flag > 0 for flag in SPLITS.values())
    torch.manual_seed(config["seed"])
    kind = {"gcn": nn.GCN, "sage": nn.GraphSAGE}[model["name"]]
    module = kind(graph.num_features, model["hidden"], model["layers"], int(graph.y.max()) + 1, model["dropout"])
    edges = graph.edge_index
    if model["name"] == "sage":  # with a sparse matrix, PyG holds no feature row per edge
        edges = torch.sparse_coo_tensor(edges.flip(0), torch.ones(edges.shape[1])).to_sparse_csr()
    method = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[settings["name"]]
    optimizer, best = method(module.parameters(), settings["lr"], weight_decay=settings["weight_decay"]), (-1.0, 0.0)
    for _ in range(config["rounds"]):
        for _ in range(config["trainer"]["epochs"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module.train()(graph.x, edges)[train], graph.y[train]).backward()
            optimizer.step()
        with torch.no_grad():
            right = (module.eval()(graph.x, edges).argmax(1) == graph.y).float()
        if right[val].mean() > best[0]:
            best = (right[val].mean().item(), right[test].mean().item())
    return best[1]


def spread(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"


def main() -> int:
    root, missed, references = Path(os.environ["FEDGRAPH_DATA"]).resolve(), 0, {}
    print("| data | settings | federated | pooled PyG | exchanged MB |\n| --- | --- | --- | --- | --- |")
    for name, settings, target in ROWS:
        if not all(word in f"{name} {settings}" for word in sys.argv[1:]):
            continue
        overrides = [f"data.root={jobs.quoted(str(root / ROOTS[name]))}", *settings.split()]
        summaries, plain = [], references.setdefault((name, settings.split()[0]), [])
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as scratch:
                summaries.append(fedgraph.simulate(name, *overrides, seed=seed, out=Path(scratch, "run"), quiet=True))
                if len(plain) < len(SEEDS):
                    plain.append(pooled(yaml.safe_load(Path(scratch, "run/config.yaml").read_text()), Path(scratch)))
        scores = [summary["test"]["accuracy"] for summary in summaries]
        megabytes = max(summary["bytes"]["exchange"] for summary in summaries) / 1e6
        print(f"| {name} | `{settings}` | {spread(scores)} | {spread(plain)} | {megabytes:.1f} |", flush=True)
        missed += target is not None and statistics.mean(scores) < target
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
