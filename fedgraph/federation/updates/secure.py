"""A client's side of secure aggregation: Flower's `secaggplus_mod`, and the checks that it leaves out."""

from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import bytes_to_ndarray

from fedgraph.errors import InputError, RunError
from fedgraph.federation import messages
from fedgraph.federation.config import DifferentialPrivacy
from fedgraph.federation.flower import secagg, serde
from fedgraph.federation.flower.secagg import RECORD_KEY_CONFIGS, Key, Stage
from fedgraph.federation.messages import RoundRequest
from fedgraph.federation.updates.dp import clipped
from fedgraph.training.weights import Weights, flatten


class Masker:
    """Its keys are new each round, and stay in memory. A client that restarts in mid-round has lost them."""

    def __init__(self) -> None:
        self._context, self._base = serde.empty_context(), 0
        self._last: tuple[tuple[object, ...], dict[str, Any]] = ((), {})

    def require(self, message: Message, order: RoundRequest) -> None:
        if self._stage(message, order) != Stage.COLLECT_MASKED_VECTORS:
            raise InputError("It sends no update but a masked one, as privacy.secure_aggregation=true says.")

    def keys(self, message: Message, order: RoundRequest) -> dict[str, Any]:
        """The stages before and after training."""
        stage = self._stage(message, order)
        if stage not in (Stage.SETUP, Stage.SHARE_KEYS, Stage.UNMASK):
            raise InputError("The server's message is no stage of secure aggregation.")
        config: Any = message.content[RECORD_KEY_CONFIGS]
        if stage == Stage.SETUP:
            shares, self._base = config[Key.SHARE_NUMBER], config[Key.TARGET_RANGE]
            if shares < secagg.FEWEST_CLIENTS or 2 * config[Key.THRESHOLD] <= shares:
                raise InputError("It masks only among three or more clients, of which a majority must unmask the sum.")
            if config[Key.MOD_RANGE] != secagg.MODULUS:
                raise InputError("The server asks for masks of another width.")
        if stage == Stage.UNMASK:
            active, lost = config[Key.ACTIVE_NODE_ID_LIST], config[Key.DEAD_NODE_ID_LIST]
            if not set(active).isdisjoint(lost):
                raise InputError("The server asks for both of a client's secrets, which would unmask its update.")
            if len(set(active)) < len(active) or message.metadata.dst_node_id not in active:
                raise InputError("The server's list of the clients in the sum repeats one, or leaves this one out.")
        return self._step(message, order, None)

    def mask(
        self,
        message: Message,
        order: RoundRequest,
        dp: DifferentialPrivacy,
        update: Weights,
        sent: Weights,
        gradient: bool,
        weight: float,
    ) -> dict[str, Any]:
        """The weighted change of parameters and buffers. Of an update that is not fit to be summed, only the reason."""
        assert order.masking is not None
        if why := sent.mismatch(update) or update.not_finite():
            return {messages.WITHHELD: ConfigRecord({"why": why})}
        update = sent.updated(update.arrays)
        change = flatten(update.parameters, np.float64) - (0 if gradient else flatten(sent.parameters))
        buffers = flatten(update.buffers, np.float64) - flatten(sent.buffers, np.float64)
        vector = np.concatenate([clipped(change, dp.clip) if dp.on else change, buffers])
        vector *= (1 if dp.on else weight) / order.masking.scale
        if np.abs(vector).max(initial=0) >= secagg.LIMIT:
            return {messages.WITHHELD: ConfigRecord({"why": f"it changes a weight by more than {secagg.LIMIT:.0f}"})}
        return self._step(message, order, secagg.to_digits(vector, self._base))

    def _stage(self, message: Message, order: RoundRequest) -> object:
        config = message.content.get(RECORD_KEY_CONFIGS)
        return config.get(Key.STAGE) if isinstance(config, ConfigRecord) and order.masking else None

    def _step(self, message: Message, order: RoundRequest, digits: np.ndarray | None) -> dict[str, Any]:
        asked = (order.run, order.round, order.masking, self._stage(message, order))
        if self._last[0] == asked:  # sent again over a new connection
            return self._last[1]
        if asked[3] != Stage.SETUP and self._last[0][:3] != asked[:3]:
            raise RunError(secagg.LOST_KEYS)
        serde.begin_run()  # a client otherwise makes only replies
        content = RecordDict({RECORD_KEY_CONFIGS: message.content[RECORD_KEY_CONFIGS]})
        request = Message(content, message.metadata.dst_node_id, messages.TRAIN)
        try:
            reply = secaggplus_mod(
                request, self._context, lambda *_: Message(secagg.legacy_reply([np.asarray(digits)]), reply_to=request)
            )
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise RunError(f"It cannot go on with this round's secure aggregation: {error}") from None
        result: Any = reply.content[RECORD_KEY_CONFIGS]
        records: dict[str, Any] = {RECORD_KEY_CONFIGS: result}
        if digits is not None:
            masked = np.concatenate([bytes_to_ndarray(part) for part in result[Key.MASKED_PARAMETERS]])
            records = {messages.MASKED: serde.to_record({messages.MASKED: masked.astype(np.uint32)})}
        self._last = (asked, records)
        return records
