"""The columns that trees read: an example's own, and statistics of the edges that its owner has at its nodes.

The edges are those that the run's model reads: no held-out link, and for an example with a time, no later edge.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedgraph.data.tables.schema.model import schema_of
from fedgraph.graph.columns import dense, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, TIME, WEIGHT, EdgeType
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.training.interfaces import TaskData
from fedgraph.training.tasks.pairs import Candidates, PairData
from fedgraph.training.tasks.sampled import SampledData

_SUMMED_COLUMNS = 32  # of one edge type. Numbers come before categories.


class EdgeGroups:
    """Edges grouped by a key, such as one of their ends, and for each of some queries those of its group by its time.

    Args:
        keys: [edges] each edge's group.
        times: [edges] each edge's time.
        wanted: [queries] each query's group.
        until: [queries] the latest time that counts.

    Attributes:
        counts: [queries] the number of edges that each has.
    """

    def __init__(self, keys: np.ndarray, times: np.ndarray, wanted: np.ndarray, until: np.ndarray) -> None:
        self._order = np.lexsort((times, keys))
        self._starts = np.searchsorted(keys[self._order], wanted)
        groups = np.unique(np.concatenate([keys, wanted]), return_inverse=True)[1]
        moments = np.unique(np.concatenate([times, until]), return_inverse=True)[1]
        places = groups * len(moments) + moments
        self._groups = groups[self._order]
        self._ends = np.searchsorted(places[self._order], places[len(keys) :], side="right")
        self.counts = self._ends - self._starts

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the [edges] `values` for each query."""
        running = np.append(0, np.cumsum(values[self._order], dtype=np.longdouble))
        return (running[self._ends] - running[self._starts]).astype(np.float64)

    def largest(self, values: np.ndarray) -> np.ndarray:
        """Return the largest of the [edges] `values` for each query, or NaN for one without edges."""
        distinct, ranks = np.unique(values[self._order], return_inverse=True)
        base = self._groups * len(distinct)
        running = distinct[np.maximum.accumulate(base + ranks) - base]
        return np.where(self.counts > 0, np.append(np.nan, running)[self._ends], np.nan)

    def statistics(self, values: np.ndarray) -> list[np.ndarray]:
        """Return the sum, mean, least, largest, range and deviation of the [edges] `values` for each query."""
        counts = np.where(self.counts > 0, self.counts, np.nan)
        sums = self.sums(values)
        least = -self.largest(-values)
        largest = self.largest(values)
        centred = values - values[:1]
        variances = self.sums(centred**2) / counts - (self.sums(centred) / counts) ** 2
        deviations = np.where(largest == least, 0, np.sqrt(variances.clip(0)))
        return [sums, sums / counts, least, largest, largest - least, deviations]

    def distinct(self, keys: np.ndarray) -> np.ndarray:
        """Return how many different [edges] `keys` each query has."""
        firsts = np.unique(combine(self._groups, keys[self._order]), return_index=True)[1]
        is_first = np.zeros(len(keys))
        is_first[self._order[firsts]] = 1
        return self.sums(is_first)


class _Ends(NamedTuple):
    """The local ids of an edge type's sources and targets, and the edges' times. Untimed ones count as earliest."""

    sources: np.ndarray
    targets: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, partition: Partition, edge_type: EdgeType) -> "_Ends":
        edges = partition.edges[edge_type]
        times = np.asarray(edges.columns.get(TIME, np.full(len(edges.sources), -np.inf)))
        return cls(edges.sources.astype(np.int64), segment_ids(edges.indptr).astype(np.int64), times)


def _edge_values(partition: Partition, edge_type: EdgeType) -> Iterator[np.ndarray]:
    """Each column of the edges. Numbers are in the table's own units, in which a sum of amounts is a total."""
    columns = partition.edges[edge_type].columns
    yield from (np.asarray(columns[name], np.float64) for name in (TIME, WEIGHT) if name in columns)
    if FEATURES not in columns:
        return
    numeric = schema_of(partition.schema.encoding).edges[edge_type].numeric
    for index, column in enumerate(dense(columns[FEATURES]).T[:_SUMMED_COLUMNS]):
        values = column.astype(np.float64)
        if index < len(numeric):
            feature = numeric[index]
            values = values * (feature.scale or 1) + (feature.mean or 0)
            if feature.log_unit:
                values = np.sign(values) * np.expm1(np.abs(values)) * feature.log_unit
        yield values


def node_columns(partition: Partition, node_type: str, rows: np.ndarray, until: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the trees' columns for some nodes, as [nodes] or [nodes, width].

    Args:
        partition: A partition of tables that has outside nodes in place of a halo.
        node_type: The nodes' type.
        rows: Their local ids, or -1 for a node that the client does not know.
        until: For each, the time of the latest edges that count.
    """
    nodes = partition.nodes[node_type]
    schema = schema_of(partition.schema.encoding)
    inside = (rows >= 0) & (rows < nodes.inside)
    yield inside
    for name in (TIME,) if node_type in partition.schema.structural else (TIME, FEATURES):
        if name in nodes.columns and nodes.inside:
            values = dense(take(nodes.columns[name], np.where(inside, rows, 0))).reshape(len(rows), -1)
            yield np.where(inside[:, None], values, np.nan)
    for edge_type in schema.edges:
        sources, targets, times = _Ends.of(partition, edge_type)
        ways = [(edge_type.target, targets, edge_type.source, sources)]
        if not schema.symmetric(edge_type):
            ways.append((edge_type.source, sources, edge_type.target, targets))
        for near_type, near, far_type, far in ways:
            if near_type == node_type:
                groups = EdgeGroups(near, times, rows, until)
                yield from (groups.counts, groups.distinct(far), groups.sums(far >= partition.nodes[far_type].inside))
                for values in _edge_values(partition, edge_type):
                    yield from groups.statistics(values)


def _shared_neighbours(
    partition: Partition, relation: EdgeType, sources: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """For each pair of local ids, the number of nodes to which the relation joins both, in either direction."""
    from scipy.sparse import csr_array

    ends = _Ends.of(partition, relation)
    size = partition.nodes[relation.source].own + 1  # the last row is empty, for the id -1
    apart = ends.sources != ends.targets
    matrix = csr_array((np.ones(apart.sum(), bool), (ends.sources[apart], ends.targets[apart])), shape=(size, size))
    matrix = matrix + matrix.T
    chunks = np.array_split(np.arange(len(sources)), len(sources) // 4096 + 1)
    return np.concatenate([(matrix[sources[at]] * matrix[targets[at]]).sum(axis=1) for at in chunks])


def _pair_columns(data: PairData, pairs: Candidates) -> Iterator[np.ndarray]:
    """The columns for each pair, followed by each of its negatives."""
    partition = data.dist_graph.partition
    relation = data.relation
    keys = np.broadcast_arrays(pairs.sources.keys, pairs.targets.keys)
    until = np.repeat(np.full(len(keys[0]), np.inf) if pairs.times is None else pairs.times, keys[0].shape[1])
    sources = partition.nodes[relation.source].book.find(keys[0].ravel())
    targets = partition.nodes[relation.target].book.find(keys[1].ravel())
    for node_type, rows in ((relation.source, sources), (relation.target, targets)):
        yield from node_columns(partition, node_type, rows, until)
    if pairs.features is not None:
        yield pairs.features
    # An untimed training link is among the edges and a held-out one is not, so there the count would mislead.
    if pairs.times is not None or not data.hides_held_out:
        ends = _Ends.of(partition, relation)
        groups = EdgeGroups(combine(ends.sources, ends.targets), ends.times, combine(sources, targets), until)
        yield groups.counts
    if pairs.times is None and relation.source == relation.target:
        yield _shared_neighbours(partition, relation, sources, targets)


def example_inputs(data: TaskData, splits: Sequence[str]) -> dict[str, np.ndarray]:
    """Return float32 [rows, columns] for each of `splits`, with NaN where a value does not exist.

    A row is an example of `data`, or one of a link's negatives, which follow their link.
    """
    assert isinstance(data, SampledData)
    partition = data.dist_graph.partition
    inputs = {}
    for split in splits:
        examples = data.examples[split]
        if isinstance(data, PairData):
            columns = _pair_columns(data, data.candidates(examples, "trees" if split == "train" else None))
        else:
            node_type = data.target.node_type
            until = np.full(len(examples), np.inf)
            if data.timing:
                until = np.nan_to_num(np.asarray(partition.nodes[node_type].columns[TIME])[examples], nan=np.inf)
            columns = node_columns(partition, node_type, examples, until)
        inputs[split] = np.column_stack([column.clip(-1e38, 1e38).astype(np.float32) for column in columns])
    return inputs
