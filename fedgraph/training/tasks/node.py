"""Labels of nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLIT, SPLITS, TIME, Schema, Target
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import fetch_columns, sample_from
from fedgraph.training.inference import Encoding, Inference, NodeOutputs, incomplete
from fedgraph.training.interfaces import HELD_OUT, ClientContext, EvalOutput, TaskData, TrainBatch, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.sampled import SampledData, SampledTask


@tasks.register("node")
class NodeTask(SampledTask):
    """An example's number is the local id of its node."""

    level: ClassVar[str] = "node"

    def target(self, schema: Schema) -> Target:
        if schema.target is None:
            raise InputError(
                f"task={self.name} needs labels, and the graph has none. Give data.nodes with a data.label column, "
                "or data.y. task=link learns from the edges alone."
            )
        if schema.target.level != self.level:
            level = schema.target.level
            raise InputError(
                f"task={self.name} does not fit this data, whose labels are on {level}s. Set task={level}."
            )
        return schema.target

    def labels(self, run: TrainConfig, partition: Partition) -> np.ndarray:
        return np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[LABEL])

    def examples(self, run: TrainConfig, partition: Partition, split: str) -> np.ndarray:
        flags = np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[SPLIT])
        return np.flatnonzero((flags & SPLITS[split] > 0) & labelled(self.labels(run, partition)))

    def has_times(self, schema: Schema) -> bool:
        return TIME in schema.nodes[self.target(schema).node_type]

    def usual_timing(self, schema: Schema) -> None:
        """A node's time is often just when it was labelled, so it limits the sampler only on request."""

    def _reading(self, run: TrainConfig, schema: Schema) -> ModelSpec:
        target = self.target(schema)
        return self.reading(run, schema, (target.node_type,), len(target.names))

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        return self._reading(run, schema).network(run.model, schema, run.seed)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        return self._reading(run, schema).standalone(run.model, schema)

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return NodeData(run, context, network)


class NodeData(SampledData):
    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network, network)
        self.node_type = self.target.node_type
        self._nodes = self.partition.nodes[self.node_type]
        self._evaluated = np.union1d(*(self.examples[split] for split in HELD_OUT))
        self._outputs: Callable[[], torch.Tensor] | None = None

    def keys(self, examples: np.ndarray) -> np.ndarray:
        return self._nodes.book.keys[examples]

    def _seeds(self, examples: np.ndarray) -> Seeds:
        times = np.nan_to_num(np.asarray(self._nodes.columns[TIME])[examples], nan=np.inf) if self.timing else None
        return Seeds(self.keys(examples), self._nodes.book.owners[examples], times)

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object) -> MiniBatch:
        batch = sample_from(
            self.dist_graph, {self.node_type: self._seeds(examples)}, options, seed=self.seed, step=step
        )
        return replace(batch, seed_type=self.node_type, seeds=examples)

    def prepare(self, drawn: MiniBatch) -> TrainBatch:
        batch = fetch_columns(self.dist_graph, drawn)
        return TrainBatch(batch, self.network.inputs(batch, self.device), tensor(self.labels[batch.seeds], self.device))

    def evaluate(self) -> dict[str, EvalOutput]:
        if not len(self._evaluated):
            return {}
        if self._outputs is None:
            if isinstance(self.network, RelationalNetwork):
                encoding = Encoding(self, self.node_type, self._seeds(self._evaluated))
                self._outputs = lambda: encoding.run().rows
            else:
                inference = Inference(self, self._evaluated, self.run.eval)
                self._outputs = lambda: inference.run().outputs
        outputs = self._outputs()
        return {
            split: EvalOutput(outputs[np.searchsorted(self._evaluated, rows)], torch.from_numpy(self.labels[rows]))
            for split in HELD_OUT
            if len(rows := self.examples[split])
        }

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        own = np.arange(self._nodes.own)
        outputs, hidden, marks = self._infer(own, embed, mark_incomplete)
        return Predictions(
            take(self._nodes.book.ids, own),
            owner_names(self.partition, self.node_type, own),
            self._nodes.rows,
            objective.predictions(outputs, val),
            None if hidden is None else hidden.numpy(),
            marks,
        )

    def _infer(self, own: np.ndarray, embed: bool, mark_incomplete: bool) -> NodeOutputs:
        if not len(own):
            return NodeOutputs(torch.empty(0, len(self.target.names)), None, None)
        if isinstance(self.network, RelationalNetwork):
            return Encoding(self, self.node_type, self._seeds(own)).run(embed, mark_incomplete)
        outputs, hidden, structure, lost = Inference(self, own, self.run.eval).run(embed)
        structure = replace(structure, nodes={self.node_type: replace(structure.nodes[self.node_type], lost=lost)})
        return NodeOutputs(
            outputs, hidden, incomplete(self, self.dist_graph, structure)[self.node_type] if mark_incomplete else None
        )
