"""Time and peak memory from CSV files to written partitions, at a tenth of the size and in full.

python benchmarks/tables.py [--nodes 1000000] [--edges 10000000]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import yaml

from fedgraph.data.base import sources
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.storage import save_partition

CONF = Path(__file__).parent.parent / "conf"


def write_tables(folder: Path, nodes: int, edges: int) -> None:
    """Generated accounts with text ids, 8 numbers, a category, a date and 3 owners, and random edges."""
    generator = np.random.default_rng(0)
    ids = "acct-" + pl.Series(generator.permutation(nodes)).cast(pl.String)
    columns = {
        "id": ids,
        "bank": pl.Series(["bank-a", "bank-b", "bank-c"]).gather(generator.integers(3, size=nodes)),
        "region": "region-" + pl.Series(generator.integers(20, size=nodes)).cast(pl.String),
        "opened": pl.Series(generator.integers(10_000, 20_000, nodes)).cast(pl.Date),
        "label": pl.Series(["ok", "fraud"]).gather((generator.random(nodes) < 0.01).astype(int)),
        **{f"value{i}": generator.standard_normal(nodes).round(4) for i in range(8)},
    }
    pl.DataFrame(columns).write_csv(folder / "nodes.csv")
    ends = {end: ids.gather(generator.integers(nodes, size=edges)) for end in ("source", "target")}
    pl.DataFrame(ends).write_csv(folder / "edges.csv")


def convert(folder: Path) -> tuple[float, float]:
    """Seconds, and this process's peak memory in GB."""
    start = time.perf_counter()
    files = {"nodes": str(folder / "nodes.csv"), "edges": str(folder / "edges.csv"), "owner": "bank"}
    source = sources.parse(yaml.safe_load((CONF / "data/tables.yaml").read_text()) | files)
    by_bank = partitioners.parse({"name": "column", "column": "bank", "halo_hops": 1})
    for partition in by_bank.split(source.load(0), None, 0):
        save_partition(partition, folder / "parts" / partition.name)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / 1e9 * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--edges", type=int, default=10_000_000)
    sizes = parser.parse_args()
    print("| nodes | edge rows | seconds | peak GB |\n| --- | --- | --- | --- |")
    for share in (1000, 10, 1):  # The smallest run shows the fixed cost, and compiles the kernels.
        nodes, edges = max(sizes.nodes // share, 100), sizes.edges // share
        with tempfile.TemporaryDirectory() as scratch:
            in_new_process(write_tables, Path(scratch), nodes, edges)
            seconds, peak = in_new_process(convert, Path(scratch))
        print(f"| {nodes:,} | {edges:,} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
