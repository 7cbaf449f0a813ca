"""A batch as PyG's loaders give it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedgraph.exchange.asker import Asker
from fedgraph.exchange.drawing import WEIGHT, dense
from fedgraph.graph.columns import take
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, SPLITS, TIME
from fedgraph.kernels.relabel import KeyTable
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.batch import MiniBatch, SampledEdges, SampledNodes

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

EDGE_NAMES = {FEATURES: "edge_attr", TIME: "edge_time", WEIGHT: "edge_weight"}


def _nodes(asker: Asker, node_type: str, nodes: SampledNodes) -> dict[str, Any]:
    """Labels and masks are those of own nodes. Other owners' nodes are unlabelled, and in no split."""
    part = asker.partition.nodes[node_type]
    copies, firsts = KeyTable().add(nodes.keys)
    found: dict[str, Any] = {name: dense(column) for name, column in nodes.columns.items()}
    found |= {
        "n_id": asker.census.positions(node_type, nodes.refs(firsts))[copies],
        "n_key": nodes.keys,
        "owner": nodes.owners.astype(np.int64),
        "batch": nodes.batch,
        "num_sampled_nodes": list(nodes.counts),
        "num_nodes": len(nodes.keys),
    }
    rows = part.book.find(nodes.keys)
    own = (rows >= 0) & (rows < part.own)
    if LABEL in part.columns:
        labels = dense(take(part.columns[LABEL], rows[own]))
        found["y"] = np.full((len(rows), *labels.shape[1:]), np.nan if labels.dtype.kind == "f" else -1, labels.dtype)
        found["y"][own] = labels
    if SPLIT in part.columns:
        flags = np.zeros(len(rows), np.uint8)
        flags[own] = take(dense(part.columns[SPLIT]), rows[own])
        found |= {f"{split}_mask": flags & flag > 0 for split, flag in SPLITS.items()}
    return found


def _edges(edges: SampledEdges) -> dict[str, Any]:
    return {
        "edge_index": np.stack([edges.sources, segment_ids(edges.indptr)]).astype(np.int64, copy=False),
        "e_id": edges.ids,
        "num_sampled_edges": list(edges.counts) or None,
    } | {EDGE_NAMES[name]: column for name, column in edges.columns.items()}


def as_pyg(asker: Asker, batch: MiniBatch, more: dict[Any, dict[str, Any]]) -> "Data | HeteroData":
    """`more` has further attributes by type of node or edge. One type of each gives a `Data`."""
    from torch_geometric.data import Data, HeteroData

    stores: dict[Any, dict[str, Any]] = {name: _nodes(asker, name, nodes) for name, nodes in batch.nodes.items()}
    stores |= {tuple(name): _edges(edges) for name, edges in batch.edges.items()}
    data = Data() if len(batch.nodes) == len(batch.edges) == 1 else HeteroData()
    for name, attributes in stores.items():
        store = data if isinstance(data, Data) else data[name]
        for key, value in (attributes | more.get(name, {})).items():
            if value is not None:
                store[key] = (
                    torch.from_numpy(np.require(value, requirements=["C", "W"]))
                    if isinstance(value, np.ndarray)
                    else value
                )
    return data
