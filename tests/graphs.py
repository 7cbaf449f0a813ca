"""Small graphs, and clients that can sample from them. A node's features are its id, so a wrong row shows."""

import threading
from pathlib import Path

import numpy as np

from fedgraph.config import compose
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, NODE, EdgeType, Target
from fedgraph.graph.splitting import Assignment, split
from fedgraph.settings import pick
from fedgraph.training.context import ClientContext
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import TrainConfig
from fedgraph.training.modes.features import FeatureExchange
from fedgraph.transport.channel import Dispatcher, LocalChannel


def graph_of(count, sources, targets, sparse=False):
    features = np.stack([np.arange(count), np.arange(count) % 2], axis=1).astype(np.float32)
    columns = {
        "x": SparseRows.from_dense(features) if sparse else features,
        "y": np.arange(count) % 3,
        "split": np.ones(count, np.uint8),
    }
    edges = Edges(np.asarray(sources, np.int64), np.asarray(targets, np.int64))
    target = Target(node_type=NODE, kind="class", names=("a", "b", "c"))
    return Graph({NODE: Nodes(np.arange(count), columns)}, {EDGE: edges}, target)


def random_graph(rng, count=40, edges=160, sparse=False):
    """With self-loops, repeated and one-way edges, hubs and isolated nodes."""
    sources, targets = (rng.random((2, edges)) ** 2 * 0.9 * count).astype(np.int64)
    return graph_of(count, sources, targets, sparse)


def rich_graph(rng, typed=False, node_times=False, edge_times=False):
    """Times with ties, weights with zeros, and edge features that are the edge's position.

    A typed one also has a relation stored from both ends, one without times or weights, and a type without nodes.
    """
    sizes = {"user": 14, "item": 9, "nobody": 0} if typed else {NODE: 20}
    nodes = {
        name: Nodes(np.arange(size), {"x": np.arange(size, dtype=np.float32)[:, None]}) for name, size in sizes.items()
    }
    if node_times:
        for name in {"item", "nobody", NODE} & sizes.keys():
            nodes[name].columns["time"] = np.arange(sizes[name]) * 7 % 10.0
    edges = {}
    for triple, count in (
        {("user", "buys", "item"): 60, ("user", "knows", "user"): 30}.items() if typed else [(EDGE, 110)]
    ):
        name = EdgeType(*triple)
        ends = [(rng.random(count) ** 2 * 0.9 * sizes[end]).astype(np.int64) for end in (name.source, name.target)]
        columns = {"x": np.arange(count, dtype=np.float32)[:, None], "y": rng.integers(2, size=count)}
        if name.relation != "knows":
            columns["weight"] = rng.choice(np.float32([0, 0.01, 1, 30]), count)
            columns |= {"time": rng.integers(10, size=count).astype(float)} if edge_times else {}
        edges[name] = Edges(*ends, columns)
        if name.source != name.target:
            edges[name.reverse()] = Edges(*ends[::-1], columns)
    return Graph(nodes, edges)


def scattered(rng, graph, clients):
    """Random owners. The last client has one node, and so lacks every other type."""
    owners = {name: rng.integers(max(clients - 1, 1), size=len(nodes)) for name, nodes in graph.nodes.items()}
    next(iter(owners.values()))[0] = clients - 1
    return owners


def positions_of(graph, node_type, keys):
    known = {key: position for position, key in enumerate(graph.keys[node_type].tolist())}
    return np.array([known[key] for key in keys.tolist()], np.int64)


def partitions_of(graph, owners, halo_hops=1):
    owners = owners if isinstance(owners, dict) else {NODE: np.asarray(owners)}
    names = tuple(f"client-{i}" for i in range(max(of_type.max(initial=0) for of_type in owners.values()) + 1))
    return list(split(graph, Assignment(names, owners), halo_hops))


def random_data(seed=0, count=60, edges=240, width=5, density=1.0):
    """The same kind of graph for PyG, with random features, labels and masks."""
    import torch
    from torch_geometric.data import Data

    rng = np.random.default_rng(seed)
    index = (rng.random((2, edges)) ** 2 * 0.9 * count).astype(np.int64)
    features = rng.standard_normal((count, width)) * (rng.random((count, width)) < density)
    part = torch.from_numpy(rng.permutation(count) % 4)
    return Data(
        x=torch.from_numpy(features).float(),
        edge_index=torch.from_numpy(index),
        y=torch.from_numpy(rng.integers(3, size=count)),
        train_mask=part < 2,
        val_mask=part == 2,
        test_mask=part == 3,
    )


class Network:
    """RPC servers and a `DistGraph` for each of some partitions, on the simulation's transport."""

    def __init__(self, partitions, columns=("x", "degree"), cache=1 << 20, timeout=30, on_failure="fail"):
        settings = FeatureExchange(name="features", timeout=timeout, on_failure=on_failure)
        self.dispatchers, self.gates, self.counters, self.peers, self.dist_graphs = {}, [], [], [], []
        for partition in partitions:
            gate, counters = Gate(partition, ["features"]), Counters()
            self.dispatchers[partition.name] = Dispatcher(partition.name, RpcServer(partition, gate).answer)
            peers = RpcClient(
                LocalChannel(partition.name, self.dispatchers),
                gate,
                partition.clients,
                settings,
                counters,
                threading.Event(),
            )
            self.gates.append(gate)
            self.counters.append(counters)
            self.peers.append(peers)
            self.dist_graphs.append(DistGraph(partition, peers, columns, cache))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for dispatcher in self.dispatchers.values():
            dispatcher.close()


def task_data_for(partition, *overrides):
    """The `TaskData` of a lone client, with the settings of `fedgraph simulate`."""
    (job,) = compose.expand("simulate", ["exchange=none", *overrides])
    owner, hardware = RpcServer(partition, Gate(partition, [])), pick(Hardware, job.config)
    context = ClientContext(partition, owner, None, Counters(), hardware, Path("unused"), False, threading.Event())
    return pick(TrainConfig, job.config).task_data(context)


def dense(column):
    return column.dense() if isinstance(column, SparseRows) else column
