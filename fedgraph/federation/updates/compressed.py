"""Models and updates that travel as differences, in 16 or 8 bits (`compression.model`).

In both directions, what rounding loses is carried into the next difference. Buffers and payloads travel as they are.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from flwr.app import RecordDict

from fedgraph.federation import messages
from fedgraph.federation.flower.serde import to_record
from fedgraph.federation.messages import Records, StaleModel
from fedgraph.federation.strategies.base import Aggregator
from fedgraph.federation.updates.codec import Downlink, Outgoing
from fedgraph.federation.updates.plain import PlainCodec
from fedgraph.training.weights import Arrays, Weights, flatten, unflatten
from fedgraph.transport.wire import WireError

_BLOCK = 256  # values that share a scale
_TOP = {"half": 1, "int8": 127}  # what a block's largest magnitude is scaled to


def encode(vector: np.ndarray, kind: str) -> Arrays:
    """Return a vector rounded and deflated, as float32 `scales`, one a block, and uint8 `values`.

    Args:
        vector: float32 [size].
        kind: "half" or "int8".
    """
    blocks = np.pad(vector, (0, -len(vector) % _BLOCK)).reshape(-1, _BLOCK)
    with np.errstate(all="ignore"):  # NaN and infinity show in the scales
        scales = np.abs(blocks).max(axis=1) / np.float32(_TOP[kind])
        scaled = (blocks / np.where(scales > 0, scales, 1)[:, None]).ravel()[: len(vector)].clip(-127, 127)
        values = scaled.astype("<f2") if kind == "half" else np.rint(scaled).astype(np.int8)
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return {"scales": scales, "values": np.frombuffer(packer.compress(values.data) + packer.flush(), np.uint8)}


def decode(packed: Arrays, kind: str, size: int) -> np.ndarray:
    """Return the float32 vector that `encode` packed, or raise `WireError`.

    Args:
        packed: What `encode` returned, perhaps at another party.
        kind: "half" or "int8".
        size: The vector's length, which also bounds how much is inflated.
    """
    dtype = np.dtype("<f2" if kind == "half" else np.int8)
    try:
        scales = packed["scales"]
        raw = zlib.decompressobj().decompress(packed["values"].data, size * dtype.itemsize + 1)
    except (KeyError, zlib.error):
        raise WireError("its compressed model is malformed") from None
    if (len(raw), scales.dtype, scales.shape) != (size * dtype.itemsize, np.float32, (-(-size // _BLOCK),)):
        raise WireError("its compressed model has the wrong size")
    with np.errstate(all="ignore"):
        return np.frombuffer(raw, dtype).astype(np.float32) * scales.repeat(_BLOCK)[:size]


class CompressedCodec(PlainCodec):
    """Sends the rounded change of the parameters. A client keeps what rounding lost in its state, as `residual`."""

    def read_model(self, content: RecordDict, round_number: int, held: tuple[int, Arrays]) -> Weights:
        weights = messages.read_weights(content)
        if messages.CHANGE not in content:
            return weights
        held_round, parameters = held
        if held_round == round_number - 1:
            parameters = self._add_change(content, flatten(parameters), parameters)
        elif held_round != round_number:  # in a repeated round, it has added the change already
            raise StaleModel("It does not hold the last round's model, and asks for the whole of this one.")
        return Weights(parameters, weights.buffers)

    def check_run(self, strategy: str, shared: Weights, trainers: int) -> None:
        self._require_weights(strategy, shared, "compression.model")

    def downlink(self, aggregator: Aggregator, clients: Sequence[str], held: Arrays) -> Downlink:
        return _CompressedDownlink(aggregator, clients, self.config.compression.model, held)

    def _write_weights(self, outgoing: Outgoing) -> Records:
        update = outgoing.update
        if outgoing.sent.mismatch(update.weights):  # it goes as it is, so that the server can name the flaw
            return super()._write_weights(outgoing)
        base = 0 if update.is_gradient else flatten(outgoing.sent.parameters)
        change = flatten(update.weights.parameters) - base + outgoing.state.get("residual", 0)
        packed = encode(change, self.config.compression.model)
        update.state["residual"] = change - decode(packed, self.config.compression.model, len(change))
        return _change_records(packed, update.weights.buffers)

    def _read_weights(self, content: RecordDict, sent: Weights, is_gradient: bool) -> Weights:
        weights = messages.read_weights(content)
        if messages.CHANGE not in content:
            return weights
        # Added to the true model, not the rounded one that the client held, so that the server loses nothing.
        base = None if is_gradient else flatten(sent.parameters)
        return Weights(self._add_change(content, base, sent.parameters), weights.buffers)

    def _add_change(self, content: RecordDict, base: np.ndarray | None, like: Arrays) -> Arrays:
        """The message's change, added to the flat `base` if there is one, in the shapes of `like`."""
        size = sum(array.size for array in like.values())
        change = decode(messages.read_arrays(content, messages.CHANGE), self.config.compression.model, size)
        return unflatten(change if base is None else base + change, like)


class _CompressedDownlink(Downlink):
    """Sends a client that answered last round only the change, and any other the model as those clients hold it.

    `held` has each model as its clients have it, as a flat vector, which trails the true one by the rounding.
    """

    def __init__(self, aggregator: Aggregator, clients: Sequence[str], kind: str, held: Arrays) -> None:
        super().__init__(aggregator, clients)
        self._kind = kind
        self.held = held or {name: flatten(model.parameters) for name, model in self._models.items()}
        self._changes: dict[str, Records] = {}
        self._hold_previous: set[str] = set()
        self._hold_current: set[str] = set()

    def advance(self) -> None:
        super().advance()
        self.held = dict(self.held)  # the last checkpoint keeps the old one
        for name, model in self._models.items():
            packed = encode(flatten(model.parameters) - self.held[name], self._kind)
            self.held[name] = self.held[name] + decode(packed, self._kind, len(self.held[name]))
            self._changes[name] = _change_records(packed, model.buffers)
        self._hold_previous = self._hold_current
        self._hold_current = set()

    def records(self, client: str, whole: bool) -> Records:
        if whole or client not in self._hold_previous:
            return super().records(client, whole)
        return self._changes[self._model_name(client)]

    def confirm(self, client: str) -> None:
        self._hold_current.add(client)

    def _as_held(self, name: str) -> Weights:
        model = self._models[name]
        return model.updated(unflatten(self.held[name], model.parameters))


def _change_records(packed: Arrays, buffers: Arrays) -> Records:
    return messages.weight_records(Weights({}, buffers)) | {messages.CHANGE: to_record(packed)}
