"""`Weights`, a module's state as NumPy arrays, and helpers for dictionaries of arrays."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

Arrays = dict[str, np.ndarray]


def to_arrays(tensors: dict[str, Tensor], share: bool = False) -> Arrays:
    """Copy `tensors` to C-contiguous arrays. With `share`, they use the tensors' memory where they can."""
    convert = np.asarray if share else np.array
    return {name: convert(tensor.numpy(force=True), order="C") for name, tensor in tensors.items()}


def to_tensors(arrays: Arrays, device: torch.device, share: bool = False) -> dict[str, Tensor]:
    """Copy `arrays` to tensors on `device`. With `share`, they use the arrays' memory where they can."""
    tensors = {name: torch.from_numpy(x if share and x.flags.writeable else np.array(x)) for name, x in arrays.items()}
    return tensors if device.type == "cpu" else {name: tensor.to(device) for name, tensor in tensors.items()}


def _named_modules(module: nn.Module, prefix: str, found: dict[int, tuple[str, nn.Module]]) -> None:
    """Add what `module.named_modules()` yields to `found`, by id. Torch's generators take several times as long."""
    found[id(module)] = (prefix, module)
    for name, child in module._modules.items():
        if child is not None and id(child) not in found:
            _named_modules(child, f"{prefix}{name}.", found)


def _named_parameters(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    parts: dict[int, tuple[str, nn.Module]] = {}
    _named_modules(module, "", parts)
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, part in parts.values():
        for name, parameter in part._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (prefix + name, parameter))
    return found.values()


def set_training(module: nn.Module, training: bool) -> None:
    """Set whether `module` is `training`, as its `train` does, but without torch's slow `__setattr__` if possible."""
    if type(module).train is not nn.Module.train or "train" in vars(module) or "training" not in vars(module):
        module.train(training)
        return
    vars(module)["training"] = training
    for child in module._modules.values():
        if child is not None:
            set_training(child, training)


def trained_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters of `module` that require a gradient. One that two layers share appears once."""
    return {name: parameter for name, parameter in _named_parameters(module) if parameter.requires_grad}


def flatten(arrays: Arrays, dtype: type = np.float32) -> np.ndarray:
    """Concatenate `arrays`, in their order, into one vector of `dtype`."""
    return np.concatenate([np.zeros(0, dtype), *(array.ravel() for array in arrays.values())], dtype=dtype)


def unflatten(vector: np.ndarray, like: Arrays) -> Arrays:
    """Undo `flatten`: return views of `vector`, in its own dtype, with the names and shapes of `like`."""
    parts = np.split(vector, np.cumsum([array.size for array in like.values()], dtype=int))
    return {name: part.reshape(array.shape) for (name, array), part in zip(like.items(), parts, strict=False)}


def mean_of(arrays: list[np.ndarray], shares: list[float]) -> np.ndarray:
    """Return a weighted mean in the arrays' own dtype. If they are all equal, it is exactly that value.

    Args:
        arrays: Arrays of one shape and dtype.
        shares: A weight for each. They need not add up to 1.
    """
    if all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    mean = sum(np.float64(share) * array for array, share in zip(arrays, shares, strict=True)) / sum(shares)
    return cast_like(mean, arrays[0])


def cast_like(values: np.ndarray | float, like: np.ndarray) -> np.ndarray:
    """Cast `values` to the dtype of `like`, rounding them if that is not a float type."""
    return np.asarray(values if like.dtype.kind == "f" else np.rint(values)).astype(like.dtype)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the trained parameters of `module`, and then its buffers."""
    return trained_parameters(module) | _buffers(module)


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and not value.requires_grad}


@dataclass(frozen=True)
class Weights:
    """A model's state as arrays, under the names of its `state_dict`.

    Attributes:
        parameters: The trained parameters, which strategies act on.
        buffers: The rest, such as BatchNorm's statistics. They are only ever averaged.
    """

    parameters: Arrays
    buffers: Arrays

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Copy the state of `module`."""
        return cls(to_arrays(trained_parameters(module)), to_arrays(_buffers(module)))

    @property
    def arrays(self) -> Arrays:
        """The parameters, and then the buffers."""
        return self.parameters | self.buffers

    def without(self, names: Container[str]) -> "Weights":
        """Return the weights without the arrays called `names`."""
        parts = (self.parameters, self.buffers)
        return Weights(*({name: array for name, array in part.items() if name not in names} for part in parts))

    def updated(self, arrays: Arrays) -> "Weights":
        """Return the weights with values from `arrays`. Names that they do not have are ignored."""
        parts = (self.parameters, self.buffers)
        return Weights(*({name: arrays.get(name, array) for name, array in part.items()} for part in parts))

    def load_into(self, module: nn.Module) -> None:
        """Copy the weights into the tensors of `module`, in place."""
        arrays = self.arrays
        for name, tensor in named_tensors(module).items() if self.buffers else _named_parameters(module):
            if tensor.is_cpu:
                tensor.numpy(force=True)[...] = arrays[name]
            else:
                tensor.detach().copy_(torch.from_numpy(np.array(arrays[name])))

    def mismatch(self, other: "Weights") -> str | None:
        """Return how `other` differs in names, shapes or dtypes, or None if it can stand in for these weights."""
        for ours, theirs in ((self.parameters, other.parameters), (self.buffers, other.buffers)):
            if ours.keys() != theirs.keys():
                odd = sorted(ours.keys() ^ theirs.keys())
                return f"the tensor {odd[0]} is {'missing' if odd[0] in ours else 'unknown'}"
            for name, array in ours.items():
                if (array.shape, array.dtype) != (theirs[name].shape, theirs[name].dtype):
                    found = f"{theirs[name].dtype} {list(theirs[name].shape)}"
                    return f"the tensor {name} is {found}, not {array.dtype} {list(array.shape)}"
        return None

    def not_finite(self) -> str | None:
        """Return a message that names the first array with NaN or infinity, or None if there is none."""
        arrays = self.arrays
        return next((f"{name} holds NaN or infinity" for name in arrays if not np.isfinite(arrays[name]).all()), None)
