"""A batch of a typed graph, converted to what the relational layers of `hetero` read."""

from typing import NamedTuple

import numpy as np
import torch

from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import dense
from fedgraph.graph.schema import FEATURES, TIME, EdgeType
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.conv.stack import Block
from fedgraph.models.ops.linear import Input, as_input
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import MiniBatch

# An edge's age is read as soft steps at these values of its logarithm, so any unit of time will do.
_AGE_STEPS = np.arange(-4, 21, 1.5, dtype=np.float32)


class Widths(NamedTuple):
    """The input channels of a relational model, by type. A width of 0 stands for no features.

    Attributes:
        nodes: The width of each node type's features.
        edges: The width of each edge type's features.
        embedded: The width of the learnable embeddings, for the node types that have them.
        timed: Whether each edge's age is an input too.
        structural: The node types whose features were made up from the edges, as in the schema.
    """

    nodes: dict[str, int]
    edges: dict[EdgeType, int]
    embedded: dict[str, int]
    timed: bool
    structural: tuple[str, ...] = ()

    def of_edges(self, edge_type: EdgeType) -> int:
        """Return the width of what a layer reads of an edge: its features and its age.

        Args:
            edge_type: The edge's type.
        """
        return self.edges[edge_type] + (len(_AGE_STEPS) if self.timed else 0)


class TypedInputs(NamedTuple):
    """A batch as a `RelationalNetwork` reads it.

    Attributes:
        nodes: The batch's nodes by type, with which their embeddings are fetched.
        features: Their features, for the types that have any.
        blocks: For each layer, a block for each edge type.
        keys: For each layer, the keys of its targets by node type. A type's targets are the first of its nodes.
    """

    nodes: dict[str, NodeRefs]
    features: dict[str, Input]
    blocks: list[dict[EdgeType, Block]]
    keys: list[dict[str, np.ndarray]]


def age_features(ages: np.ndarray) -> np.ndarray:
    """Encode ages as [edges, steps] soft steps on a logarithmic scale.

    Args:
        ages: [edges] ages in any unit. NaN counts as very old.
    """
    logs = np.log(np.nan_to_num(ages, nan=1e30).clip(1e-9, 1e30)).astype(np.float32)
    return 0.5 + 0.5 * np.tanh((_AGE_STEPS - logs[:, None]) / 2)


def _edge_features(batch: MiniBatch, edge_type: EdgeType, widths: Widths) -> np.ndarray | None:
    """Each edge's features, then its age as seen from its target. Without a time of its own it takes its source's."""
    edges = batch.edges[edge_type]
    parts = []
    if widths.edges[edge_type]:
        parts.append(dense(edges.columns[FEATURES]))
    if widths.timed:
        seen = batch.nodes[edge_type.target].times
        sources = batch.nodes[edge_type.source]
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
    """Convert a batch for a relational network. No message comes from a node whose owner was out of reach.

    Args:
        batch: A sampled subgraph with its columns.
        widths: What the network reads.
        device: Where it runs.
    """
    batch = batch.without_lost()
    edge_features = {name: _edge_features(batch, name, widths) for name in batch.edges}

    def block(edge_type: EdgeType, hop: int) -> Block:
        edges = batch.edges[edge_type].into(0, batch.nodes[edge_type.target].within[hop])
        sources = batch.nodes[edge_type.source]
        rows = edge_features[edge_type]
        features = None if rows is None else tensor(rows[: len(edges.sources)], device)
        return Block(edges, sources.keys[: sources.within[hop + 1]], None, device, features)

    hops = range(len(batch.fanout))[::-1]
    return TypedInputs(
        {name: nodes.refs() for name, nodes in batch.nodes.items()},
        {name: as_input(nodes.columns[FEATURES], device) for name, nodes in batch.nodes.items() if widths.nodes[name]},
        [{name: block(name, hop) for name in batch.edges} for hop in hops],
        [{name: nodes.keys[: nodes.within[hop]] for name, nodes in batch.nodes.items()} for hop in hops],
    )
