"""Both ends of Flower's SecAgg+ protocol, driven through names that Flower keeps private.

A vector is summed in fixed point, as two digits that each leave room for the carries of all clients. Flower's own
quantisation then has nothing to clip or round. updates/secure.py decides what the vector holds.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr import common as legacy
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState

from fedgraph.errors import InputError, RunError
from fedgraph.federation.flower import serde

RecordsByClient = Mapping[str, dict[str, Any]]

FEWEST_CLIENTS = 3  # of two, each would learn the other's update from the model
LIMIT = 2.0**20  # no entry of a weighted update may reach this
MODULUS = 2**32
_MOST_SHARES = 11  # in a larger round, a client exchanges keys with ten others

KEY_STAGES = (Stage.SETUP, Stage.SHARE_KEYS, Stage.UNMASK)
MASKING_STAGE = Stage.COLLECT_MASKED_VECTORS  # before the last of those; its messages are the round's own


def _mask(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """In place of Flower's, which folds the seed into 32 bits: few enough for a server to try them all."""
    sizes = [math.prod(shape) for shape in shapes]
    values = np.frombuffer(hashlib.shake_256(seed).digest(4 * sum(sizes)), "<u4").astype(np.int64) % modulus
    return [part.reshape(shape) for part, shape in zip(np.split(values, np.cumsum(sizes)), shapes, strict=False)]


for _user in (secaggplus_mod, SecAggPlusWorkflow):
    assert hasattr(sys.modules[_user.__module__], "pseudo_rand_gen")
    sys.modules[_user.__module__].pseudo_rand_gen = _mask  # type: ignore[attr-defined]


def base_for(clients: int) -> int:
    """Return the base of the digits. They lie within half of it, either side of zero.

    Args:
        clients: The number of vectors in the sum.
    """
    return MODULUS >> clients.bit_length()


def to_digits(vector: np.ndarray, base: int) -> np.ndarray:
    """Return a vector in fixed point, as [2 * entries]: all the high digits, then all the low ones.

    Args:
        vector: [entries], each within `LIMIT` of zero.
        base: From `base_for`.
    """
    scaled = vector * (base / 2 / LIMIT)
    high = np.rint(scaled)
    return np.concatenate([high, np.rint((scaled - high) * base)])


def from_digits(digits: np.ndarray, base: int) -> np.ndarray:
    """Return the vector, [entries], that digits stand for.

    Args:
        digits: From `to_digits`, or a sum of such.
        base: The one that they were made with.
    """
    high, low = np.split(np.rint(digits), 2)
    return (high + low / base) / (base / 2 / LIMIT)


def _legacy_reply(arrays: list[np.ndarray]) -> RecordDict:
    """The form in which the mod and the workflow expect an update. All count alike: weights are in the vector."""
    result = legacy.FitRes(legacy.Status(legacy.Code.OK, ""), legacy.ndarrays_to_parameters(arrays), 1, {})
    return fitres_to_recorddict(result, False)


def stage_of(message: Message) -> object:
    """Return the stage that a message belongs to, or None if it is no part of secure aggregation.

    Args:
        message: From the server.
    """
    config = message.content.get(RECORD_KEY_CONFIGS)
    return config.get(Key.STAGE) if isinstance(config, ConfigRecord) else None


def check_keys_request(message: Message) -> None:
    """Raise `InputError` if answering would let the server unmask this client's update. Flower's mod does not check.

    Args:
        message: From the server, in one of `KEY_STAGES`.
    """
    config: Any = message.content[RECORD_KEY_CONFIGS]
    if config[Key.STAGE] == Stage.SETUP:
        shares = config[Key.SHARE_NUMBER]
        if shares < FEWEST_CLIENTS or 2 * config[Key.THRESHOLD] <= shares:
            raise InputError("It masks only among three or more clients, of which a majority must unmask the sum.")
        if config[Key.MOD_RANGE] != MODULUS:
            raise InputError("The server asks for masks of another width.")
    if config[Key.STAGE] == Stage.UNMASK:
        active = config[Key.ACTIVE_NODE_ID_LIST]
        if not set(active).isdisjoint(config[Key.DEAD_NODE_ID_LIST]):
            raise InputError("The server asks for both of a client's secrets, which would unmask its update.")
        if len(set(active)) < len(active) or message.metadata.dst_node_id not in active:
            raise InputError("The server's list of the clients in the sum repeats one, or leaves this one out.")


class ClientMod:
    """A client's end of SecAgg+: Flower's `secaggplus_mod`, with the context in which it keeps its keys."""

    def __init__(self) -> None:
        self._context = serde.empty_context()
        self._base = 0

    def exchange_keys(self, message: Message) -> dict[str, Any]:
        """Return the records of the reply in a stage before or after training.

        Args:
            message: From the server, in one of `KEY_STAGES`.
        """
        config: Any = message.content[RECORD_KEY_CONFIGS]
        if config[Key.STAGE] == Stage.SETUP:
            self._base = config[Key.TARGET_RANGE]
        return {RECORD_KEY_CONFIGS: self._step(message, [])}

    def mask(self, message: Message, vector: np.ndarray) -> np.ndarray:
        """Return the masked vector, as uint32 [1 + 2 * entries]: Flower's weight, then the digits.

        Args:
            message: From the server, in `MASKING_STAGE`.
            vector: float64 [entries], each within `LIMIT` of zero.
        """
        parts = self._step(message, [to_digits(vector, self._base)])[Key.MASKED_PARAMETERS]
        return np.concatenate([legacy.bytes_to_ndarray(part) for part in parts]).astype(np.uint32)

    def _step(self, message: Message, update: list[np.ndarray]) -> Any:
        serde.begin_run()  # a client otherwise makes only replies
        content = RecordDict({RECORD_KEY_CONFIGS: message.content[RECORD_KEY_CONFIGS]})
        request = Message(content, message.metadata.dst_node_id, "train")
        try:
            reply = secaggplus_mod(request, self._context, lambda *_: Message(_legacy_reply(update), reply_to=request))
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise RunError(f"It cannot go on with this round's secure aggregation: {error}") from None
        return reply.content[RECORD_KEY_CONFIGS]


@dataclass
class ServerWorkflow:
    """The server's end of SecAgg+: one pass through Flower's `SecAggPlusWorkflow`.

    It is also the grid and the strategy that the workflow is shown.

    Attributes:
        names: The clients in the sum, by Flower's node id.
        relay: Sends the clients their records for one of `KEY_STAGES`, and returns the contents of the replies by
            client. Its second argument is the number of replies that unmasking needs, and None in earlier stages.
        train: Sends the round's own messages with these records added, and returns the masked vectors by client.
    """

    names: Mapping[int, str]
    relay: Callable[[RecordsByClient, int | None], dict[str, RecordDict]]
    train: Callable[[RecordsByClient], Mapping[str, np.ndarray]]

    @property
    def shares(self) -> int:
        """The number of shares into which a client splits its secrets."""
        return min(len(self.names), _MOST_SHARES)

    @property
    def threshold(self) -> int:
        """The number of shares that give a secret back: a majority."""
        return self.shares // 2 + 1

    def run(self, round_number: int) -> np.ndarray | None:
        """Return the sum of the clients' vectors, or None if too few clients are left to unmask it.

        Args:
            round_number: The round, for Flower's context.
        """
        base = base_for(len(self.names))
        workflow = SecAggPlusWorkflow(
            self.shares,
            self.threshold,
            max_weight=1.0,
            clipping_range=base / 2,
            quantization_range=base,
            modulus_range=MODULUS,
        )
        grid: Any = self
        context = LegacyContext(serde.empty_context(), strategy=grid)
        context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: round_number})
        context.state[MAIN_PARAMS_RECORD] = ArrayRecord({"0": Array(np.zeros(1))})
        state = WorkflowState()
        if not (workflow.setup_stage(grid, context, state) and workflow.share_keys_stage(grid, context, state)):
            return None
        # The workflow would later ask for shares of the secrets that those lost so far never gave out.
        state.sampled_node_ids = set(state.active_node_ids)
        state.nid_to_neighbours = {node: ids & state.active_node_ids for node, ids in state.nid_to_neighbours.items()}
        if workflow.collect_masked_vectors_stage(grid, context, state) and workflow.unmask_stage(grid, context, state):
            return from_digits(self._digits, base)
        return None

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None = None) -> list[Message]:
        """Carry one stage's `messages`, as Flower's `Grid.send_and_receive` would.

        `timeout` is ignored, because the round's own applies.
        """
        by_name = {self.names[message.metadata.dst_node_id]: message for message in messages}
        records = {name: {RECORD_KEY_CONFIGS: message.content[RECORD_KEY_CONFIGS]} for name, message in by_name.items()}
        stage = stage_of(next(iter(by_name.values())))
        if stage == MASKING_STAGE:
            contents = {name: _masked_reply(vector) for name, vector in self.train(records).items()}
        else:
            contents = self.relay(records, self.threshold if stage == Stage.UNMASK else None)
        return [Message(content, reply_to=by_name[name]) for name, content in contents.items()]

    def configure_fit(self, round_number: int, parameters: Any, _: Any) -> list[Any]:
        """Give `parameters` to all of `names` in any `round_number`, like Flower's legacy `Strategy.configure_fit`."""
        return [(SimpleNamespace(node_id=node), legacy.FitIns(parameters, {})) for node in self.names]

    def aggregate_fit(self, round_number: int, results: list[Any], _: Any) -> tuple[None, dict[str, Any]]:
        """Keep the unmasked sum.

        As for Flower's legacy `Strategy.aggregate_fit`, `results` holds the mean once for each client. `round_number`
        is not used.
        """
        (mean,) = legacy.parameters_to_ndarrays(results[0][1].parameters)
        self._digits = mean * len(results)
        return None, {}


def _masked_reply(vector: np.ndarray) -> RecordDict:
    """What `ClientMod.mask` gave, back in the form in which Flower's mod made it."""
    content = _legacy_reply([])
    parts = [legacy.ndarray_to_bytes(part.astype(np.int64)) for part in (vector[:1], vector[1:])]
    content[RECORD_KEY_CONFIGS] = ConfigRecord({Key.MASKED_PARAMETERS: parts})
    return content
