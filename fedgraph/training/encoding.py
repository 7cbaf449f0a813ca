"""The encoder's rows for any owners' nodes, a bounded chunk of seeds at a time."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.exchange.horizon import horizon
from fedgraph.graph.columns import size_of
from fedgraph.graph.schema import FEATURES
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.relabel import KeyTable
from fedgraph.models.relational import RelationalNetwork
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.neighbor import Seeds, fetch_columns, per_hop, sample_from
from fedgraph.training.gaps import incomplete

if TYPE_CHECKING:
    from fedgraph.exchange.asker import Asker
    from fedgraph.training.tasks.sampled import SampledBench

_BYTES_AN_EDGE = 128
_BYTES_AN_EDGE_WITH_FEATURES = 512
_FIRST_SUBGRAPHS = 64


class Encoded(NamedTuple):
    """A row for each seed, on the CPU. `hidden` is what the last linear map read."""

    rows: Tensor
    hidden: Tensor | None
    incomplete: np.ndarray | None


class _Chunk(NamedTuple):
    end: int
    inputs: Any
    places: np.ndarray


class Encoding:
    """Seeds of infinite time get that of the last event. With `capped` so do all later ones, and share a subgraph.

    The chunks that fit into `eval.chunk_mb` together are kept for the next run.
    """

    def __init__(
        self, bench: "SampledBench", node_type: str, seeds: Seeds, asker: "Asker | None" = None, capped: bool = False
    ) -> None:
        self._bench, self._type, self._asker = bench, node_type, asker or bench.asker
        self._budget = bench.run.eval.chunk_mb * 2**20
        self._kept: list[_Chunk] = []
        self._kept_bytes = 0.0
        times = seeds.times
        if times is not None and (late := ~np.isfinite(times) | capped).any():
            times = np.where(late, np.fmin(times, horizon(self._asker.caller)), times)
        numbers, firsts = KeyTable().add(seeds.keys if times is None else combine(seeds.keys, times.view(np.int64)))
        order = np.arange(len(firsts)) if times is None else np.argsort(times[firsts], kind="stable")
        self.places, rows = np.argsort(order)[numbers], firsts[order]
        self._keys, self._owners = seeds.keys[rows], seeds.owners[rows]
        self._times = None if times is None else times[rows]
        settings, fanout = bench.run.eval, bench.run.eval.fanout
        if bench.timing == "last" and not settings.estimate:
            fanout = bench.run.trainer.fanout  # type: ignore[attr-defined]  # the latest few are all that it reads
        self._options = bench.sampling(per_hop(fanout, bench.hops, "eval.fanout"))

    def __len__(self) -> int:
        return len(self._keys)

    def run(self, hidden: bool = False, flag: bool = False) -> Encoded:
        parts: Any = (None if part is None else part[self.places] for part in self.distinct(hidden, flag))
        return Encoded(*parts)

    def distinct(self, hidden: bool = False, flag: bool = False) -> Encoded:
        """The rows that `places` index."""
        encoder, rows, inner, marks = self._bench.encoder, [], [], []
        kept, start, size = iter([] if flag else list(self._kept)), 0, self._first_size()
        while start < len(self._keys):
            if (chunk := next(kept, None)) is None:
                batch, end, size = self._sample(start, size)
                chunk = self._prepare(batch, start, end)
                marks += [incomplete(self._bench, self._asker, batch)[self._type][chunk.places]] if flag else []
            if isinstance(encoder, RelationalNetwork):
                last: Any = encoder.hidden_rows(chunk.inputs, 0)
                out = encoder.module.outputs(last)[self._type]
                inner += [last[self._type].cpu()[chunk.places]] if hidden else []
            else:
                out = encoder.forward(chunk.inputs, 0)
            rows.append(out.cpu()[chunk.places])
            start = chunk.end
        return Encoded(torch.cat(rows), torch.cat(inner) if inner else None, np.concatenate(marks) if flag else None)

    def _first_size(self) -> int:
        if self._times is None:
            return len(self._keys)
        return int(np.searchsorted(self._times, np.unique(self._times)[:_FIRST_SUBGRAPHS][-1], side="right"))

    def _sample(self, start: int, size: int) -> tuple[MiniBatch, int, int]:
        """The batch, its end, and the size to try next."""
        while True:
            rows = slice(start, min(start + size, len(self._keys)))
            times = None if self._times is None else self._times[rows]
            groups = None if times is None else np.unique(times, return_inverse=True)[1]
            seeds = {self._type: Seeds(self._keys[rows], self._owners[rows], times, groups)}
            batch = sample_from(self._asker, seeds, self._options, seed=self._bench.seed, step="eval")
            share, size = self._bytes(batch) / self._budget, rows.stop - start
            if share <= 1 or size == 1:
                return fetch_columns(self._asker, batch), rows.stop, max(1, int(size * min(4, 0.7 / (share or 1))))
            size = max(1, int(size / max(2, share)))

    def _prepare(self, batch: MiniBatch, start: int, end: int) -> _Chunk:
        inputs = self._bench.encoder.inputs(batch, self._bench.device)
        chunk, total = _Chunk(end, inputs, batch.places[self._type]), self._kept_bytes + self._bytes(batch)
        if batch.complete and total <= self._budget and start == (self._kept[-1].end if self._kept else 0):
            self._kept, self._kept_bytes = [*self._kept, chunk], total
        return chunk

    def _bytes(self, batch: MiniBatch) -> float:
        encoder, total = self._bench.encoder, 0.0
        for name, nodes in batch.nodes.items():
            own = self._bench.partition.nodes[name]
            stored = size_of(own.columns[FEATURES]) / max(own.own, 1) if FEATURES in own.columns else 0
            total += len(nodes.keys) * (stored + 8 * getattr(encoder, "hidden", 256))
        an_edge = _BYTES_AN_EDGE_WITH_FEATURES if encoder.edge_columns else _BYTES_AN_EDGE
        return total + an_edge * sum(len(edges.sources) for edges in batch.edges.values())
