"""Random walks across owners. A step follows an incoming edge back to its source, as the owner holds those."""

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
from fedgraph.sampling.neighbor import Groups, NeighborSource


@dataclass(frozen=True)
class WalkOptions:
    """`traces` walks from each seed, of at most `hops` steps. Before each step a walk ends with the chance `restart`.

    A step takes any incoming edge of any type, or of the type that is next in `metapath`, which repeats.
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
        """The types that each step may take."""
        steps, here = [], {node_type}
        for hop in range(self.hops):
            name = self.metapath[hop % len(self.metapath)] if self.metapath else None
            named = edge_types_named(schema, name) if name else schema.edge_columns
            steps.append(types := [one for one in named if one.target in here])
            if name and not types:
                raise InputError(
                    f"Step {hop + 1} of metapath starts at a {' or '.join(sorted(here))}, and no edge of {name} leads "
                    "to one. A walk follows edges from their target to their source."
                )
            if self.weight is not None and len({one.target for one in types}) < len(types):
                raise InputError("weight cannot choose between edges of several types. Give a metapath too.")
            here = {one.source for one in types}
        return steps


class Walks(NamedTuple):
    """[seeds, traces, hops + 1] nodes, the seed first. `types` are places in the schema, and -1 past a walk's end.

    `edge_types` and `edge_ids` are [seeds, traces, hops], and -1 there too. A walk also ends at a node without an
    edge to take, or whose owner is skipped. `short` says that an owner was.
    """

    keys: np.ndarray
    owners: np.ndarray
    types: np.ndarray
    edge_types: np.ndarray
    edge_ids: np.ndarray | None
    short: bool

    @property
    def lengths(self) -> np.ndarray:
        """[seeds, traces] numbers of nodes."""
        return (self.types >= 0).sum(-1)

    def nodes(self, schema: Schema) -> dict[str, NodeRefs]:
        marks = {name: self.types == place for place, name in enumerate(schema.nodes)}
        return {name: NodeRefs(self.keys[at], self.owners[at]) for name, at in marks.items()}


def walk(
    structure: NeighborSource, node_type: str, seeds: Seeds, options: WalkOptions, *, seed: int = 0, step: object = 0
) -> Walks:
    """All walks take a step together, with one call to each owner.

    A walk follows its seed's key, its number and its time, and takes no edge later than that.
    """
    schema, one_step = (
        structure.partition.schema,
        SamplerOptions((1,), weight=options.weight, edge_ids=options.edge_ids),
    )
    one_step.check(schema, seeds.times is not None)
    names, count, traces = list(schema.nodes), len(seeds.keys), options.traces
    groups = Groups.of({node_type: seeds._replace(groups=None)})
    streams = combine(np.repeat(groups.streams, traces), np.tile(np.arange(traces), count))
    times = None if groups.times is None else np.repeat(groups.times, traces)

    keys = np.zeros((options.hops + 1, count * traces), np.int64)
    owners, types, edge_types = np.full((3, *keys.shape), -1, np.int32)
    edge_ids, short = np.full(keys.shape, -1), False
    keys[0], owners[0], types[0] = (
        np.repeat(seeds.keys, traces),
        np.repeat(seeds.owners, traces),
        names.index(node_type),
    )
    for hop, allowed in enumerate(options.steps(schema, node_type)):
        going = uniform(streams, stream("restart", seed, step, hop)) >= options.restart
        at = {name: np.flatnonzero(going & (types[hop] == place)) for place, name in enumerate(names)}
        found, lost = structure.neighbours(
            {name: NodeRefs(keys[hop, rows], owners[hop, rows]) for name, rows in at.items()},
            {name: one_step.draw(schema, name, 1, stream("walk", seed, step, hop, name)) for name in allowed},
            DrawContext(dict.fromkeys(names, streams), None if times is None else dict.fromkeys(names, times)).at(at),
        )
        short |= any(map(len, lost.values())) or any(offer.short for offer in found.values())
        # Each type offers one edge, which replaces the choice so far with its share of the edges seen so far.
        seen = np.zeros(len(streams))
        for name, offer in found.items():
            rows, degrees = at[name.target][offer.counts > 0], np.asarray(offer.degrees)[offer.counts > 0]
            seen[rows] += degrees
            wins = uniform(streams[rows], stream("type", seed, step, hop, name)) * seen[rows] < degrees
            rows = rows[wins]
            keys[hop + 1, rows], owners[hop + 1, rows] = offer.keys[wins], offer.owners[wins]
            types[hop + 1, rows], edge_types[hop, rows] = names.index(name.source), [*schema.edge_columns].index(name)
            if offer.ids is not None:
                edge_ids[hop, rows] = offer.ids[wins]

    def shaped(array: np.ndarray) -> np.ndarray:
        return array.T.reshape(count, traces, len(array))

    ids = shaped(edge_ids[:-1]) if options.edge_ids else None
    return Walks(shaped(keys), shaped(owners), shaped(types), shaped(edge_types[:-1]), ids, short)
