"""Edges as owners list them, and the rule by which repeats count once."""

from typing import NamedTuple

import numpy as np

from fedgraph.graph.graph import Edges
from fedgraph.graph.schema import TIME


class Links(NamedTuple):
    """Rows between the same nodes are one edge unless their `tags` differ.

    A tag is the hash of the edge's id, or else its time.
    """

    sources: np.ndarray
    targets: np.ndarray
    tags: np.ndarray | None
    times: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Links":
        tags, times = (None if part is None else part[rows] for part in (self.tags, self.times))
        return Links(self.sources[rows], self.targets[rows], tags, times)

    def distinct(self, nodes: int, directed: bool) -> "Links":
        """Each edge once, with its earliest time, in an order that the order of the rows cannot change."""
        low, high = self.sources, self.targets
        if not directed:
            low, high = np.minimum(low, high), np.maximum(low, high)
        pairs, tags, times = low.astype(np.int64) * nodes + high, self.tags, self.times
        if tags is None:
            pairs.sort()
            pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        else:
            order = np.lexsort((tags, pairs) if times is None else (times, tags, pairs))
            pairs, tags = pairs[order], tags[order]
            first = (np.diff(pairs, prepend=-1) != 0) | (np.diff(tags, prepend=0) != 0)
            pairs, tags, times = pairs[first], tags[first], None if times is None else times[order[first]]
        dtype = np.int32 if nodes < 2**31 else np.int64
        return Links((pairs // nodes).astype(dtype), (pairs % nodes).astype(dtype), tags, times)

    def edges(self, directed: bool) -> Edges:
        """An undirected edge goes both ways, and a self-loop is there once."""
        sources, targets, times = self.sources, self.targets, self.times
        if not directed:
            back = sources != targets
            sources, targets = (
                np.concatenate([sources, targets[back]]),
                np.concatenate([targets, sources[back]]),
            )
            times = None if times is None else np.concatenate([times, times[back]])
        return Edges(sources, targets, {} if times is None else {TIME: times})
