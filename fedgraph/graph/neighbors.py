"""Choosing among the incoming edges of nodes, at the client that holds them."""

import threading
from collections.abc import Mapping
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, SparseRows, take
from fedgraph.graph.partition import EdgePart, Partition
from fedgraph.graph.schema import FEATURES, TIME, EdgeType
from fedgraph.kernels.draws import choose, choose_weighted, count_until, running_sums, sample_counts, spans
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import filter_offsets, offsets, pick, ranges, segment_ids

WEIGHT = "weight"

# All that an owner ever serves of its edges, or draws by. Labels, splits and the user's other columns are not here.
SERVED = (FEATURES, TIME, WEIGHT)


class DrawOptions(NamedTuple):
    """How to choose among the incoming edges of one type, and what to tell of those chosen.

    `last` takes the latest. `weight` and `columns` name columns that the type has.
    """

    fanout: int
    replace: bool
    seed: int
    last: bool = False
    weight: str | None = None
    columns: tuple[str, ...] = ()
    ids: bool = False


class DrawContext(NamedTuple):
    """By node type. `streams` and `times` have an entry for each node that is asked about.

    Nodes with different streams draw independently, even if they are one node. No edge later than its
    target's time is drawn. With `among`, drawn edges are left out unless their source has one of those keys.
    """

    streams: Mapping[str, np.ndarray] | None = None
    times: Mapping[str, np.ndarray] | None = None
    among: Mapping[str, np.ndarray] | None = None

    def at(self, places: Mapping[str, np.ndarray]) -> "DrawContext":
        streams, times = (of and {name: of[name][at] for name, at in places.items()} for of in self[:2])
        return DrawContext(streams, times, self.among)


PLAIN = DrawContext()


class Neighbors(NamedTuple):
    """For each node asked about, `counts` of the `keys` and `owners`, end to end.

    `degrees` are the edges that each could have drawn from. `ids` and the dense `columns` go with `keys`.
    `short` says that edges may be missing because the owner of their source was skipped.
    """

    counts: np.ndarray
    keys: np.ndarray
    owners: np.ndarray
    degrees: np.ndarray | None = None
    ids: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = {}
    short: bool = False

    def taking(self, counts: np.ndarray, edges: np.ndarray, degrees: np.ndarray | None) -> "Neighbors":
        ids, columns = None if self.ids is None else self.ids[edges], self.columns
        columns = {name: column[edges] for name, column in columns.items()}
        return Neighbors(counts, self.keys[edges], self.owners[edges], degrees, ids, columns, self.short)

    def keeping(self, keep: np.ndarray) -> "Neighbors":
        return self.taking(np.diff(filter_offsets(offsets(self.counts), keep)), np.flatnonzero(keep), self.degrees)


class Choice(NamedTuple):
    """Before the draw: where each row's eligible edges start, how many there are, and how many it will get."""

    starts: np.ndarray
    degrees: np.ndarray
    counts: np.ndarray


class EdgeOrder(NamedTuple):
    """The edges that can be drawn, a row's in order of time. `positions` is None if that is how they are stored.

    Those up to any time are the start of a row, so a search finds them, and later ones change no draw.
    """

    indptr: np.ndarray
    positions: np.ndarray | None = None
    times: np.ndarray | None = None
    weights: np.ndarray | None = None
    sums: np.ndarray | None = None

    @classmethod
    def of(cls, indptr: np.ndarray, times: np.ndarray | None, weights: np.ndarray | None) -> Self:
        """An edge whose time is unknown, or whose weight is 0, is never drawn."""
        keep = np.ones(indptr[-1], bool) if times is None else ~np.isnan(times)
        if weights is not None:
            weights = weights.reshape(-1).astype(np.float64)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise InputError("An edge's weight is negative, infinite or missing. Give weights of 0 or more.")
            keep &= weights > 0
        indptr, positions = filter_offsets(indptr, keep), np.flatnonzero(keep)
        if times is not None:
            positions = positions[np.lexsort((times[positions], segment_ids(indptr)))]
            times = times[positions].astype(np.float64, copy=False)
        if weights is None:
            return cls(indptr, positions, times)
        return cls(indptr, positions, times, weights[positions], running_sums(indptr, weights[positions]))

    def choice(self, rows: np.ndarray, until: np.ndarray | None, draw: DrawOptions) -> Choice:
        starts, degrees = spans(self.indptr, rows)
        if self.times is not None and until is not None:
            degrees = count_until(self.times, starts, degrees, until)
        return Choice(starts, degrees, sample_counts(degrees, draw.fanout, draw.replace))

    def draw(self, choice: Choice, keys: np.ndarray, draw: DrawOptions) -> np.ndarray:
        """Positions among the stored edges."""
        how = keys, draw.replace and draw.fanout >= 0, np.uint64(draw.seed)
        if draw.last and self.times is not None:
            edges = ranges(choice.starts + choice.degrees - choice.counts, choice.counts)
        elif self.weights is not None and self.sums is not None:
            edges = choose_weighted(self.weights, self.sums, *choice, *how)
        else:
            edges = choose(*choice, *how)
        return edges if self.positions is None else self.positions[edges]


def dense(column: Column) -> np.ndarray:
    return column.dense() if isinstance(column, SparseRows) else np.asarray(column)


def by_time(partition: Partition, edge_type: EdgeType, draw: DrawOptions, context: DrawContext) -> bool:
    """Whether the edges' own times decide."""
    return (draw.last or context.times is not None) and TIME in partition.edges[edge_type].columns


def draw_keys(keys: np.ndarray, node_type: str, context: DrawContext) -> np.ndarray:
    return keys if context.streams is None else keys ^ context.streams[node_type]


_orders: WeakKeyDictionary[EdgePart, dict[tuple[bool, str | None], EdgeOrder]] = WeakKeyDictionary()
_ordering = threading.Lock()


def own_order(
    partition: Partition, edge_type: EdgeType, timed: bool, weight: str | None, source_times: np.ndarray | None = None
) -> EdgeOrder:
    """For the edges into own nodes. An edge is as late as its source, if `source_times` are given for the book."""
    edges = partition.edges[edge_type]
    indptr = edges.indptr[: partition.nodes[edge_type.target].own + 1]
    times = dense(edges.columns[TIME]) if timed else None
    if source_times is not None:
        of_sources = source_times[edges.sources[: indptr[-1]]]
        times = of_sources if times is None else np.maximum(times, of_sources)
    return EdgeOrder.of(indptr, times, None if weight is None else dense(edges.columns[weight]))


def stored_order(partition: Partition, edge_type: EdgeType, draw: DrawOptions, context: DrawContext) -> EdgeOrder:
    """Sorted on first use, and kept for as long as the partition is."""
    edges, kind = partition.edges[edge_type], (by_time(partition, edge_type, draw, context), draw.weight)
    if kind == (False, None):
        return EdgeOrder(edges.indptr)
    with _ordering:
        known = _orders.setdefault(edges, {})
        if kind not in known:
            known[kind] = own_order(partition, edge_type, *kind)
        return known[kind]


def local_neighbours(
    partition: Partition,
    edge_type: EdgeType,
    rows: np.ndarray,
    draw: DrawOptions,
    context: DrawContext = PLAIN,
    order: EdgeOrder | None = None,
    choice: Choice | None = None,
) -> Neighbors:
    """`context` goes with `rows`. `order` and `choice` are for a caller that has them already."""
    edges, book, target = partition.edges[edge_type], partition.nodes[edge_type.source].book, edge_type.target
    order = order or stored_order(partition, edge_type, draw, context)
    choice = choice or order.choice(rows, context.times[target] if context.times else None, draw)
    chosen = order.draw(choice, draw_keys(pick(partition.nodes[target].book.keys, rows), target, context), draw)
    counts, sources = choice.counts, pick(edges.sources, chosen)
    if context.among is not None:
        keep = KeyTable(context.among[edge_type.source]).find(book.keys.take(sources)) >= 0
        counts, chosen, sources = np.diff(filter_offsets(offsets(counts), keep)), chosen[keep], sources[keep]
    return Neighbors(
        counts,
        pick(book.keys, sources),
        pick(book.owners, sources),
        choice.degrees,
        edges.rows[chosen].astype(np.int64) if draw.ids else None,
        {name: dense(take(edges.columns[name], chosen)) for name in draw.columns},
    )
