from collections.abc import Generator
from typing import Any

import numpy as np

from fedgraph.training.interfaces import BatchLoader, TrainBatch, Trainer, require_one_graph, trainers
from fedgraph.training.tasks.sampled import SampledData


class _OneBatch:
    def __init__(self, data: SampledData, examples: np.ndarray) -> None:
        self._data, self._examples = data, examples
        self._kept: TrainBatch | None = None

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data, prepared = self._data, self._kept
        for step in range(steps):
            if prepared is None or not data.repeatable:
                drawn = data.draw(self._examples, data.sampling((-1,) * data.hops), (round_number, step))
                prepared = data.prepare(drawn)
                self._kept = prepared if data.repeatable and prepared.batch and prepared.batch.complete else None
            yield prepared


@trainers.register("full_batch")
class FullBatch(Trainer):
    """All of a client's examples with their whole neighbourhood, fetched once unless negatives change it."""

    def check_with(self, run: Any) -> None:
        require_one_graph(self, run)

    def loader(self, data: SampledData, examples: np.ndarray) -> BatchLoader:
        return _OneBatch(data, examples)
