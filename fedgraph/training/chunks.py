"""Keeps inference within `eval.chunk_mb`: cuts its work into chunks, and spills a large layer's outputs to disk."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from fedgraph.files import make_folder, writing
from fedgraph.graph.columns import Piece, merge
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import copy_segments
from fedgraph.sampling.base import MiniBatch, SampledEdges

_WINDOWS_IN_BUDGET = 4


class ChunkPlanner(NamedTuple):
    """Estimates the memory that running a network takes, and cuts the work into chunks that fit.

    Attributes:
        budget: The bytes that one chunk may take.
        row_bytes: The bytes that one node takes, by node type.
        edge_bytes: The bytes that one edge takes.
    """

    budget: float
    row_bytes: dict[str, float]
    edge_bytes: int

    def cost(self, batch: MiniBatch) -> float:
        """The bytes that running the network on `batch` takes."""
        rows = sum(len(nodes.keys) * self.row_bytes[name] for name, nodes in batch.nodes.items())
        return rows + self.edge_bytes * sum(len(edges.sources) for edges in batch.edges.values())

    def seed_chunks(
        self, sample: Callable[[slice], MiniBatch], seeds: slice, size: int, adaptive: bool
    ) -> Iterator[tuple[slice, MiniBatch]]:
        """Cut seeds into runs whose whole neighbourhood fits. A single seed is a chunk even if it does not.

        Args:
            sample: Gives the structure around a run of seeds. One that is too large is dropped for a shorter one.
            seeds: The positions of the seeds to cover.
            size: How many seeds to try first.
            adaptive: Whether the size follows the last cost, up and down, which wastes fewer RPCs. Otherwise it is
                only ever halved.

        Yields:
            Each run, in order, with its structure.
        """
        start = seeds.start
        while start < seeds.stop:
            rows = slice(start, min(start + size, seeds.stop))
            batch = sample(rows)
            count = rows.stop - start
            load = self.cost(batch) / self.budget
            if load > 1 and count > 1:
                size = max(1, int(count / max(2, load))) if adaptive else -(-size // 2)
                continue
            yield rows, batch
            start = rows.stop
            if adaptive:
                size = max(1, int(count * min(4, 0.7 / (load or 1))))

    def layer_chunks(
        self, node_type: str, edges: SampledEdges, targets: int, sources: int
    ) -> Iterator[tuple[np.ndarray, SampledEdges]]:
        """Cut one layer's targets into runs that fit.

        Args:
            node_type: The type of all nodes.
            edges: The edges of the whole neighbourhood.
            targets: The layer computes so many of the first nodes.
            sources: It reads so many of the first nodes.

        Yields:
            For each run, the rows that it reads (targets first) and its edges among those.
        """
        indptr = edges.indptr[: targets + 1]
        if sources * self.row_bytes[node_type] <= self.budget / 2:
            costs = indptr * (2.0 * self.edge_bytes)
        else:  # every edge may bring a row of its own
            costs = (indptr + np.arange(targets + 1)) * (self.edge_bytes + self.row_bytes[node_type])
        start = 0
        while start < targets:
            end = max(start + 1, int(np.searchsorted(costs, costs[start] + self.budget, side="right")) - 1)
            table = KeyTable(np.arange(start, end))
            relabelled, _ = table.add(edges.sources[indptr[start] : indptr[end]])
            yield table.keys, replace(edges.into(start, end), sources=relabelled)
            start = end


@dataclass
class LayerRows:
    """One layer's outputs for a whole neighbourhood, which may be far larger than the client's own partition.

    Attributes:
        count: The number of rows, which arrive in order.
        budget: If they exceed so many bytes, they go to a nameless file.
        folder: Where that file is made.
    """

    count: int
    budget: float
    folder: Path

    def __post_init__(self) -> None:
        self._rows = np.empty((0, 0), np.float32)
        self._filled = 0
        self._file: IO[bytes] | None = None

    def append(self, rows: torch.Tensor) -> None:
        """Store the next `rows`."""
        given = rows.cpu().contiguous().numpy()
        if not self._filled:
            spills = self.count * given[0].nbytes > self.budget
            self._rows = np.empty((0 if spills else self.count, given.shape[1]), given.dtype)
            if spills:
                make_folder(self.folder)
                with writing(self.folder):
                    self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        if self._file is None:
            self._rows[self._filled : self._filled + len(given)] = given
        else:
            with writing(self.folder):
                self._file.write(given.data)
                self._file.flush()
        self._filled += len(given)

    def take(self, rows: np.ndarray) -> torch.Tensor:
        """A copy of these `rows`. A file is mapped a window at a time, so that only so much of it is ever resident."""
        if self._file is None:
            return torch.from_numpy(merge(len(rows), [Piece(self._rows, rows, np.arange(len(rows)))]))
        out = np.empty((len(rows), self._rows.shape[1]), self._rows.dtype)
        row_bytes = out.shape[1] * out.itemsize
        size = max(1, int(self.budget / _WINDOWS_IN_BUDGET / row_bytes))
        order = np.argsort(rows)
        windows, firsts = np.unique(rows[order] // size, return_index=True)
        for start, places in zip((windows * size).tolist(), np.split(order, firsts[1:]), strict=False):
            shape = (min(size, self.count - start), out.shape[1])
            window = np.memmap(self._file, out.dtype, "r", start * row_bytes, shape)
            copy_segments(window, rows[places] - start, np.ones_like(places), out, places)
        return torch.from_numpy(out)

    def close(self) -> None:
        """Free the memory and the file."""
        self._rows = self._rows[:0].copy()
        if self._file is not None:
            self._file.close()
