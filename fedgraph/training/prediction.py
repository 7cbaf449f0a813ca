"""A model's predictions for all of a client's own nodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedgraph.exchange.asker import Asker
from fedgraph.graph.columns import Text, take
from fedgraph.graph.schema import DEGREE, OWNER, UNRESOLVED
from fedgraph.kernels.segments import filter_offsets
from fedgraph.sampling.batch import MiniBatch
from fedgraph.training.inference import Inference
from fedgraph.training.objectives import Objective

if TYPE_CHECKING:
    from fedgraph.training.tasks.node import NodeBench


@dataclass(frozen=True)
class Predictions:
    """A row for each own node. `rows` are their positions in the input, and `columns` what the objective gives.

    `incomplete` marks those whose neighbourhood lacks a peer's part. It is None if the run never skips a peer.
    """

    ids: np.ndarray | Text
    owners: list[str]
    rows: np.ndarray
    columns: dict[str, Any]
    embeddings: np.ndarray | None
    incomplete: np.ndarray | None


def predict_nodes(
    bench: "NodeBench", objective: Objective, val: dict[str, Any], embed: bool, flag: bool
) -> Predictions:
    """`val` holds the model's validation scores, its threshold among them."""
    partition = bench.asker.partition
    nodes = partition.nodes[bench.node_type]
    seeds = np.arange(nodes.own)
    result = Inference(bench, seeds, bench.run.eval).run(embed)
    owners = nodes.columns.get(OWNER)
    return Predictions(
        take(nodes.book.ids, seeds),
        owners.tolist() if isinstance(owners, Text) else [partition.name] * nodes.own,
        nodes.rows,
        objective.predictions(result.outputs, val),
        None if result.embeddings is None else result.embeddings.numpy(),
        _incomplete(bench, result.structure, result.lost) if flag else None,
    )


def _incomplete(bench: "NodeBench", structure: MiniBatch, lost: np.ndarray) -> np.ndarray:
    """The seeds that read a lost node, or a node whose edges to an absent owner were never resolved."""
    nodes, (edges,) = structure.nodes[structure.seed_type], structure.edges.values()
    short = np.zeros(len(lost), bool)
    if UNRESOLVED in bench.asker.partition.schema.nodes[structure.seed_type]:
        asker: Asker = bench.asker.for_columns([UNRESOLVED])
        rows, _ = asker.rows({structure.seed_type: nodes.refs()})
        short = np.asarray(rows[structure.seed_type][UNRESOLVED])
    # A missing edge changes a node's first layer, and also its input if the model reads degrees.
    marked = lost | short if DEGREE in bench.network.columns else lost.copy()
    for _ in range(bench.hops):
        reads_marked = np.diff(filter_offsets(edges.indptr, marked[edges.sources])) > 0
        marked[: len(reads_marked)] |= reads_marked
        marked |= short
    return marked[: len(structure.seeds)]
