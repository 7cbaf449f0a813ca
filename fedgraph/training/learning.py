"""The settings that decide what a client computes."""

from typing import Annotated

from pydantic import PlainValidator
from torch import nn

from fedgraph.exchange import Exchange, exchanges
from fedgraph.graph.schema import Schema
from fedgraph.models import Model, Network, models
from fedgraph.registry import Component
from fedgraph.sampling.neighbor import per_hop
from fedgraph.settings import Natural, Settings
from fedgraph.training.inference import Evaluation
from fedgraph.training.modes import mode_of
from fedgraph.training.optimizers import Optimizer, optimizers
from fedgraph.training.tasks import Task, tasks
from fedgraph.training.trainers import Trainer, trainers
from fedgraph.training.workbench import Site, Workbench


class Learning(Settings):
    seed: Natural
    split_seed: Natural | None = None
    task: Annotated[Task, PlainValidator(tasks.parse)]
    model: Annotated[Model, PlainValidator(models.parse)]
    trainer: Annotated[Trainer, PlainValidator(trainers.parse)]
    optimizer: Annotated[Optimizer, PlainValidator(optimizers.parse)]
    exchange: Annotated[Exchange, PlainValidator(exchanges.parse)]
    eval: Evaluation
    hooks: tuple[str, ...]

    def __post_init__(self) -> None:
        for setting in list(vars(self).values()):
            if isinstance(setting, Component):
                setting.check_with(self)
        per_hop(self.eval.fanout, self.model.layers, "eval.fanout")

    @property
    def held_out_seed(self) -> int:
        """For the split of edges, and the negatives that they are scored against."""
        return self.seed if self.split_seed is None else self.split_seed

    def network(self, schema: Schema) -> Network:
        """With the run's first weights."""
        return mode_of(self.exchange).network(self, schema)

    def standalone(self, schema: Schema) -> nn.Module:
        return mode_of(self.exchange).standalone(self, schema)

    def workbench(self, site: Site) -> Workbench:
        return mode_of(self.exchange).workbench(self, site, self.network(site.partition.schema))
