"""Random walks across owners. A step follows an incoming edge back to its source, since owners hold incoming edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.neighbors import DrawContext
from fedgraph.graph.schema import EdgeType, Schema
from fedgraph.kernels.hashing import combine, stream, uniform
from fedgraph.sampling.base import SamplerOptions, Seeds, edge_types_named
from fedgraph.sampling.neighbor import DisjointGroups, NeighborSource


@dataclass(frozen=True)
class WalkOptions:
    """How to draw random walks.

    Attributes:
        hops: The largest number of steps in a walk.
        traces: The number of walks from each seed.
        restart: The probability that a walk ends before each step.
        weight: The edge column with the sampling weights.
        metapath: The edge type of each step (see `edge_types_named`), repeated as needed. If it is empty, a step takes
            an incoming edge of any type.
        edge_ids: Whether to return the edges' positions in the input.
    """

    hops: int
    traces: int = 1
    restart: float = 0
    weight: str | None = None
    metapath: Sequence[Any] = ()
    edge_ids: bool = False

    def __post_init__(self) -> None:
        if self.hops < 0 or self.traces < 1 or not 0 <= self.restart < 1:
            raise InputError("A walk needs hops of 0 or more, traces of 1 or more, and restart from 0 to below 1.")

    def steps(self, schema: Schema, node_type: str) -> list[list[EdgeType]]:
        """Return the edge types that each step may take.

        Args:
            schema: The graph's schema.
            node_type: The type that walks start from.

        Raises:
            InputError: If `metapath` does not connect, or `weight` would have to choose between edge types.
        """
        steps = []
        ends = {node_type}
        for hop in range(self.hops):
            name = self.metapath[hop % len(self.metapath)] if self.metapath else None
            named = edge_types_named(schema, name) if name else schema.edge_columns
            types = [edge_type for edge_type in named if edge_type.target in ends]
            if name and not types:
                raise InputError(
                    f"Step {hop + 1} of metapath starts at a {' or '.join(sorted(ends))}, and no edge of {name} leads "
                    "to one. A walk follows edges from their target to their source."
                )
            if self.weight is not None and len({edge_type.target for edge_type in types}) < len(types):
                raise InputError("weight cannot choose between edges of several types. Give a metapath too.")
            steps.append(types)
            ends = {edge_type.source for edge_type in types}
        return steps


class Walks(NamedTuple):
    """The nodes and edges that random walks visited. A walk ends early at a node with no edge or a skipped owner.

    Attributes:
        keys: [seeds, traces, hops + 1] the nodes' keys, the seed first.
        owners: [seeds, traces, hops + 1] the nodes' owners.
        types: [seeds, traces, hops + 1] the nodes' types as indices into the schema, and -1 past a walk's end.
        edge_types: [seeds, traces, hops] the edges' types, in the same way.
        edge_ids: [seeds, traces, hops] the edges' positions in the input, or -1. None unless they were asked for.
        short: Whether an owner was skipped.
    """

    keys: np.ndarray
    owners: np.ndarray
    types: np.ndarray
    edge_types: np.ndarray
    edge_ids: np.ndarray | None
    short: bool

    def nodes(self, schema: Schema) -> dict[str, NodeRefs]:
        """Return the visited nodes of each type of `schema`, with repeats."""
        masks = {name: self.types == place for place, name in enumerate(schema.nodes)}
        return {name: NodeRefs(self.keys[at], self.owners[at]) for name, at in masks.items()}


def walk(
    graph: NeighborSource, node_type: str, seeds: Seeds, options: WalkOptions, *, seed: int = 0, step: object = 0
) -> Walks:
    """Draw random walks. All of them take a step together, with one RPC to each owner.

    A walk's draws depend on its seed's key, its number and its time. It takes no edge later than that time.

    Args:
        graph: Where neighbours come from.
        node_type: The seeds' type.
        seeds: The nodes to start from.
        options: How to walk.
        seed: The run's random seed.
        step: What tells these walks' draws from those of others.
    """
    schema = graph.partition.schema
    one_step = SamplerOptions((1,), weight=options.weight, edge_ids=options.edge_ids)
    one_step.check(schema, seeds.times is not None)
    names = list(schema.nodes)
    count = len(seeds.keys)
    traces = options.traces
    groups = DisjointGroups.of({node_type: seeds._replace(groups=None)})
    streams = combine(np.repeat(groups.streams, traces), np.tile(np.arange(traces), count))
    times = None if groups.times is None else dict.fromkeys(names, np.repeat(groups.times, traces))

    keys = np.zeros((options.hops + 1, count * traces), np.int64)
    owners, types, edge_types = np.full((3, *keys.shape), -1, np.int32)
    edge_ids = np.full(keys.shape, -1)
    keys[0] = np.repeat(seeds.keys, traces)
    owners[0] = np.repeat(seeds.owners, traces)
    types[0] = names.index(node_type)
    short = False
    for hop, allowed in enumerate(options.steps(schema, node_type)):
        going = uniform(streams, stream("restart", seed, step, hop)) >= options.restart
        active = {name: np.flatnonzero(going & (types[hop] == index)) for index, name in enumerate(names)}
        found, lost = graph.neighbors(
            {name: NodeRefs(keys[hop, rows], owners[hop, rows]) for name, rows in active.items()},
            {name: one_step.draw(schema, name, 1, stream("walk", seed, step, hop, name)) for name in allowed},
            DrawContext(dict.fromkeys(names, streams), times).at(active),
        )
        short |= any(map(len, lost.values())) or any(drawn.short for drawn in found.values())
        # Reservoir sampling: each type's one edge replaces the choice so far with that type's share of the edges seen.
        seen = np.zeros(len(streams))
        for name, drawn in found.items():
            rows = active[name.target][drawn.counts > 0]
            degrees = np.asarray(drawn.degrees)[drawn.counts > 0]
            seen[rows] += degrees
            wins = uniform(streams[rows], stream("type", seed, step, hop, name)) * seen[rows] < degrees
            rows = rows[wins]
            keys[hop + 1, rows], owners[hop + 1, rows] = drawn.keys[wins], drawn.owners[wins]
            types[hop + 1, rows] = names.index(name.source)
            edge_types[hop, rows] = list(schema.edge_columns).index(name)
            if drawn.ids is not None:
                edge_ids[hop, rows] = drawn.ids[wins]

    def by_seed(array: np.ndarray) -> np.ndarray:
        return array.T.reshape(count, traces, len(array))

    ids = by_seed(edge_ids[:-1]) if options.edge_ids else None
    return Walks(by_seed(keys), by_seed(owners), by_seed(types), by_seed(edge_types[:-1]), ids, short)
