"""Secure aggregation (`privacy.secure_aggregation`): clients mask their updates, and the server learns only the sum.

The protocol is Flower's SecAgg+, in flower/secagg.py. The server carries its messages in server/collector.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedgraph.errors import InputError, RunError
from fedgraph.federation import messages
from fedgraph.federation.flower import secagg
from fedgraph.federation.messages import Records, RoundRequest
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates.codec import EVERYONE, Outgoing, Trainers, UpdateCodec
from fedgraph.federation.updates.dp import clipped
from fedgraph.training.weights import Weights, cast_like, flatten, unflatten
from fedgraph.transport.wire import WireError

LOST_KEYS = "It has lost this round's keys."


class Masker:
    """A client's keys for secure aggregation.

    They are new each round, and stay in memory. A client that restarts in mid-round has lost them.
    """

    def __init__(self) -> None:
        self._mod = secagg.ClientMod()
        self._attempt: object = None
        self._stage: object = None
        self._reply: Records = {}

    def keys(self, message: Message, request: RoundRequest) -> Records:
        """Return the reply in a stage before or after training.

        Args:
            message: The server's message.
            request: The note in that message.
        """
        if not request.masking or secagg.stage_of(message) not in secagg.KEY_STAGES:
            raise InputError("The server's message is no stage of secure aggregation.")
        secagg.check_keys_request(message)
        return self._once(message, request, lambda: self._mod.exchange_keys(message))

    def mask(self, message: Message, request: RoundRequest, vector: np.ndarray) -> Records:
        """Return the record that carries a vector, masked.

        Args:
            message: The server's message.
            request: The note in that message.
            vector: float64 [entries], each within `secagg.LIMIT` of zero.
        """

        def masked() -> Records:
            return messages.optional_record(messages.MASKED, {messages.MASKED: self._mod.mask(message, vector)})

        return self._once(message, request, masked)

    def _once(self, message: Message, request: RoundRequest, answer: Callable[[], Records]) -> Records:
        """A message that is sent again over a new connection gets the reply that it got before."""
        attempt = (request.run, request.round, request.masking)
        stage = secagg.stage_of(message)
        if attempt != self._attempt and stage != secagg.KEY_STAGES[0]:  # only the first stage makes keys
            raise RunError(LOST_KEYS)
        if (attempt, stage) != (self._attempt, self._stage):
            self._reply = answer()
            self._attempt = attempt
            self._stage = stage
        return self._reply


class MaskedUpdate(NamedTuple):
    """An update at the server, which says nothing until it is summed with the others.

    Attributes:
        vector: uint32 [1 + 2 * entries of the model].
        weight: Its share in the mean.
    """

    vector: np.ndarray
    weight: float


@dataclass
class SecureCodec(UpdateCodec):
    """Sends the weighted change of the parameters and buffers, masked. The strategy sees only the mean.

    Under differential privacy the server cannot clip a single update, so each client clips its own, and all count
    alike.

    Attributes:
        masker: The client's keys. The server does not use it.
    """

    masker: Masker

    def check_request(self, message: Message, request: RoundRequest) -> None:
        if not request.masking or secagg.stage_of(message) != secagg.MASKING_STAGE:
            raise InputError("It sends no update but a masked one, as privacy.secure_aggregation=true says.")

    def encode(self, outgoing: Outgoing) -> Records:
        """Return the masked update. Of one that is not fit to be summed, only the reason is sent."""
        update, weight, sent, _, message, request = outgoing
        assert request.masking is not None
        self._refuse_payload(update)
        if why := sent.mismatch(update.weights) or update.weights.not_finite():
            return {messages.WITHHELD: ConfigRecord({"why": why})}
        trained = sent.updated(update.weights.arrays)
        change = flatten(trained.parameters, np.float64) - (0 if update.is_gradient else flatten(sent.parameters))
        if self.config.privacy.dp.on:
            change = clipped(change, self.config.privacy.dp.clip)
            weight = 1
        vector = np.concatenate([change, flatten(trained.buffers, np.float64) - flatten(sent.buffers, np.float64)])
        vector *= weight / request.masking.scale
        if np.abs(vector).max(initial=0) >= secagg.LIMIT:
            return {messages.WITHHELD: ConfigRecord({"why": f"it changes a weight by more than {secagg.LIMIT:.0f}"})}
        return self.masker.mask(message, request, vector)

    def check_run(self, strategy: str, shared: Weights, trainers: int) -> None:
        self._require_weights(strategy, shared, self.config.privacy.setting)
        if trainers < secagg.FEWEST_CLIENTS:
            raise InputError(
                f"Secure aggregation needs {secagg.FEWEST_CLIENTS} clients that train each round, and this run has "
                f"{trainers}. With fewer, the sum gives a client's update away. "
                "Add clients, or raise strategy.fraction."
            )

    def decode(self, content: RecordDict, weight: float, sent: Weights, is_gradient: bool) -> MaskedUpdate:
        if messages.WITHHELD in content.config_records:
            raise WireError(f"{content.config_records[messages.WITHHELD].get('why')!s:.300}")
        vector = messages.read_arrays(content, messages.MASKED).get(messages.MASKED)
        size = 1 + 2 * sum(array.size for array in sent.arrays.values())
        if vector is None or (vector.dtype, vector.shape) != (np.uint32, (size,)):
            raise WireError("its masked update has the wrong size")
        return MaskedUpdate(vector, 1 if self.config.privacy.dp.on else weight)

    def collect(self, trainers: Trainers, shared: Weights, is_gradient: bool) -> Mapping[str, Contribution]:
        by_count = self.config.privacy.dp.on or self.config.exchange.in_step
        scale = len(trainers.examples) if by_count else sum(trainers.examples.values())
        total = trainers.ask_masked(scale)
        weight = sum(update.weight for update in trainers.updates.values())
        mean = total * (scale / weight)
        count = sum(array.size for array in shared.parameters.values())
        mean[:count] += 0 if is_gradient else flatten(shared.parameters)
        mean[count:] += flatten(shared.buffers, np.float64)
        like = shared.arrays
        arrays = {name: cast_like(array, like[name]) for name, array in unflatten(mean, like).items()}
        return {EVERYONE: Contribution(shared.updated(arrays), weight)}
