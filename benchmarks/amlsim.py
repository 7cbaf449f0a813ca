"""Test average precision on AMLSim's transfers, dealt at random to three banks, at the default settings.

    python -m benchmarks.amlsim OUT [--seeds 3]

It reads tables/amlsim under FEDGRAPH_DATA, and drops the column fraudStep, which gives the label away. The only
settings are the files, the label and the owner. It fails if the mean is under 0.76.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import polars as pl

from fedgraph.cli import main
from fedgraph.config.compose import quoted

TARGET = 0.76


def average_precision(accounts: Path, transfers: Path, seed: int, out: Path) -> float:
    """Train with one seed, which also draws the split, and return the test score."""
    paths = {"data.nodes": accounts, "data.edges": transfers, "out": out}
    files = [f"{key}={quoted(str(path))}" for key, path in paths.items()]
    settings = f"data.label=isFraud partition=column partition.column=bank seed={seed} resume=true"
    if status := main.run(["simulate", "data=tables", *files, *settings.split()]):
        sys.exit(status)
    return json.loads((out / "summary.json").read_text())["test"]["ap"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    folder = Path(os.environ["FEDGRAPH_DATA"], "tables/amlsim")
    table = pl.read_csv(folder / "nodes.csv").drop("fraudStep")
    banks = np.array(list("abc"))[np.random.default_rng(0).integers(3, size=len(table))]
    options.out.mkdir(parents=True, exist_ok=True)
    table.with_columns(bank=banks).write_csv(options.out / "accounts.csv")
    scores = [
        average_precision(options.out / "accounts.csv", folder / "transactions.csv", seed, options.out / f"seed-{seed}")
        for seed in range(options.seeds)
    ]
    print(f"Test ap: {', '.join(f'{score:.3f}' for score in scores)}; mean {statistics.fmean(scores):.3f}")
    sys.exit(statistics.fmean(scores) < TARGET)
