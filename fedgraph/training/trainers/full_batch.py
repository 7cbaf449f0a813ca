from collections.abc import Generator

import numpy as np

from fedgraph.sampling.neighbor import sample
from fedgraph.training.tasks.node import NodeBench
from fedgraph.training.trainers import Loader, Trainer, trainers
from fedgraph.training.workbench import Prepared


class _OneBatch:
    def __init__(self, bench: NodeBench, examples: np.ndarray) -> None:
        self._bench, self._examples = bench, examples
        self._prepared: Prepared | None = None

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        if self._prepared is None or not (self._prepared.batch and self._prepared.batch.complete):
            bench = self._bench
            self._prepared = bench.prepare(sample(bench.asker, bench.node_type, self._examples, [-1] * bench.hops))
        yield from [self._prepared] * steps


@trainers.register("full_batch")
class FullBatch(Trainer):
    """All of a client's examples with their whole neighbourhood, fetched once."""

    def loader(self, bench: NodeBench, examples: np.ndarray) -> Loader:
        return _OneBatch(bench, examples)
