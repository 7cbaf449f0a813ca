"""The run that is measured, and a plugin whose hooks time its epochs. They write to the folder `BENCH_MARKS`."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedgraph

TRAINING = (
    *("model=sage", "model.layers=3", "model.hidden=128", "model.dropout=0"),
    *("trainer=neighbor", "trainer.fanout=[15,10,5]", "trainer.batch_size=1024", "eval.fanout=[15,10,5]"),
)
DEADLINE = 3600


def sizes_of(batch: Any) -> tuple[int, int, int]:
    (nodes,), (edges,) = batch.nodes.values(), batch.edges.values()
    return nodes.within[0], len(nodes.keys), len(edges.sources)


@fedgraph.register_hook("marks")
class Marks(fedgraph.Hook):
    """Every client waits at both ends of the round `BENCH_ROUND`, still answering its peers, until clocks are read."""

    def on_round_start(self, state: Any) -> None:
        self.sizes: list[tuple[int, int, int]] = []
        self.pause("begin", state)

    def on_batch_end(self, state: Any) -> None:
        self.sizes.append(sizes_of(state.batch))

    def on_round_end(self, state: Any) -> None:
        self.pause("end", state)

    def pause(self, mark: str, state: Any) -> None:
        if state.round != int(os.environ["BENCH_ROUND"]):
            return
        client = state.client
        folder, deadline = Path(os.environ["BENCH_MARKS"]), time.monotonic() + DEADLINE
        (folder / client).write_text(json.dumps(np.sum(self.sizes, 0).tolist()))
        (folder / client).replace(folder / f"{mark}-{client}")
        while not (folder / mark).exists() and time.monotonic() < deadline:
            time.sleep(0.1)


@fedgraph.register_hook("epoch_clock")
class EpochClock(fedgraph.Hook):
    """Each worker appends each round's wall time, CPU time and number of sampled edges to a file of its own."""

    def on_round_start(self, state: Any) -> None:
        self.began = (time.perf_counter(), time.process_time())
        self.edges = 0

    def on_batch_end(self, state: Any) -> None:
        self.edges += sum(len(edges.sources) for edges in state.batch.edges.values()) if state.batch else 0

    def on_round_end(self, state: Any) -> None:
        line = [time.perf_counter() - self.began[0], time.process_time() - self.began[1], self.edges]
        with Path(os.environ["BENCH_MARKS"], f"clock-{os.getpid()}").open("a") as file:
            print(json.dumps(line), file=file)
