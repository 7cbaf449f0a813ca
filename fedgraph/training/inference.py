"""A model's outputs for own nodes, from their L-hop neighbourhood, in chunks of bounded memory."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.errors import InputError
from fedgraph.graph.columns import size_of, spec_of
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.kernels.memory import release_spare_memory
from fedgraph.kernels.relabel import KeyTable
from fedgraph.models import Model
from fedgraph.models.block import Block
from fedgraph.models.layered import LayeredModel, LayeredNetwork
from fedgraph.models.sparse import as_input
from fedgraph.sampling.batch import MiniBatch, SampledEdges
from fedgraph.sampling.neighbor import Fanout, Remembered, fetch_columns, per_hop, sample
from fedgraph.settings import Count, Positive, Settings
from fedgraph.training.layer_rows import LayerRows

if TYPE_CHECKING:
    from fedgraph.training.tasks.node import NodeBench

_BYTES_AN_EDGE = 128  # indices, weights and attention scores
_MANY_SEEDS = 10_000


class Evaluation(Settings):
    every: Count
    fanout: Fanout
    chunk_mb: Positive

    @property
    def estimate(self) -> bool:
        return self.fanout != -1 if isinstance(self.fanout, int) else set(self.fanout) != {-1}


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

    def __init__(self, bench: "NodeBench", seeds: np.ndarray, settings: Evaluation) -> None:
        self._bench, self._seeds = bench, seeds
        self._fanout = per_hop(settings.fanout, bench.hops, "eval.fanout")
        self._budget = settings.chunk_mb * 2**20
        self._structure: MiniBatch | None = None
        self._inputs: Any = None
        features = bench.asker.partition.nodes[bench.node_type].columns[FEATURES]
        if isinstance(bench.network, LayeredNetwork):
            self._row_bytes = size_of(features) / max(len(features), 1) + 8 * bench.network.hidden
            self._edge_bytes = _BYTES_AN_EDGE
        else:
            # Nothing is known of the module, so assume dense rows and a message as wide for every edge.
            self._row_bytes = 4 * spec_of(features).shape[0]
            self._edge_bytes = _BYTES_AN_EDGE + int(self._row_bytes)

    @torch.no_grad()
    def run(self, embed: bool = False) -> Inferred:
        bench, network = self._bench, self._bench.network
        network.module.eval()
        if self._structure is None or not self._structure.complete:
            if len(self._seeds) >= _MANY_SEEDS:
                release_spare_memory()
            self._structure = sample(
                bench.asker, bench.node_type, self._seeds, self._fanout, seed=bench.seed, step="eval"
            )
        structure = self._structure
        lost = structure.nodes[structure.seed_type].lost
        if self._fits(structure) and not embed:
            inputs = self._inputs
            if inputs is None:
                batch = fetch_columns(bench.asker, structure)
                inputs, lost = network.inputs(batch, bench.device), batch.nodes[batch.seed_type].lost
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
        bench, nodes = self._bench, structure.nodes[structure.seed_type]
        known, outputs, lost = Remembered(bench.asker.partition, structure), [], nodes.lost.copy()
        start, size = 0, len(self._seeds)
        while start < len(self._seeds):
            batch = sample(known, bench.node_type, self._seeds[start : start + size], self._fanout)
            if size > 1 and not self._fits(batch):
                size = -(-size // 2)
                continue
            batch = fetch_columns(bench.asker, batch)
            if not batch.complete:
                part = batch.nodes[batch.seed_type]
                lost |= np.isin(nodes.keys, part.keys[part.lost])
            outputs.append(bench.network.forward(bench.network.inputs(batch, bench.device), 0).cpu())
            start += size
        return Inferred(torch.cat(outputs), None, structure, lost)

    def _by_layers(self, network: LayeredNetwork, structure: MiniBatch, embed: bool) -> Inferred:
        bench = self._bench
        nodes, (edges,) = structure.nodes[structure.seed_type], structure.edges.values()
        lost = nodes.lost.copy()
        degrees = np.zeros(len(lost), np.int64) if DEGREE in network.columns else None
        seeds, embeddings, layers = np.arange(nodes.within[0]), None, []
        with ExitStack() as stack:
            for layer, hop in enumerate(reversed(range(bench.hops))):
                rows_of_layer = LayerRows(nodes.within[hop], self._budget if hop else np.inf, bench.site.folder)
                layers.append(stack.enter_context(closing(rows_of_layer)))
                for rows, chunk in self._chunks(edges, nodes.within[hop], nodes.within[hop + 1]):
                    if layer == 0:
                        fetched, missing = bench.asker.rows({structure.seed_type: nodes.refs(rows)})
                        lost[rows[missing.get(structure.seed_type, [])]] = True
                        x = as_input(fetched[structure.seed_type][FEATURES], bench.device)
                        if degrees is not None:
                            degrees[rows] = np.asarray(fetched[structure.seed_type][DEGREE])
                    else:
                        x = layers[-2].take(rows).to(bench.device)
                    chunk = chunk.without(lost[rows]) if lost[rows].any() else chunk
                    block = Block(chunk, nodes.keys[rows], None if degrees is None else degrees[rows], bench.device)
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
