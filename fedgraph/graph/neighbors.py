"""Neighbour sampling within one partition: drawing among a node's incoming edges at the client that holds them.

Start at `sample_local_neighbors`, which runs for its own batches and to answer its peers' RPCs. A draw is a function
of the seed and the node's key, so it does not depend on who makes it.
"""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import dense, take
from fedgraph.graph.partition import EdgePart, Partition
from fedgraph.graph.schema import FEATURES, RELATION, TIME, WEIGHT, EdgeType
from fedgraph.kernels.draws import choose, choose_weighted, count_until, running_sums, sample_counts, sources_of, spans
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import filter_offsets, offsets, pick, ranges, segment_ids

# All that an owner ever serves of its edges, or draws by. Labels, splits and the user's other columns are not here.
SERVED = (FEATURES, TIME, WEIGHT, RELATION)


class DrawOptions(NamedTuple):
    """How to sample the incoming edges of one type, and what to return about those drawn.

    Attributes:
        fanout: The number of edges to draw for each node, or -1 for all.
        replace: Whether to draw with replacement.
        seed: The seed of the draw.
        last: Whether to take the latest edges in place of random ones.
        weight: The edge column that gives the sampling weights. The edge type must have it.
        columns: The edge columns to return. The edge type must have them.
        ids: Whether to return the edges' ids.
    """

    fanout: int
    replace: bool
    seed: int
    last: bool = False
    weight: str | None = None
    columns: tuple[str, ...] = ()
    ids: bool = False


class DrawContext(NamedTuple):
    """The per-node inputs of a draw. Each field is keyed by node type.

    Attributes:
        streams: A random stream for each target node. Nodes with different streams draw independently, even if they
            are the same node.
        times: A time for each target node. No edge later than its target's time is drawn.
        among: Node keys. Drawn edges are left out unless their source has one of them.
    """

    streams: Mapping[str, np.ndarray] | None = None
    times: Mapping[str, np.ndarray] | None = None
    among: Mapping[str, np.ndarray] | None = None

    def at(self, places: Mapping[str, np.ndarray]) -> "DrawContext":
        """Return the context of the target nodes at `places`, which are positions by node type."""
        if self.streams is None and self.times is None:
            return self
        streams = self.streams and {name: self.streams[name][at] for name, at in places.items()}
        times = self.times and {name: self.times[name][at] for name, at in places.items()}
        return DrawContext(streams, times, self.among)


PLAIN = DrawContext()


class Neighbors(NamedTuple):
    """The sampled incoming edges of some target nodes, target by target.

    Attributes:
        counts: [targets] how many edges each target has here.
        keys: [edges] the key of each edge's source.
        owners: [edges] the owner of each edge's source.
        degrees: [targets] how many edges each target could have drawn from.
        ids: [edges] the edges' ids, if they were asked for.
        columns: Dense [edges, ...] columns by name.
        short: Whether edges may be missing because the owner of their source was skipped.
    """

    counts: np.ndarray
    keys: np.ndarray
    owners: np.ndarray
    degrees: np.ndarray | None = None
    ids: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = {}
    short: bool = False

    def taking(self, counts: np.ndarray, edges: np.ndarray, degrees: np.ndarray | None) -> "Neighbors":
        """Return the edges at the positions `edges`, for targets that have these `counts` and `degrees`."""
        ids = None if self.ids is None else self.ids[edges]
        columns = {name: column[edges] for name, column in self.columns.items()}
        return Neighbors(counts, self.keys[edges], self.owners[edges], degrees, ids, columns, self.short)

    def keeping(self, keep: np.ndarray) -> "Neighbors":
        """Return the edges that the [edges] mask `keep` selects, for the same targets."""
        return self.taking(np.diff(filter_offsets(offsets(self.counts), keep)), np.flatnonzero(keep), self.degrees)


class EligibleEdges(NamedTuple):
    """The range of an `EdgeOrder` that each target draws from. It tells the size of a reply before the draw.

    Attributes:
        starts: [targets] where each target's eligible edges start.
        degrees: [targets] how many there are.
        counts: [targets] how many of them the target will get.
    """

    starts: np.ndarray
    degrees: np.ndarray
    counts: np.ndarray


class EdgeOrder(NamedTuple):
    """An index of the edges that can be drawn, as CSC, with each target's edges sorted by time.

    The edges up to any time are a prefix of their row, so a search finds them, and later edges change no draw.

    Attributes:
        indptr: [targets + 1] offsets into the other fields.
        positions: [edges] each edge's position in storage, or None if the stored order is this one.
        times: [edges] the edges' times, for temporal sampling.
        weights: [edges] the edges' weights, for weighted sampling.
        sums: [edges] the running sums of `weights` within each row.
    """

    indptr: np.ndarray
    positions: np.ndarray | None = None
    times: np.ndarray | None = None
    weights: np.ndarray | None = None
    sums: np.ndarray | None = None

    @classmethod
    def of(cls, indptr: np.ndarray, times: np.ndarray | None, weights: np.ndarray | None) -> Self:
        """Index stored edges. An edge whose time is NaN, or whose weight is 0, is left out and so never drawn.

        Args:
            indptr: [targets + 1] the CSC offsets of the stored edges.
            times: [edges] their times, or None to keep the stored order.
            weights: [edges] their weights, or None to draw uniformly.

        Raises:
            InputError: If a weight is negative or not finite.
        """
        keep = np.ones(indptr[-1], bool) if times is None else ~np.isnan(times)
        if weights is not None:
            weights = weights.reshape(-1).astype(np.float64)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise InputError("An edge's weight is negative, infinite or missing. Give weights of 0 or more.")
            keep &= weights > 0
        indptr = filter_offsets(indptr, keep)
        positions = np.flatnonzero(keep)
        if times is not None:
            positions = positions[np.lexsort((times[positions], segment_ids(indptr)))]
            times = times[positions].astype(np.float64, copy=False)
        if weights is None:
            return cls(indptr, positions, times)
        return cls(indptr, positions, times, weights[positions], running_sums(indptr, weights[positions]))

    def choice(self, rows: np.ndarray, until: np.ndarray | None, draw: DrawOptions) -> EligibleEdges:
        """Find the edges that each target may draw from.

        Args:
            rows: [targets] rows of `indptr`.
            until: [targets] the latest time that each allows, or None for no limit.
            draw: Gives the fanout and whether edges may repeat.
        """
        starts, degrees = spans(self.indptr, rows)
        if self.times is not None and until is not None:
            degrees = count_until(self.times, starts, degrees, until)
        return EligibleEdges(starts, degrees, sample_counts(degrees, draw.fanout, draw.replace))

    def draw(self, choice: EligibleEdges, keys: np.ndarray, draw: DrawOptions) -> np.ndarray:
        """Draw edges, and return their positions in storage, target by target.

        Args:
            choice: What `choice` found for the targets.
            keys: [targets] the keys that seed each target's draw, from `draw_keys`.
            draw: How to draw.
        """
        randomness = keys, draw.replace and draw.fanout >= 0, np.uint64(draw.seed)
        if draw.last and self.times is not None:
            edges = ranges(choice.starts + choice.degrees - choice.counts, choice.counts)
        elif self.weights is not None and self.sums is not None:
            edges = choose_weighted(self.weights, self.sums, *choice, *randomness)
        else:
            edges = choose(*choice, *randomness)
        return edges if self.positions is None else self.positions[edges]


def by_time(partition: Partition, edge_type: EdgeType, draw: DrawOptions, context: DrawContext) -> bool:
    """Return whether `draw` in `context` depends on the `TIME` column of `edge_type` in `partition`."""
    return (draw.last or context.times is not None) and TIME in partition.edges[edge_type].columns


def draw_keys(keys: np.ndarray, node_type: str, context: DrawContext) -> np.ndarray:
    """Return what seeds the draw of each `node_type` target: its key in `keys`, mixed with any stream in `context`."""
    return keys if context.streams is None else keys ^ context.streams[node_type]


_orders: WeakKeyDictionary[EdgePart, dict[tuple[bool, str | None], EdgeOrder]] = WeakKeyDictionary()
_orders_lock = threading.Lock()


def own_order(
    partition: Partition, edge_type: EdgeType, timed: bool, weight: str | None, source_times: np.ndarray | None = None
) -> EdgeOrder:
    """Build the `EdgeOrder` of the edges into own nodes.

    Args:
        partition: The client's partition.
        edge_type: The type of the edges.
        timed: Whether the edges' `TIME` column counts.
        weight: The column of sampling weights, if any.
        source_times: A time for each node in the source type's book. An edge is then at least as late as its source.
    """
    edges = partition.edges[edge_type]
    indptr = edges.indptr[: partition.nodes[edge_type.target].own + 1]
    times = dense(edges.columns[TIME]) if timed else None
    if source_times is not None:
        of_sources = source_times[edges.sources[: indptr[-1]]]
        times = of_sources if times is None else np.maximum(times, of_sources)
    return EdgeOrder.of(indptr, times, None if weight is None else dense(edges.columns[weight]))


def stored_order(partition: Partition, edge_type: EdgeType, draw: DrawOptions, context: DrawContext) -> EdgeOrder:
    """Return the `EdgeOrder` of `edge_type` in `partition` that `draw` needs in `context`.

    It is built on first use, and cached while the partition lives.
    """
    edges = partition.edges[edge_type]
    key = (by_time(partition, edge_type, draw, context), draw.weight)
    if key == (False, None):
        return EdgeOrder(edges.indptr)
    with _orders_lock:
        cached = _orders.setdefault(edges, {})
        if key not in cached:
            cached[key] = own_order(partition, edge_type, *key)
        return cached[key]


def sample_local_neighbors(
    partition: Partition,
    edge_type: EdgeType,
    rows: np.ndarray,
    draw: DrawOptions,
    context: DrawContext = PLAIN,
    order: EdgeOrder | None = None,
    choice: EligibleEdges | None = None,
    on_drawn: Callable[[np.ndarray], None] | None = None,
) -> Neighbors:
    """Sample the incoming edges of nodes whose edges this partition holds.

    Args:
        partition: The client's partition.
        edge_type: The type of the edges.
        rows: [targets] the local ids of the target nodes.
        draw: How to draw, and what to return.
        context: The streams and times of `rows`.
        order: The index to draw from, if the caller has it already. The default is `stored_order`.
        choice: The result of `order.choice` for `rows`, if the caller has it already.
        on_drawn: Called with the positions in storage of the edges that are returned.
    """
    edges = partition.edges[edge_type]
    book = partition.nodes[edge_type.source].book
    target = edge_type.target
    order = order or stored_order(partition, edge_type, draw, context)
    choice = choice or order.choice(rows, context.times[target] if context.times else None, draw)
    chosen = order.draw(choice, draw_keys(pick(partition.nodes[target].book.keys, rows), target, context), draw)
    counts = choice.counts
    keys, owners = sources_of(chosen, edges.sources, book.keys, book.owners)
    if context.among is not None:
        keep = KeyTable(context.among[edge_type.source]).find(keys) >= 0
        counts = np.diff(filter_offsets(offsets(counts), keep))
        chosen, keys, owners = chosen[keep], keys[keep], owners[keep]
    if on_drawn is not None:
        on_drawn(chosen)
    ids = edges.rows[chosen].astype(np.int64) if draw.ids else None
    columns = {name: dense(take(edges.columns[name], chosen)) for name in draw.columns}
    return Neighbors(counts, keys, owners, choice.degrees, ids, columns)
