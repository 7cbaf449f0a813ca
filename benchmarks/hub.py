"""How the cost of timed edges grows when one account receives 30% of the transfers.

    python -m benchmarks.hub [--rows 20000] [--tasks edge link]

For each task it trains at the defaults on a table of `rows` transfers and on one of ten times as many, with as many
more accounts, and prints the CPU seconds of the whole run. A small run comes first, to keep imports out of the figures.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import fedgraph


def write_transfers(path: Path, rows: int) -> None:
    """Write `rows` timed transfers among a tenth as many accounts to `path`."""
    random = np.random.default_rng(0)
    sources, targets = random.integers(1, rows // 10, (2, rows))
    targets[random.random(rows) < 0.3] = 0
    amounts = random.lognormal(4, 1, rows).round(2)
    table = {"source": sources, "target": targets, "time": np.arange(rows), "amount": amounts}
    pl.DataFrame(table | {"fraud": amounts > np.quantile(amounts, 0.95)}).write_csv(path)


def seconds(task: str, rows: int, rounds: int) -> float:
    """The CPU seconds of so many `rounds` of `task` on a table of so many `rows`."""
    with tempfile.TemporaryDirectory() as folder:
        write_transfers(edges := Path(folder, "transfers.csv"), rows)
        data = {"edges": edges, "time": "time"} | ({"label": "fraud"} if task == "edge" else {"exclude": ["fraud"]})
        overrides = [f"data.{key}={value}".replace("'", "") for key, value in data.items()]
        began = time.process_time()
        fedgraph.simulate("tables", *overrides, task=task, rounds=rounds, out=Path(folder, "run"), quiet=True)
        return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hub", description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tasks", nargs="+", choices=["edge", "link"], default=["edge", "link"])
    options = parser.parse_args()
    for task in options.tasks:
        seconds(task, 1000, 1)
        small, large = (seconds(task, rows, options.rounds) for rows in (options.rows, 10 * options.rows))
        print(f"task={task}: {small:.1f} s, and {large:.1f} s at ten times the rows: {large / small:.1f}x")


if __name__ == "__main__":
    main()
