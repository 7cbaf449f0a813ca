"""Small graphs, and clients that can sample from them. A node's features are its id, so a wrong row shows."""

import threading
from pathlib import Path

import numpy as np

from fedgraph.cli import jobs
from fedgraph.exchange import FeatureExchange
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.gate import Gate
from fedgraph.exchange.owner import Owner
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.tally import Tally
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, NODE, Target
from fedgraph.graph.splitting import Assignment, split
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware
from fedgraph.training.learning import Learning
from fedgraph.training.workbench import Site
from fedgraph.transport.channel import Desk
from fedgraph.transport.local import LocalChannel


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
    """Owners and askers for some partitions, on the simulation's transport."""

    def __init__(self, partitions, columns=("x", "degree"), cache=1 << 20, timeout=30, on_failure="fail"):
        settings = FeatureExchange(name="features", timeout=timeout, on_failure=on_failure)
        self.desks, self.gates, self.tallies, self.peers, self.askers = {}, [], [], [], []
        for partition in partitions:
            gate, tally = Gate(partition.name, ["features"]), Tally()
            self.desks[partition.name] = Desk(partition.name, Owner(partition, gate).answer)
            peers = Peers(LocalChannel(partition.name, self.desks), gate, settings, tally, threading.Event())
            self.gates.append(gate)
            self.tallies.append(tally)
            self.peers.append(peers)
            self.askers.append(Asker(partition, peers, columns, cache))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for desk in self.desks.values():
            desk.close()


def bench_for(partition, *overrides):
    """The workbench of a lone client, with the settings of `fedgraph simulate`."""
    (job,) = jobs.expand("simulate", ["exchange=none", *overrides])
    owner, hardware = Owner(partition, Gate(partition.name, [])), pick(Hardware, job.config)
    site = Site(partition, owner, None, Tally(), hardware, Path("unused"), False, threading.Event())
    return pick(Learning, job.config).workbench(site)


def dense(column):
    return column.dense() if isinstance(column, SparseRows) else column
