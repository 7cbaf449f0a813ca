"""Which predictions lack a part of their neighbourhood, because its owner was away."""

from typing import TYPE_CHECKING

import numpy as np

from fedgraph.exchange.asker import Asker
from fedgraph.graph.schema import DEGREE, UNRESOLVED
from fedgraph.kernels.segments import filter_offsets
from fedgraph.sampling.batch import MiniBatch

if TYPE_CHECKING:
    from fedgraph.training.workbench import Workbench


def incomplete(bench: "Workbench", asker: Asker, batch: MiniBatch) -> dict[str, np.ndarray]:
    """Marks for the seeds that read a lost node, or a node whose edges to an absent owner were never resolved."""
    short = {name: np.zeros(len(nodes.keys), bool) for name, nodes in batch.nodes.items()}
    for name, nodes in batch.nodes.items():
        if UNRESOLVED in asker.partition.schema.nodes[name]:
            _, firsts, places = np.unique(nodes.keys, return_index=True, return_inverse=True)
            rows, _ = asker.for_columns([UNRESOLVED]).rows({name: nodes.refs(firsts)})
            short[name] = np.asarray(rows[name][UNRESOLVED])[places]
    # A missing edge changes a node's first layer, and also its input if the model reads degrees.
    marked = {name: nodes.lost | short[name] & (DEGREE in bench.network.columns) for name, nodes in batch.nodes.items()}
    for _ in range(bench.hops):
        earlier, marked = marked, {name: marks | short[name] for name, marks in marked.items()}
        for edge_type, edges in batch.edges.items():
            reads_marked = np.diff(filter_offsets(edges.indptr, earlier[edge_type.source][edges.sources])) > 0
            marked[edge_type.target][: len(reads_marked)] |= reads_marked
    return {name: marks[: batch.nodes[name].within[0]] for name, marks in marked.items()}
