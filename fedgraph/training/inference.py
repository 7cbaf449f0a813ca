"""Runs a network for many nodes within a memory budget, for evaluation and prediction.

`LayerwiseInference` serves node labels on a plain graph, and computes each node of the neighbourhood once a layer.
`BatchInference` serves types, times and the ends of edges, and runs all layers on one batch of seeds after another.
Both have their chunks cut by a `ChunkPlanner`, and give `NodeOutputs`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.graph.columns import size_of, spec_of
from fedgraph.graph.schema import DEGREE, EDGE_STATISTICS, FEATURES, UNRESOLVED
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.runtime import release_spare_memory
from fedgraph.kernels.segments import filter_offsets
from fedgraph.models.base import Model, Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.conv.sign import Sign
from fedgraph.models.conv.stack import Block, LayeredModel, LayeredNetwork
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import BatchNeighborSource, NeighborSource, fetch_columns, sample, sample_from
from fedgraph.sampling.neighborhood import sample_neighborhood
from fedgraph.sampling.parts import part_source
from fedgraph.training.chunks import ChunkPlanner, LayerRows
from fedgraph.training.interfaces import TaskData
from fedgraph.training.recording import BatchRows
from fedgraph.workers import SlowProgress

_EDGE_BYTES = 128  # indices, weights and attention scores
_EDGE_BYTES_WITH_FEATURES = 512
_MANY_NODES = 10_000
_FIRST_SUBGRAPHS = 64


class NodeOutputs(NamedTuple):
    """The result of inference: a row for each seed, on the CPU.

    Attributes:
        outputs: The network's outputs.
        hidden: What its last linear map read, if that was asked for.
        incomplete: Marks for the seeds whose neighbourhood lacks a peer's part, if they were asked for.
    """

    outputs: Tensor
    hidden: Tensor | None
    incomplete: np.ndarray | None


def check_embeddings(model: Model) -> None:
    """Raise `InputError` unless `model` has hidden rows to give as embeddings."""
    has_hidden_layer = isinstance(model, LayeredModel) and (model.layers > 1 or model.residual)
    if not has_hidden_layer and not isinstance(model, Sign):
        raise InputError("embeddings=true needs a built-in model with at least two layers.")


def incomplete_seeds(data: TaskData, dist_graph: DistGraph, batch: MiniBatch) -> dict[str, np.ndarray]:
    """Mark, by type, the seeds that read a lost node, or a node whose edges to an absent owner were never resolved.

    Args:
        data: Gives the network and its number of hops.
        dist_graph: The graph that `batch` was sampled from.
        batch: The seeds' neighbourhood, with its lost nodes marked.
    """
    short = {name: np.zeros(len(nodes.keys), bool) for name, nodes in batch.nodes.items()}
    for name, nodes in batch.nodes.items():
        if UNRESOLVED in dist_graph.partition.schema.nodes[name]:
            _, firsts, places = np.unique(nodes.keys, return_index=True, return_inverse=True)
            rows, _ = dist_graph.for_columns([UNRESOLVED]).rows({name: nodes.refs(firsts)})
            short[name] = np.asarray(rows[name][UNRESOLVED])[places]
    # A missing edge changes a node's first layer, and also its input if the model reads degrees.
    reads_degrees = not {DEGREE, EDGE_STATISTICS}.isdisjoint(data.network.columns)
    marked = {name: nodes.lost | short[name] & reads_degrees for name, nodes in batch.nodes.items()}
    for _ in range(data.hops):
        earlier = marked
        marked = {name: marks | short[name] for name, marks in earlier.items()}
        for edge_type, edges in batch.edges.items():
            reads_marked = np.diff(filter_offsets(edges.indptr, earlier[edge_type.source][edges.sources])) > 0
            marked[edge_type.target][: len(reads_marked)] |= reads_marked
    return {name: marks[: batch.nodes[name].within[0]] for name, marks in marked.items()}


def chunk_planner(data: TaskData, encoder: Network) -> ChunkPlanner:
    """Return a planner for running `encoder` on whole subgraphs, within the `eval.chunk_mb` of the run of `data`."""
    row_bytes = {}
    for name, nodes in data.partition.nodes.items():
        stored = size_of(nodes.columns[FEATURES]) / max(nodes.own, 1) if FEATURES in nodes.columns else 0
        row_bytes[name] = stored + 8 * getattr(encoder, "hidden", 256)
    edge_bytes = _EDGE_BYTES_WITH_FEATURES if encoder.edge_columns else _EDGE_BYTES
    return ChunkPlanner(data.run.eval.chunk_mb * 2**20, row_bytes, edge_bytes)


class LayerwiseInference:
    """Computes the outputs of own nodes from their L-hop neighbourhood, on a graph of one type.

    The neighbourhood's structure is fetched once. If all fits in one chunk, its features are kept too. If not, a
    built-in model runs layer by layer, and any other runs whole, on as many seeds at a time as fit.

    Args:
        data: The network, the graph and the `eval` config.
        seeds: The local ids of own nodes of the target's type.
        whole: If those are one worker's part, the seeds of all. Each then samples the neighbours that it would there.
    """

    def __init__(self, data: TaskData, seeds: np.ndarray, whole: Seeds | None = None) -> None:
        self._data = data
        self._whole = whole
        self._seeds = seeds
        self._type = data.target.node_type
        self._fanout = data.run.model.per_hop(data.run.eval_fanout(data.partition.schema), "eval.fanout", data.hops)
        self._structure: MiniBatch | None = None
        self._inputs: Any = None
        self._rows: Any = data.dist_graph
        features = data.dist_graph.partition.nodes[self._type].columns[FEATURES]
        if isinstance(data.network, LayeredNetwork):
            row_bytes = size_of(features) / max(len(features), 1) + 8 * data.network.hidden
            edge_bytes = _EDGE_BYTES
        else:
            # Nothing is known of the module, so assume dense rows and a message as wide for every edge.
            row_bytes = 4 * spec_of(features).shape[0]
            edge_bytes = _EDGE_BYTES + int(row_bytes)
        by_type = dict.fromkeys(data.partition.nodes, row_bytes)
        self._planner = ChunkPlanner(data.run.eval.chunk_mb * 2**20, by_type, edge_bytes)

    def run(self, embed: bool = False, mark_incomplete: bool = False) -> NodeOutputs:
        """Run the network as it is now. `embed` asks for `hidden`, and `mark_incomplete` for `incomplete`."""
        data = self._data
        if self._structure is None or not self._structure.complete:
            if len(self._seeds) >= _MANY_NODES:
                release_spare_memory()
            graph: NeighborSource = data.dist_graph
            if self._whole is not None:
                options = SamplerOptions(self._fanout)
                graph = part_source(graph, {self._type: self._whole}, options, seed=data.seed, step="eval")
            self._structure = sample_neighborhood(graph, self._seeds, self._fanout, seed=data.seed, step="eval")
        structure = self._structure
        if data.recording is not None and data.recording.batches is not None:
            data.recording.batches.append(fetch_columns(data.dist_graph, structure))
            self._rows = BatchRows(data.recording.batches[-1])
        lost = structure.nodes[self._type].lost.copy()  # each method below adds the nodes whose owner it skipped
        hidden = marks = None
        if self._planner.cost(structure) <= self._planner.budget and not embed:
            outputs = self._at_once(structure, lost)
        elif isinstance(data.network, LayeredNetwork):
            outputs, hidden = self._by_layers(data.network, structure, lost, embed)
        else:
            outputs = self._by_seeds(structure, lost)
        if mark_incomplete:
            nodes = {self._type: replace(structure.nodes[self._type], lost=lost)}
            marks = incomplete_seeds(data, data.dist_graph, replace(structure, nodes=nodes))[self._type]
        return NodeOutputs(outputs, hidden, marks)

    def _at_once(self, structure: MiniBatch, lost: np.ndarray) -> Tensor:
        inputs = self._inputs
        if inputs is None:
            batch = fetch_columns(self._rows, structure)
            lost[:] = batch.nodes[self._type].lost
            inputs = self._data.network.inputs(batch, self._data.device)
            self._inputs = inputs if batch.complete else None
        return self._data.network.forward(inputs, 0).cpu()

    def _by_seeds(self, structure: MiniBatch, lost: np.ndarray) -> Tensor:
        data = self._data
        known = BatchNeighborSource(data.dist_graph.partition, structure)

        def around(rows: slice) -> MiniBatch:
            return sample(known, self._type, self._seeds[rows], self._fanout)

        outputs = []
        for _, batch in self._planner.seed_chunks(around, slice(0, len(self._seeds)), len(self._seeds), adaptive=False):
            batch = fetch_columns(self._rows, batch)
            if not batch.complete:
                nodes = batch.nodes[self._type]
                lost |= np.isin(structure.nodes[self._type].keys, nodes.keys[nodes.lost])
            outputs.append(data.network.forward(data.network.inputs(batch, data.device), 0).cpu())
        return torch.cat(outputs)

    def _by_layers(
        self, network: LayeredNetwork, structure: MiniBatch, lost: np.ndarray, embed: bool
    ) -> tuple[Tensor, Tensor | None]:
        data = self._data
        nodes = structure.nodes[self._type]
        (edges,) = structure.edges.values()
        degrees = np.zeros(len(lost), np.int64) if DEGREE in network.columns else None
        seeds = np.arange(nodes.within[0])
        hidden = None
        layers = []
        with ExitStack() as stack:
            for layer, hop in enumerate(reversed(range(data.hops))):
                targets, sources = nodes.within[hop : hop + 2]
                if sources >= _MANY_NODES:
                    release_spare_memory()  # this layer's chunks have other sizes than what came before
                budget = self._planner.budget if hop else np.inf
                layers.append(stack.enter_context(closing(LayerRows(targets, budget, data.context.folder))))
                for rows, chunk in self._planner.layer_chunks(self._type, edges, targets, sources):
                    if layer == 0:
                        fetched, missing = self._rows.rows({self._type: nodes.refs(rows)})
                        lost[rows[missing.get(self._type, [])]] = True
                        if degrees is not None:
                            degrees[rows] = np.asarray(fetched[self._type][DEGREE])
                    chunk = chunk.without(lost[rows]) if lost[rows].any() else chunk
                    block = Block(chunk, nodes.keys[rows], None if degrees is None else degrees[rows], data.device)
                    x = layers[-2].take(rows).to(data.device) if layer else network.features(fetched[self._type], block)
                    layers[-1].append(network.layer(layer, x, block))
                if layer:
                    hidden = layers[-2].take(seeds) if embed and not hop else None
                    layers[-2].close()
            last = layers[-1].take(seeds)
        if network.classifier is None:
            return last, hidden
        return network.classifier(last.to(data.device)).cpu(), last if embed else None


class _Chunk(NamedTuple):
    """The inputs for the seeds before `end`, and their `places` among the outputs. `cost` is in bytes."""

    end: int
    inputs: Any
    places: np.ndarray
    cost: float


class BatchInference:
    """Computes an encoder's outputs for any owners' nodes, one batch of seeds at a time.

    Equal seeds are computed once, and seeds of one time share a subgraph. The first chunks, as far as they fit into
    `eval.chunk_mb` together, are kept for the next run. Its length is the number of distinct seeds.

    Args:
        data: The device, the run's seed and the `eval` config.
        encoder: The part of the network that reads the graph.
        dist_graph: The graph to sample from.
        options: How to sample.
        node_type: The seeds' type.
        seeds: The nodes, with finite times if they have any. Their `groups` are not read.

    Attributes:
        places: For each of `seeds`, its row in the result of `run_distinct`.
    """

    def __init__(
        self,
        data: TaskData,
        encoder: Network,
        dist_graph: DistGraph,
        options: SamplerOptions,
        node_type: str,
        seeds: Seeds,
    ) -> None:
        self._data = data
        self._encoder = encoder
        self._dist_graph = dist_graph
        self._options = options
        self._type = node_type
        self._kept: list[_Chunk] = []

        times = seeds.times
        numbers, firsts = KeyTable().add(seeds.keys if times is None else combine(seeds.keys, times.view(np.int64)))
        order = np.arange(len(firsts)) if times is None else np.argsort(times[firsts], kind="stable")
        self.places = np.argsort(order)[numbers]
        rows = firsts[order]
        self._seeds = Seeds(seeds.keys[rows], seeds.owners[rows], None if times is None else times[rows])

        self._planner = chunk_planner(data, encoder)

    def __len__(self) -> int:
        return len(self._seeds.keys)

    def run(self, embed: bool = False, mark_incomplete: bool = False) -> NodeOutputs:
        """Run the encoder as it is now. `embed` asks for `hidden`, and `mark_incomplete` for `incomplete`."""
        parts = self.run_distinct(embed, mark_incomplete)
        return NodeOutputs._make(None if part is None else part[self.places] for part in parts)

    def run_distinct(self, embed: bool = False, mark_incomplete: bool = False) -> NodeOutputs:
        """Like `run` with `embed` and `mark_incomplete`, but with a row for each distinct seed.

        `places` index these.
        """
        outputs, hidden, marks = [], [], []
        for chunk, incomplete in self._chunks(mark_incomplete):
            if isinstance(self._encoder, RelationalNetwork):
                last: Any = self._encoder.hidden_rows(chunk.inputs, 0)
                rows = self._encoder.module.outputs(last)[self._type]
                if embed:
                    hidden.append(last[self._type].cpu()[chunk.places])
            else:
                rows = self._encoder.forward(chunk.inputs, 0)
            outputs.append(rows.cpu()[chunk.places])
            if incomplete is not None:
                marks.append(incomplete[self._type][chunk.places])
        all_marks = np.concatenate(marks) if marks else None
        return NodeOutputs(torch.cat(outputs), torch.cat(hidden) if hidden else None, all_marks)

    def subgraph(self) -> MiniBatch:
        """Sample all the seeds as one batch, with its columns."""
        return fetch_columns(self._dist_graph, self._sample(slice(0, len(self))))

    def _chunks(self, mark_incomplete: bool) -> Iterator[tuple[_Chunk, dict[str, np.ndarray] | None]]:
        """The kept chunks, then new ones. Marks need a chunk's structure, so with them all chunks are new."""
        kept = [] if mark_incomplete else self._kept
        yield from ((chunk, None) for chunk in kept)
        rest = slice(kept[-1].end if kept else 0, len(self))
        progress = SlowProgress(f"{self._data.partition.name} has scored %d of {len(self)} neighbourhoods.")
        for rows, batch in self._planner.seed_chunks(self._sample, rest, self._first_size(), adaptive=True):
            progress.at(rows.start)
            batch = fetch_columns(self._dist_graph, batch)
            if (recording := self._data.recording) is not None and recording.batches is not None:
                recording.batches.append(batch)
            inputs = self._encoder.inputs(batch, self._data.device)
            chunk = _Chunk(rows.stop, inputs, batch.places[self._type], self._planner.cost(batch))
            is_next = rows.start == (self._kept[-1].end if self._kept else 0)
            if batch.complete and is_next and sum(part.cost for part in [*self._kept, chunk]) <= self._planner.budget:
                self._kept.append(chunk)
            yield chunk, incomplete_seeds(self._data, self._dist_graph, batch) if mark_incomplete else None

    def _first_size(self) -> int:
        """How many seeds to try first: all, or with times those of the first few subgraphs."""
        if (times := self._seeds.times) is None:
            return len(self)
        return int(np.searchsorted(times, np.unique(times)[:_FIRST_SUBGRAPHS][-1], side="right"))

    def _sample(self, rows: slice) -> MiniBatch:
        times = None if self._seeds.times is None else self._seeds.times[rows]
        groups = None if times is None else np.unique(times, return_inverse=True)[1]
        seeds = {self._type: Seeds(self._seeds.keys[rows], self._seeds.owners[rows], times, groups)}
        return sample_from(self._dist_graph, seeds, self._options, seed=self._data.seed, step="eval")
