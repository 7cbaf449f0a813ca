"""What a client is asked to predict, and what it predicts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgraph.data.pairs import PairList
from fedgraph.graph.columns import Text
from fedgraph.graph.partition import Partition, PartitionBook
from fedgraph.graph.schema import OWNER


@dataclass(frozen=True)
class LinkQuery:
    """For `task=link`: the pairs to score, or else how many links to list for each own node.

    `together` has every client's partition, where they are all in this process and write one file.
    """

    pairs: PairList | None = None
    top: int | None = None
    together: tuple[Partition, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Predictions:
    """A row for each own example. `rows` are their positions in the input, and `columns` what the objective gives.

    Links have no `ids`. `incomplete` marks the rows whose neighbourhood lacks a peer's part. It is None if the run
    never skips a peer. Both owners score a cut edge: its copies have equal `keys`, and `spare` marks the target's.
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
    """For own nodes, as the data names them if it does. `book` may extend the partition's."""
    nodes = partition.nodes[node_type]
    named = nodes.columns.get(OWNER)
    names = np.array(partition.clients, object)[(nodes.book if book is None else book).owners]
    if isinstance(named, Text):
        names[: nodes.own] = named.tolist()
    return names[rows].tolist()
