"""`UpdateCodec`, both ends of the way in which a round's model goes to the clients and their updates come back.

In the order of a round: the server's `Downlink` writes the model, a client calls `check_request`, `read_model` and
`encode`, and the server, which has been waiting in `collect`, calls `decode` on each reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.errors import InputError
from fedgraph.federation import messages
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import Records, RoundRequest
from fedgraph.federation.strategies.base import Aggregator
from fedgraph.federation.strategies.round_context import Contribution, LocalUpdate
from fedgraph.training.weights import Arrays, Weights

EVERYONE = ""  # in place of a client's name, for a model that all are sent or for the mean of all updates


class Outgoing(NamedTuple):
    """A client's update, with all that its encoding may depend on.

    Attributes:
        update: What training made. A codec may add to its `state`, which the client stores afterwards.
        weight: The update's share in an average.
        sent: The shared weights that the client trained from.
        state: What the client stored with its last update that the server took.
        message: The server's message.
        request: The note in that message.
    """

    update: LocalUpdate
    weight: float
    sent: Weights
    state: Arrays
    message: Message
    request: RoundRequest


class Trainers(Protocol):
    """The clients that train in a round, as a codec reaches them from the server.

    Attributes:
        examples: Their numbers of training examples, by name.
    """

    examples: dict[str, int]

    @property
    def updates(self) -> dict[str, Any]:
        """What `UpdateCodec.decode` made of each usable reply, in name order, once the clients have been asked."""

    def ask(self) -> None:
        """Send the round's messages, and wait for the replies."""

    def ask_masked(self, scale: float) -> np.ndarray:
        """Send the round's messages within secure aggregation, and return the sum of the masked vectors.

        Args:
            scale: What the clients divide their weights by. It is about the sum of those.
        """


class Downlink:
    """The models that the server sends in a round. Each is encoded once for all who get it. This one sends them whole.

    Args:
        aggregator: Makes the models.
        clients: The names of all clients.

    Attributes:
        held: What a checkpoint must hold of the models as the clients have them. Here that is nothing.
    """

    def __init__(self, aggregator: Aggregator, clients: Sequence[str]) -> None:
        self._aggregator = aggregator
        self._by_client = aggregator.by_client
        self._models = {name: aggregator.model_for(name) for name in (clients if self._by_client else [EVERYONE])}
        self._whole: dict[str, Records] = {}
        self.held: Arrays = {}

    def advance(self) -> None:
        """Take up the aggregator's models for the next round."""
        self._models = {name: self._aggregator.model_for(name) for name in self._models}
        self._whole = {}

    def model_for(self, client: str) -> Weights:
        """Return a client's model, before any rounding.

        Args:
            client: The client's name.
        """
        return self._models[self._model_name(client)]

    def records(self, client: str, whole: bool) -> Records:
        """Return the records that carry a client's model.

        Args:
            client: The client's name.
            whole: Whether the client has said that it holds no earlier model.
        """
        name = self._model_name(client)
        if name not in self._whole:
            self._whole[name] = messages.weight_records(self._as_held(name))
        return self._whole[name]

    def confirm(self, client: str) -> None:
        """Note that a client has answered, and so holds this round's model.

        Args:
            client: The client's name.
        """

    def _model_name(self, client: str) -> str:
        return client if self._by_client else EVERYONE

    def _as_held(self, name: str) -> Weights:
        return self._models[name]


@dataclass
class UpdateCodec:
    """An encoding of updates. A subclass gives `encode` and `decode`. It keeps nothing from round to round.

    Attributes:
        config: The run's config.
    """

    config: ClientRunConfig

    # At a client

    def check_request(self, message: Message, request: RoundRequest) -> None:
        """Raise `InputError` if the client must not train for this message.

        Args:
            message: The server's message.
            request: The note in that message.
        """

    def read_model(self, content: RecordDict, round_number: int, held: tuple[int, Arrays]) -> Weights:
        """Return the shared weights in the server's message. They are not yet checked against the model.

        Args:
            content: The message's records.
            round_number: The message's round.
            held: The round and the parameters of the last message that the client read.

        Raises:
            StaleModel: The message holds a change to a model other than `held`.
        """
        return messages.read_weights(content)

    def encode(self, outgoing: Outgoing) -> Records:
        """Return the records that carry an update and its payload.

        Args:
            outgoing: The update.
        """
        raise NotImplementedError

    # At the server

    def check_run(self, strategy: str, shared: Weights, trainers: int) -> None:
        """Raise `InputError` before the first round if the codec cannot serve this run.

        Args:
            strategy: The strategy's name.
            shared: The weights that travel.
            trainers: The number of updates in a round.
        """

    def downlink(self, aggregator: Aggregator, clients: Sequence[str], held: Arrays) -> Downlink:
        """Return the writer of what `read_model` reads.

        Args:
            aggregator: Makes the models.
            clients: The names of all clients.
            held: `Downlink.held` from the checkpoint that the run goes on from.
        """
        return Downlink(aggregator, clients)

    def decode(self, content: RecordDict, weight: float, sent: Weights, is_gradient: bool) -> Any:
        """Return the update in a reply: a `Contribution`, unless `collect` makes those of something else.

        Args:
            content: The reply's records.
            weight: The share in an average that the client states.
            sent: The client's model, before any rounding.
            is_gradient: Whether the update holds gradients in place of parameters.

        Raises:
            WireError: The update is unusable, and is to be dropped.
        """
        raise NotImplementedError

    def collect(self, trainers: Trainers, shared: Weights, is_gradient: bool) -> Mapping[str, Contribution]:
        """Ask the clients, and return what the strategy may see: each update, or their mean under `EVERYONE`.

        Args:
            trainers: The round's clients.
            shared: The server's model.
            is_gradient: Whether updates hold gradients in place of parameters.
        """
        trainers.ask()
        return trainers.updates

    def _require_weights(self, strategy: str, shared: Weights, setting: str | None) -> None:
        if not shared.parameters:
            raise InputError(f"strategy={strategy} shares no weights, so leave out {setting}.")

    def _refuse_payload(self, update: LocalUpdate) -> None:
        if update.payload:
            setting = self.config.privacy.setting
            raise InputError(f"This method's payload would travel outside {setting}. Choose another strategy.")
