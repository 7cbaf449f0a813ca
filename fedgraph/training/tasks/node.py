"""`task=node`: learning the labels of nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedgraph.errors import InputError
from fedgraph.graph.schema import TIME, Schema, Target
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.conv.sign import Sign
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import NeighborSource, fetch_columns, sample_from
from fedgraph.sampling.parts import part_source
from fedgraph.training.batches import TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.inference import LayerwiseInference, NodeOutputs
from fedgraph.training.interfaces import TaskData, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, node_predictions
from fedgraph.training.split_inference import Inference, split_among
from fedgraph.training.tasks.propagated import End, PropagatedData
from fedgraph.training.tasks.sampled import SampledData, SampledTask


@tasks.register("node")
class NodeTask(SampledTask):
    """Node classification or regression. An example's number is the local id of its node."""

    def target(self, schema: Schema) -> Target:
        if schema.target is None:
            raise InputError(
                f"task={self.name} needs labels, and the graph has none. Give data.nodes with a data.label column, "
                "or data.y. task=link learns from the edges alone."
            )
        if (level := schema.target.level) != "node":
            raise InputError(
                f"task={self.name} does not fit this data, whose labels are on {level}s. Set task={level}."
            )
        return schema.target

    def has_times(self, schema: Schema) -> bool:
        return TIME in schema.nodes[self.target(schema).node_type]

    def usual_timing(self, schema: Schema) -> None:
        """A node's time is often just when it was labelled, so it limits the sampler only on request."""

    def _spec(self, run: TrainConfig, schema: Schema) -> ModelSpec:
        target = self.target(schema)
        return self.model_spec(run, schema, (target.node_type,), len(target.names))

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        if isinstance(run.model, Sign):
            return run.model.build(schema, run.seed, len(self.target(schema).names))
        return self._spec(run, schema).network(run.model, schema, run.seed)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        if isinstance(run.model, Sign):
            return self.network(run, schema).module
        return self._spec(run, schema).standalone(run.model, schema)

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return (PropagatedNodeData if isinstance(run.model, Sign) else NodeData)(run, context, network)


class NodeData(SampledData):
    """A client's labelled nodes.

    Args:
        run: The run's config.
        context: The client.
        network: The network to run.

    Attributes:
        node_type: The type that has the labels.
    """

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network, network)
        self.node_type = self.target.node_type
        self._nodes = self.partition.nodes[self.node_type]

    def keys(self, examples: np.ndarray) -> np.ndarray:
        return self._nodes.book.keys[examples]

    def _seeds(self, examples: np.ndarray) -> Seeds:
        times = np.nan_to_num(np.asarray(self._nodes.columns[TIME])[examples], nan=np.inf) if self.timing else None
        return Seeds(self.keys(examples), self._nodes.book.owners[examples], times)

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object, rows: slice | None = None) -> MiniBatch:
        graph: NeighborSource = self.dist_graph
        if rows is not None:
            graph = part_source(graph, {self.node_type: self._seeds(examples)}, options, seed=self.seed, step=step)
            examples = examples[rows]
        batch = sample_from(graph, {self.node_type: self._seeds(examples)}, options, seed=self.seed, step=step)
        return replace(batch, seed_type=self.node_type, seeds=examples)

    def prepare(self, drawn: MiniBatch) -> TrainBatch:
        batch = fetch_columns(self.dist_graph, drawn)
        return TrainBatch(batch, self.network.inputs(batch, self.device), tensor(self.labels[batch.seeds], self.device))

    def evaluator(self, examples: np.ndarray) -> Callable[[], NodeOutputs]:
        return self._node_inference(examples)

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        own = np.arange(self._nodes.inside)
        if len(own):
            outputs, hidden, marks = self._node_inference(own)(embed, mark_incomplete)
        else:
            outputs, hidden, marks = NodeOutputs(torch.empty(0, len(self.target.names)), None, None)
        embeddings = None if hidden is None else hidden.numpy()
        return node_predictions(self.partition, self.node_type, objective.predictions(outputs, val), embeddings, marks)

    def _node_inference(self, examples: np.ndarray) -> Inference:
        is_plain = len(self.partition.nodes) == len(self.partition.edges) == 1 and not self.network.edge_columns
        if isinstance(self.network, RelationalNetwork) or self.embeddings is not None or not is_plain:
            return self.batch_inference(self.node_type, self._seeds(examples), self.dist_graph).run
        whole = None if self.workers is None else self._seeds(examples)
        return split_among(self.workers, examples, lambda part: LayerwiseInference(self, part, whole).run)


class PropagatedNodeData(PropagatedData, NodeData):
    """A client's labelled nodes under `model=sign`."""

    def ends(self, examples: np.ndarray) -> list[End]:
        return [(self.node_type, examples)]

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        outputs, hidden, marks = self.infer(np.arange(self._nodes.inside), embed, mark_incomplete)
        embeddings = None if hidden is None else hidden.numpy()
        return node_predictions(self.partition, self.node_type, objective.predictions(outputs, val), embeddings, marks)
