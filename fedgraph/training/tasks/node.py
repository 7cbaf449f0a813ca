"""Labels of nodes."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import nn

from fedgraph.data.preparation import labelled
from fedgraph.errors import InputError
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLIT, SPLITS, Schema, Target
from fedgraph.models import Network
from fedgraph.models.sparse import tensor
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.neighbor import fetch_columns
from fedgraph.training.inference import Inference
from fedgraph.training.objectives import Objective
from fedgraph.training.prediction import Predictions, predict_nodes
from fedgraph.training.tasks import Task, tasks
from fedgraph.training.workbench import HELD_OUT, Outcome, Prepared, Site, Workbench

if TYPE_CHECKING:
    from fedgraph.training.learning import Learning


@tasks.register("node")
class NodeTask(Task):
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

    def labels(self, run: "Learning", partition: Partition) -> np.ndarray:
        return np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[LABEL])

    def examples(self, run: "Learning", partition: Partition, split: str) -> np.ndarray:
        flags = np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[SPLIT])
        return np.flatnonzero((flags & SPLITS[split] > 0) & labelled(self.labels(run, partition)))

    def network(self, run: "Learning", schema: Schema) -> Network:
        return run.model.build(schema, run.seed)

    def standalone(self, run: "Learning", schema: Schema) -> nn.Module:
        return run.model.standalone(schema)

    def workbench(self, run: "Learning", site: Site, network: Network) -> Workbench:
        return NodeBench(run, site, network)


class NodeBench(Workbench):
    def __init__(self, run: "Learning", site: Site, network: Network) -> None:
        super().__init__(run, site, network)
        self.node_type = self.target.node_type
        self._evaluated = np.union1d(*(self.examples[split] for split in HELD_OUT))
        self._inference: Inference | None = None

    def prepare(self, structure: MiniBatch) -> Prepared:
        batch = fetch_columns(self.asker, structure)
        return Prepared(batch, self.network.inputs(batch, self.device), tensor(self.labels[batch.seeds], self.device))

    def evaluate(self) -> dict[str, Outcome]:
        if not len(self._evaluated):
            return {}
        self._inference = self._inference or Inference(self, self._evaluated, self.run.eval)
        outputs = self._inference.run().outputs
        return {
            split: Outcome(outputs[np.searchsorted(self._evaluated, rows)], torch.from_numpy(self.labels[rows]))
            for split in HELD_OUT
            if len(rows := self.examples[split])
        }

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, flag: bool) -> Predictions:
        return predict_nodes(self, objective, val, embed, flag)
