"""Our side. The training step is that of `fedgraph simulate`, timed by a hook."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import fedgraph
from benchmarks.speed import turns
from benchmarks.speed.hooks import TRAINING, sizes_of
from benchmarks.speed.turns import BATCHES, FANOUT
from fedgraph.config import compose
from fedgraph.data.base import sources
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE
from fedgraph.graph.splitting import Assignment, split
from fedgraph.graph.storage import open_partition
from fedgraph.kernels.runtime import keep_freed_memory
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import models
from fedgraph.models.ops import messages
from fedgraph.models.ops.spmm import CSR
from fedgraph.sampling.neighbor import fetch_columns, sample

CPU = torch.device("cpu")


def settings(*overrides: str) -> dict[str, Any]:
    (job,) = compose.expand("simulate", list(overrides))
    return job.config


def edge_index(graph: Graph) -> np.ndarray:
    return np.stack([graph.edges[EDGE].sources, graph.edges[EDGE].targets])


def pooled(folder: Path) -> Partition:
    return open_partition(folder / "pooled/client-0")


def save_weights(path: Path, module: torch.nn.Module) -> None:
    np.savez(path, **{name: weight.numpy() for name, weight in module.state_dict().items()})


def sampling(folder: Path, by_key: bool = False) -> None:
    keep_freed_memory()  # as every client does
    partition = pooled(folder)
    dist_graph, local = DistGraph(partition, None, [FEATURES], 0), np.argsort(partition.nodes[NODE].rows)
    graph = SimpleNamespace(partition=partition, neighbors=dist_graph.neighbors) if by_key else dist_graph

    def work(turn: int) -> dict[str, Any]:
        batches = enumerate(local[turns.seed_batches(len(local), turn)])
        sizes = [sizes_of(sample(graph, NODE, seeds, FANOUT, step=(turn, step)))[1:] for step, seeds in batches]
        return {"sizes": np.mean(sizes, 0).tolist()}

    turns.take_turns(work, BATCHES)


def sampling_by_key(folder: Path) -> None:
    """The path of a client that has peers, without their RPCs. Only a `DistGraph` itself gets the shortcut."""
    sampling(folder, by_key=True)


def step(folder: Path) -> None:
    @fedgraph.register_hook("turns")
    class Turns(fedgraph.Hook):
        """A round is a turn. The first step is written out for the peer to repeat."""

        def on_round_start(self, state: Any) -> None:
            if not turns.await_turn():
                os._exit(0)
            self.began, self.sizes, self.check = turns.clock(), [], {}

        def on_gradients(self, state: Any) -> None:
            self.sizes.append(sizes_of(state.batch))
            if (state.round, state.step) != (1, 0):
                return
            nodes, edges, own = state.batch.nodes[NODE], state.batch.edges[EDGE], pooled(folder).nodes[NODE]
            rows = own.book.find(nodes.keys)
            np.savez(
                folder / "batch.npz",
                x=own.columns[FEATURES][rows],
                y=own.columns[LABEL][rows],
                edge_index=np.stack([edges.sources, segment_ids(edges.indptr)]),
                nodes_a_hop=np.diff(nodes.within, prepend=0),
                edges_a_hop=np.diff(edges.indptr[list(nodes.within[:-1])], prepend=0),
            )
            save_weights(folder / "sage.npz", state.model)
            self.check = {"exact": [state.loss, *turns.gradients(state.model)]}

        def on_round_end(self, state: Any) -> None:
            seconds = (turns.clock() - self.began) / BATCHES
            turns.answer(seconds=seconds, sizes=np.sum(self.sizes, 0).tolist(), **self.check)

    run = {"rounds": 1000, "eval.every": 1000, "trainer.steps": BATCHES, "threads": torch.get_num_threads()}
    out = folder / f"step-{torch.get_num_threads()}"
    run |= {"data.root": folder / "pooled", "hooks": ["turns"], "out": out, "overwrite": True}
    fedgraph.simulate("partitions", *TRAINING, quiet=True, **run)


def spmm(folder: Path) -> None:
    partition = pooled(folder)
    edges, rows = partition.edges[EDGE], partition.nodes[NODE].rows
    csr = CSR(edges.indptr, edges.sources, len(rows), CPU)
    operands = (x[rows.copy()] for x in turns.spmm_operands(len(rows)))
    turns.spmm_turns(lambda x: messages.spmm(csr, x, reduce="mean"), *operands)


def gat(folder: Path) -> None:
    model = ["model=gat", f"model.hidden={turns.GAT_HIDDEN}", f"model.heads={turns.HEADS}", "model.dropout=0"]
    config = settings("data=photo", f"data.root={compose.quoted(os.environ['PHOTO_ROOT'])}", *model)
    graph = sources.parse(config["data"]).load(0)
    features, labels = (graph.nodes[NODE].columns[name] for name in (FEATURES, LABEL))
    dense = features.dense() if isinstance(features, SparseRows) else features
    np.savez(folder / "photo.npz", x=dense, y=labels, edge_index=edge_index(graph).astype(np.int64))
    (partition,) = split(graph, Assignment(("pooled",), {NODE: np.zeros(len(dense), int)}))
    network = models.parse(config["model"]).build(partition.schema, 0)
    save_weights(folder / "gat.npz", network.module)
    dist_graph = DistGraph(partition, None, network.columns, 0)
    inputs = network.inputs(fetch_columns(dist_graph, sample(dist_graph, NODE, np.arange(len(dense)), [-1, -1])), CPU)
    own_labels = torch.tensor(partition.nodes[NODE].columns[LABEL])
    turns.gat_turns(network.module, lambda: network.forward(inputs, 0), own_labels)


if __name__ == "__main__":
    turns.serve({work.__name__: work for work in (sampling, sampling_by_key, step, spmm, gat)})
