from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.neighbor import Fanout, per_hop, sample
from fedgraph.sampling.prefetch import prefetched
from fedgraph.settings import Count
from fedgraph.training.trainers import Loader, Trainer, trainers
from fedgraph.training.workbench import Prepared, Workbench


@trainers.register("neighbor")
class Neighbor(Trainer):
    """Mini-batches of seed nodes with sampled neighbours."""

    fanout: Fanout
    batch_size: Count
    replace: bool
    prefetch: Annotated[int, Field(ge=0, le=16)]

    def check(self, hops: int) -> None:
        per_hop(self.fanout, hops, "trainer.fanout")

    def loader(self, bench: Workbench, examples: np.ndarray) -> Loader:
        return _Sampled(self, bench, examples)


@dataclass(frozen=True)
class _Sampled:
    settings: Neighbor
    bench: Workbench
    examples: np.ndarray

    def __len__(self) -> int:
        return -(-len(self.examples) // self.settings.batch_size)

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        bench, settings = self.bench, self.settings
        fanout = per_hop(settings.fanout, bench.hops, "trainer.fanout")
        keys = bench.asker.partition.nodes[bench.node_type].book.keys[self.examples]
        seeds = []
        for epoch in range(-(-steps // len(self))):
            order = self.examples[shuffled(keys, stream("epoch", bench.seed, round_number, epoch))]
            seeds += np.split(order, range(settings.batch_size, len(order), settings.batch_size))

        def structure(step: int) -> MiniBatch:
            return sample(
                bench.asker,
                bench.node_type,
                seeds[step],
                fanout,
                with_replacement=settings.replace,
                seed=bench.seed,
                step=(round_number, step),
            )

        yield from prefetched(range(steps), structure, bench.prepare, settings.prefetch)
