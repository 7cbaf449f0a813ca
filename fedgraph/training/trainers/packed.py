import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.kernels.hashing import stream
from fedgraph.sampling.packing import Budget, Packing, Strategy
from fedgraph.settings import Count
from fedgraph.training.interfaces import BatchLoader, TrainBatch, Trainer, trainers

if TYPE_CHECKING:
    from fedgraph.training.tasks.graph import GraphData

_LEAST_NODES = 64  # of a pack for several graphs, unless trainer.nodes is set
_UNLIMITED = 2**62


@trainers.register("packed")
class Packed(Trainer):
    """Whole small graphs, in batches of one shape. A budget that is not set is fitted to each client's graphs."""

    strategy: Strategy
    nodes: Count | None
    edges: Count | None
    graphs: Count | None
    batch_size: Count
    packs: Count | None
    accumulate: Count

    def __post_init__(self) -> None:
        if self.strategy == "pad_to_max" and self.graphs not in (None, 1):
            raise InputError("trainer.strategy=pad_to_max puts one graph in a pack, so leave out trainer.graphs.")

    def check_with(self, run: Any) -> None:
        if not run.task.traits.on_small_graphs:
            raise InputError(
                f"trainer=packed batches whole small graphs, so it is for task=graph, not task={run.task.name}. "
                "Choose trainer=neighbor."
            )

    def needs(self, sizes: np.ndarray) -> dict[str, int]:
        """The budgets that some graph exceeds, with the least that holds each of them."""
        largest = zip(("nodes", "edges"), (self.nodes, self.edges), sizes.max(axis=0, initial=0).tolist(), strict=True)
        return {f"trainer.{name}": size for name, budget, size in largest if budget is not None and size > budget}

    def pack(self, sizes: np.ndarray, parts: list[np.ndarray]) -> tuple[Budget, list[Packing]]:
        """Pack each of `parts` apart, under one budget. It grows for a graph that would not fit."""
        nodes, edges = sizes[np.concatenate(parts)].max(axis=0, initial=1).tolist()
        limit = Budget(
            max(nodes, self.nodes or (1 if self.strategy == "pad_to_max" else _LEAST_NODES)),
            max(edges, self.edges or _UNLIMITED),
            self.graphs or _UNLIMITED,
        )
        packings = [Packing.of(sizes, part, limit, self.strategy) for part in parts]
        _, edges, graphs = np.concatenate([one.loads(sizes) for one in packings]).max(axis=0, initial=1).tolist()
        return Budget(limit.nodes, limit.edges if self.edges else edges, self.graphs or graphs), packings

    def packs_a_batch(self, packing: Packing) -> int:
        """Unless it is set, the fewest that need no more batches than `batch_size` does."""
        count = len(packing)
        nearest = max(1, round(self.batch_size * count / max(len(packing.members), 1)))
        return self.packs or max(1, math.ceil(count / max(1, math.ceil(count / nearest))))

    def loader(self, data: "GraphData", examples: np.ndarray) -> BatchLoader:
        return _Epochs(data, self.accumulate)


@dataclass(frozen=True)
class _Epochs:
    data: "GraphData"
    accumulate: int

    def __len__(self) -> int:
        return -(-len(self.data.packings["train"]) // (self.data.packs * self.accumulate))

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data, count = self.data, len(self)
        for step in range(steps):
            epoch, index = divmod(step, count)
            if index == 0:
                draw = stream("epoch", data.seed, round_number, epoch)
                batches = data.packings["train"].epoch(data.sizes, data.stock.keys, data.packs, draw)
            chosen = batches[index * self.accumulate : (index + 1) * self.accumulate]
            for batch in chosen:
                self._count(batch)
            yield data.prepare(chosen)

    def _count(self, batch: Packing) -> None:
        data = self.data
        used = [*data.sizes[batch.members].sum(axis=0).tolist(), len(batch.members)]
        for name, count, room in zip(Budget._fields, used, data.budget, strict=True):
            data.context.counters.add(f"packed_{name}", count)
            data.context.counters.add(f"packed_{name[:-1]}_slots", room * len(batch))
        data.context.counters.add("packed_batches")
