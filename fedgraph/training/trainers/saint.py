from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np

from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import MiniBatch, Sampling
from fedgraph.sampling.saint import Frequencies, walked_subgraph
from fedgraph.sampling.walks import Walking
from fedgraph.settings import Count, Rate
from fedgraph.training.interfaces import Loader, Prepared, trainers
from fedgraph.training.tasks.node import NodeBench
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

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        Sampling((1,), weight=self.weight)

    def loader(self, bench: NodeBench, examples: np.ndarray) -> Loader:
        return _Subgraphs(self, bench, examples)


class _Subgraphs:
    def __init__(self, settings: Saint, bench: NodeBench, examples: np.ndarray) -> None:
        self._settings, self._bench, self._examples = settings, bench, examples
        self._walking = Walking(
            settings.walk_length, settings.traces, settings.restart, settings.weight, settings.metapath
        )
        self._frequencies: Frequencies | None = None

    def __len__(self) -> int:
        return self._settings.per_epoch(self._examples)

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        bench, frequencies = self._bench, self._frequencies or self._presample()
        roots = list(islice(self._settings.seeds(bench, self._examples, round_number), steps))

        def structure(step: int) -> MiniBatch:
            return frequencies.scaled(self._subgraph(roots[step], (round_number, step), bench.network.edge_columns))

        def prepare(batch: MiniBatch) -> Prepared:
            # The learner takes the mean over the batch, which these make an estimate of the mean over all examples.
            chances = frequencies.chances(bench.node_type, bench.keys(batch.seeds))
            scales = len(batch.seeds) / len(self._examples) / chances
            return bench.prepare(batch)._replace(scales=tensor(scales.astype(np.float32), bench.device))

        yield from prefetched(range(steps), structure, prepare, self._settings.prefetch)

    def _subgraph(self, roots: np.ndarray, step: object, columns: tuple[str, ...] = ()) -> MiniBatch:
        bench = self._bench
        where = bench.asker, bench.node_type, roots, self._examples
        return walked_subgraph(*where, self._walking, bench.hops, columns, seed=bench.seed, step=step)

    def _presample(self) -> Frequencies:
        """The same in any round, so a restarted client goes on as it would have. Kept unless a peer was skipped."""
        settings, partition, complete = self._settings, self._bench.asker.partition, True
        frequencies = Frequencies(list(partition.nodes), list(partition.edges))
        roots = list(islice(settings.seeds(self._bench, self._examples, -1), settings.coverage * len(self)))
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
