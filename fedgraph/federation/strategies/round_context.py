"""What goes into a `Method` in a round and what comes out, at a client and at the server.

`ClientRound`, `ServerRound` and `Update` are public (docs/strategies.md) and hold tensors that a method may change.
The other classes are their counterparts inside fedgraph, and hold NumPy arrays, which may be read-only.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.gate import SMALLEST_GROUP
from fedgraph.federation.strategies.payloads import Tree, unpack
from fedgraph.graph.array_files import group
from fedgraph.models.pyg.network import PygNetwork
from fedgraph.settings import suggest
from fedgraph.training import pyg_data
from fedgraph.training.batches import TrainBatch
from fedgraph.training.hidden_rows import ModelOutput, forward_with_hidden
from fedgraph.training.interfaces import TaskData
from fedgraph.training.loop import FitOptions, FitResult, Hook, TrainLoop, call_with
from fedgraph.training.optimizers import Tensors
from fedgraph.training.weights import Arrays, Weights, mean_of, named_tensors

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData


class ClientInputs(NamedTuple):
    """What a client's session hands its method in one round.

    Attributes:
        data: The client's examples, and the module, which holds the round's weights.
        loop: Trains that module.
        round: The round's number, from 1.
        weights: What the module holds.
        state: The contents of the client's state file, by `group/name`. Training may change the arrays.
        payload: What `Method.payload_for` gave at the server, packed.
        train_config: The message's `ConfigRecord`. It is empty unless a Flower strategy filled it.
    """

    data: TaskData
    loop: TrainLoop
    round: int
    weights: Weights
    state: Arrays
    payload: Arrays
    train_config: Mapping[str, Any]


class LocalUpdate(NamedTuple):
    """What a client's training made in one round, before it is encoded.

    Attributes:
        weights: The shared parameters and buffers. They may be views of the model's, so encode them at once.
        is_gradient: Whether the parameters in `weights` are their gradients.
        payload: `ClientRound.reply`, packed.
        fits: The result of each call of `TrainLoop.fit`.
        state: What to keep for the next round, by `group/name`.
    """

    weights: Weights
    is_gradient: bool
    payload: Arrays
    fits: list[FitResult]
    state: Arrays


@dataclass(frozen=True)
class Contribution:
    """An update at the server, decoded and checked.

    Attributes:
        weights: The shared parameters, or their gradients, and the shared buffers.
        weight: Its share in an average, usually the client's number of training examples.
        payload: What the client put in `ClientRound.reply`.
        loss: The client's training loss, if it shows that.
    """

    weights: Weights
    weight: float
    payload: Tree = field(default_factory=dict)
    loss: float | None = None


class ClientRound:
    """A client in one round, as `Method.train` and `Method.personalise` see it.

    Args:
        inputs: What the session has for this round.

    Attributes:
        name: The client's name.
        round: The round's number, from 1.
        seed: The run's seed.
        schema: The schema of the client's partition.
        lr: The run's learning rate.
        min_group: The fewest examples or nodes that a sum or mean in `reply` may cover, by the owner's policy.
        model: The module, holding the weights that the server sent and the client's local ones.
        state: A dictionary that is kept from round to round.
        received: The payload from `Method.payload_for`.
        reply: The payload to send back, which the server finds in `Update.payload`.
    """

    def __init__(self, inputs: ClientInputs) -> None:
        self._data = data = inputs.data
        self._loop = inputs.loop
        self.name = data.partition.name
        self.round = inputs.round
        self.seed = data.seed
        self.schema = data.partition.schema
        self.lr = data.run.optimizer.lr
        self.min_group = data.context.owner.gate.policy.min_group or SMALLEST_GROUP
        self.model = data.network.module
        self.received = unpack(inputs.payload, data.device)
        self.state = unpack(group(inputs.state, "method"), data.device)
        self.reply: Tree = {}
        self._optimizers: dict[str, Tensors] = unpack(group(inputs.state, "optimizers"), data.device)
        self._fits: list[FitResult] = []
        self._repeats: Counter[str | None] = Counter()  # the calls of `fit`, by optimiser
        self._fitting: TaskData | None = None
        self._listed: TrainBatch | None = None
        self._converted: tuple[TrainBatch, Any] | None = None

    def graph(self) -> "Data | HeteroData":
        """Return a copy of the client's own nodes and the edges among them, with labels and masks for the splits."""
        return pyg_data.own_graph(self._data)

    @property
    def batch(self) -> "Data | HeteroData":
        """The current batch. Its `y` has a row for each of its `batch_size` examples, in the order of the outputs."""
        data, batch = self._current("client.batch")
        if self._converted is None or self._converted[0] is not batch:
            self._converted = (batch, pyg_data.batch_as_pyg(data, batch))
        return self._converted[1]

    @property
    def hidden(self) -> Tensor:
        """Within `loss`, what the model's last layer read for each example of this step, with its gradient."""
        if self._loop.output is None:
            raise InputError("client.hidden is for the loss function of client.fit. Use client.forward().hidden here.")
        return self._loop.output.hidden

    def batches(self) -> Iterator[Tensor]:
        """Go through the training examples once without training. Yields the labels of each current batch."""
        try:
            for self._listed in self._data.each_example():  # noqa: B020
                yield self._listed.labels
        finally:
            self._listed = None

    def forward(self, weights: Mapping[str, Tensor] | None = None, graph: Any = None) -> ModelOutput:
        """Run the model in evaluation mode, and return its `outputs` and `hidden` rows. The model stays as it is.

        The result has a gradient unless the caller has turned that off.

        Args:
            weights: Tensors to use in place of the parameters and buffers of their names.
            graph: A PyG graph to run on, for a row for each node. By default it runs on the current batch.
        """
        weights = {} if weights is None else weights
        own = self._named(weights)
        if graph is None:
            data, batch = self._current("client.forward without a graph")
        else:
            data = other = pyg_data.task_data_on(self._data, graph, every_node=True)
            batch = other.batch_of(other.examples["train"], -1)
        given = {name: tensor.to(own[name]) for name, tensor in weights.items()}
        # The hidden rows are found by following the gradient.
        given |= {
            name: tensor.detach().requires_grad_()
            for name, tensor in given.items()
            if own[name].requires_grad and not tensor.requires_grad
        }
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            output = call_with(self.model, given, partial(forward_with_hidden, data, batch, 0))
        finally:
            for module, training in modes.items():
                module.training = training
        return output if torch.is_grad_enabled() else output.detach()

    def weights(self) -> Tensors:
        """Return a copy of the model's parameters and buffers."""
        return {name: tensor.detach().clone() for name, tensor in named_tensors(self.model).items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy weights into the model.

        Args:
            weights: Some or all of the parameters and buffers, by name.
        """
        tensors = self._named(weights)
        for name, tensor in weights.items():
            tensors[name].copy_(tensor)

    def standalone(self) -> nn.Module:
        """Return a copy of the model as `load_model` would give it, to call on any graph."""
        module = self._data.run.standalone(self.schema)
        module.load_state_dict(self.model.state_dict())
        return module.eval()

    def fit(
        self,
        *,
        loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        hooks: Sequence[Hook] = (),
        epochs: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
        optimizer: str | None = "main",
        extra: Mapping[str, Tensor] | None = None,
        substitute: Callable[[], Mapping[str, Tensor]] | None = None,
        graph: Any = None,
    ) -> int:
        """Train the model on the client's examples, with the run's trainer and optimiser.

        Each further call with the same `optimizer` draws new batches and dropout masks.

        Args:
            loss: Maps (task loss, outputs, labels) to the value to minimise. It is called once in each step.
            hooks: Run before the run's own hooks.
            epochs: In place of `trainer.epochs`.
            steps: In place of `trainer.steps`.
            lr: In place of `optimizer.lr`.
            optimizer: Names an optimiser state that is kept between rounds. None starts afresh.
            extra: Further tensors to train, in place.
            substitute: Gives tensors that stand in for the parameters of their names in each step.
            graph: A PyG graph with `y` and `train_mask` to train on, in place of the client's examples.

        Returns:
            The number of steps, which is 0 at a client without training examples.
        """
        data = None if graph is None else pyg_data.task_data_on(self._data, graph, every_node=False)
        if not (self._loop.weight if data is None else len(data.examples["train"])):
            return 0
        slots = {} if optimizer is None else self._optimizers.setdefault(optimizer, {})
        extra = {name: tensor.requires_grad_() for name, tensor in (extra or {}).items()}
        options = FitOptions(loss, hooks, epochs, steps, lr, extra, substitute, data, self._repeats[optimizer])
        self._repeats[optimizer] += 1
        self._fitting = data or self._data
        try:
            self._fits.append(self._loop.fit(self.round, slots, options))
        finally:
            self._fitting = None
        for tensor in extra.values():
            tensor.requires_grad_(False).grad = None
        return self._fits[-1].steps

    def _on_plain_graph(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Every node's outputs from `standalone`, on the CPU, however a user's module is called."""
        module = self.standalone().cpu()
        if isinstance(network := self._data.network, PygNetwork):
            return network.call.on_pyg(module, x, edge_index)
        return module(x, edge_index)

    def _current(self, wanted_by: str) -> tuple[TaskData, TrainBatch]:
        """The batch of `batches`, or else of the training step, with the examples that it comes from."""
        if self._listed is not None:
            return self._data, self._listed
        if self._fitting is None or self._loop.batch is None:
            raise InputError(f"{wanted_by} needs a current batch. Use it within client.fit or client.batches.")
        return self._fitting, self._loop.batch

    def _named(self, weights: Mapping[str, Tensor]) -> Tensors:
        """The model's parameters and buffers, which must have the names and shapes of all `weights`."""
        if not isinstance(weights, Mapping):
            raise InputError(
                f"Weights are a dictionary of tensors, as from client.weights(), not a {type(weights).__name__}. "
                "Give a graph as graph=."
            )
        tensors = dict(self.model.named_parameters()) | named_tensors(self.model)
        for name, given in weights.items():
            if name not in tensors:
                raise InputError(f"The model has no tensor {name}.{suggest(name, list(tensors))}")
            if given.shape != tensors[name].shape:
                raise InputError(f"The model's {name} has the shape {[*tensors[name].shape]}, not {[*given.shape]}.")
        return tensors


@dataclass(frozen=True)
class Update:
    """What one client sent in a round, as `Method.aggregate` sees it.

    Attributes:
        weights: Its shared weights after training.
        start: The shared weights that it trained from.
        examples: The number of its training examples.
        payload: What it put in `ClientRound.reply`.
    """

    weights: Tensors
    start: Tensors
    examples: float
    payload: Tree


@dataclass
class ServerRound:
    """The server in one round, as `Method.aggregate`, `Method.model_for` and `Method.payload_for` see it.

    Attributes:
        round: The round's number, from 1.
        seed: The run's seed.
        clients: The clients that can train, with their numbers of examples.
        parameters: The names of those weights that are not buffers.
        weights: The shared weights. They are kept from round to round.
        state: A dictionary that is kept from round to round.
    """

    round: int
    seed: int
    clients: Mapping[str, int]
    parameters: tuple[str, ...]
    weights: Tensors
    state: Tree

    def average(self, updates: Iterable[Update], shares: Iterable[float] | None = None) -> Tensors:
        """Return the weighted mean of the updates' weights.

        Args:
            updates: At least one.
            shares: A factor for each, in place of its number of examples. They need not sum to 1.
        """
        updates = list(updates)
        factors = [update.examples for update in updates] if shares is None else [float(share) for share in shares]
        return {
            name: torch.from_numpy(mean_of([one.weights[name].detach().numpy() for one in updates], factors)).clone()
            for name in updates[0].weights
        }
