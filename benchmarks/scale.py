"""A generated graph of 2.4 million nodes and 120 million edges, from its partitioning to its last prediction.

    python -m benchmarks.scale [--size 0.1] [--partition random] [--run eval.fanout=-1 ...] [--client cache_mb=256 ...]

METIS divides the graph among 4 client processes. They train for an epoch, evaluate, and each score all their nodes.
The output has the figures for the table in docs/performance.md. The whole size needs 15 GB of disk.

Times are CPU time over all processes, unless they are called wall time. A stage's memory is the peak of the processes'
summed resident sizes, read 20 times a second. That includes mapped files, and counts the libraries that they share
once for each. It leaves out the system's cache of the files to which inference spills its layers.

The page's estimate for 100 million nodes:

This is a calculation for 5 billion edges, 4 clients on a wide-area network, a random partition and the same model. An
epoch over 8% of the nodes has 7,813 batches, or 1,953 per client.

A batch makes 9 RPCs in 3 waves, and reaches up to 938,000 nodes, three quarters of them remote. A 1 GB cache holds only
3% of the remote rows, so we ignore it. At 408 bytes per row and about 11 per neighbour, a batch fetches 287 MB of rows
and 8 MB of structure. We assume 3 s of CPU time per batch, about three times that in row 4q of `make bench`.

| an epoch | float32 | `compression.features=half` |
| --- | --- | --- |
| bytes into each client | 0.58 TB | 0.30 TB |
| direct routes at 1 Gbit/s per client | 77 min | 40 min |
| a relay at 1 Gbit/s each way | 5.1 h | 2.7 h |

Each client also needs 1.6 h of CPU time. Round trips of 50 ms add only 5 minutes, which prefetching overlaps, so
bandwidth matters more than latency.

A 32 GB cache would hold all 75 million remote rows. Each client would then fetch 31 GB once, and 16 GB of structure (2
minutes) per epoch. Fewer cut edges save proportionally. A client would store about 27 GB, and hold about 5 GB for its
halo.

The measured epoch covers 8% of the nodes, and evaluation 4% with `eval.fanout=[15,10,5]`.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Self

import psutil

from benchmarks.speed import processes

NODES, EDGES = 2_400_000, 120_000_000

# The later stages of a run, last first, each with the file whose presence shows that it has begun.
STAGES = {"score all nodes": "*/run/metrics.jsonl", "evaluate": "*/end", "the epoch": "*/begin", "start": "parts/[!.]*"}


def is_written(mark: Path) -> bool:
    """A run's `metrics.jsonl` is there from its start, but empty until it has been evaluated."""
    return mark.suffix != ".jsonl" or mark.stat().st_size > 0


class MemoryWatch(threading.Thread):
    """Within its `with` block, it notes each stage's wall time and the peak of all child processes' summed memory."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(daemon=True)
        self.scratch = scratch
        self.over = threading.Event()
        self.peaks: dict[str, int] = defaultdict(int)
        self.seconds: dict[str, float] = defaultdict(float)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.over.set()
        self.join()

    def run(self) -> None:
        last = time.perf_counter()
        while not self.over.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):  # it went while being read
                children = psutil.Process().children(recursive=True)
                begun = (name for name, mark in STAGES.items() if any(map(is_written, self.scratch.glob(mark))))
                stage = next(begun, "generate and partition")
                self.peaks[stage] = max(self.peaks[stage], sum(child.memory_info().rss for child in children))
                self.seconds[stage] += time.perf_counter() - last
            last = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="a share of the nodes and edges")
    parser.add_argument("--partition", default="metis")
    parser.add_argument("--run", nargs="*", default=[], help="settings for the server, such as eval.fanout=-1")
    parser.add_argument("--client", nargs="*", default=[], help="settings for the clients, such as cache_mb=256")
    options = parser.parse_args()
    graph = (f"data.nodes={int(NODES * options.size)}", f"data.edges={int(EDGES * options.size) // 2 * 2}")

    def show(name: str, value: str) -> None:
        print(f"| {name} | {value} |", flush=True)

    with tempfile.TemporaryDirectory(prefix="fedgraph-scale-") as scratch, MemoryWatch(Path(scratch)) as watch:
        parts, how = Path(scratch, "parts"), (f"clients={processes.CLIENTS}", f"partition={options.partition}")
        made = processes.fedgraph("partition", "data=generated", *graph, *how, f"out={parts}")
        show("generate and partition", f"{made.cpu:.0f} s, {made.peak_bytes / 1e9:.2f} GB")
        show("a partition on disk", f"{sum(path.stat().st_size for path in parts.glob('client-0/*')) / 1e9:.2f} GB")
        epoch = processes.deployed_epoch(parts, options.run, options.client)
    if missed := epoch.summary["delivery"]["missed"]:
        raise SystemExit(f"Not every client wrote its predictions: {missed}")
    seeds, nodes, edges = epoch.sizes
    steps, line = epoch.line["train"]["steps"], epoch.line
    show("the epoch", f"{epoch.cpu:.0f} s, {steps} batches")
    show("nodes and edges for 1,024 seeds", f"{1024 * nodes / seeds:,.0f} and {1024 * edges / seeds:,.0f}")
    show("exchanged, with evaluation", f"{line['bytes']['exchange'] / 1e9:.2f} GB in {line['calls']['peer']:,} calls")
    show("exchanged to score all nodes", f"{epoch.summary['delivery']['bytes']['exchange'] / 1e9:.2f} GB")
    show("the whole run, with scores for all nodes", f"{sum(usage.cpu for usage in epoch.usages):.0f} s")
    show("test accuracy", f"{epoch.summary['test']['accuracy']:.3f}")
    server, *clients = (usage.peak_bytes / 1e9 for usage in epoch.usages)
    show("peaks of the server and of the largest client", f"{server:.2f} and {max(clients):.2f} GB")
    for stage, peak in watch.peaks.items():
        show(f"{stage}: wall time, summed memory", f"{watch.seconds[stage]:.0f} s, {peak / 1e9:.2f} GB")
    show("peak of the summed memory", f"{max(made.peak_bytes, *watch.peaks.values()) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
