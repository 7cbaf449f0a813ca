from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fedgraph.sampling.base import MiniBatch, Seeds, per_hop
from fedgraph.sampling.layerwise import sample_layers
from fedgraph.settings import Count
from fedgraph.training.interfaces import BatchLoader, TrainBatch, trainers
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.trainers.scaled import ScaledTrainer
from fedgraph.workers import prefetched


@trainers.register("layer")
class Layer(ScaledTrainer):
    """Mini-batches to which each layer adds a fixed number of `nodes`."""

    nodes: Count | tuple[Count, ...]

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        per_hop(self.nodes, run.model.layers, "trainer.nodes")

    def loader(self, data: NodeData, examples: np.ndarray) -> BatchLoader:
        return _Layers(self, data, examples)


@dataclass(frozen=True)
class _Layers:
    settings: Layer
    data: NodeData
    examples: np.ndarray

    def __len__(self) -> int:
        return self.settings.per_epoch(self.examples)

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data, sizes = self.data, per_hop(self.settings.nodes, self.data.hops, "trainer.nodes")
        seeds = list(islice(self.settings.seeds(data, self.examples, round_number), steps))

        def structure(step: int) -> MiniBatch:
            given = Seeds(data.keys(seeds[step]), np.full(len(seeds[step]), data.partition.index))
            how = sizes, data.network.edge_columns
            return sample_layers(
                data.dist_graph, {data.node_type: given}, *how, seed=data.seed, step=(round_number, step)
            )

        yield from prefetched(range(steps), structure, data.prepare, self.settings.prefetch)
