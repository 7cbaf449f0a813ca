"""Which of a partition's nodes its peers can reach, for the preview of `fedgraph audit`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedgraph.data.tables.join.pending import Pending
from fedgraph.data.tables.join.protocol import listed_with
from fedgraph.graph import schema as names
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.partition import Partition, in_name_order
from fedgraph.graph.small import holds_small_graphs
from fedgraph.kernels.segments import segment_ids

Marks = dict[str, np.ndarray]  # node type -> a mark for each own node


class CutEnds(NamedTuple):
    """Cut edges with one peer: the local ids of the own ends, and numbers for the far ends."""

    node_type: str
    near: np.ndarray
    far: np.ndarray


@dataclass(frozen=True)
class Disclosure:
    """`nodes` and `bytes` are upper bounds, where they are known. `bytes` counts values, without keys and headers."""

    to: str
    what: str
    when: str
    nodes: int | None = None
    bytes: int | None = None


def _cuts(partition: Partition) -> dict[str, list[CutEnds]]:
    cuts: dict[str, list[CutEnds]] = {}
    if holds_small_graphs(partition.schema):
        return cuts
    if partition.pending:
        pending = Pending.of(partition)
        for peer in pending.peers.tolist():
            listed = listed_with(partition, peer, pending)
            cuts[peer] = [CutEnds(one.way.near_type, one.near, one.far) for one in listed if len(one.near)]
    for edge_type, edges in partition.edges.items():
        sources = edges.sources[: partition.own_edges(edge_type)]
        places = np.flatnonzero(sources >= partition.nodes[edge_type.source].own)
        near, far = np.searchsorted(edges.indptr, places, side="right") - 1, sources[places]
        owners = partition.nodes[edge_type.source].book.owners[far]
        for owner in np.unique(owners):
            theirs = owners == owner
            cuts.setdefault(partition.clients[owner], []).append(CutEnds(edge_type.target, near[theirs], far[theirs]))
    others = () if partition.pending else set(partition.clients) - {partition.name}
    return {peer: cuts.get(peer, []) for peer in in_name_order({*cuts, *others})}


def _two_way(partition: Partition) -> bool:
    """Whether edges are stored from both ends, as far as the inner ones show. Only then are outgoing ones known."""
    for edge_type, edges in partition.edges.items():
        if edge_type.reverse() in partition.edges:
            continue
        count, own = partition.own_edges(edge_type), partition.nodes[edge_type.target].own
        if edge_type.source != edge_type.target:
            if not any(
                (other.source, other.target) == (edge_type.target, edge_type.source) for other in partition.edges
            ):
                return False
            continue
        sources, targets = edges.sources[:count].astype(np.int64), segment_ids(edges.indptr)[:count].astype(np.int64)
        sources, targets = sources[sources < own], targets[sources < own]
        if not np.array_equal(np.unique(sources * own + targets), np.unique(targets * own + sources)):
            return False
    return True


def mark_ends(partition: Partition, cuts: list[CutEnds], everything: bool = False) -> Marks:
    marks = {name: np.full(nodes.own, everything) for name, nodes in partition.nodes.items()}
    for cut in cuts:
        marks[cut.node_type][cut.near] = True
    return marks


def mark_reach(partition: Partition, first: Marks, others: Marks, hops: int) -> Marks:
    """Own nodes within `hops` of a peer's. From the second hop on, it may come in by way of a third client."""
    marks = first
    for _ in range(hops - 1):
        wider = {name: marked | others[name] for name, marked in marks.items()}
        for edge_type, edges in partition.edges.items():
            degrees = np.diff(edges.indptr[: len(marks[edge_type.target]) + 1])
            sources = edges.sources[: degrees.sum()][np.repeat(marks[edge_type.target], degrees)]
            wider[edge_type.source][sources[sources < len(wider[edge_type.source])]] = True
        marks = wider
    return marks


def count_marks(marks: Marks) -> int:
    return sum(int(marked.sum()) for marked in marks.values())


def row_bytes(partition: Partition, node_type: str, rows: np.ndarray) -> int:
    column = partition.nodes[node_type].columns.get(names.FEATURES)
    if isinstance(column, SparseRows):
        return int(np.diff(column.indptr)[rows].sum()) * (4 + np.min_scalar_type(column.width).itemsize)
    return 0 if column is None else len(rows) * np.asarray(column)[:1].nbytes


class CutSurvey:
    """A partition's cut edges, as far as its owner knows them.

    Args:
        partition: The owner's partition.

    Attributes:
        cuts: The cut edges with each peer.
        blind: Whether some edges run one way. Only their target's owner knows those, so any node may be asked for.
    """

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.cuts = _cuts(partition)
        self.blind = not _two_way(partition)
