"""Runs both sides in turn, checks that they do the same work, and writes the table in docs/performance.md."""

import argparse
import json
import math
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed import hooks, ours, processes
from benchmarks.speed.processes import CLIENTS
from benchmarks.speed.turns import FANOUT, SEEDS
from fedgraph.data.base import sources
from fedgraph.graph.partitioners.base import partitioners
from fedgraph.graph.schema import FEATURES, LABEL, NODE, SPLIT
from fedgraph.graph.storage import save_partition
from fedgraph.machine import BRIEF_SPIN

REPOSITORY = Path(__file__).parents[2]
PAGE = REPOSITORY / "docs/performance.md"
NODES, EDGES = 500_000, 12_000_000
COMPRESSION = ("compression.model=int8", "compression.features=half")

_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
# Our clients tune glibc's allocator themselves, and NumPy asks for huge pages. The peer gets both from its environment.
PEER_SETTINGS = {
    "plain": {},
    "tuned": _KEEP_MEMORY,
    "huge pages": _KEEP_MEMORY | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
}

Answers = list[dict[str, Any]]


class Race(NamedTuple):
    """Our answers for one row, and the peer's under each of `PEER_SETTINGS`."""

    ours: Answers
    peers: dict[str, Answers]

    @property
    def best(self) -> str:
        """The setting under which the peer is fastest."""
        return min(self.peers, key=lambda setting: median(self.peers[setting]))


class Row(NamedTuple):
    number: str
    work: str
    ours: str
    other: str
    result: str
    target: str
    met: bool | None
    out_of_the_box: str = ""

    def __str__(self) -> str:
        """The row of the manual's table, which leaves out the target."""
        return f"| {' | '.join([*self[:5], self.out_of_the_box])} |"


def require_alike(what: str, first: list[float], second: list[float], tolerance: float) -> None:
    if len(first) != len(second) or not np.allclose(first, second, rtol=tolerance, atol=1e-7):
        raise SystemExit(f"The two sides do different work. Our {what} are {first}, and the peer's are {second}.")


def median(answers: Answers) -> float:
    return statistics.median(answer["seconds"] for answer in answers[1:])


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    @cached_property
    def graph(self) -> dict[str, Any]:
        """Writes it for the peer, and as partitions. No node is held out, so all calls are those of training."""
        nodes, edges = int(NODES * self.options.size), int(EDGES * self.options.size) // 2 * 2
        sizes = (f"data.nodes={nodes}", f"data.edges={edges}", "data.split=[0.08,0,0]")
        config = ours.settings("data=generated", *sizes, "partition=random")
        if not (self.folder / "graph.npz").exists():
            graph = sources.parse(config["data"]).load(0)
            for name, clients in (("pooled", 1), ("parts", CLIENTS)):
                for partition in partitioners.parse(config["partition"]).split(graph, clients, 0):
                    save_partition(partition, self.folder / name / partition.name)
            x, y, flags = (np.asarray(graph.nodes[NODE].columns[name]) for name in (FEATURES, LABEL, SPLIT))
            np.savez(self.folder / "graph.npz", x=x, y=y, train=flags > 0, edge_index=ours.edge_index(graph))
        return config["data"]

    @contextmanager
    def worker(self, side: str, row: str, threads: int, setting: str = "plain") -> Iterator[Any]:
        """Gives a function that takes one turn."""
        python = self.options.peer if side == "peer" else sys.executable
        environment = {f"{name}_NUM_THREADS": str(threads) for name in ("OMP", "MKL", "OPENBLAS")}
        environment |= {"PYTHONWARNINGS": "ignore", "PHOTO_ROOT": str(self.options.data / "amazon")}
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.speed.{side}", row, self.folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPOSITORY,
            env=os.environ | environment | (PEER_SETTINGS[setting] if side == "peer" else BRIEF_SPIN),
            bufsize=0,
        )

        def turn() -> dict[str, Any]:
            process.stdin.write(b"\n")
            if not select.select([process.stdout], [], [], hooks.DEADLINE)[0] or not (
                line := process.stdout.readline()
            ):
                raise SystemExit(f"The worker {side} failed at {row}.")
            return json.loads(line)

        try:
            yield turn
        finally:
            process.kill()
            process.wait()

    def race(self, row: str, threads: int = 1, peer_row: str | None = None) -> Race:
        """Let our side and the peer under each setting take turns, so that all meet the same machine."""
        sides = [("ours", row, "plain"), *(("peer", peer_row or row, setting) for setting in PEER_SETTINGS)]
        answers: list[Answers] = []
        with ExitStack() as stack:
            turns = []
            for side, work, setting in sides:  # one after another, as the peer reads what our first turn wrote
                turns.append(stack.enter_context(self.worker(side, work, threads, setting)))
                answers.append([turns[-1]()])
            for _ in range(self.options.turns):
                for turn, so_far in zip(turns, answers, strict=True):
                    so_far.append(turn())
        mine, *peers = answers
        for theirs in peers:
            if "exact" in mine[0]:
                require_alike("results and gradients", mine[0]["exact"], theirs[0]["exact"], 1e-3)
            if "sizes" in mine[0]:
                require_alike("batches", *(np.mean([one["sizes"] for one in of], 0) for of in (mine, theirs)), 0.03)
        return Race(mine, dict(zip(PEER_SETTINGS, peers, strict=True)))

    def faster(self, number: str, work: str, race: Race, peer: str, target: float | None) -> Row:
        mine, best, plain = map(median, (race.ours, race.peers[race.best], race.peers["plain"]))
        times = (f"{1000 * mine:,.1f} ms", f"{1000 * best:,.1f} ms, {peer}")
        verdict = (f"{target}x", best / mine >= target) if target else ("", None)
        return Row(number, work, *times, f"{best / mine:.1f}x faster", *verdict, f"{plain / mine:.1f}x")

    @cached_property
    def step(self) -> Race:
        assert self.graph
        return self.race("step")

    def row_1(self) -> Iterator[Row]:
        assert self.graph
        yield self.faster("1", "sample and relabel a batch", self.race("sampling"), "pyg-lib", 6)
        by_key = self.race("sampling_by_key", peer_row="sampling")
        yield self.faster("1k", "the same by keys, as a client with peers must", by_key, "pyg-lib", None)

    def row_2(self) -> Iterator[Row]:
        peer = "`NeighborLoader`, trimmed"
        yield self.faster("2", "a training step, one client", self.step, peer, 4)
        yield self.faster("2t", "that step on two threads", self.race("step", threads=2), peer, None)
        with self.worker("ours", "step", 1) as on_one, self.worker("ours", "step", 2) as on_two:
            pairs = [(on_one(), on_two()) for _ in range(1 + 3 * self.options.turns)]
        one, two = (median(list(answers)) for answers in zip(*pairs, strict=True))
        times = (f"{1000 * two:,.1f} ms", f"{1000 * one:,.1f} ms, fedgraph on one")
        yield Row("2s", "the gain from the second thread", *times, f"{one / two:.1f}x faster", "1.6x", one >= 1.6 * two)

    def row_3(self) -> Iterator[Row]:
        assert self.graph
        work = "mean SpMM, forward and backward"
        yield self.faster("3", work, self.race("spmm"), "`torch.sparse.mm`", 4.5)
        kept = self.race("spmm", peer_row="spmm_with_transpose")
        yield self.faster("3k", "the same, if the peer keeps the transpose", kept, "`torch.sparse.mm`", None)
        yield self.faster("3t", "row 3 on two threads", self.race("spmm", threads=2), "`torch.sparse.mm`", None)

    def row_4(self) -> Iterator[Row]:
        """And row 5, which counts the calls of the same epoch."""
        quarter = self.graph["nodes"] * (CLIENTS - 1) / CLIENTS / 4 * (4 * self.graph["features"] + 32) / 2**20

        def epoch(*client: str, rounds: int = 1) -> processes.Epoch:
            return processes.deployed_epoch(self.folder / "parts", ["eval.fanout=0"], ["threads=1", *client], rounds)

        default = epoch()
        with self.worker("peer", "epoch", 1, self.step.best) as turn:
            peer = [turn(), turn()][1]
        small = epoch(f"cache_mb={quarter:.1f}")
        for number, work, found, target in (
            ("4", f"an epoch, {CLIENTS} client processes", default, 2.5),
            ("4w", "the epoch after it", epoch(rounds=2), None),
            ("4q", "row 4, with a quarter of the remote rows cached", small, None),
        ):
            require_alike("seeds", found.sizes[:1], peer["sizes"][:1], 0)
            require_alike("epoch's nodes and edges", found.sizes, peer["sizes"], 0.05)
            ratio, sent = peer["seconds"] / found.cpu, found.line["bytes"]["exchange"] / 1e6
            mine = f"{found.cpu:.1f} s ({found.system:.1f} in the system), {sent:,.0f} MB"
            times = (mine, f"{peer['seconds']:.1f} s, the loop of row 2")
            yield Row(
                number, work, *times, f"{ratio:.1f}x less", f"{target}x" if target else "", target and ratio >= target
            )
        calls, most = default.line["calls"]["peer"] / default.line["train"]["steps"], (len(FANOUT) + 1) * (CLIENTS - 1)
        yield Row("5", f"peer calls for a batch of {SEEDS:,}", f"{calls:.1f}", "", "", f"at most {most}", calls <= most)

    def row_6(self) -> Iterator[Row]:
        race = self.race("gat")
        yield self.faster("6", "GAT, a full-batch step on Photo", race, "`GATConv`", 3)
        yield self.faster("6t", "that step on two threads", self.race("gat", threads=2), "`GATConv`", None)
        mine = race.ours[0]["bytes"] / 1e6
        theirs = min(answers[0]["bytes"] for answers in race.peers.values()) / 1e6
        sizes = (f"{mine:.0f} MB", f"{theirs:.0f} MB")
        yield Row("6m", "the memory of that step", *sizes, f"{mine / theirs:.2f} of it", "0.5", mine <= theirs / 2)

    def fedgcn(self, *settings: str) -> tuple[processes.Usage, dict[str, Any]]:
        out, root = self.folder / "fedgcn", self.options.data / "planetoid"
        recipe = ("experiment=fedgcn", "data=cora", f"data.root={root}", f"out={out}", "overwrite=true")
        return processes.fedgraph("simulate", *recipe, *settings), json.loads((out / "summary.json").read_text())

    def row_7(self) -> Iterator[Row]:
        self.fedgcn("rounds=1")
        found = [
            (self.fedgcn()[0], processes.python("-c", "import torch_geometric"), processes.fedgraph("--help"))
            for _ in range(self.options.turns)
        ]
        (run, imports, helping), (run_cpu, imports_cpu, _) = np.median(found, 0).T[:2]
        times = (f"{run:.1f} s ({run_cpu:.1f} of CPU)", f"{imports:.1f} s ({imports_cpu:.1f}), importing PyG")
        work = "`experiment=fedgcn` on Cora, the whole process"
        yield Row("7", work, *times, f"{run / imports:.1f}x as long", "at most 2x", bool(run <= 2 * imports))
        yield Row("7h", "`fedgraph --help`", f"{helping:.2f} s", "", "", "under 1 s", bool(helping < 1))

    def row_8(self) -> Iterator[Row]:
        runs = [self.fedgcn(*settings)[1] for settings in (COMPRESSION, ())]
        (size, accuracy), (plain_size, plain) = (
            (sum(of["bytes"].values()) / 1e6, 100 * of["test"]["accuracy"]) for of in runs
        )
        sides = (f"{size:.1f} MB, {accuracy:.1f}%", f"{plain_size:.1f} MB, {plain:.1f}%, uncompressed")
        met = bool(size < 60 and math.fabs(accuracy - plain) <= 1)
        work = f"that run with `{' '.join(COMPRESSION)}`"
        yield Row("8", work, *sides, f"{accuracy - plain:+.1f} points", "under 60 MB, within 1 point", met)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of the peer's environment")
    parser.add_argument("--rows", type=int, nargs="+", choices=range(1, 9), default=range(1, 9))
    parser.add_argument("--size", type=float, default=1, help="a share of the generated graph; the page is left alone")
    parser.add_argument("--turns", type=int, default=5, help="timed turns a side, of which the median counts")
    data = os.environ.get("FEDGRAPH_DATA", REPOSITORY / "data")
    parser.add_argument("--data", type=Path, default=data, help="holds planetoid/ and amazon/, or gets them")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which the generated graph stays for tuning; the page is left alone"
    )
    options = parser.parse_args()
    options.data = options.data.resolve()
    with tempfile.TemporaryDirectory(prefix="fedgraph-bench-") as scratch:
        folder = (options.keep or Path(scratch)).resolve() / f"size-{options.size:g}"
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(options, folder)
        for number in sorted({4 if number == 5 else number for number in options.rows}):
            for row in getattr(bench, f"row_{number}")():
                verdict = f" target {row.target}: {'met' if row.met else 'missed'}" if row.target else ""
                print(f"{row}{verdict}", flush=True)
                if options.size == 1 and not options.keep:
                    PAGE.write_text(re.sub(rf"(?m)^\| {row.number} \|.*$", str(row), PAGE.read_text(), count=1))


if __name__ == "__main__":
    main()
