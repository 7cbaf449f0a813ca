"""The input and the result of a prediction at one client."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgraph.data.pairs import PairList
from fedgraph.graph.columns import Text, take
from fedgraph.graph.partition import Partition, PartitionBook
from fedgraph.graph.schema import OWNER


@dataclass(frozen=True)
class LinkQuery:
    """Which links `task=link` is to predict.

    Attributes:
        pairs: The pairs to score.
        top: Without `pairs`, how many links to list for each own node.
        together: Every client's partition, where they are all in this process and write one file.
    """

    pairs: PairList | None = None
    top: int | None = None
    together: tuple[Partition, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Predictions:
    """One client's table of predictions, with a row for each own example.

    Attributes:
        ids: The examples' ids. Links have none.
        owners: The name of each example's owner.
        rows: The examples' positions in the input.
        columns: What the objective gives, by column name.
        embeddings: [rows, width], if they were asked for.
        incomplete: Marks the rows whose neighbourhood lacks a peer's part. None if the run never skips a peer.
        keys: For edges. Both owners score a cut edge, and its two copies have equal keys.
        spare: For edges. Marks the copy that the target's owner scored.
    """

    ids: np.ndarray | Text | None
    owners: list[str]
    rows: np.ndarray
    columns: dict[str, Any]
    embeddings: np.ndarray | None
    incomplete: np.ndarray | None
    keys: np.ndarray | None = None
    spare: np.ndarray | None = None


def owner_names(partition: Partition, node_type: str, rows: np.ndarray, book: PartitionBook | None = None) -> list[str]:
    """The names of some nodes' owners. An own node's is the one that the data gives, if it gives any.

    Args:
        partition: The client's partition.
        node_type: The nodes' type.
        rows: Their local ids.
        book: A book that extends the partition's, if `rows` go beyond that.
    """
    nodes = partition.nodes[node_type]
    named = nodes.columns.get(OWNER)
    names = np.array(partition.clients, object)[(nodes.book if book is None else book).owners]
    names[nodes.inside : nodes.own] = nodes.outside.tolist()
    if isinstance(named, Text):
        names[: nodes.own] = named.tolist()
    return names[rows].tolist()


def node_predictions(
    partition: Partition, node_type: str, columns: dict[str, Any], embeddings: Any, incomplete: np.ndarray | None
) -> Predictions:
    """The table of predictions for all own nodes of one type.

    Args:
        partition: The client's partition.
        node_type: The nodes' type.
        columns: What the objective gives, by column name.
        embeddings: [nodes, width], or None.
        incomplete: Marks the nodes whose neighbourhood lacks a peer's part. None if the run never skips a peer.
    """
    nodes = partition.nodes[node_type]
    own = np.arange(nodes.inside)
    owners = owner_names(partition, node_type, own)
    return Predictions(take(nodes.book.ids, own), owners, nodes.rows[own], columns, embeddings, incomplete)
