"""What both ends of secure aggregation share, and all that it needs of Flower's SecAgg+ beyond the public names.

A vector is summed in fixed point, as two digits that each leave room for the carries of all clients. Flower's own
quantisation then has nothing to clip or round.
"""

import hashlib
import math
import sys

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState

__all__ = ["RECORD_KEY_CONFIGS", "Key", "Stage", "WorkflowState"]

FEWEST_CLIENTS = 3  # of two, each would learn the other's update from the model
LIMIT = 2.0**20  # no entry of a weighted update may reach this
MODULUS = 2**32
LOST_KEYS = "It has lost this round's keys."


def _mask(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """In place of Flower's, which folds the seed into 32 bits: few enough for a server to try them all."""
    sizes = [math.prod(shape) for shape in shapes]
    values = np.frombuffer(hashlib.shake_256(seed).digest(4 * sum(sizes)), "<u4").astype(np.int64) % modulus
    return [part.reshape(shape) for part, shape in zip(np.split(values, np.cumsum(sizes)), shapes, strict=False)]


for _user in (secaggplus_mod, SecAggPlusWorkflow):
    assert hasattr(sys.modules[_user.__module__], "pseudo_rand_gen")
    sys.modules[_user.__module__].pseudo_rand_gen = _mask  # type: ignore[attr-defined]


def base_for(clients: int) -> int:
    """Digits lie within half of this, either side of zero."""
    return MODULUS >> clients.bit_length()


def to_digits(vector: np.ndarray, base: int) -> np.ndarray:
    scaled = vector * (base / 2 / LIMIT)
    high = np.rint(scaled)
    return np.concatenate([high, np.rint((scaled - high) * base)])


def from_digits(digits: np.ndarray, base: int) -> np.ndarray:
    high, low = np.split(np.rint(digits), 2)
    return (high + low / base) / (base / 2 / LIMIT)


def legacy_reply(arrays: list[np.ndarray]) -> RecordDict:
    """The form in which the mod and the workflow expect an update. All count alike: weights are in the vector."""
    return fitres_to_recorddict(FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), 1, {}), False)


def prepare(context: Context, round_number: int) -> None:
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: round_number})
    context.state[MAIN_PARAMS_RECORD] = ArrayRecord({"0": Array(np.zeros(1))})
