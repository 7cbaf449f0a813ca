"""Memory and bytes of exchange=activations on a generated graph, with a process for each client.

    python -m benchmarks.activations [--edges N] [MODEL ...]

Prints the figures for docs/performance.md. It needs 10 GB of memory.

It runs one round of a 2-layer GraphSAGE of width 64 over 4 clients. The graph has 500,000 nodes, 100 features and
random owners, which cut 7,502,384 of its 10,000,000 edges. The bytes cover set-up, one step and one evaluation. Peak
resident memory includes the final predictions.
"""

import argparse
import json
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speed.processes import CLIENTS, Process, fedgraph, wait_until

DEGREE = 20
PATIENCE = ("exchange.timeout=900", "round.timeout=3600")


def measure(folder: Path, model: str) -> str:
    """One round: the cut edges are agreed on, then come one step and one evaluation."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common = (f"address=127.0.0.1:{probe.getsockname()[1]}", "insecure=true")
    commands = [("server", "exchange=activations", f"model={model}", "rounds=1", *PATIENCE, f"out={folder / model}")]
    for name in (f"client-{i}" for i in range(CLIENTS)):
        commands.append(("client", f"folder={folder}/parts/{name}", "allow=activations", f"out={folder}/{name}"))
    with ExitStack() as stack:
        started = [stack.enter_context(Process("-m", "fedgraph", *command, *common)) for command in commands]
        wait_until(lambda: sum(process.ended() for process in started) == len(started))
    server, *clients = (process.usage for process in started if process.usage)
    summary = json.loads((folder / model / "summary.json").read_text())
    line = json.loads((folder / model / "metrics.jsonl").read_text())
    cells = (
        model,
        f"{summary['graph']['cut_edges']:,} of {summary['graph']['edges']:,}",
        f"{line['bytes']['exchange'] / 1e6:,.0f} MB",
        f"{max(usage.peak_bytes for usage in clients) / 1e9:.2f} GB",
        f"{server.peak_bytes / 1e9:.2f} GB",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.activations", description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("models", nargs="*", default=["sage"])
    options = parser.parse_args()
    graph = ("data=generated", f"data.nodes={options.edges // DEGREE}", f"data.edges={options.edges}")
    with tempfile.TemporaryDirectory(prefix="fedgraph-activations-") as scratch:
        fedgraph("partition", *graph, f"clients={CLIENTS}", "partition=random", f"out={scratch}/parts")
        for model in options.models:
            print(measure(Path(scratch), model), flush=True)


if __name__ == "__main__":
    main()
