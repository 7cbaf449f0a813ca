"""An epoch of one client on one worker and on several, each worker with one thread.

    python -m benchmarks.workers [--workers 2] [--epochs 4] [--size 1] [--keep FOLDER] [SETTING ...]

The graph and the model are those of `make bench`, and the settings go to the server. A client is pinned to as many
cores as it has workers. One worker is also run on all those cores, where its sampling threads have a core to spare.
The first epoch warms up. It exits with 1 if two workers are less than 1.6 times as fast as one.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import hooks
from benchmarks.speed.processes import Process, fedgraph, wait_until

TARGET = 1.6


class Epoch(NamedTuple):
    """Medians over the epochs. `cpu` is that of the busiest worker, and `edges` those of all workers."""

    wall: float
    cpu: float
    edges: float


def measure(partition: Path, workers: int, cores: int, epochs: int, settings: list[str]) -> Epoch:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common = (f"address=127.0.0.1:{probe.getsockname()[1]}", "insecure=true", f"plugins=[{hooks.__file__}]")
    run = (*hooks.TRAINING, f"rounds={epochs + 1}", "hooks=[epoch_clock]", f"round.timeout={hooks.DEADLINE}", *settings)
    site = (f"folder={partition}", "allow=features", "threads=1", f"workers={workers}")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:

        def start(command: str, *arguments: str) -> Process:
            words = ("-m", "fedgraph", command, f"out={scratch}/{command}", *common, *arguments)
            return stack.enter_context(Process(*words, BENCH_MARKS=scratch))

        def clocks() -> list[list[str]]:
            return [path.read_text().splitlines() for path in Path(scratch).glob("clock-*")]

        def trained() -> bool:
            ended = server.ended() or client.ended()
            done = sum(len(lines) > epochs for lines in clocks()) == workers
            if ended and not done:
                raise SystemExit("The run ended before its last epoch.")
            return done

        server = start("server", "clients=1", *run)
        usable = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(usable)[:cores])
        client = start("client", *site)
        os.sched_setaffinity(0, usable)
        wait_until(trained, 0.5)
        client.child.terminate()  # the predictions are not waited for, and a client that is asked ends its workers
        client.child.wait(60)
        rounds = [list(zip(*map(json.loads, lines), strict=True)) for lines in zip(*clocks(), strict=True)][1:]
    figures = ((max(walls), max(cpus), sum(edges)) for walls, cpus, edges in rounds)
    return Epoch(*map(statistics.median, zip(*figures, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--size", type=float, default=1, help="a share of the generated graph")
    parser.add_argument("--keep", type=Path, help="a folder in which the graph stays for the next time")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    many = options.workers
    with tempfile.TemporaryDirectory() as scratch:
        parts = (options.keep or Path(scratch, "parts")).resolve()
        sizes = (f"data.nodes={int(500_000 * options.size)}", f"data.edges={int(12_000_000 * options.size)}")
        graph = ("data=generated", *sizes, "data.split=[0.08,0,0]", "clients=1", "partition=random", f"out={parts}")
        if not parts.exists():
            fedgraph("partition", *graph)
        rows = {
            (workers, cores): measure(parts / "client-0", workers, cores, options.epochs, options.settings)
            for workers, cores in ((1, 1), (1, many), (many, many))
        }
    alone = rows[1, 1]
    print("| workers | cores | epoch, s | speed-up | busiest worker's CPU, s | sampled edges |\n" + "| --- " * 6 + "|")
    for (workers, cores), epoch in rows.items():
        speed_up = alone.wall / epoch.wall
        print(f"| {workers} | {cores} | {epoch.wall:.2f} | {speed_up:.2f}x | {epoch.cpu:.2f} | {epoch.edges:,.0f} |")
    return int(alone.wall / rows[many, many].wall < TARGET)


if __name__ == "__main__":
    sys.exit(main())
