"""The one batch type.

What to sample around, and how.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self, overload

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import Column
from fedgraph.graph.neighbors import SERVED, DrawOptions
from fedgraph.graph.schema import TIME, EdgeType, Schema
from fedgraph.kernels.segments import filter_offsets, offsets
from fedgraph.settings import suggest
from fedgraph.transport import limits


@dataclass(frozen=True, eq=False)
class SampledNodes:
    """Seed nodes come first, then each hop's new nodes in order of first appearance. `counts` has those numbers.

    The last h layers read only the first `within[h]` nodes: in a directional subgraph, those at most h hops from a
    seed. `lost` marks those whose owner was skipped. In disjoint subgraphs a node appears once in each that reaches
    it; `batch` numbers them, and `times` are their seeds'.
    """

    keys: np.ndarray
    owners: np.ndarray
    within: tuple[int, ...]
    lost: np.ndarray
    columns: dict[str, Column] = field(default_factory=dict)
    batch: np.ndarray | None = None
    times: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    def refs(self, rows: np.ndarray | slice = slice(None)) -> NodeRefs:
        return NodeRefs(self.keys[rows], self.owners[rows])


@dataclass(frozen=True, eq=False)
class SampledEdges:
    """CSC over the nodes that have edges: node v's sources are `sources[indptr[v]:indptr[v + 1]]`.

    `columns` (dense), `ids` (positions in the input) and `scales` have a row for each edge. A layer multiplies the
    weight that it would give a message by its scale. `degrees` has how many edges each target could have drawn
    from, and `counts` how many edges each hop added, if the subgraph is directional.
    """

    indptr: np.ndarray
    sources: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    ids: np.ndarray | None = None
    degrees: np.ndarray | None = None
    scales: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    def taking(self, indptr: np.ndarray, edges: np.ndarray | slice, targets: slice = slice(None)) -> "SampledEdges":
        ids, scales = (None if array is None else array[edges] for array in (self.ids, self.scales))
        columns = {name: column[edges] for name, column in self.columns.items()}
        degrees = None if self.degrees is None else self.degrees[targets]
        return SampledEdges(indptr, self.sources[edges], columns, ids, degrees, scales)

    def into(self, start: int, end: int) -> "SampledEdges":
        """The edges into the targets from `start` to before `end`. Sources keep their numbers."""
        indptr = self.indptr[start : end + 1]
        return self.taking(indptr - indptr[0] if start else indptr, slice(indptr[0], indptr[-1]), slice(start, end))

    def without(self, lost: np.ndarray) -> "SampledEdges":
        keep = ~lost[self.sources]
        hops = offsets(np.array(self.counts, np.int64)).clip(max=len(keep))
        counts = tuple(np.diff(filter_offsets(hops, keep)).tolist())
        return replace(self.taking(filter_offsets(self.indptr, keep), keep), counts=counts)


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """`seeds` are the local ids of the first nodes of `seed_type`, or -1 for those that this client does not know.

    `fanout` is the most that any edge type took at each hop. `places` has each given seed's position among the
    nodes of its type. `short` says that edges may be missing because a skipped owner's node times were needed.
    """

    seed_type: str
    seeds: np.ndarray
    fanout: tuple[int, ...]
    nodes: dict[str, SampledNodes]
    edges: dict[EdgeType, SampledEdges]
    places: dict[str, np.ndarray] = field(default_factory=dict)
    short: bool = False

    @property
    def complete(self) -> bool:
        return not self.short and not any(nodes.lost.any() for nodes in self.nodes.values())

    def without_lost(self) -> Self:
        """The batch with no message from a lost node."""
        if self.complete:
            return self
        return replace(
            self, edges={name: edges.without(self.nodes[name.source].lost) for name, edges in self.edges.items()}
        )


_OneHop = Annotated[int, Field(ge=-1, le=limits.FANOUT)]
Fanout = _OneHop | tuple[_OneHop, ...]
TypedFanout = Fanout | dict[str, Fanout]

# In a fan-out by edge type, the entry for every type that is not named.
DEFAULT = "default"

Strategy = Literal["uniform", "last"]
Subgraph = Literal["directional", "bidirectional", "induced"]


@overload
def per_hop(fanout: int | Sequence[int], hops: int, setting: str) -> tuple[int, ...]: ...
@overload
def per_hop(fanout: Mapping[Any, Any], hops: int, setting: str) -> dict[Any, tuple[int, ...]]: ...
def per_hop(fanout: Any, hops: int, setting: str) -> Any:
    """One number stands for every hop. A mapping has such a fan-out for each edge type."""
    if isinstance(fanout, Mapping):
        return {name: per_hop(of_type, hops, f"{setting}.{name}") for name, of_type in fanout.items()}
    if isinstance(fanout, int):
        return (fanout,) * hops
    if len(fanout) != hops:
        raise InputError(
            f"{setting}={list(fanout)} has {len(fanout)} entries, but model.layers={hops}. "
            "Give one entry for each layer, or one number for all."
        )
    return tuple(fanout)


def edge_types_named(schema: Schema, name: Any) -> list[EdgeType]:
    """`name` is a triple, a relation, or `source/relation/target`. PyG's `__` also joins the three."""
    types = list(schema.edge_columns)
    if found := [one for one in types if name in (one, one.relation, "/".join(one), "__".join(one))]:
        return found
    relations = sorted({one.relation for one in types})
    raise InputError(
        f"The graph has no edge type {name}.{suggest(str(name), relations)} Its relations are {', '.join(relations)}."
    )


class Seeds(NamedTuple):
    """Nodes of one type, of any owners and with repeats. Those of one of the `groups` share a disjoint subgraph."""

    keys: np.ndarray
    owners: np.ndarray
    times: np.ndarray | None = None
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class SamplerOptions:
    """`fanout` has an entry a hop, -1 for all, or maps edge types (see `edge_types_named`) or `default` to such.

    An edge type that lacks the column `weight` is drawn uniformly, and so is one without times under `last`.
    Each type gives those of `edge_columns` that it has.
    """

    fanout: Sequence[int] | Mapping[Any, Sequence[int]]
    replace: bool = False
    disjoint: bool = False
    strategy: Strategy = "uniform"
    weight: str | None = None
    subgraph: Subgraph = "directional"
    edge_columns: Sequence[str] = ()
    edge_ids: bool = False

    def __post_init__(self) -> None:
        lists = list(self.fanout.values()) if isinstance(self.fanout, Mapping) else [self.fanout]
        if len(set(map(len, lists))) != 1:
            raise InputError("fanout must give every edge type the same number of hops.")
        if not all(isinstance(n, int | np.integer) and -1 <= n <= limits.FANOUT for hops in lists for n in hops):
            raise InputError(f"fanout={self.fanout} must hold whole numbers from -1 to {limits.FANOUT}.")
        if self.strategy not in ("uniform", "last"):
            raise InputError(f"strategy={self.strategy} is unknown. Choose uniform or last.")
        if self.subgraph not in ("directional", "bidirectional", "induced"):
            raise InputError(f"subgraph={self.subgraph} is unknown. Choose directional, bidirectional or induced.")
        if self.strategy == "last" and (self.replace or self.weight is not None):
            other = "replace" if self.replace else "weight"
            raise InputError(
                f"strategy=last takes the latest edges and draws nothing, so {other} has no part. Drop one."
            )
        if self.subgraph == "induced" and self.replace:
            raise InputError(
                "subgraph=induced has each edge among its nodes once, and replace repeats edges. Drop one."
            )
        for name in [*self.edge_columns, *([] if self.weight is None else [self.weight])]:
            if name not in SERVED:
                raise InputError(
                    f"The edge column {name} never leaves its owner, and nothing is drawn by it. "
                    f"Choose from {', '.join(SERVED)}."
                )

    @property
    def hops(self) -> int:
        return len(next(iter(self.fanout.values())) if isinstance(self.fanout, Mapping) else self.fanout)

    def fanouts(self, schema: Schema) -> dict[EdgeType, Sequence[int]]:
        """A whole triple wins over a relation's name."""
        if not isinstance(self.fanout, Mapping):
            return dict.fromkeys(schema.edge_columns, self.fanout)
        found = dict.fromkeys(schema.edge_columns, self.fanout[DEFAULT]) if DEFAULT in self.fanout else {}
        named = [(name, edge_types_named(schema, name)) for name in self.fanout if name != DEFAULT]
        for name, types in sorted(named, key=lambda pair: pair[0] != pair[1][0].relation):
            found |= dict.fromkeys(types, self.fanout[name])
        if missing := [one.relation for one in schema.edge_columns if one not in found]:
            raise InputError(f"fanout has no entry for {', '.join(missing)}. Add them, or one named {DEFAULT}.")
        return {one: found[one] for one in schema.edge_columns}

    def check(self, schema: Schema, timed: bool) -> None:
        """Refuse what this graph cannot give. `timed` says that the seeds have times."""
        self.fanouts(schema)
        edges = schema.edge_columns
        if (timed or self.strategy == "last") and not any(
            TIME in of for of in [*schema.nodes.values(), *edges.values()]
        ):
            what = "A time for each seed" if timed else "strategy=last"
            raise InputError(f"{what} needs times on nodes or edges, and this graph has none.")
        if self.weight is not None:
            specs = [of[self.weight] for of in edges.values() if self.weight in of]
            if not specs or any(math.prod(spec.shape) != 1 for spec in specs):
                raise InputError(f"weight={self.weight} needs an edge column of that name, with one number an edge.")
        if self.subgraph == "bidirectional":
            for one in edges:
                if one.source != one.target and one.reverse() not in edges:
                    raise InputError(
                        f"subgraph=bidirectional needs the edge type {one.reverse().relation} to hold the reverses of "
                        f"{one.relation}, and this graph lacks it."
                    )
                if any(
                    edges[one].get(name) != edges.get(one.reverse(), edges[one]).get(name) for name in self.edge_columns
                ):
                    raise InputError(
                        f"subgraph=bidirectional needs {one.relation} and its reverse to have the same edge columns."
                    )

    def draw(self, schema: Schema, edge_type: EdgeType, fanout: int, seed: np.uint64) -> DrawOptions:
        has = schema.edge_columns[edge_type]
        weight, columns = (
            self.weight if self.weight in has else None,
            (name for name in self.edge_columns if name in has),
        )
        last = self.strategy == "last"
        return DrawOptions(
            int(fanout), self.replace, int(seed), last, weight, tuple(dict.fromkeys(columns)), self.edge_ids
        )
