"""Graphs a second in training on Tox21: packed batches beside PyG's DataLoader, and under torch.compile.

python benchmarks/packing.py DATA_ROOT [--compile] [setting=value ...], with DATA_ROOT/tox21/raw/tox21.csv. All arms
have one model, the same first weights, optimiser and mean graphs a batch, and are timed in turn in CPU time.

The page's run has a mean of 27 graphs per batch, and each figure is the median of three epochs on one thread. The
outputs are first checked against PyG's layers. At 68 graphs per batch, the first three ratios are 1.00, 1.28 and 1.57.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, GINEConv, global_add_pool

from fedgraph.config.compose import expand
from fedgraph.data.base import sources
from fedgraph.data.graphs.importing import partition_of_graphs
from fedgraph.federation.config import ClientRunConfig
from fedgraph.graph.small import GRAPH, SmallGraphs, small_graphs
from fedgraph.kernels.hashing import stream
from fedgraph.models.graph_level.inputs import Collator, PackedInputs
from fedgraph.models.graph_level.module import SUM_SCALE
from fedgraph.models.graph_level.ops import FusedPackedOps, PackedOps
from fedgraph.sampling.packing import Budget, Packs
from fedgraph.settings import pick

CPU, REPEATS = torch.device("cpu"), 3
Steps = Callable[[int], Iterator[tuple[Tensor, Tensor]]]  # an epoch -> each batch's outputs and labels


class PygGin(nn.Module):
    """Our module in PyG's layers, with its weights."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.ours, self.convs = copy.deepcopy(ours), nn.ModuleList()
        for layer in self.ours.layers:
            mlp = nn.Sequential(layer.inner, nn.BatchNorm1d(len(layer.inner.weight)), nn.ReLU(), layer.outer)
            self.convs.append(GINConv(nn.Identity()) if ours.edges is None else GINEConv(nn.Identity()))
            self.convs[-1].nn = mlp  # the constructor would draw its weights anew

    def forward(self, batch: Any) -> Tensor:
        def encoded(encoder: Any, codes: Tensor) -> Tensor:
            return nn.functional.embedding_bag(codes + encoder.firsts, encoder.weight, mode="sum")

        ours = self.ours
        x = encoded(ours.nodes["atoms"], batch.x)
        edges = [] if ours.edges is None else [encoded(ours.edges["bonds"], batch.edge_attr)]
        for conv in self.convs:
            x = x + conv(x, batch.edge_index, *edges)
        return ours.head(ours.hidden(global_add_pool(x, batch.batch, batch.num_graphs) * SUM_SCALE).relu())


def as_data(graphs: SmallGraphs, row: int, label: np.ndarray) -> Data:
    one = graphs.take(np.array([row]))
    arrays = (one.node_features, np.stack([one.sources, one.targets]), one.edge_features)
    return Data(*(torch.from_numpy(array).long() for array in arrays), y=torch.tensor(label[None]))


def as_inputs(batch: Any) -> PackedInputs:
    """PyG's batch for our module and kernels, with no padding."""
    counts = Budget(batch.num_nodes, batch.num_edges, batch.num_graphs)
    (nodes, edges, graphs), ends = (np.ones(count, bool) for count in counts), batch.edge_index.numpy()
    packs = Packs(counts, nodes, nodes, batch.batch.numpy(), edges, edges, *ends, graphs, graphs)
    return PackedInputs(
        packs, FusedPackedOps(packs, CPU), graphs, nodes, {"atoms": batch.x, "bonds": batch.edge_attr}, {}
    )


def main(root: str, *arguments: str) -> None:
    torch.set_num_threads(1)
    overrides = [argument for argument in arguments if argument != "--compile"]
    (job,) = expand("simulate", ["data=tox21", f"data.root={root}", "trainer.nodes=256", *overrides])
    config, partition = (
        pick(ClientRunConfig, job.config),
        partition_of_graphs(sources.parse(job.config["data"]).load(0), "pooled"),
    )
    graphs, labels = small_graphs(partition), np.array(config.task.labels(config, partition))
    train, sizes = config.task.examples(config, partition, "train"), graphs.sizes
    objective = config.task.objective(partition.schema, tuple(config.task.label_sums(config, partition)))
    collator, first = (
        Collator(graphs, partition.nodes[GRAPH].book.keys, config.model),
        config.network(partition.schema).module,
    )

    for strategy in ("pad_to_max", "streaming", "best_fit"):
        budget, (packing,) = replace(config.trainer, strategy=strategy).pack(sizes, [train])
        fills = packing.loads(sizes).mean(axis=0) / budget
        print(f"{strategy}: {len(packing)} packs of {budget}, nodes {fills[0]:.1%}, edges {fills[1]:.1%}")
    packs = config.trainer.packs_per_batch(packing)
    mean = len(train) / len(packing.batches(packs))
    loader = DataLoader([as_data(graphs, row, labels[row]) for row in train], round(mean), shuffle=True)
    print(f"{len(train)} graphs; {packs} packs and {mean:.1f} graphs a batch; DataLoader takes {round(mean)}")

    def packed(run: Callable[[PackedInputs], Any], ops: type[PackedOps]) -> Steps:
        def steps(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
            for batch in packing.epoch(sizes, collator.keys, packs, stream(epoch)):
                inputs = collator.inputs(Packs.of(graphs, batch, budget, packs), CPU)
                inputs = inputs if ops is FusedPackedOps else replace(inputs, ops=ops(inputs.packs, CPU))
                yield run(inputs).outputs[: len(batch.members)], torch.from_numpy(labels[batch.members])

        return steps

    peer, (loaded, fused, plain, compiled) = PygGin(first), (copy.deepcopy(first) for _ in range(4))
    sample = next(iter(loader))
    torch.testing.assert_close(peer(sample), first.run(as_inputs(sample)).outputs, atol=1e-4, rtol=1e-4)
    arms: dict[str, tuple[nn.Module, Steps]] = {
        "DataLoader, PyG's layers": (peer, lambda _: ((peer(one), one.y) for one in loader)),
        "DataLoader, our kernels": (loaded, lambda _: ((loaded.run(as_inputs(one)).outputs, one.y) for one in loader)),
        "packed, our kernels": (fused, packed(fused.run, FusedPackedOps)),
    }
    if "--compile" in arguments:
        arms["packed, torch's operations"] = (plain, packed(plain.run, PackedOps))
        arms["packed, torch.compile"] = (compiled, packed(torch.compile(compiled.run, dynamic=False), PackedOps))

    seconds: dict[str, list[float]] = {name: [] for name in arms}
    states: dict[str, dict[str, Tensor]] = {name: {} for name in arms}
    for epoch in range(1 + REPEATS):
        for name, (module, steps) in arms.items():
            parameters, began = dict(module.named_parameters()), time.process_time()
            for outputs, actual in steps(epoch):
                for parameter in parameters.values():
                    parameter.grad = None
                (objective.loss(outputs, actual) / objective.weight(actual)).backward()
                config.optimizer.step(parameters, states[name], config.optimizer.lr)
            seconds[name].append(time.process_time() - began)

    base = statistics.median(next(iter(seconds.values()))[1:])
    print("| arm | graphs a second | ratio | first epoch, s |\n| --- | --- | --- | --- |")
    for name, (warming, *times) in seconds.items():
        median = statistics.median(times)
        print(f"| {name} | {len(train) / median:,.0f} | {base / median:.2f} | {warming:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
