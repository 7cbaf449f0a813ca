"""`trainer=saint`: GraphSAINT (Zeng et al., 2020), which trains on the subgraphs that random walks visit."""

from collections.abc import Generator
from typing import ClassVar

import numpy as np

from fedgraph.machine import require_memory
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import MiniBatch, SamplerOptions
from fedgraph.sampling.saint import SubgraphCounts, sample_walk_subgraph
from fedgraph.sampling.walks import WalkOptions
from fedgraph.settings import Rate, Size
from fedgraph.training.batches import BatchLoader, TrainBatch
from fedgraph.training.interfaces import TaskData, TrainConfig, trainers
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.trainers.base import ScaledTrainer, SeedLoader
from fedgraph.workers import prefetched

_BYTES_A_STEP = 28  # the key, owner and type of its node, and the type and id of its edge


@trainers.register("saint")
class Saint(ScaledTrainer):
    """Starts walks from a batch of the client's examples, and trains on every example that they visit.

    Attributes:
        walk_length: The steps of a walk.
        traces: The walks from each example.
        restart: The probability that a walk ends before each step.
        weight: An edge column to sample in proportion to.
        metapath: The relations that the steps follow in turn. Empty allows any.
        coverage: Each client estimates the chances of nodes and edges from so many epochs of its own subgraphs.
    """

    walk_length: Size
    traces: Size
    restart: Rate
    weight: str | None
    metapath: tuple[str, ...]
    coverage: Size

    reaches_any_node: ClassVar[bool] = True

    def check_with(self, run: TrainConfig) -> None:
        super().check_with(run)
        SamplerOptions((1,), weight=self.weight)

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, NodeData)
        return _SaintLoader(self, data, examples)


class _SaintLoader(SeedLoader[Saint, NodeData]):
    def __init__(self, trainer: Saint, data: NodeData, examples: np.ndarray) -> None:
        super().__init__(trainer, data, examples, trainer.batch_size)
        roots = min(len(examples), trainer.batch_size)
        steps = roots * trainer.traces * (trainer.walk_length + 1)
        require_memory(steps * _BYTES_A_STEP, "The walks of one batch", "trainer.walk_length or trainer.traces")
        require_memory(len(examples) * trainer.coverage * examples.itemsize, "The presampled roots", "trainer.coverage")
        self._walks = WalkOptions(
            trainer.walk_length, trainer.traces, trainer.restart, trainer.weight, trainer.metapath
        )
        self._frequencies: SubgraphCounts | None = None

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data = self.data
        frequencies = self._frequencies or self._presample()
        roots = self.seeds(round_number, steps)

        def sample(step: int) -> MiniBatch:
            return frequencies.scaled(self._subgraph(roots[step], (round_number, step), data.network.edge_columns))

        def prepare(batch: MiniBatch) -> TrainBatch:
            # The loop takes the mean over the batch, which these make an estimate of the mean over all examples.
            chances = frequencies.chances(data.node_type, data.keys(batch.seeds))
            scales = len(batch.seeds) / len(self.examples) / chances
            return data.prepare(batch)._replace(scales=tensor(scales.astype(np.float32), data.device))

        yield from prefetched(range(steps), sample, prepare, self.trainer.prefetch)

    def _subgraph(self, roots: np.ndarray, step: object, columns: tuple[str, ...] = ()) -> MiniBatch:
        data = self.data
        where = data.dist_graph, data.node_type, roots, self.examples
        return sample_walk_subgraph(*where, self._walks, data.hops, columns, seed=data.seed, step=step)

    def _presample(self) -> SubgraphCounts:
        """Count how often subgraphs hold each node and edge. The counts are kept unless a peer was skipped.

        They are the same in any round, so a restarted client goes on as it would have.
        """
        partition = self.data.dist_graph.partition
        frequencies = SubgraphCounts(list(partition.nodes), list(partition.edges))
        roots = self.seeds(-1, self.trainer.coverage * len(self))

        def sample(step: int) -> MiniBatch:
            return self._subgraph(roots[step], (-1, step))

        complete = True
        for batch in prefetched(range(len(roots)), sample, lambda batch: batch, self.trainer.prefetch):
            frequencies.add(batch)
            complete &= batch.complete
        self._frequencies = frequencies if complete else None
        return frequencies
