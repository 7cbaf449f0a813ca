"""A typed batch in the form that relational layers read."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import Column, SparseRows
from fedgraph.graph.schema import FEATURES, TIME, EdgeType
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.ops.linear import Input, as_input
from fedgraph.models.ops.spmm import CSR, tensor
from fedgraph.sampling.base import MiniBatch

# An edge's age is read as soft steps at these values of its logarithm, so any unit of time will do.
_AGE_STEPS = np.arange(-4, 21, 1.5, dtype=np.float32)


class Widths(NamedTuple):
    """Of each type's features and learnable rows. 0 stands for none. `structural` is the schema's."""

    nodes: dict[str, int]
    edges: dict[EdgeType, int]
    embedded: dict[str, int]
    timed: bool
    structural: tuple[str, ...] = ()

    def of_edges(self, edge_type: EdgeType) -> int:
        return self.edges[edge_type] + self.timed * len(_AGE_STEPS)


@dataclass(frozen=True, eq=False)
class Relation:
    """The edges of one type that a layer reads, as [targets, sources].

    `degrees` count the edges that each target could have drawn. `features` has a row for each edge, and so has
    `scales` where a sampler weights its messages.
    """

    pattern: CSR
    degrees: np.ndarray
    features: Tensor | None
    scales: np.ndarray | None = None

    @cached_property
    def mean_weights(self) -> Tensor:
        counts = np.diff(self.pattern.indptr)
        weights = np.repeat(1 / np.maximum(counts, 1), counts) * (1 if self.scales is None else self.scales)
        return tensor(weights.astype(np.float32), self.pattern.device)

    @cached_property
    def counts(self) -> Tensor:
        return tensor(self.degrees.astype(np.float32), self.pattern.device).unsqueeze(1)


class TypedBlock(NamedTuple):
    """`keys` are those of each type's targets, which are the first of its sources."""

    relations: dict[EdgeType, Relation]
    keys: dict[str, np.ndarray]


class TypedInputs(NamedTuple):
    """`features` lacks the types that have none."""

    nodes: dict[str, NodeRefs]
    features: dict[str, Input]
    blocks: list[TypedBlock]


def dense(column: Column) -> np.ndarray:
    return column.dense() if isinstance(column, SparseRows) else np.asarray(column)


def age_features(ages: np.ndarray) -> np.ndarray:
    """An unknown age counts as very old."""
    logs = np.log(np.nan_to_num(ages, nan=1e30).clip(1e-9, 1e30)).astype(np.float32)
    return 0.5 + 0.5 * np.tanh((_AGE_STEPS - logs[:, None]) / 2)


def _edge_features(batch: MiniBatch, edge_type: EdgeType, widths: Widths) -> np.ndarray | None:
    edges, parts = batch.edges[edge_type], []
    if widths.edges[edge_type]:
        parts.append(dense(edges.columns[FEATURES]))
    if widths.timed:
        seen, sources = batch.nodes[edge_type.target].times, batch.nodes[edge_type.source]
        assert seen is not None
        at = seen[segment_ids(edges.indptr)]
        if TIME in edges.columns:
            parts.append(age_features(at - dense(edges.columns[TIME])))
        elif TIME in sources.columns:
            parts.append(age_features(at - dense(sources.columns[TIME])[edges.sources]))
        else:
            parts.append(np.zeros((len(edges.sources), len(_AGE_STEPS)), np.float32))
    return np.concatenate(parts, axis=1, dtype=np.float32) if parts else None


def typed_inputs(batch: MiniBatch, widths: Widths, device: torch.device) -> TypedInputs:
    batch, blocks = batch.without_lost(), []
    features = {name: _edge_features(batch, name, widths) for name in batch.edges}
    for hop in reversed(range(len(batch.fanout))):
        relations = {}
        for name, edges in batch.edges.items():
            indptr = edges.indptr[: batch.nodes[name.target].within[hop] + 1]
            used, rows = slice(indptr[-1]), features[name]
            relations[name] = Relation(
                CSR(indptr, edges.sources[used], batch.nodes[name.source].within[hop + 1], device),
                np.diff(indptr) if edges.degrees is None else edges.degrees[: len(indptr) - 1],
                None if rows is None else tensor(rows[used], device),
                None if edges.scales is None else edges.scales[used],
            )
        blocks.append(TypedBlock(relations, {name: of.keys[: of.within[hop]] for name, of in batch.nodes.items()}))
    return TypedInputs(
        {name: nodes.refs() for name, nodes in batch.nodes.items()},
        {name: as_input(nodes.columns[FEATURES], device) for name, nodes in batch.nodes.items() if widths.nodes[name]},
        blocks,
    )
