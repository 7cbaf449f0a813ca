"""A task's examples at one client, and the ways to run the network on them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fedgraph.exchange.asker import Asker
from fedgraph.exchange.owner import Owner
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.tally import Tally
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS
from fedgraph.models import Network
from fedgraph.sampling.batch import MiniBatch
from fedgraph.training.hardware import Hardware
from fedgraph.training.objectives import Objective
from fedgraph.training.prediction import Predictions, Query

if TYPE_CHECKING:
    from fedgraph.training.learning import Learning
    from fedgraph.training.trainers import Loader

HELD_OUT = ("val", "test")

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, labels) -> the number to minimise


class Origin(NamedTuple):
    """Where clients kept their state in the run that a starting model comes from, and that model's round."""

    folders: tuple[Path, ...]
    round: int


@dataclass(frozen=True)
class Site:
    """What a client offers a run. `folder` is for the run's state, which is synced to disk if `durable`.

    `unshown` counts the training examples that `label_sums` leave out, by their owners' policy.
    """

    partition: Partition
    owner: Owner
    peers: Peers | None
    tally: Tally
    hardware: Hardware
    folder: Path
    durable: bool
    stopping: threading.Event
    label_sums: tuple[float, ...] = ()
    query: Query = field(default_factory=Query)
    origin: Origin | None = None
    unshown: int = 0


class Prepared(NamedTuple):
    """One step's data. `scales` has a factor for each example's gradient."""

    batch: MiniBatch | None
    inputs: Any
    labels: Tensor
    scales: Tensor | None = None


class Outcome(NamedTuple):
    """A row for each example, on the CPU."""

    outputs: Tensor
    labels: Tensor


class Workbench:
    """`partition` is the whole of the client's. The asker's is the part that carries messages."""

    def __init__(self, run: "Learning", site: Site, network: Network) -> None:
        self.run, self.site, self.network, self.partition = run, site, network, site.partition
        self.seed, self.hops, self.device = run.seed, run.model.layers, site.hardware.torch_device()
        self.target = run.task.target(site.partition.schema)
        self.labels = run.task.labels(run, site.partition)
        self.examples = {split: run.task.examples(run, site.partition, split) for split in SPLITS}
        visible = run.exchange.visible(site.owner.viewed(run.task.view(run, site.partition.schema)))
        self.asker = Asker(visible, site.peers, network.columns, int(site.hardware.cache_mb * 2**20))
        network.module.to(self.device)

    def loader(self) -> "Loader":
        return self.run.trainer.loader(self, self.examples["train"])

    def weight(self, objective: Objective) -> float:
        """The client's share in an average."""
        return objective.weight(torch.from_numpy(self.labels[self.examples["train"]]))

    def share(self, objective: Objective, prepared: Prepared) -> float:
        """What one step's summed loss is divided by."""
        return objective.weight(prepared.labels)

    def begin(self, round_number: int, best_round: int) -> None:
        """Called first for each message of the server, which carries the model of `round_number - 1`."""

    def backward(self, prepared: Prepared, loss: Loss, noise: int) -> Tensor:
        """Add the gradient of one step's loss to the parameters', and return that loss."""
        outputs = self.network.forward(prepared.inputs, noise)
        if prepared.scales is not None:
            outputs = outputs.detach() + prepared.scales.unsqueeze(1) * (outputs - outputs.detach())
        value = loss(outputs, prepared.labels)
        value.backward()
        return value.detach()

    def end_training(self) -> None:
        """Called after a round's last step."""

    def evaluate(self) -> dict[str, Outcome]:
        """For those of `HELD_OUT` in which the client has examples."""
        raise NotImplementedError

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, flag: bool) -> Predictions:
        """`val` holds the model's validation scores. `flag` asks which rows lack a peer's part."""
        raise NotImplementedError
