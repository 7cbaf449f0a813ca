"""Which predictions lack a part of their neighbourhood, because its owner was away.

One layer's outputs for a whole neighbourhood, which may be far larger than the client's own partition.

A model's outputs for own nodes, from their L-hop neighbourhood, in chunks of bounded memory.

The encoder's rows for any owners' nodes, a bounded chunk of seeds at a time.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.services.nodes import horizon
from fedgraph.files import make_folder, writing
from fedgraph.graph.columns import Piece, merge, size_of, spec_of
from fedgraph.graph.schema import DEGREE, FEATURES, UNRESOLVED
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.runtime import release_spare_memory
from fedgraph.kernels.segments import copy_segments, filter_offsets
from fedgraph.models.base import Model
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.conv.stack import Block, LayeredModel, LayeredNetwork
from fedgraph.models.ops.linear import as_input
from fedgraph.sampling.base import MiniBatch, SampledEdges, Seeds, per_hop
from fedgraph.sampling.neighbor import Remembered, fetch_columns, sample, sample_from
from fedgraph.training.interfaces import EvalConfig

if TYPE_CHECKING:
    from fedgraph.training.interfaces import TaskData


def incomplete(data: "TaskData", dist_graph: DistGraph, batch: MiniBatch) -> dict[str, np.ndarray]:
    """Marks for the seeds that read a lost node, or a node whose edges to an absent owner were never resolved."""
    short = {name: np.zeros(len(nodes.keys), bool) for name, nodes in batch.nodes.items()}
    for name, nodes in batch.nodes.items():
        if UNRESOLVED in dist_graph.partition.schema.nodes[name]:
            _, firsts, places = np.unique(nodes.keys, return_index=True, return_inverse=True)
            rows, _ = dist_graph.for_columns([UNRESOLVED]).rows({name: nodes.refs(firsts)})
            short[name] = np.asarray(rows[name][UNRESOLVED])[places]
    # A missing edge changes a node's first layer, and also its input if the model reads degrees.
    marked = {name: nodes.lost | short[name] & (DEGREE in data.network.columns) for name, nodes in batch.nodes.items()}
    for _ in range(data.hops):
        earlier, marked = marked, {name: marks | short[name] for name, marks in marked.items()}
        for edge_type, edges in batch.edges.items():
            reads_marked = np.diff(filter_offsets(edges.indptr, earlier[edge_type.source][edges.sources])) > 0
            marked[edge_type.target][: len(reads_marked)] |= reads_marked
    return {name: marks[: batch.nodes[name].within[0]] for name, marks in marked.items()}


_WINDOWS_IN_BUDGET = 4


class LayerRows:
    """`count` rows that arrive in order. If they exceed `budget` bytes, they go to a nameless file in `folder`."""

    def __init__(self, count: int, budget: float, folder: Path) -> None:
        self._count, self._budget, self._folder = count, budget, folder
        self._rows, self._filled = np.empty((0, 0), np.float32), 0
        self._file: IO[bytes] | None = None

    def append(self, rows: Tensor) -> None:
        given = rows.cpu().contiguous().numpy()
        if not self._filled:
            spills = self._count * given[0].nbytes > self._budget
            self._rows = np.empty((0 if spills else self._count, given.shape[1]), given.dtype)
            if spills:
                make_folder(self._folder)
                with writing(self._folder):
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        if self._file is None:
            self._rows[self._filled : self._filled + len(given)] = given
        else:
            with writing(self._folder):
                self._file.write(given.data)
                self._file.flush()
        self._filled += len(given)

    def take(self, rows: np.ndarray) -> Tensor:
        """The file is mapped a window at a time, so that only so much of it is ever resident."""
        if self._file is None:
            return torch.from_numpy(merge(len(rows), [Piece(self._rows, rows, np.arange(len(rows)))]))
        out = np.empty((len(rows), self._rows.shape[1]), self._rows.dtype)
        row_bytes = out.shape[1] * out.itemsize
        size = max(1, int(self._budget / _WINDOWS_IN_BUDGET / row_bytes))
        order = np.argsort(rows)
        windows, firsts = np.unique(rows[order] // size, return_index=True)
        for start, places in zip((windows * size).tolist(), np.split(order, firsts[1:]), strict=False):
            shape = (min(size, self._count - start), out.shape[1])
            window = np.memmap(self._file, out.dtype, "r", start * row_bytes, shape)
            copy_segments(window, rows[places] - start, np.ones_like(places), out, places)
        return torch.from_numpy(out)

    def close(self) -> None:
        self._rows = self._rows[:0].copy()
        if self._file is not None:
            self._file.close()


if TYPE_CHECKING:
    from fedgraph.training.tasks.node import NodeData

_BYTES_AN_EDGE = 128  # indices, weights and attention scores
_MANY_SEEDS = 10_000


def check_embeddings(model: Model) -> None:
    if not isinstance(model, LayeredModel) or model.layers < 2:
        raise InputError("embeddings=true needs a built-in model with at least two layers.")


class Inferred(NamedTuple):
    """[seeds, width] tensors on the CPU. `lost` marks the nodes of `structure` whose owner was skipped."""

    outputs: Tensor
    embeddings: Tensor | None
    structure: MiniBatch
    lost: np.ndarray


class Inference:
    """The neighbourhood's structure is fetched once. Its features are kept too if they fit in one chunk."""

    def __init__(self, data: "NodeData", seeds: np.ndarray, settings: EvalConfig) -> None:
        self._data, self._seeds = data, seeds
        self._fanout = per_hop(settings.fanout, data.hops, "eval.fanout")
        self._budget = settings.chunk_mb * 2**20
        self._structure: MiniBatch | None = None
        self._inputs: Any = None
        features = data.dist_graph.partition.nodes[data.node_type].columns[FEATURES]
        if isinstance(data.network, LayeredNetwork):
            self._row_bytes = size_of(features) / max(len(features), 1) + 8 * data.network.hidden
            self._edge_bytes = _BYTES_AN_EDGE
        else:
            # Nothing is known of the module, so assume dense rows and a message as wide for every edge.
            self._row_bytes = 4 * spec_of(features).shape[0]
            self._edge_bytes = _BYTES_AN_EDGE + int(self._row_bytes)

    @torch.no_grad()
    def run(self, embed: bool = False) -> Inferred:
        data, network = self._data, self._data.network
        network.module.eval()
        if self._structure is None or not self._structure.complete:
            if len(self._seeds) >= _MANY_SEEDS:
                release_spare_memory()
            self._structure = sample(
                data.dist_graph, data.node_type, self._seeds, self._fanout, seed=data.seed, step="eval"
            )
        structure = self._structure
        lost = structure.nodes[structure.seed_type].lost
        if self._fits(structure) and not embed:
            inputs = self._inputs
            if inputs is None:
                batch = fetch_columns(data.dist_graph, structure)
                inputs, lost = network.inputs(batch, data.device), batch.nodes[batch.seed_type].lost
                self._inputs = inputs if batch.complete else None
            return Inferred(network.forward(inputs, 0).cpu(), None, structure, lost)
        if isinstance(network, LayeredNetwork):
            return self._by_layers(network, structure, embed)
        return self._by_seeds(structure)

    def _fits(self, batch: MiniBatch) -> bool:
        nodes = sum(len(of_type.keys) for of_type in batch.nodes.values())
        edges = sum(len(of_type.sources) for of_type in batch.edges.values())
        return nodes * self._row_bytes + edges * self._edge_bytes <= self._budget

    def _by_seeds(self, structure: MiniBatch) -> Inferred:
        """A module that cannot be taken apart is run whole, on as many seeds at a time as fit."""
        data, nodes = self._data, structure.nodes[structure.seed_type]
        known, outputs, lost = Remembered(data.dist_graph.partition, structure), [], nodes.lost.copy()
        start, size = 0, len(self._seeds)
        while start < len(self._seeds):
            batch = sample(known, data.node_type, self._seeds[start : start + size], self._fanout)
            if size > 1 and not self._fits(batch):
                size = -(-size // 2)
                continue
            batch = fetch_columns(data.dist_graph, batch)
            if not batch.complete:
                part = batch.nodes[batch.seed_type]
                lost |= np.isin(nodes.keys, part.keys[part.lost])
            outputs.append(data.network.forward(data.network.inputs(batch, data.device), 0).cpu())
            start += size
        return Inferred(torch.cat(outputs), None, structure, lost)

    def _by_layers(self, network: LayeredNetwork, structure: MiniBatch, embed: bool) -> Inferred:
        data = self._data
        nodes, (edges,) = structure.nodes[structure.seed_type], structure.edges.values()
        lost = nodes.lost.copy()
        degrees = np.zeros(len(lost), np.int64) if DEGREE in network.columns else None
        seeds, embeddings, layers = np.arange(nodes.within[0]), None, []
        with ExitStack() as stack:
            for layer, hop in enumerate(reversed(range(data.hops))):
                rows_of_layer = LayerRows(nodes.within[hop], self._budget if hop else np.inf, data.context.folder)
                layers.append(stack.enter_context(closing(rows_of_layer)))
                for rows, chunk in self._chunks(edges, nodes.within[hop], nodes.within[hop + 1]):
                    if layer == 0:
                        fetched, missing = data.dist_graph.rows({structure.seed_type: nodes.refs(rows)})
                        lost[rows[missing.get(structure.seed_type, [])]] = True
                        x = as_input(fetched[structure.seed_type][FEATURES], data.device)
                        if degrees is not None:
                            degrees[rows] = np.asarray(fetched[structure.seed_type][DEGREE])
                    else:
                        x = layers[-2].take(rows).to(data.device)
                    chunk = chunk.without(lost[rows]) if lost[rows].any() else chunk
                    block = Block(chunk, nodes.keys[rows], None if degrees is None else degrees[rows], data.device)
                    layers[-1].append(network.layer(layer, x, block))
                if layer:
                    embeddings = layers[-2].take(seeds) if embed and not hop else None
                    layers[-2].close()
            return Inferred(layers[-1].take(seeds), embeddings, structure, lost)

    def _chunks(self, edges: SampledEdges, targets: int, sources: int) -> Iterator[tuple[np.ndarray, SampledEdges]]:
        """Runs of targets, each with the rows that it reads (targets first) and its edges among those."""
        indptr = edges.indptr[: targets + 1]
        if sources * self._row_bytes <= self._budget / 2:
            costs = indptr * (2.0 * self._edge_bytes)
        else:  # every edge may bring a row of its own
            costs = (indptr + np.arange(targets + 1)) * (self._edge_bytes + self._row_bytes)
        start = 0
        while start < targets:
            end = max(start + 1, int(np.searchsorted(costs, costs[start] + self._budget, side="right")) - 1)
            table = KeyTable(np.arange(start, end))
            relabelled, _ = table.add(edges.sources[indptr[start] : indptr[end]])
            yield table.keys, replace(edges.into(start, end), sources=relabelled)
            start = end


if TYPE_CHECKING:
    from fedgraph.exchange.dist_graph import DistGraph
    from fedgraph.training.tasks.sampled import SampledData

_BYTES_AN_EDGE_WITH_FEATURES = 512
_FIRST_SUBGRAPHS = 64


class NodeOutputs(NamedTuple):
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
        self,
        data: "SampledData",
        node_type: str,
        seeds: Seeds,
        dist_graph: "DistGraph | None" = None,
        capped: bool = False,
    ) -> None:
        self._data, self._type, self._dist_graph = data, node_type, dist_graph or data.dist_graph
        self._budget = data.run.eval.chunk_mb * 2**20
        self._kept: list[_Chunk] = []
        self._kept_bytes = 0.0
        times = seeds.times
        if times is not None and (late := ~np.isfinite(times) | capped).any():
            times = np.where(late, np.fmin(times, horizon(self._dist_graph.partition, self._dist_graph.peers)), times)
        numbers, firsts = KeyTable().add(seeds.keys if times is None else combine(seeds.keys, times.view(np.int64)))
        order = np.arange(len(firsts)) if times is None else np.argsort(times[firsts], kind="stable")
        self.places, rows = np.argsort(order)[numbers], firsts[order]
        self._keys, self._owners = seeds.keys[rows], seeds.owners[rows]
        self._times = None if times is None else times[rows]
        settings, fanout = data.run.eval, data.run.eval.fanout
        if data.timing == "last" and not settings.estimate:
            fanout = data.run.trainer.fanout  # type: ignore[attr-defined]  # the latest few are all that it reads
        self._options = data.sampling(per_hop(fanout, data.hops, "eval.fanout"))

    def __len__(self) -> int:
        return len(self._keys)

    def run(self, hidden: bool = False, mark_incomplete: bool = False) -> NodeOutputs:
        parts: Any = (None if part is None else part[self.places] for part in self.distinct(hidden, mark_incomplete))
        return NodeOutputs(*parts)

    def distinct(self, hidden: bool = False, mark_incomplete: bool = False) -> NodeOutputs:
        """The rows that `places` index."""
        encoder, rows, inner, marks = self._data.encoder, [], [], []
        kept, start, size = iter([] if mark_incomplete else list(self._kept)), 0, self._first_size()
        while start < len(self._keys):
            if (chunk := next(kept, None)) is None:
                batch, end, size = self._sample(start, size)
                chunk = self._prepare(batch, start, end)
                marks += (
                    [incomplete(self._data, self._dist_graph, batch)[self._type][chunk.places]]
                    if mark_incomplete
                    else []
                )
            if isinstance(encoder, RelationalNetwork):
                last: Any = encoder.hidden_rows(chunk.inputs, 0)
                out = encoder.module.outputs(last)[self._type]
                inner += [last[self._type].cpu()[chunk.places]] if hidden else []
            else:
                out = encoder.forward(chunk.inputs, 0)
            rows.append(out.cpu()[chunk.places])
            start = chunk.end
        return NodeOutputs(
            torch.cat(rows), torch.cat(inner) if inner else None, np.concatenate(marks) if mark_incomplete else None
        )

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
            batch = sample_from(self._dist_graph, seeds, self._options, seed=self._data.seed, step="eval")
            share, size = self._bytes(batch) / self._budget, rows.stop - start
            if share <= 1 or size == 1:
                return fetch_columns(self._dist_graph, batch), rows.stop, max(1, int(size * min(4, 0.7 / (share or 1))))
            size = max(1, int(size / max(2, share)))

    def _prepare(self, batch: MiniBatch, start: int, end: int) -> _Chunk:
        inputs = self._data.encoder.inputs(batch, self._data.device)
        chunk, total = _Chunk(end, inputs, batch.places[self._type]), self._kept_bytes + self._bytes(batch)
        if batch.complete and total <= self._budget and start == (self._kept[-1].end if self._kept else 0):
            self._kept, self._kept_bytes = [*self._kept, chunk], total
        return chunk

    def _bytes(self, batch: MiniBatch) -> float:
        encoder, total = self._data.encoder, 0.0
        for name, nodes in batch.nodes.items():
            own = self._data.partition.nodes[name]
            stored = size_of(own.columns[FEATURES]) / max(own.own, 1) if FEATURES in own.columns else 0
            total += len(nodes.keys) * (stored + 8 * getattr(encoder, "hidden", 256))
        an_edge = _BYTES_AN_EDGE_WITH_FEATURES if encoder.edge_columns else _BYTES_AN_EDGE
        return total + an_edge * sum(len(edges.sources) for edges in batch.edges.values())
