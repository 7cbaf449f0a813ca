"""Models on the wire as differences, in 16 or 8 bits. What rounding loses is carried into the next difference.

The models that the server sends, as each client is to hold them.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedgraph.federation import messages
from fedgraph.federation.flower.serde import to_record
from fedgraph.federation.strategies.base import Aggregator
from fedgraph.training.weights import Arrays, Weights, flatten, unflatten
from fedgraph.transport.wire import WireError

_BLOCK = 256  # values that share a scale
_TOP = {"half": 1, "int8": 127}


def encode(vector: np.ndarray, kind: str) -> Arrays:
    blocks = np.pad(vector, (0, -len(vector) % _BLOCK)).reshape(-1, _BLOCK)
    with np.errstate(all="ignore"):  # NaN and infinity show in the scales
        scales = np.abs(blocks).max(axis=1) / np.float32(_TOP[kind])
        scaled = (blocks / np.where(scales > 0, scales, 1)[:, None]).ravel()[: len(vector)].clip(-127, 127)
        values = scaled.astype("<f2") if kind == "half" else np.rint(scaled).astype(np.int8)
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return {"scales": scales, "values": np.frombuffer(packer.compress(values.data) + packer.flush(), np.uint8)}


def decode(packed: Arrays, kind: str, size: int) -> np.ndarray:
    dtype = np.dtype("<f2" if kind == "half" else np.int8)
    try:
        scales, raw = (
            packed["scales"],
            zlib.decompressobj().decompress(packed["values"].data, size * dtype.itemsize + 1),
        )
    except (KeyError, zlib.error):
        raise WireError("its compressed model is malformed") from None
    if (len(raw), scales.dtype, scales.shape) != (size * dtype.itemsize, np.float32, (-(-size // _BLOCK),)):
        raise WireError("its compressed model has the wrong size")
    with np.errstate(all="ignore"):
        return np.frombuffer(raw, dtype).astype(np.float32) * scales.repeat(_BLOCK)[:size]


class Downlink:
    """`held` is the server's copy of each model as its clients have it, which trails the true one by the rounding."""

    def __init__(self, kind: str, held: Arrays) -> None:
        self._kind, self.held = kind, held
        self._changes: dict[str, Arrays] = {}
        self._current: set[str] = set()
        self._behind: set[str] = set()

    def advance(self, models: Arrays) -> None:
        """Move on to the next round's models, which are flat vectors by any names."""
        self._changes = {
            name: encode(vector - self.held[name], self._kind) for name, vector in models.items() if name in self.held
        }
        self.held = models | {
            name: self.held[name] + decode(change, self._kind, len(models[name]))
            for name, change in self._changes.items()
        }
        self._behind, self._current = self._current, set()

    def change_for(self, client: str, model: str) -> Arrays | None:
        """None if the client is not known to hold the previous model."""
        return self._changes.get(model) if client in self._behind else None

    def confirm(self, client: str) -> None:
        self._current.add(client)


EVERYONE = ""  # no client has the empty name


class Sender:
    """`kind` is the compression, and `held` a checkpoint's. Each model is encoded once for all who get it."""

    def __init__(self, aggregator: Aggregator, clients: Sequence[str], kind: str, held: Arrays) -> None:
        self._aggregator, self._names = aggregator, clients if aggregator.by_client else [EVERYONE]
        self._link = None if kind == "none" else Downlink(kind, held)
        self.advance(compress=not held)

    @property
    def held(self) -> Arrays:
        return self._link.held if self._link else {}

    def advance(self, compress: bool = True) -> None:
        """Take up the aggregator's new models."""
        self._models = {name: self._aggregator.model_for(name) for name in self._names}
        self._records: dict[tuple[str, bool], dict[str, Any]] = {}
        if self._link and compress:
            self._link.advance({name: flatten(model.parameters) for name, model in self._models.items()})

    def model_for(self, client: str) -> Weights:
        """Before any rounding."""
        return self._models[self._name_for(client)]

    def records(self, client: str, whole: bool = False) -> dict[str, Any]:
        name = self._name_for(client)
        change = self._link.change_for(client, name) if self._link and not whole else None
        if (key := (name, change is None)) not in self._records:
            model = self._as_held(name)
            self._records[key] = (
                messages.weight_records(model)
                if change is None
                else messages.weight_records(Weights({}, model.buffers)) | {messages.CHANGE: to_record(change)}
            )
        return self._records[key]

    def confirm(self, client: str) -> None:
        """The client has answered, so it holds this round's model."""
        if self._link:
            self._link.confirm(client)

    def _name_for(self, client: str) -> str:
        return client if self._aggregator.by_client else EVERYONE

    def _as_held(self, name: str) -> Weights:
        model = self._models[name]
        return model.updated(unflatten(self._link.held[name], model.parameters)) if self._link else model
