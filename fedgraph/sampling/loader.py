"""A batch as PyG's loaders give it.

The sampler for a user's own training loop (docs/sampling.md).
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.exchange.tensor_store import TensorStore
from fedgraph.graph.columns import take
from fedgraph.graph.neighbors import SERVED, dense
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, SPLITS, TIME, WEIGHT, EdgeType
from fedgraph.graph.views import WHOLE, EdgeSplit, View
from fedgraph.kernels.hashing import KeyTable, combine, shuffled, stream
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, SampledEdges, SampledNodes, SamplerOptions, Seeds, edge_types_named
from fedgraph.sampling.links import Negatives, SeedEdges, around_pairs, own_pairs
from fedgraph.sampling.neighbor import fetch_columns, sample_from
from fedgraph.sampling.walks import WalkOptions, walk
from fedgraph.settings import parse

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

EDGE_NAMES = {FEATURES: "edge_attr", TIME: "edge_time", WEIGHT: "edge_weight"}


def _nodes(dist_graph: DistGraph, node_type: str, nodes: SampledNodes) -> dict[str, Any]:
    """Labels and masks are those of own nodes. Other owners' nodes are unlabelled, and in no split."""
    part = dist_graph.partition.nodes[node_type]
    copies, firsts = KeyTable().add(nodes.keys)
    found: dict[str, Any] = {name: dense(column) for name, column in nodes.columns.items()}
    found |= {
        "n_id": dist_graph.directory.positions(node_type, nodes.refs(firsts))[copies],
        "n_key": nodes.keys,
        "owner": nodes.owners.astype(np.int64),
        "batch": nodes.batch,
        "num_sampled_nodes": list(nodes.counts),
        "num_nodes": len(nodes.keys),
    }
    rows = part.book.find(nodes.keys)
    own = (rows >= 0) & (rows < part.own)
    if LABEL in part.columns:
        labels = dense(take(part.columns[LABEL], rows[own]))
        found["y"] = np.full((len(rows), *labels.shape[1:]), np.nan if labels.dtype.kind == "f" else -1, labels.dtype)
        found["y"][own] = labels
    if SPLIT in part.columns:
        flags = np.zeros(len(rows), np.uint8)
        flags[own] = take(dense(part.columns[SPLIT]), rows[own])
        found |= {f"{split}_mask": flags & flag > 0 for split, flag in SPLITS.items()}
    return found


def _edges(edges: SampledEdges) -> dict[str, Any]:
    return {
        "edge_index": np.stack([edges.sources, segment_ids(edges.indptr)]).astype(np.int64, copy=False),
        "e_id": edges.ids,
        "num_sampled_edges": list(edges.counts) or None,
    } | {EDGE_NAMES[name]: column for name, column in edges.columns.items()}


def as_pyg(dist_graph: DistGraph, batch: MiniBatch, more: dict[Any, dict[str, Any]]) -> "Data | HeteroData":
    """`more` has further attributes by type of node or edge. One type of each gives a `Data`."""
    from torch_geometric.data import Data, HeteroData

    stores: dict[Any, dict[str, Any]] = {name: _nodes(dist_graph, name, nodes) for name, nodes in batch.nodes.items()}
    stores |= {tuple(name): _edges(edges) for name, edges in batch.edges.items()}
    data = Data() if len(batch.nodes) == len(batch.edges) == 1 else HeteroData()
    for name, attributes in stores.items():
        store = data if isinstance(data, Data) else data[name]
        for key, value in (attributes | more.get(name, {})).items():
            if value is not None:
                store[key] = (
                    torch.from_numpy(np.require(value, requirements=["C", "W"]))
                    if isinstance(value, np.ndarray)
                    else value
                )
    return data


if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

_OPTIONS = [field.name for field in fields(SamplerOptions) if field.name not in ("fanout", "edge_ids")]


class Loader:
    """Each pass is the next `epoch`, with new draws. Set `epoch` to repeat one."""

    def __init__(
        self,
        keys: np.ndarray,
        batch_size: int,
        shuffle: bool,
        seed: int,
        make: Callable[[np.ndarray, object], "Data | HeteroData"],
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size={batch_size} must be a whole number from 1.")
        self._keys, self._size, self._shuffle, self._seed, self._make = keys, batch_size, shuffle, seed, make
        self.epoch = 0

    def __len__(self) -> int:
        return -(-len(self._keys) // self._size)

    def __iter__(self) -> Iterator["Data | HeteroData"]:
        epoch, size, self.epoch = self.epoch, self._size, self.epoch + 1
        draw = stream("epoch", self._seed, epoch)
        order = shuffled(self._keys, draw) if self._shuffle else np.arange(len(self._keys))
        return (self._make(order[step * size : (step + 1) * size], (epoch, step)) for step in range(len(self)))


class Traces(NamedTuple):
    """`n_id` and `node_type` are [seeds, traces, hops + 1], and `e_id` and `edge_type` have an entry a step.

    All are -1 past a walk's end. Types are places in the sampler's `node_types` and `edge_types`.
    """

    n_id: torch.Tensor
    node_type: torch.Tensor
    e_id: torch.Tensor
    edge_type: torch.Tensor

    @property
    def lengths(self) -> torch.Tensor:
        """[seeds, traces] numbers of nodes."""
        return (self.node_type >= 0).sum(-1)


def _array(values: Any, name: str, count: int) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if array.dtype.kind not in "biuf" or array.shape[:1] != (count,) or (name == "times" and array.ndim != 1):
        raise InputError(f"{name} must hold one number for each of the {count} seeds.")
    return array


class Sampler:
    """One client's access to the whole graph. Nodes and edges go by their positions in the input, as in PyG.

    `askers` gives the asker for a view, and `store` the client's one store. `seed` decides every draw.
    """

    def __init__(
        self, askers: Callable[[View], DistGraph], store: Callable[[], TensorStore], seed: int, view: View = WHOLE
    ) -> None:
        self._store = store
        self._askers, self._seed, self._view, self._fetching = askers, seed, view, threading.Lock()
        self._dist_graph = askers(view)
        self._whole = self._dist_graph.partition if view == WHOLE else askers(WHOLE).partition
        self.name, self.clients = self._whole.name, self._whole.clients
        self.node_types, self.edge_types = list(self._whole.nodes), [tuple(name) for name in self._whole.edges]

    @property
    def store(self) -> TensorStore:
        """Named tensors whose rows stay with their owners. `(batch.n_key, batch.owner)` names a batch's rows."""
        return self._store()

    def holding_out(self, edge_type: Any = None, shares: tuple[float, float, float] = (0.85, 0.05, 0.1)) -> "Sampler":
        """A sampler that never passes over the validation and test edges of a type, or over their reverses.

        `shares` split edges that came without a split. All clients that have one `seed` hold out the same edges.
        """
        given = {"edge_type": self._edge_type(edge_type), "shares": shares, "seed": self._seed}
        if abs(sum((held := parse(EdgeSplit, given)).shares) - 1) > 1e-6:
            raise InputError(f"shares={list(shares)} must add up to 1.")
        return Sampler(self._askers, self._store, self._seed, View(hidden=held))

    def own_nodes(self, node_type: str | None = None, split: str | None = None) -> torch.Tensor:
        """The positions of this client's nodes, rising."""
        part = self._whole.nodes[node_type := self._node_type(node_type)]
        if split is not None and (split not in SPLITS or SPLIT not in part.columns):
            raise InputError(f"The nodes of the type {node_type} have no split named {split}.")
        rows = part.rows if split is None else part.rows[dense(part.columns[SPLIT]) & SPLITS[split] > 0]
        return torch.from_numpy(np.sort(rows).astype(np.int64))

    def nodes(
        self,
        fanout: Any,
        seeds: Any = None,
        *,
        node_type: str | None = None,
        times: Any = None,
        batch_size: int = 512,
        shuffle: bool = False,
        **options: Any,
    ) -> Loader:
        """Like `NeighborLoader`. `seeds` are positions, the name of a split, or by default all own nodes.

        `times` has one for each seed, or is True for the nodes' own.
        """
        name, given = self._seeds(seeds, node_type, times)
        sampling = self._sampling(fanout, options, given.times is not None)
        if not sampling.disjoint and given.times is None and len(KeyTable(given.keys)) < len(given.keys):
            raise InputError("A seed is repeated, and a batch holds each node once. Drop it, or give disjoint=True.")

        def make(rows: np.ndarray, step: object) -> "Data | HeteroData":
            chosen = Seeds(given.keys[rows], given.owners[rows], None if given.times is None else given.times[rows])
            batch = sample_from(self._dist_graph, {name: chosen}, sampling, seed=self._seed, step=step)
            return self._pyg(batch, {name: {"input_id": rows, "batch_size": len(rows), "seed_time": chosen.times}})

        return Loader(given.keys, batch_size, shuffle, self._seed, make)

    def links(
        self,
        fanout: Any,
        seeds: Any = None,
        *,
        edge_type: Any = None,
        labels: Any = True,
        times: Any = None,
        negatives: Any = None,
        amount: int = 1,
        batch_size: int = 512,
        shuffle: bool = False,
        **options: Any,
    ) -> Loader:
        """Like `LinkNeighborLoader`. `seeds` are [2, pairs] positions, the name of a split, or all own edges.

        `labels` and `times` have one for each pair. True stands for the edges' own; their batches then see only
        what is strictly earlier.
        """
        name, wanted = self._edge_type(edge_type), Negatives(negatives, amount)
        pairs = self._pairs(seeds, name)
        if times is True:
            if pairs.times is None:
                raise InputError("times=True needs the client's own edges, with times. Give a time for each pair.")
            times, pairs = pairs.times, pairs._replace(own_times=True)
        labels = pairs.labels if labels is True else labels
        labels, times = (
            None if values is None or values is False else _array(values, what, len(pairs.ids))
            for what, values in (("labels", labels), ("times", times))
        )
        pairs, sampling = pairs._replace(labels=labels, times=times), self._sampling(fanout, options, times is not None)
        wanted.check(labels)

        def make(rows: np.ndarray, step: object) -> "Data | HeteroData":
            return self._pyg(*around_pairs(self._dist_graph, name, pairs.at(rows), sampling, wanted, self._seed, step))

        return Loader(combine(combine(*pairs.keys), pairs.ids), batch_size, shuffle, self._seed, make)

    def walks(
        self,
        hops: int,
        seeds: Any = None,
        *,
        node_type: str | None = None,
        times: Any = None,
        traces: int = 1,
        restart: float = 0,
        weight: str | None = None,
        metapath: Any = (),
        step: int = 0,
    ) -> Traces:
        """Random walks from `seeds`, against the edges' direction. Another `step` gives other walks."""
        name, given = self._seeds(seeds, node_type, times)
        options = WalkOptions(hops, traces, restart, weight, metapath, edge_ids=True)
        walks = walk(self._dist_graph, name, given, options, seed=self._seed, step=step)
        positions = np.full(walks.keys.shape, -1)
        for place, (of_type, refs) in enumerate(walks.nodes(self._whole.schema).items()):
            copies, firsts = KeyTable().add(refs.keys)
            distinct = NodeRefs(refs.keys[firsts], refs.owners[firsts])
            positions[walks.types == place] = self._dist_graph.directory.positions(of_type, distinct)[copies]
        arrays = positions, walks.types, walks.edge_ids, walks.edge_types
        return Traces(*(torch.from_numpy(np.ascontiguousarray(array, np.int64)) for array in arrays))

    def _pyg(self, batch: MiniBatch, more: dict[Any, dict[str, Any]]) -> "Data | HeteroData":
        with self._fetching:
            batch = fetch_columns(self._dist_graph, batch)
        return as_pyg(self._dist_graph, batch, more)

    def _sampling(self, fanout: Any, options: dict[str, Any], timed: bool) -> SamplerOptions:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise InputError(f"A loader has no option {unknown[0]}. Those of sampling are {', '.join(_OPTIONS)}.")
        if not all(np.ndim(hops) == 1 for hops in (fanout.values() if isinstance(fanout, Mapping) else [fanout])):
            raise InputError(f"fanout={fanout} must be a list with a number for each hop, or one for each edge type.")
        sampling = SamplerOptions(fanout, **{"edge_columns": SERVED, **options}, edge_ids=True)
        sampling.check(self._whole.schema, timed)
        return sampling

    def _node_type(self, name: str | None) -> str:
        target = self._whole.schema.target
        if name is None and (len(self.node_types) == 1 or (target and target.level == "node")):
            return target.node_type if target else self.node_types[0]
        if name is None or name not in self.node_types:
            raise InputError(f"Give node_type, as one of {', '.join(self.node_types)}.")
        return name

    def _edge_type(self, name: Any) -> EdgeType:
        schema = self._whole.schema
        found = (
            [one for one in schema.edge_columns if not one.is_reverse]
            if name is None
            else edge_types_named(schema, name)
        )
        if len(found) != 1:
            raise InputError(f"Give edge_type, as one of {', '.join(map(str, self.edge_types))}.")
        return found[0]

    def _located(self, node_type: str, positions: Any) -> NodeRefs:
        array = np.asarray(positions.cpu() if isinstance(positions, torch.Tensor) else positions)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "biu"):
            raise InputError("Seeds are positions in the input, as integers or as a mask.")
        array = np.flatnonzero(array) if array.dtype == bool else array.astype(np.int64)
        refs = self._dist_graph.directory.at(node_type, array)
        if (refs.owners < 0).any():
            raise InputError(f"No client has a node of the type {node_type} at position {array[refs.owners < 0][0]}.")
        return refs

    def _seeds(self, seeds: Any, node_type: str | None, times: Any) -> tuple[str, Seeds]:
        name = self._node_type(node_type)
        refs = self._located(name, self.own_nodes(name, seeds) if seeds is None or isinstance(seeds, str) else seeds)
        if times is True:
            if TIME not in self._whole.schema.nodes[name]:
                raise InputError(f"times=True needs times on the nodes of the type {name}. Give a time for each seed.")
            copies, firsts = KeyTable().add(refs.keys)
            rows, _ = self._dist_graph.for_columns([TIME]).rows(
                {name: NodeRefs(refs.keys[firsts], refs.owners[firsts])}
            )
            times = dense(rows[name][TIME])[copies]
        return name, Seeds(*refs, None if times is None or times is False else _array(times, "times", len(refs.keys)))

    def _pairs(self, seeds: Any, name: EdgeType) -> SeedEdges:
        held = self._view.hidden
        if isinstance(seeds, str) and (seeds not in SPLITS or held is None or name not in held.types(self._whole)):
            raise InputError(
                f"Edges are in train, val or test only at the sampler from holding_out({name.relation!r})."
            )
        if seeds is None or isinstance(seeds, str):
            return own_pairs(self._whole, name, held, seeds)
        if len(seeds) != 2 or np.shape(seeds[0]) != np.shape(seeds[1]):
            raise InputError("Seed edges are [2, pairs] positions in the input, sources first.")
        ends = [self._located(end, positions) for end, positions in zip((name.source, name.target), seeds, strict=True)]
        keys, owners = (np.stack(arrays) for arrays in zip(*ends, strict=True))
        return SeedEdges(keys, owners, np.arange(keys.shape[1]), None, None)
