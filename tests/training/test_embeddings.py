"""Learnable rows, against torch's SparseAdam on one pooled table."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fedgraph.errors import RunError
from fedgraph.exchange.kvstore.embeddings import EmbeddingTables
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters, NodeRefs, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.schema import NODE
from fedgraph.models.ops.spmm import count_flops
from fedgraph.training.context import ClientContext
from fedgraph.training.embeddings import Embeddings
from fedgraph.training.hardware import Hardware
from fedgraph.training.modes.features import FeatureExchange
from fedgraph.transport.channel import LocalChannel, LocalDispatcher
from tests.graphs import partitions_of, random_graph

COUNT, WIDTH, LR = 24, 3, 0.05
GRAPH = random_graph(np.random.default_rng(0), COUNT, 60)


class Clients:
    def __init__(self, folder, owners):
        self.folder, self.owners, self.dispatchers = folder, np.asarray(owners), {}
        self.partitions = partitions_of(GRAPH, self.owners)
        self.contexts = [self.start(partition) for partition in self.partitions]

    def start(self, partition):
        """A new process: it has its state folder, and has not heard of a run."""
        name, counters, stopping = partition.name, Counters(), threading.Event()
        owner = RpcServer(partition, Gate(partition, ["features"]))
        EmbeddingTables.attach(owner.run, self.folder / name, False, counters)
        self.dispatchers[name] = LocalDispatcher(name, owner.answer)
        settings = FeatureExchange(name="features", timeout=0.2, on_failure="fail")
        peers = RpcClient(
            LocalChannel(name, self.dispatchers), owner.gate, partition.clients, settings, counters, stopping
        )
        hardware = Hardware(device="cpu", threads=1, cache_mb=1)
        return ClientContext(partition, owner, peers, counters, hardware, self.folder / name / "run-a", False, stopping)

    def open(self):
        return [Embeddings(context, 7, [NODE], WIDTH, LR) for context in self.contexts]

    def refs(self, ids=slice(None)):
        return NodeRefs(GRAPH.keys[NODE][ids], self.owners[ids])

    def table(self, embeddings, round_number, best=0):
        embeddings.begin(round_number + 1, best)
        with torch.no_grad():
            return embeddings.rows(NODE, self.refs())


def batch(round_number, client):
    rng = np.random.default_rng([round_number, client])
    return rng.integers(COUNT, size=12), torch.from_numpy(rng.standard_normal((12, WIDTH))).float()


def train(clients, embeddings, round_number, client, best=0):
    ids, targets = batch(round_number, client)
    embeddings.begin(round_number, best)

    def step():
        ((embeddings.rows(NODE, clients.refs(ids)) - targets) ** 2).sum().backward()

    count_flops(step)
    step()
    embeddings.end_training(0.5)


def test_rows_follow_sparse_adam_whoever_owns_them_and_the_best_round_is_kept(tmp_path):
    clients, alone = Clients(tmp_path / "many", np.arange(COUNT) % 3), Clients(tmp_path / "one", np.zeros(COUNT, int))
    opened, (lone,) = clients.open(), alone.open()
    pooled = torch.nn.Embedding.from_pretrained(alone.table(lone, 0), freeze=False, sparse=True)
    optimizer, history = torch.optim.SparseAdam(pooled.parameters(), lr=LR), {}
    for number in range(1, 7):
        optimizer.zero_grad()
        for client in (0, 1):
            train(clients, opened[client], number, client, best=2 if number > 3 else 0)
            ids, targets = batch(number, client)
            (0.5 * ((pooled(torch.from_numpy(ids)) - targets) ** 2).sum()).backward()
        optimizer.step()
        history[number] = pooled.weight.detach().clone()

    folders = [context.folder for context in clients.contexts]
    for number in (6, 2):
        exported = Embeddings.export(folders, number)
        torch.testing.assert_close(clients.table(opened[2], number), history[number])
        assert lone.load(exported) == 0
        torch.testing.assert_close(alone.table(lone, number), history[number])
    kept = ["rows-2", "rows-5", "rows-6", "table", "versions"]
    assert sorted(path.stem for path in folders[0].glob("embeddings/node/*")) == kept


def test_arrival_order_restarts_and_repeated_rounds_change_no_bit(tmp_path):
    results = []
    for troubled in (False, True):
        clients = Clients(tmp_path / str(troubled), np.arange(COUNT) % 4)
        opened = clients.open()
        for number in range(1, 5):
            for client in (2, 1, 2, 0) if troubled else (0, 1, 2):
                train(clients, opened[client], number, client)
                if troubled:
                    clients.start(clients.partitions[3])
        results.append(clients.table(opened[0], 4))
    assert torch.equal(*results) and not torch.equal(results[0], clients.table(opened[0], 3))


def test_a_late_push_is_counted_and_a_peer_opens_no_table(tmp_path):
    clients = Clients(tmp_path, np.arange(COUNT) % 2)
    first = Embeddings(clients.contexts[0], 7, [NODE], WIDTH, LR)
    with pytest.raises(RunError, match="has not opened embeddings for this run"):
        clients.table(first, 0)
    assert not (tmp_path / "client-1").exists()

    first, second = clients.open()
    train(clients, first, 1, 0)
    before = clients.table(first, 1)
    train(clients, second, 1, 1)
    assert torch.equal(clients.table(first, 1), before) and clients.contexts[0].counters.take()["late_pushes"] == 1


def test_stored_rows_and_waiting_pushes_still_open(tmp_path):
    clients = Clients(tmp_path, np.arange(COUNT) % 2)
    opened = clients.open()
    for number, client in ((1, 0), (1, 1), (2, 0), (2, 1)):
        train(clients, opened[client], number, client)
    found = Embeddings.export([Path(__file__).parent.parent / "samples/embeddings-1"], 2)[NODE]
    keys, rows = Embeddings.export([clients.contexts[0].folder], 2)[NODE]
    assert np.array_equal(found[0], keys) and np.allclose(found[1], rows, atol=1e-6)
