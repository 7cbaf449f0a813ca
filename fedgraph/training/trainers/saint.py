from collections.abc import Generator
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import MiniBatch, SamplerOptions
from fedgraph.sampling.saint import Frequencies, walked_subgraph
from fedgraph.sampling.walks import WalkOptions
from fedgraph.settings import Count, Rate
from fedgraph.training.interfaces import BatchLoader, TrainBatch, trainers
from fedgraph.training.tasks.node import NodeData
from fedgraph.training.trainers.scaled import ScaledTrainer
from fedgraph.workers import prefetched


@trainers.register("saint")
class Saint(ScaledTrainer):
    """GraphSAINT. Walks start from a batch of the client's examples, and every example that they visit is trained on.

    Each client estimates the chances of nodes and edges from `coverage` epochs of its own subgraphs.
    """

    walk_length: Count
    traces: Count
    restart: Rate
    weight: str | None
    metapath: tuple[str, ...]
    coverage: Count

    reaches_any_node: ClassVar[bool] = True

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        SamplerOptions((1,), weight=self.weight)

    def loader(self, data: NodeData, examples: np.ndarray) -> BatchLoader:
        return _Subgraphs(self, data, examples)


class _Subgraphs:
    def __init__(self, settings: Saint, data: NodeData, examples: np.ndarray) -> None:
        self._settings, self._data, self._examples = settings, data, examples
        self._walking = WalkOptions(
            settings.walk_length, settings.traces, settings.restart, settings.weight, settings.metapath
        )
        self._frequencies: Frequencies | None = None

    def __len__(self) -> int:
        return self._settings.per_epoch(self._examples)

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data, frequencies = self._data, self._frequencies or self._presample()
        roots = list(islice(self._settings.seeds(data, self._examples, round_number), steps))

        def structure(step: int) -> MiniBatch:
            return frequencies.scaled(self._subgraph(roots[step], (round_number, step), data.network.edge_columns))

        def prepare(batch: MiniBatch) -> TrainBatch:
            # The learner takes the mean over the batch, which these make an estimate of the mean over all examples.
            chances = frequencies.chances(data.node_type, data.keys(batch.seeds))
            scales = len(batch.seeds) / len(self._examples) / chances
            return data.prepare(batch)._replace(scales=tensor(scales.astype(np.float32), data.device))

        yield from prefetched(range(steps), structure, prepare, self._settings.prefetch)

    def _subgraph(self, roots: np.ndarray, step: object, columns: tuple[str, ...] = ()) -> MiniBatch:
        data = self._data
        where = data.dist_graph, data.node_type, roots, self._examples
        return walked_subgraph(*where, self._walking, data.hops, columns, seed=data.seed, step=step)

    def _presample(self) -> Frequencies:
        """The same in any round, so a restarted client goes on as it would have. Kept unless a peer was skipped."""
        settings, partition, complete = self._settings, self._data.dist_graph.partition, True
        frequencies = Frequencies(list(partition.nodes), list(partition.edges))
        roots = list(islice(settings.seeds(self._data, self._examples, -1), settings.coverage * len(self)))
        drawn = prefetched(
            range(len(roots)),
            lambda step: self._subgraph(roots[step], (-1, step)),
            lambda batch: batch,
            settings.prefetch,
        )
        for batch in drawn:
            frequencies.add(batch)
            complete &= batch.complete
        self._frequencies = frequencies if complete else None
        return frequencies
