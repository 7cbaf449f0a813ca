"""Conversions between a client's data and PyG's, for a `Method` that reads or changes the graph.

`own_graph` and `batch_as_pyg` hand out copies, and call no peer. `task_data_on` takes a method's own graph in.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, compact, dense, spec_of, take
from fedgraph.graph.partition import EdgePart, NodePart, Partition, PartitionBook
from fedgraph.graph.schema import FEATURES, LABEL, RELATION, SPLIT, SPLITS, TIME, WEIGHT, EdgeSchema
from fedgraph.graph.small import SmallGraphs
from fedgraph.graph.views import View
from fedgraph.kernels.segments import offsets, segment_ids
from fedgraph.models.heads import PairInputs
from fedgraph.training.batches import TrainBatch
from fedgraph.training.interfaces import TaskData
from fedgraph.training.tasks.graph import GraphData
from fedgraph.training.tasks.sampled import SampledData
from fedgraph.training.weights import Weights

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

Stores = dict[Any, dict[str, Any]]  # PyG's attributes, by node type and by edge type

# PyG's names for the columns that models and samplers read, and for the labels.
_NODE_NAMES = {FEATURES: "x", TIME: "time", LABEL: "y"}
_EDGE_NAMES = {
    FEATURES: "edge_attr",
    TIME: "edge_time",
    WEIGHT: "edge_weight",
    RELATION: "edge_type",
    LABEL: "edge_label",
}


def own_graph(data: TaskData) -> "Data | HeteroData":
    """Return the own nodes of the client that has `data`, and those edges among them that carry messages.

    Small graphs come as one graph with a `batch` vector.
    """
    if isinstance(data, GraphData):
        graphs = np.arange(len(data.labels))
        masks = {f"{split}_mask": np.isin(graphs, examples) for split, examples in data.examples.items()}
        return _assemble({"": _small_graphs(data.collator.graphs, graphs) | {"y": data.labels} | masks}, data.device)
    partition = data.context.owner.viewed(data.run.task.view(data.run, data.partition.schema)).without_cut_edges()
    stores: Stores = {}
    for name, nodes in partition.nodes.items():
        stores[name] = _attributes(nodes.columns, _NODE_NAMES)
        stores[name] |= {"n_key": nodes.book.keys[: nodes.own], "num_nodes": nodes.own}
    for edge_type, edges in partition.edges.items():
        ends = _edge_index(edges.sources, edges.indptr)
        stores[tuple(edge_type)] = {"edge_index": ends} | _attributes(edges.columns, _EDGE_NAMES)
    if data.run.task.traits.on_nodes:
        nodes_of_type = np.arange(len(data.labels))
        for split, examples in data.examples.items():
            stores[data.target.node_type][f"{split}_mask"] = np.isin(nodes_of_type, examples)
    return _assemble(stores, data.device)


def batch_as_pyg(data: TaskData, batch: TrainBatch) -> "Data | HeteroData":
    """Return a `batch` of `data`. Its `y` has a row for each of its `batch_size` examples, in the outputs' order."""
    examples = {"y": batch.labels, "batch_size": len(batch.labels)}
    if isinstance(data, GraphData):
        members = np.concatenate([inputs.packs.members for inputs in batch.inputs])
        return _assemble({"": _small_graphs(data.collator.graphs, members) | examples}, data.device)
    if batch.batch is None:  # model=sign has propagated already
        return _assemble({"": {"x": batch.inputs[0]} | examples}, data.device)
    subgraph = batch.batch.without_lost()
    stores: Stores = {}
    for name, nodes in subgraph.nodes.items():
        stores[name] = _attributes(nodes.columns, _NODE_NAMES)
        stores[name] |= {"n_key": nodes.keys, "owner": nodes.owners.astype(np.int64), "num_nodes": len(nodes.keys)}
    for edge_type, edges in subgraph.edges.items():
        ends = _edge_index(edges.sources, edges.indptr)
        stores[tuple(edge_type)] = {"edge_index": ends} | _attributes(edges.columns, _EDGE_NAMES)
    if isinstance(batch.inputs, PairInputs) and len(subgraph.nodes) == 1:
        pairs = batch.inputs.pairs
        examples["edge_label_index"] = torch.stack([pairs.sources[:, 0], pairs.targets[:, 0]])
    stores[subgraph.seed_type] |= examples
    return _assemble(stores, data.device)


def task_data_on(data: TaskData, graph: Any, every_node: bool) -> SampledData:
    """Return examples that run the network of `data` on another graph, all of which is the client's own.

    Args:
        data: The client's examples, in a run of `task=node`.
        graph: A `Data` or `HeteroData` with the types and the features that `own_graph` has.
        every_node: Whether all nodes of the labelled type are training examples, with labels of 0. Otherwise the
            graph's `y` and `train_mask` decide.

    Raises:
        InputError: The run cannot take another graph, or this one does not fit it.
    """
    run = data.run
    if not (isinstance(data, SampledData) and run.task.traits.on_nodes and run.exchange.samples_batches):
        raise InputError("This strategy runs the model on a graph of its own. Set task=node, and exchange=none.")
    if data.embeddings is not None:
        raise InputError("This strategy runs the model on a graph of its own. Set task.embedding.width=0.")
    partition = _as_partition(data, graph, every_node)
    owner: Any = _Unserved(partition)
    before = Weights.of(data.network.module)
    made = run.task.task_data(run, replace(data.context, partition=partition, owner=owner, peers=None), data.network)
    before.load_into(data.network.module)  # model=sign has set its scaling from that graph
    assert isinstance(made, SampledData)
    return made


class _Unserved(NamedTuple):
    """Stands in for the `RpcServer` of a partition that no peer may ask about."""

    partition: Partition

    def viewed(self, view: View) -> Partition:
        return view.of(self.partition)


def _as_partition(data: TaskData, graph: Any, every_node: bool) -> Partition:
    """The graph as the partition of a lone client. A node's key is its position."""
    from torch_geometric.data import Data, HeteroData

    schema = data.partition.schema
    if not isinstance(graph, kind := Data if len(schema.nodes) == len(schema.edges) == 1 else HeteroData):
        raise InputError(f"A method's graph must be a {kind.__name__} in this run, not a {type(graph).__name__}.")
    nodes = {}
    for name, specs in schema.nodes.items():
        store = graph if kind is Data else graph[name]
        count = len(store.x) if "x" in store else store.num_nodes
        columns = _columns(store, {key: specs[key] for key in (FEATURES, TIME) if key in specs}, _NODE_NAMES, count)
        if name == data.target.node_type:
            columns |= _labels(store, data, count, every_node)
        positions = np.arange(count)
        book = PartitionBook(positions, np.zeros(count, data.partition.nodes[name].book.owners.dtype), positions)
        nodes[name] = NodePart(book, np.zeros(count, data.partition.nodes[name].hops.dtype), positions, columns)
    edges = {}
    for edge_type, specs in schema.edge_columns.items():
        store = graph if kind is Data else graph[tuple(edge_type)]
        ends = store.edge_index.cpu().numpy() if "edge_index" in store else np.zeros((2, 0), np.int64)
        sizes = [[nodes[edge_type.source].own], [nodes[edge_type.target].own]]
        if ends.ndim != 2 or len(ends) != 2 or (ends < 0).any() or (ends >= sizes).any():
            raise InputError("The edge_index of a method's graph must be [2, edges], and name only nodes that it has.")
        read = {key: specs[key] for key in (FEATURES, TIME, WEIGHT, *data.network.edge_columns) if key in specs}
        for name in [_EDGE_NAMES[key] for key in (FEATURES, WEIGHT) if key not in specs and _EDGE_NAMES[key] in store]:
            raise InputError(
                f"A method's graph has {name}, which the run's data lacks, so the model would not read it. Leave it "
                "out, or call client.standalone() with it."
            )
        order = np.lexsort(ends)
        columns = {key: take(one, order) for key, one in _columns(store, read, _EDGE_NAMES, len(order)).items()}
        indptr = offsets(np.bincount(ends[1], minlength=nodes[edge_type.target].own))
        sources = ends[0, order].astype(data.partition.edges[edge_type].sources.dtype)
        edges[edge_type] = EdgePart(indptr, sources, order, columns)
    schema = replace(
        schema,
        nodes={name: _specs(part.columns) for name, part in nodes.items()},
        edges=tuple(EdgeSchema(type=name, columns=_specs(part.columns)) for name, part in edges.items()),
    )
    return Partition(data.partition.name, (data.partition.name,), "", 1, schema, nodes, edges)


def _columns(store: Any, specs: dict[str, Any], names: dict[str, str], count: int) -> dict[str, Column]:
    """Copy the attributes for `specs` out of one of PyG's stores."""
    columns: dict[str, Column] = {}
    for key, spec in specs.items():
        shape = (count, *spec.shape)
        if names[key] not in store or store[names[key]].shape != shape:
            raise InputError(f"A method's graph needs {names[key]} in the shape {list(shape)}.")
        given = store[names[key]]
        if given.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"No gradient reaches {names[key]} of a method's graph. Detach it, or call client.standalone() on it."
            )
        if given.is_floating_point() and np.dtype(spec.dtype).kind != "f":
            raise InputError(f"A method's graph needs integers in {names[key]}. Put soft labels into its loss.")
        values = given.detach().cpu().numpy().astype(spec.dtype)
        columns[key] = compact(values) if spec.layout == "sparse" else values
    return columns


def _labels(store: Any, data: TaskData, count: int, every_node: bool) -> dict[str, Column]:
    """The columns that make a graph's nodes training examples."""
    if every_node:
        labels = np.zeros((count, *data.labels.shape[1:]), data.labels.dtype)
        return {LABEL: labels, SPLIT: np.full(count, SPLITS["train"], np.uint8)}
    columns = _columns(store, {LABEL: spec_of(data.labels)}, _NODE_NAMES, count)
    if "train_mask" not in store or store.train_mask.shape != (count,):
        raise InputError(f"A method's graph needs train_mask in the shape [{count}].")
    chosen = store.train_mask.cpu().numpy().astype(bool) & labelled(np.asarray(columns[LABEL]))
    return columns | {SPLIT: chosen.astype(np.uint8) * np.uint8(SPLITS["train"])}


def _specs(columns: dict[str, Column]) -> dict[str, Any]:
    return {name: spec_of(column) for name, column in columns.items()}


def _attributes(columns: Mapping[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """The columns under PyG's names. Edges that are split get a mask for each split."""
    found = {name: dense(columns[key]) for key, name in names.items() if key in columns}
    if SPLIT in columns and names is _EDGE_NAMES:
        found |= {f"edge_{split}_mask": np.asarray(columns[SPLIT]) & flag > 0 for split, flag in SPLITS.items()}
    return found


def _edge_index(sources: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    return np.stack([sources, segment_ids(indptr)]).astype(np.int64)


def _small_graphs(graphs: SmallGraphs, chosen: np.ndarray) -> dict[str, Any]:
    """The `chosen` graphs, in that order, with the attributes of PyG's `Batch`."""

    def spans(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        new_starts = offsets(np.diff(starts)[chosen])
        graph_of = segment_ids(new_starts).astype(np.int64)
        shifts = starts[chosen] - new_starts[:-1]
        return np.arange(len(graph_of)) + shifts[graph_of], graph_of, shifts

    nodes, graph_of_node, shifts = spans(graphs.node_starts)
    edges, graph_of_edge, _ = spans(graphs.edge_starts)
    return {
        "x": graphs.node_features[nodes],
        "edge_index": np.stack([graphs.sources[edges], graphs.targets[edges]]) - shifts[graph_of_edge],
        "edge_attr": graphs.edge_features[edges] if graphs.edge_features.shape[1] else None,
        "pos": None if graphs.positions is None else graphs.positions[nodes],
        "batch": graph_of_node,
    }


def _assemble(stores: Stores, device: torch.device) -> "Data | HeteroData":
    """One type of node and of edge gives a `Data`."""
    from torch_geometric.data import Data, HeteroData

    edge_types = sum(isinstance(name, tuple) for name in stores)
    graph = Data() if edge_types <= 1 and len(stores) - edge_types == 1 else HeteroData()
    for name, attributes in stores.items():
        store = graph if isinstance(graph, Data) else graph[name]
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                store[key] = torch.from_numpy(value.copy()).to(device)
            elif value is not None:
                store[key] = value.clone() if isinstance(value, torch.Tensor) else value
    return graph
