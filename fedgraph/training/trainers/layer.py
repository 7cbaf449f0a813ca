"""`trainer=layer`: layer-wise sampling, in which a batch does not grow with the nodes' degrees."""

from collections.abc import Generator

import numpy as np

from fedgraph.sampling.base import MiniBatch, Seeds, per_hop
from fedgraph.sampling.layerwise import sample_layers
from fedgraph.settings import Count
from fedgraph.training.batches import BatchLoader, TrainBatch
from fedgraph.training.interfaces import TaskData, TrainConfig, trainers
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.trainers.base import ScaledTrainer, SeedLoader
from fedgraph.workers import prefetched


@trainers.register("layer")
class Layer(ScaledTrainer):
    """Trains on mini-batches to which each layer adds a fixed number of nodes.

    Attributes:
        nodes: The nodes added per hop, as one number or one for each layer.
    """

    nodes: Count | tuple[Count, ...]

    def check_with(self, run: TrainConfig) -> None:
        super().check_with(run)
        per_hop(self.nodes, run.model.layers, "trainer.nodes")

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, NodeData)
        return _LayerLoader(self, data, examples, self.batch_size)


class _LayerLoader(SeedLoader[Layer, NodeData]):
    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data = self.data
        sizes = per_hop(self.trainer.nodes, data.hops, "trainer.nodes")
        seeds = self.seeds(round_number, steps)

        def sample(step: int) -> MiniBatch:
            given = {data.node_type: Seeds(data.keys(seeds[step]), np.full(len(seeds[step]), data.partition.index))}
            columns = data.network.edge_columns
            return sample_layers(data.dist_graph, given, sizes, columns, seed=data.seed, step=(round_number, step))

        yield from prefetched(range(steps), sample, data.prepare, self.trainer.prefetch)
