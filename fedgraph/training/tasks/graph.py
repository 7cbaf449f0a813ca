"""`task=graph`: learning the labels of whole small graphs, such as molecules."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.distributed.gradients import total_over
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import HELD_OUT, Schema, Target
from fedgraph.graph.small import GRAPH, SMILES, holds_small_graphs, small_graphs
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.machine import require_memory
from fedgraph.models.base import Network
from fedgraph.models.graph_level.base import GraphModel
from fedgraph.models.graph_level.inputs import Collator, PackedInputs
from fedgraph.models.graph_level.layers import MaskedBatchNorm
from fedgraph.models.graph_level.module import GraphNetwork
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.packing import Budget, Packing, Packs, Strategy
from fedgraph.settings import Count
from fedgraph.training.batches import BatchPart, EvalOutput, ForwardPass, TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import Task, TaskData, TrainConfig, Trainer, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, node_predictions

_LEAST_NODES = 64  # of a pack for several graphs, unless trainer.nodes is set
_UNLIMITED = 2**62
_BYTES_A_SLOT = (25, 25, 17)  # the indices, key and mask of a node, an edge and a graph


class PackingTrainer(Trainer):
    """The kind of trainer that this task needs: one that says how graphs are packed, for evaluation too.

    A pack has a fixed number of slots for nodes, edges and graphs, its budget, and a batch a fixed number of packs.
    A budget that is not set is fitted to each client's graphs. In the methods, `sizes` is [graphs, 2]: each graph's
    nodes and edges.

    Attributes:
        strategy: How graphs are assigned to packs.
        nodes: The node slots of a pack. None fits the largest graph, and is at least 64 unless `pad_to_max`.
        edges: The slots for directed edges. None fits the fullest pack.
        graphs: The graph slots. None fits the fullest pack.
        batch_size: The graphs in a batch, on average.
        packs: The packs in a batch. If it is set, it replaces `batch_size`.
    """

    strategy: Strategy
    nodes: Count | None
    edges: Count | None
    graphs: Count | None
    batch_size: Count
    packs: Count | None

    def __post_init__(self) -> None:
        if self.strategy == "pad_to_max" and self.graphs not in (None, 1):
            raise InputError("trainer.strategy=pad_to_max puts one graph in a pack, so leave out trainer.graphs.")

    def needs(self, sizes: np.ndarray) -> dict[str, int]:
        """The budgets that some graph's nodes or edges in `sizes` exceed, each with the least that would do."""
        largest = zip(("nodes", "edges"), (self.nodes, self.edges), sizes.max(axis=0, initial=0).tolist(), strict=True)
        return {f"trainer.{name}": size for name, budget, size in largest if budget is not None and size > budget}

    def pack(self, sizes: np.ndarray, parts: list[np.ndarray]) -> tuple[Budget, list[Packing]]:
        """Pack the graphs of each of `parts` apart, under one budget.

        It grows for a graph that would not fit. `sizes` is [graphs, 2], each graph's nodes and edges.
        """
        nodes, edges = sizes[np.concatenate(parts)].max(axis=0, initial=1).tolist()
        least_nodes = self.nodes or (1 if self.strategy == "pad_to_max" else _LEAST_NODES)
        limit = Budget(max(nodes, least_nodes), max(edges, self.edges or _UNLIMITED), self.graphs or _UNLIMITED)
        packings = [Packing.of(sizes, part, limit, self.strategy) for part in parts]
        _, edges, graphs = np.concatenate([part.loads(sizes) for part in packings]).max(axis=0, initial=1).tolist()
        return Budget(limit.nodes, limit.edges if self.edges else edges, self.graphs or graphs), packings

    def packs_per_batch(self, packing: Packing) -> int:
        """The packs in a batch of `packing`: `packs`, or the fewest that need no more batches than `batch_size`."""
        count = len(packing)
        nearest = max(1, round(self.batch_size * count / max(len(packing.members), 1)))
        return self.packs or max(1, math.ceil(count / max(1, math.ceil(count / nearest))))


@tasks.register("graph")
class GraphTask(Task):
    """Graph classification or regression. An example's number is the local id of the node that stands for its graph."""

    def check_with(self, run: TrainConfig) -> None:
        if not isinstance(run.trainer, PackingTrainer):
            raise InputError(f"task=graph trains on whole graphs, not with trainer={run.trainer.name}. Use packed.")
        if run.exchange.services:
            raise InputError(
                f"task=graph has no edges between clients, so exchange={run.exchange.name} has nothing to send. "
                "Use exchange=none."
            )
        if run.eval.estimate:
            raise InputError("task=graph evaluates whole graphs and samples no neighbours. Leave out eval.fanout.")

    def target(self, schema: Schema) -> Target:
        if schema.target is None or not holds_small_graphs(schema):
            raise InputError(
                "task=graph needs a set of small graphs, and this data is one graph. Use data=smiles data.file=FILE "
                "for a table of molecules, data=tu or data=moleculenet with data.name, or pass a list of Data."
            )
        return schema.target

    def needs(self, run: TrainConfig, partition: Partition) -> dict[str, int]:
        assert isinstance(run.trainer, PackingTrainer)
        if run.trainer.nodes is None and run.trainer.edges is None:
            return {}
        used = np.concatenate([self.examples(run, partition, split) for split in ("train", *HELD_OUT)])
        return run.trainer.needs(small_graphs(partition).sizes[used])

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        outputs = len(self.target(schema).names)  # first, since it checks that the data has small graphs
        return GraphNetwork(run.model, schema, outputs, run.seed)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        return self.network(run, schema).module

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return GraphData(run, context, network)


class GraphData(TaskData):
    """A client's small graphs, with each split packed once.

    Args:
        run: The run's config.
        context: The client.
        network: The `GraphNetwork` to run.

    Attributes:
        graph_nodes: The nodes that stand for the graphs, and hold their labels.
        collator: Collates packs into the network's inputs.
        sizes: [graphs, 2], each graph's nodes and edges.
        budget: The slots of every pack.
        packings: The packs of each split.
        packs: The packs in every batch.
    """

    network: GraphNetwork

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network)
        assert isinstance(run.trainer, PackingTrainer)
        self.trainer = run.trainer
        self.graph_nodes = context.partition.nodes[GRAPH]
        self.collator = Collator(small_graphs(context.partition), self.graph_nodes.book.keys, run.model)
        self.sizes = self.collator.graphs.sizes
        parts = [
            rows[shuffled(self.collator.keys[rows], stream("packing", run.seed))] for rows in self.examples.values()
        ]
        self.budget, packings = self.trainer.pack(self.sizes, parts)
        self.packings = dict(zip(self.examples, packings, strict=True))
        self.packs = self.trainer.packs_per_batch(self.packings["train"] or max(packings, key=len))
        size = self.packs * sum(slots * cost for slots, cost in zip(self.budget, _BYTES_A_SLOT, strict=True))
        require_memory(size, "A batch's padded packs", "trainer.nodes, trainer.edges, trainer.graphs or trainer.packs")
        self._kept: dict[str, list[PackedInputs]] = {split: [] for split in HELD_OUT}
        self._norms = [module for module in network.module.modules() if isinstance(module, MaskedBatchNorm)]
        self.pools_statistics = bool(self._norms)
        self._share = 0.0
        self._room = run.eval.chunk_mb * 2**20

    def _inputs(self, batch: Packing, budget: Budget, packs: int) -> PackedInputs:
        return self.collator.inputs(Packs.of(self.collator.graphs, batch, budget, packs), self.device)

    def prepare(self, batches: list[Packing]) -> TrainBatch:
        """Collate the `batches` of one step, and copy them to the device."""
        labels = self.labels[np.concatenate([batch.members for batch in batches])]
        inputs = [self._inputs(batch, self.budget, self.packs) for batch in batches]
        return TrainBatch(None, inputs, tensor(labels, self.device))

    def prepare_part(self, batches: list[Packing]) -> TrainBatch:
        """Like `prepare`, for this worker's part of each of `batches`. The leader takes all if one is small."""
        workers = self.workers
        assert workers is not None
        members = np.concatenate([batch.members for batch in batches])
        if min(map(len, batches)) < workers.size:
            whole = self.prepare(batches)
            return whole._replace(
                part=BatchPart(members, whole.labels, slice(0, len(members)), float(workers.rank == 0))
            )
        parts = [self._own_packs(batch) for batch in batches]
        own = np.concatenate([part.members for part in parts])
        members = np.concatenate([own, np.setdiff1d(members, own)])
        labels = tensor(self.labels[members], self.device)
        inputs = [self._inputs(part, self.budget, -(-self.packs // workers.size)) for part in parts]
        rows = slice(0, len(own))
        return TrainBatch(None, inputs, labels[rows], part=BatchPart(members, labels, rows, len(own) / len(members)))

    def _own_packs(self, packing: Packing) -> Packing:
        """This worker's part of the packs."""
        return (
            packing if self.workers is None else packing.take(np.arange(len(packing))[self.workers.part(len(packing))])
        )

    def share(self, objective: Objective, batch: TrainBatch) -> float:
        """That of a mean step, or a large graph would count for more, since its batch holds fewer others."""
        self._share = self._share or self.weight(objective) / len(self.loader())
        return self._share

    def each_example(self) -> Iterator[TrainBatch]:
        if len(packing := self.packings["train"]):
            yield from (self.prepare([batch]) for batch in packing.batches(self.packs))

    def passes(self, batch: TrainBatch, step_seed: int) -> Iterator[ForwardPass]:
        """One of the step's batches at a time, to hold fewer activations. Auxiliary losses are means over the step."""
        model = self.run.model
        counts = [len(inputs.packs.members) for inputs in batch.inputs]
        members = batch.part.examples if batch.part else np.concatenate([one.packs.members for one in batch.inputs])
        for inputs, labels in zip(batch.inputs, batch.labels.split(counts), strict=True):
            with self._pooling(batch):
                result = self.network.step(inputs, step_seed)
            auxiliary: Tensor | float = 0.0
            for group, summed in result.reconstruction.items():
                assert isinstance(model, GraphModel)
                count = int(self.sizes[members, 0 if group == "atoms" else 1].sum())
                auxiliary = auxiliary + summed * (model.noise_weight / max(1, count))
            yield ForwardPass(result.outputs[: len(labels)], labels, auxiliary, len(result.outputs))

    @contextmanager
    def _pooling(self, batch: TrainBatch) -> Iterator[None]:
        """If `batch` is a part, have batch normalisation take the statistics of all parts within the block."""
        if self.workers is None or batch.part is None or batch.part.fraction == 1:
            yield
            return
        for norm in self._norms:
            norm.total = partial(total_over, self.workers)
        try:
            yield
        finally:
            for norm in self._norms:
                norm.total = None

    def _held_out(self, split: str) -> Iterator[PackedInputs]:
        """The first batches are kept for later rounds, as far as `eval.chunk_mb` allows."""
        kept = self._kept[split]
        for index, batch in enumerate(self._own_packs(self.packings[split]).batches(self.packs)):
            inputs = kept[index] if index < len(kept) else self._inputs(batch, self.budget, self.packs)
            if index == len(kept) and self._room > 0:
                kept.append(inputs)
                self._room -= sum(rows.nbytes for rows in inputs.groups.values()) + 6 * inputs.packs.sources.nbytes
            yield inputs

    def _run(self, count: int, batches: Iterable[PackedInputs]) -> tuple[np.ndarray, Tensor, Tensor]:
        """The `count` graphs of all workers' batches, rising, with their outputs and pooled rows."""
        members, outputs, pooled = [], [], []
        for inputs in batches:
            result = self.network.step(inputs, 0)
            members.append(inputs.packs.members)
            outputs.append(result.outputs[: len(members[-1])])
            pooled.append(result.pooled[: len(members[-1])])
        found: Any = (np.concatenate(members), torch.cat(outputs).float().cpu(), torch.cat(pooled).float().cpu())
        rows, scores, hidden = found if self.workers is None else self.workers.concatenate(count, found)
        order = np.argsort(rows)
        return rows[order], scores[order], hidden[order]

    def evaluate(self) -> dict[str, EvalOutput]:
        counts = {split: len(self.packings[split].members) for split in HELD_OUT}
        results = {split: self._run(count, self._held_out(split)) for split, count in counts.items() if count}
        return {split: EvalOutput(x, torch.from_numpy(self.labels[rows])) for split, (rows, x, _) in results.items()}

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        """An input that could not be read keeps its row, with empty cells."""
        import polars as pl

        nodes = self.graph_nodes
        readable = self.sizes[:, 0] > 0
        outputs = torch.zeros(nodes.own, len(self.target.names))
        pooled = None
        budget, (packing,) = self.trainer.pack(self.sizes, [np.flatnonzero(readable)])
        if len(packing):
            packs = self.trainer.packs_per_batch(packing)
            batches = (self._inputs(batch, budget, packs) for batch in self._own_packs(packing).batches(packs))
            rows, scores, hidden = self._run(len(packing.members), batches)
            outputs[torch.from_numpy(rows)] = scores
            pooled = np.full((nodes.own, hidden.shape[1]), np.nan, np.float32)
            pooled[rows] = hidden.numpy()
        columns: dict[str, Any] = {
            name: pl.Series(values).scatter(np.flatnonzero(~readable), None)
            for name, values in objective.predictions(outputs, val).items()
        }
        if isinstance(smiles := nodes.columns.get(SMILES), Text):
            columns[SMILES] = smiles.tolist()
        return node_predictions(self.partition, GRAPH, columns, pooled if embed else None, None)
