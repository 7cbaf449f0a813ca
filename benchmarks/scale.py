"""A generated graph of 2.4 million nodes and 120 million edges, partitioned, trained on for an epoch and evaluated.

    python -m benchmarks.scale [--size 0.1] [--partition metis] [CLIENT SETTING ...]

Prints the figures for the table in docs/performance.md. The whole size needs 16 GB of memory and 15 GB of disk.

Times are CPU time over all processes. Memory is the peak resident size, including mapped files.
Batches in flight are about half of a client's peak. The default cache holds nearly every remote row here. Under a
random partition, the halo is nearly the whole graph, at about 50 bytes per node.

The page's estimate for 100 million nodes:

This is a calculation for 5 billion edges, 4 clients on a wide-area network, a random partition and the same model. An
epoch over 8% of the nodes has 7,813 batches, or 1,953 per client.

A batch makes 9 RPCs in 3 waves, and reaches up to 938,000 nodes, three quarters of them remote. A 1 GB cache holds only
3% of the remote rows, so we ignore it. At 408 bytes per row and about 11 per neighbour, a batch fetches 287 MB of rows
and 8 MB of structure. We assume 3 s of CPU time per batch, scaled from the measured 1.9 s.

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
import tempfile
from pathlib import Path

from benchmarks.speed import processes

NODES, EDGES = 2_400_000, 120_000_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="a share of the nodes and edges")
    parser.add_argument("--partition", default="random")
    parser.add_argument("client", nargs="*", help="settings for the clients, such as cache_mb=256")
    options = parser.parse_args()
    graph = (f"data.nodes={int(NODES * options.size)}", f"data.edges={int(EDGES * options.size) // 2 * 2}")

    def show(name: str, value: str) -> None:
        print(f"| {name} | {value} |", flush=True)

    with tempfile.TemporaryDirectory(prefix="fedgraph-scale-") as scratch:
        parts, how = Path(scratch, "parts"), (f"clients={processes.CLIENTS}", f"partition={options.partition}")
        made = processes.fedgraph("partition", "data=generated", *graph, *how, f"out={parts}")
        show("generate and partition", f"{made.cpu:.0f} s, {made.peak_bytes / 1e9:.2f} GB")
        show("a partition on disk", f"{sum(path.stat().st_size for path in parts.glob('client-0/*')) / 1e9:.2f} GB")
        epoch = processes.deployed_epoch(parts, client=options.client)
    server, *clients = (usage.peak_bytes / 1e9 for usage in epoch.usages)
    seeds, nodes, edges = epoch.sizes
    steps, line = epoch.line["train"]["steps"], epoch.line
    show("the epoch", f"{epoch.cpu:.0f} s, {steps} batches")
    show("nodes and edges for 1,024 seeds", f"{1024 * nodes / seeds:,.0f} and {1024 * edges / seeds:,.0f}")
    show("exchanged, with evaluation", f"{line['bytes']['exchange'] / 1e9:.2f} GB in {line['calls']['peer']:,} calls")
    show("the whole run, with scores for all nodes", f"{sum(usage.cpu for usage in epoch.usages):.0f} s")
    show("test accuracy", f"{epoch.summary['test']['accuracy']:.3f}")
    show("peak of the largest client", f"{max(clients):.2f} GB")
    show("peaks of the server and all clients, added", f"{server + sum(clients):.2f} GB")
    show(
        "wall time: partition, epoch, whole run", f"{made.wall:.0f}, {epoch.wall:.0f} and {epoch.usages[0].wall:.0f} s"
    )


if __name__ == "__main__":
    main()
