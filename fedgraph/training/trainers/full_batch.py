from collections.abc import Generator
from typing import Any

import numpy as np

from fedgraph.training.interfaces import Loader, Prepared, Trainer, require_one_graph, trainers
from fedgraph.training.tasks.sampled import SampledBench


class _OneBatch:
    def __init__(self, bench: SampledBench, examples: np.ndarray) -> None:
        self._bench, self._examples = bench, examples
        self._kept: Prepared | None = None

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        bench, prepared = self._bench, self._kept
        for step in range(steps):
            if prepared is None or not bench.repeatable:
                drawn = bench.draw(self._examples, bench.sampling((-1,) * bench.hops), (round_number, step))
                prepared = bench.prepare(drawn)
                self._kept = prepared if bench.repeatable and prepared.batch and prepared.batch.complete else None
            yield prepared


@trainers.register("full_batch")
class FullBatch(Trainer):
    """All of a client's examples with their whole neighbourhood, fetched once unless negatives change it."""

    def check_with(self, run: Any) -> None:
        require_one_graph(self, run)

    def loader(self, bench: SampledBench, examples: np.ndarray) -> Loader:
        return _OneBatch(bench, examples)
