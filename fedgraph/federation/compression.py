"""Models on the wire as differences, in 16 or 8 bits. What rounding loses is carried into the next difference."""

import zlib

import numpy as np

from fedgraph.training.weights import Arrays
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
