"""The samplers' inputs (`Seeds`, `SamplerOptions`) and their output (`MiniBatch`)."""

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


def concat(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `parts`. A single one is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True, eq=False)
class SampledNodes:
    """A batch's nodes of one type: the seeds, then each hop's new nodes in order of first appearance.

    With disjoint subgraphs, a node appears once in each subgraph that reaches it.

    Attributes:
        keys: [nodes] the nodes' keys.
        owners: [nodes] each node's owner, as an index into the clients.
        within: The last h layers read only the first `within[h]` nodes. In a directional subgraph, those are the
            nodes at most h hops from a seed.
        lost: [nodes] a mask of the nodes whose owner was skipped.
        columns: The nodes' rows by column name. Empty until `fetch_columns` fills it.
        batch: [nodes] the number of each node's disjoint subgraph, or None if subgraphs are not disjoint.
        times: [nodes] the seed time of each node's subgraph, or None without temporal sampling.
        counts: The number of seeds, then the number of nodes that each hop added.
    """

    keys: np.ndarray
    owners: np.ndarray
    within: tuple[int, ...]
    lost: np.ndarray
    columns: Mapping[str, Column] = field(default_factory=dict)
    batch: np.ndarray | None = None
    times: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    def refs(self, rows: np.ndarray | slice = slice(None)) -> NodeRefs:
        """Return the keys and owners of the nodes at the positions `rows`, by default of all."""
        return NodeRefs(self.keys[rows], self.owners[rows])


class Hop(NamedTuple):
    """The edges of one type that one hop drew.

    Attributes:
        counts: [targets] how many edges each target has.
        sources: As in `SampledEdges`.
        columns: As in `SampledEdges`.
        ids: As in `SampledEdges`.
        degrees: As in `SampledEdges`.
    """

    counts: np.ndarray
    sources: np.ndarray
    columns: Mapping[str, np.ndarray]
    ids: np.ndarray | None
    degrees: np.ndarray | None


@dataclass(frozen=True, eq=False)
class SampledEdges:
    """A batch's edges of one type, in CSC form: node v's sources are `sources[indptr[v]:indptr[v + 1]]`.

    Attributes:
        indptr: [targets + 1] offsets. The targets are the first nodes of their type, and later ones have no edges.
        sources: [edges] each edge's source, as a position among the batch's nodes of its type.
        columns: Dense [edges, ...] columns by name.
        ids: [edges] the edges' positions in the input, if they were asked for.
        degrees: [targets] how many edges each target could have drawn from.
        scales: [edges] factors by which a layer multiplies the weight that it would give each message.
        counts: How many edges each hop added. Empty unless the subgraph is directional.
    """

    indptr: np.ndarray
    sources: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    ids: np.ndarray | None = None
    degrees: np.ndarray | None = None
    scales: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    @classmethod
    def of_hops(cls, hops: Sequence[Hop], layered: bool = True) -> Self:
        """Join the edges of `hops`, whose targets follow one another. Unless they are `layered`, `counts` is empty."""
        if not hops:
            return cls(np.zeros(1, np.int64), np.empty(0, np.int64))
        counts, sources, columns, ids, degrees = zip(*hops, strict=True)
        return cls(
            indptr=offsets(concat(counts)),
            sources=concat(sources),
            columns={name: concat([of_hop[name] for of_hop in columns]) for name in columns[0]},
            ids=None if ids[0] is None else concat(ids),
            degrees=None if degrees[0] is None else concat(degrees),
            counts=tuple(map(len, sources)) if layered else (),
        )

    def taking(self, indptr: np.ndarray, edges: np.ndarray | slice, targets: slice = slice(None)) -> "SampledEdges":
        """Return a subset of the edges, without `counts`.

        Args:
            indptr: The subset's offsets.
            edges: The positions of the edges to keep, or a mask.
            targets: The targets that `indptr` covers.
        """
        ids, scales = (None if array is None else array[edges] for array in (self.ids, self.scales))
        columns = {name: column[edges] for name, column in self.columns.items()}
        degrees = None if self.degrees is None else self.degrees[targets]
        return SampledEdges(indptr, self.sources[edges], columns, ids, degrees, scales)

    def into(self, start: int, end: int) -> "SampledEdges":
        """Return the edges into the targets from `start` to before `end`. Sources keep their numbers."""
        indptr = self.indptr[start : end + 1]
        return self.taking(indptr - indptr[0] if start else indptr, slice(indptr[0], indptr[-1]), slice(start, end))

    def without(self, lost: np.ndarray) -> "SampledEdges":
        """Return the edges whose source is not marked in `lost`, a mask over the nodes of the source type."""
        keep = ~lost[self.sources]
        hops = offsets(np.array(self.counts, np.int64)).clip(max=len(keep))
        counts = tuple(np.diff(filter_offsets(hops, keep)).tolist())
        return replace(self.taking(filter_offsets(self.indptr, keep), keep), counts=counts)


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """A sampled subgraph around some seed nodes. The samplers of a large graph all return one, and networks read it.

    Attributes:
        seed_type: The seeds' node type, or the first one if there are several.
        seeds: The local ids of the first nodes of `seed_type`, or -1 for those that this client does not know.
        fanout: For each hop, the largest fan-out of any edge type, or -1 if one took all edges.
        nodes: The nodes by type.
        edges: The edges by type.
        places: For each seed type, every given seed's position among the nodes of that type.
        short: Whether edges may be missing because a skipped owner's node times were needed.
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
        """Whether nothing is missing because of a skipped owner."""
        return not self.short and not any(nodes.lost.any() for nodes in self.nodes.values())

    def without_lost(self) -> Self:
        """Return the batch without the edges from lost nodes, so that those send no message."""
        if self.complete:
            return self
        edges = {name: edges.without(self.nodes[name.source].lost) for name, edges in self.edges.items()}
        return replace(self, edges=edges)


_OneHop = Annotated[int, Field(ge=-1, le=limits.FANOUT)]
Fanout = _OneHop | tuple[_OneHop, ...]
TypedFanout = Fanout | dict[str, Fanout]

# In a fan-out by edge type, the entry for every type that is not named.
DEFAULT = "default"

Subgraph = Literal["directional", "bidirectional", "induced"]


@overload
def per_hop(fanout: int | Sequence[int], hops: int, setting: str) -> tuple[int, ...]: ...
@overload
def per_hop(fanout: Mapping[Any, Any], hops: int, setting: str) -> dict[Any, tuple[int, ...]]: ...
def per_hop(fanout: Any, hops: int, setting: str) -> Any:
    """Expand a fan-out setting to a tuple with an entry for each hop, or to such a tuple for each edge type.

    Args:
        fanout: One number for all hops, a number for each hop, or a mapping from edge types to either.
        hops: The number of hops, which is `model.layers`.
        setting: The setting's name, for the error message.

    Raises:
        InputError: If a list does not have `hops` entries.
    """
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
    """Return the edge types that a user's name stands for. A relation's name may match several.

    Args:
        schema: The graph's schema.
        name: A triple, a relation, `source/relation/target`, or PyG's `source__relation__target`.

    Raises:
        InputError: If no edge type matches.
    """
    if found := [t for t in schema.edge_columns if name in (t, t.relation, "/".join(t), "__".join(t))]:
        return found
    relations = sorted({edge_type.relation for edge_type in schema.edge_columns})
    raise InputError(
        f"The graph has no edge type {name}.{suggest(str(name), relations)} Its relations are {', '.join(relations)}."
    )


class Seeds(NamedTuple):
    """The nodes of one type that a sampler starts from. They may belong to any owners, and may repeat.

    Attributes:
        keys: [seeds] the nodes' keys.
        owners: [seeds] each node's owner.
        times: [seeds] times for temporal sampling. Nothing later than a seed's time enters its subgraph.
        groups: [seeds] labels. Seeds with the same label share a disjoint subgraph. By default each has its own.
    """

    keys: np.ndarray
    owners: np.ndarray
    times: np.ndarray | None = None
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class SamplerOptions:
    """How the neighbour sampler draws edges, and what it returns about them.

    Attributes:
        fanout: The edges to draw for each node, with an entry for each hop and -1 for all. A mapping has such a list
            for each edge type (see `edge_types_named`), and under `default` for the rest.
        replace: Whether to draw with replacement.
        disjoint: Whether each seed, or group of seeds, gets a subgraph of its own.
        strategy: Whether to draw edges at random or take the latest. A type without times is always drawn uniformly.
        weight: The edge column with the sampling weights. A type that lacks it is drawn uniformly.
        subgraph: Whether to keep the drawn edges (`directional`), add their reverses (`bidirectional`), or take all
            edges among the sampled nodes (`induced`).
        edge_columns: The edge columns to fetch. Each type gives those that it has.
        edge_ids: Whether to fetch the edges' positions in the input.
        independent: Whether hops and disjoint subgraphs draw independently. If not, a node's draw depends on nothing
            but its key, the seed time and the fan-out, and so not on which seeds share a subgraph.
    """

    fanout: Sequence[int] | Mapping[Any, Sequence[int]]
    replace: bool = False
    disjoint: bool = False
    strategy: Literal["uniform", "last"] = "uniform"
    weight: str | None = None
    subgraph: Subgraph = "directional"
    edge_columns: Sequence[str] = ()
    edge_ids: bool = False
    independent: bool = True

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
        for name in self.edge_columns if self.weight is None else [*self.edge_columns, self.weight]:
            if name not in SERVED:
                raise InputError(
                    f"The edge column {name} never leaves its owner, and nothing is drawn by it. "
                    f"Choose from {', '.join(SERVED)}."
                )

    @property
    def hops(self) -> int:
        """The number of hops."""
        return len(next(iter(self.fanout.values())) if isinstance(self.fanout, Mapping) else self.fanout)

    def fanouts(self, schema: Schema) -> dict[EdgeType, Sequence[int]]:
        """Return the fan-out of each edge type of `schema`. A whole triple wins over a relation's name."""
        if not isinstance(self.fanout, Mapping):
            return dict.fromkeys(schema.edge_columns, self.fanout)
        found = dict.fromkeys(schema.edge_columns, self.fanout[DEFAULT]) if DEFAULT in self.fanout else {}
        named = [(name, edge_types_named(schema, name)) for name in self.fanout if name != DEFAULT]
        for name, types in sorted(named, key=lambda pair: pair[0] != pair[1][0].relation):
            found |= dict.fromkeys(types, self.fanout[name])
        if missing := [edge_type.relation for edge_type in schema.edge_columns if edge_type not in found]:
            raise InputError(f"fanout has no entry for {', '.join(missing)}. Add them, or one named {DEFAULT}.")
        return {edge_type: found[edge_type] for edge_type in schema.edge_columns}

    def check(self, schema: Schema, timed: bool) -> None:
        """Raise `InputError` if the options need something that the graph lacks.

        Args:
            schema: The graph's schema.
            timed: Whether the seeds have times.
        """
        self.fanouts(schema)
        edges = schema.edge_columns
        has_times = any(TIME in columns for columns in [*schema.nodes.values(), *edges.values()])
        if (timed or self.strategy == "last") and not has_times:
            what = "A time for each seed" if timed else "strategy=last"
            raise InputError(f"{what} needs times on nodes or edges, and this graph has none.")
        if self.weight is not None:
            specs = [columns[self.weight] for columns in edges.values() if self.weight in columns]
            if not specs or any(math.prod(spec.shape) != 1 for spec in specs):
                raise InputError(f"weight={self.weight} needs an edge column of that name, with one number an edge.")
        if self.subgraph == "bidirectional":
            for name, columns in edges.items():
                if name.source != name.target and name.reverse() not in edges:
                    raise InputError(
                        f"subgraph=bidirectional needs the edge type {name.reverse().relation} to hold the reverses of "
                        f"{name.relation}, and this graph lacks it."
                    )
                if any(columns.get(key) != edges.get(name.reverse(), columns).get(key) for key in self.edge_columns):
                    raise InputError(
                        f"subgraph=bidirectional needs {name.relation} and its reverse to have the same edge columns."
                    )

    def draw(self, schema: Schema, edge_type: EdgeType, fanout: int, seed: np.uint64) -> DrawOptions:
        """Return the options that owners are sent for one hop along one edge type.

        Args:
            schema: The graph's schema.
            edge_type: The type to draw. Columns that it lacks are left out.
            fanout: The number of edges to draw for each node, or -1 for all.
            seed: The seed of this hop and type.
        """
        available = schema.edge_columns[edge_type]
        weight = self.weight if self.weight in available else None
        columns = tuple(name for name in dict.fromkeys(self.edge_columns) if name in available)
        last = self.strategy == "last"
        return DrawOptions(int(fanout), self.replace, int(seed), last, weight, columns, self.edge_ids)


def all_edges(schema: Schema, edge_columns: Sequence[str], edge_ids: bool = False) -> dict[EdgeType, DrawOptions]:
    """Return draws that take every incoming edge of every type.

    Args:
        schema: The graph's schema.
        edge_columns: The edge columns to fetch.
        edge_ids: Whether to fetch the edges' positions in the input.
    """
    options = SamplerOptions((-1,), edge_columns=edge_columns, edge_ids=edge_ids)
    return {name: options.draw(schema, name, -1, np.uint64(0)) for name in schema.edge_columns}
