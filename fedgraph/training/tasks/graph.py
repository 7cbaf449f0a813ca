"""Labels of whole small graphs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLIT, SPLITS, Schema, Target
from fedgraph.graph.small import GRAPH, SMILES, Forms, holds_small_graphs, small_graphs
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.models.base import Network
from fedgraph.models.graph_level.base import GraphModel
from fedgraph.models.graph_level.inputs import Collator, PackedInputs
from fedgraph.models.graph_level.module import GraphNetwork
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.packing import Budget, Packing, Packs
from fedgraph.training.interfaces import (
    HELD_OUT,
    ClientContext,
    EvalOutput,
    Loss,
    Task,
    TaskData,
    TrainBatch,
    TrainConfig,
    tasks,
)
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.trainers.packed import Packed


@tasks.register("graph")
class GraphTask(Task):
    """An example's number is the local id of the node that stands for its graph."""

    def check_with(self, run: Any) -> None:
        if not isinstance(run.trainer, Packed):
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

    def labels(self, run: TrainConfig, partition: Partition) -> np.ndarray:
        return np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[LABEL])

    def examples(self, run: TrainConfig, partition: Partition, split: str) -> np.ndarray:
        known = labelled(self.labels(run, partition))
        return np.flatnonzero((np.asarray(partition.nodes[GRAPH].columns[SPLIT]) & SPLITS[split] > 0) & known)

    def needs(self, run: TrainConfig, partition: Partition) -> dict[str, int]:
        assert isinstance(run.trainer, Packed)
        if run.trainer.nodes is None and run.trainer.edges is None:
            return {}
        used = np.concatenate([self.examples(run, partition, split) for split in ("train", *HELD_OUT)])
        return run.trainer.needs(small_graphs(partition).sizes[used])

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        outputs = len(self.target(schema).names)
        return GraphNetwork(run.model, Forms.of(schema), outputs, run.seed)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        return self.network(run, schema).module

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return GraphData(run, context, network)


class GraphData(TaskData):
    """Each split is packed once. Every batch has `packs` packs of one `budget`."""

    network: GraphNetwork

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network)
        assert isinstance(run.trainer, Packed)
        self.trainer, self.heads = run.trainer, context.partition.nodes[GRAPH]
        self.stock = Collator(small_graphs(context.partition), self.heads.book.keys, run.model)
        self.sizes = self.stock.graphs.sizes
        parts = [rows[shuffled(self.stock.keys[rows], stream("packing", run.seed))] for rows in self.examples.values()]
        self.budget, packings = self.trainer.pack(self.sizes, parts)
        self.packings = dict(zip(self.examples, packings, strict=True))
        self.packs = self.trainer.packs_a_batch(self.packings["train"] or max(packings, key=len))
        self._kept: dict[str, list[PackedInputs]] = {split: [] for split in HELD_OUT}
        self._share, self._room = 0.0, run.eval.chunk_mb * 2**20

    def _inputs(self, batch: Packing, budget: Budget, packs: int) -> PackedInputs:
        return self.stock.inputs(Packs.of(self.stock.graphs, batch, budget, packs), self.device)

    def prepare(self, batches: list[Packing]) -> TrainBatch:
        labels = self.labels[np.concatenate([batch.members for batch in batches])]
        inputs = [self._inputs(batch, self.budget, self.packs) for batch in batches]
        return TrainBatch(None, inputs, tensor(labels, self.device))

    def share(self, objective: Objective, prepared: TrainBatch) -> float:
        """That of a mean step, or a large graph would count for more, since its batch holds fewer others."""
        self._share = self._share or self.weight(objective) / len(self.loader())
        return self._share

    def backward(self, prepared: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        """One batch at a time, so that only one's activations are held. Auxiliary losses are means over the step."""
        batches, model = prepared.inputs, self.run.model
        counts, total = [len(inputs.packs.members) for inputs in batches], torch.zeros((), device=self.device)
        for inputs, labels in zip(batches, prepared.labels.split(counts), strict=True):
            result = self.network.module.step(inputs, step_seed)
            value = loss(result.outputs[: len(labels)], labels)
            for group, summed in result.reconstruction.items():
                assert isinstance(model, GraphModel)
                masks = [one.packs.node_mask if group == "atoms" else one.packs.edge_mask for one in batches]
                value = value + summed * (model.noise_weight / max(1, int(np.count_nonzero(masks))))
            value.backward()
            total = total + value.detach()
        return total

    def _held_out(self, split: str) -> Iterator[PackedInputs]:
        """The first batches are kept for later rounds, as far as `eval.chunk_mb` allows."""
        kept = self._kept[split]
        for index, batch in enumerate(self.packings[split].batches(self.packs)):
            inputs = kept[index] if index < len(kept) else self._inputs(batch, self.budget, self.packs)
            if index == len(kept) and self._room > 0:
                kept.append(inputs)
                self._room -= sum(rows.nbytes for rows in inputs.groups.values()) + 6 * inputs.packs.sources.nbytes
            yield inputs

    def _run(self, batches: Iterable[PackedInputs]) -> tuple[np.ndarray, Tensor, Tensor]:
        """The graphs, rising, with their outputs and pooled rows."""
        members, outputs, pooled = [], [], []
        for inputs in batches:
            result = self.network.module.step(inputs, 0)
            members.append(inputs.packs.members)
            outputs.append(result.outputs[: len(members[-1])])
            pooled.append(result.pooled[: len(members[-1])])
        order = np.argsort(rows := np.concatenate(members))
        return rows[order], torch.cat(outputs).float().cpu()[order], torch.cat(pooled).float().cpu()[order]

    def evaluate(self) -> dict[str, EvalOutput]:
        found = {split: self._run(self._held_out(split)) for split in HELD_OUT if len(self.examples[split])}
        return {split: EvalOutput(one[1], torch.from_numpy(self.labels[one[0]])) for split, one in found.items()}

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        """An input that could not be read keeps its row, with empty cells."""
        import polars as pl

        heads, whole = self.heads, self.sizes[:, 0] > 0
        outputs, pooled = torch.zeros(heads.own, len(self.target.names)), None
        budget, (packing,) = self.trainer.pack(self.sizes, [np.flatnonzero(whole)])
        if len(packing):
            packs = self.trainer.packs_a_batch(packing)
            rows, scored, found = self._run(self._inputs(one, budget, packs) for one in packing.batches(packs))
            pooled = np.full((heads.own, found.shape[1]), np.nan, np.float32)
            outputs[torch.from_numpy(rows)], pooled[rows] = scored, found.numpy()
        columns: dict[str, Any] = {
            name: pl.Series(values).scatter(np.flatnonzero(~whole), None)
            for name, values in objective.predictions(outputs, val).items()
        }
        if isinstance(smiles := heads.columns.get(SMILES), Text):
            columns[SMILES] = smiles.tolist()
        own = np.arange(heads.own)
        return Predictions(
            take(heads.book.ids, own),
            owner_names(self.partition, GRAPH, own),
            heads.rows,
            columns,
            pooled if embed else None,
            None,
        )
