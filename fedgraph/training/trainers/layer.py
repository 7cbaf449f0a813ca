from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fedgraph.sampling.base import MiniBatch, Seeds, per_hop
from fedgraph.sampling.layerwise import sample_layers
from fedgraph.settings import Count
from fedgraph.training.interfaces import Loader, Prepared, trainers
from fedgraph.training.tasks.node import NodeBench
from fedgraph.training.trainers.scaled import ScaledTrainer
from fedgraph.workers import prefetched


@trainers.register("layer")
class Layer(ScaledTrainer):
    """Mini-batches to which each layer adds a fixed number of `nodes`."""

    nodes: Count | tuple[Count, ...]

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        per_hop(self.nodes, run.model.layers, "trainer.nodes")

    def loader(self, bench: NodeBench, examples: np.ndarray) -> Loader:
        return _Layers(self, bench, examples)


@dataclass(frozen=True)
class _Layers:
    settings: Layer
    bench: NodeBench
    examples: np.ndarray

    def __len__(self) -> int:
        return self.settings.per_epoch(self.examples)

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        bench, sizes = self.bench, per_hop(self.settings.nodes, self.bench.hops, "trainer.nodes")
        seeds = list(islice(self.settings.seeds(bench, self.examples, round_number), steps))

        def structure(step: int) -> MiniBatch:
            given = Seeds(bench.keys(seeds[step]), np.full(len(seeds[step]), bench.partition.index))
            how = sizes, bench.network.edge_columns
            return sample_layers(
                bench.asker, {bench.node_type: given}, *how, seed=bench.seed, step=(round_number, step)
            )

        yield from prefetched(range(steps), structure, bench.prepare, self.settings.prefetch)
