"""A module's state as plain arrays, with its trained parameters apart from the rest."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

Arrays = dict[str, np.ndarray]


def to_arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: np.array(tensor.detach().cpu().numpy(), order="C") for name, tensor in tensors.items()}


def to_tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.array(array)).to(device) for name, array in arrays.items()}


def trained_parameters(module: nn.Module) -> dict[str, Tensor]:
    """A parameter that two layers share is here once."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def flatten(arrays: Arrays, dtype: type = np.float32) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *(array.ravel() for array in arrays.values())], dtype=dtype)


def unflatten(vector: np.ndarray, like: Arrays) -> Arrays:
    """Views of `vector`, in its own dtype."""
    parts = np.split(vector, np.cumsum([array.size for array in like.values()], dtype=int))
    return {name: part.reshape(array.shape) for (name, array), part in zip(like.items(), parts, strict=False)}


def mean_of(arrays: list[np.ndarray], shares: list[float]) -> np.ndarray:
    """In the arrays' own dtype. What nobody changed stays exactly as it was."""
    if all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    mean = sum(np.float64(share) * array for array, share in zip(arrays, shares, strict=True)) / sum(shares)
    return cast_like(mean, arrays[0])


def cast_like(values: np.ndarray | float, like: np.ndarray) -> np.ndarray:
    return np.asarray(values if like.dtype.kind == "f" else np.rint(values)).astype(like.dtype)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, then the buffers."""
    return trained_parameters(module) | _buffers(module)


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and not value.requires_grad}


@dataclass(frozen=True)
class Weights:
    """Strategies act on `parameters`. `buffers`, such as BatchNorm's statistics, are only ever averaged."""

    parameters: Arrays
    buffers: Arrays

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        return cls(to_arrays(trained_parameters(module)), to_arrays(_buffers(module)))

    @property
    def arrays(self) -> Arrays:
        return self.parameters | self.buffers

    def without(self, names: Container[str]) -> "Weights":
        parts = (self.parameters, self.buffers)
        return Weights(*({name: array for name, array in part.items() if name not in names} for part in parts))

    def updated(self, arrays: Arrays) -> "Weights":
        """With those of `arrays` that it has a place for."""
        parts = (self.parameters, self.buffers)
        return Weights(*({name: arrays.get(name, array) for name, array in part.items()} for part in parts))

    def load_into(self, module: nn.Module) -> None:
        arrays = self.arrays
        for name, tensor in named_tensors(module).items() if self.buffers else module.named_parameters():
            if tensor.is_cpu:
                tensor.detach().numpy()[...] = arrays[name]
            else:
                tensor.detach().copy_(torch.from_numpy(np.array(arrays[name])))

    def mismatch(self, other: "Weights") -> str | None:
        """Why `other` cannot stand in for these weights."""
        for ours, theirs in ((self.parameters, other.parameters), (self.buffers, other.buffers)):
            if odd := sorted(ours.keys() ^ theirs.keys()):
                return f"the tensor {odd[0]} is {'missing' if odd[0] in ours else 'unknown'}"
            for name, array in ours.items():
                if (array.shape, array.dtype) != (theirs[name].shape, theirs[name].dtype):
                    found = f"{theirs[name].dtype} {list(theirs[name].shape)}"
                    return f"the tensor {name} is {found}, not {array.dtype} {list(array.shape)}"
        return None

    def not_finite(self) -> str | None:
        arrays = self.arrays
        return next((f"{name} holds NaN or infinity" for name in arrays if not np.isfinite(arrays[name]).all()), None)
