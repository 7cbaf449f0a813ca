"""A method's state and payloads, nested as it likes, as flat arrays that can be stored and sent."""

import json
from typing import Any

import numpy as np
import torch

from fedgraph.errors import InputError
from fedgraph.training.weights import Arrays
from fedgraph.transport.wire import WireError, load_json

Tree = dict[Any, Any]

_SHAPE = "shape"
CPU = torch.device("cpu")


def pack(tree: Tree) -> Arrays:
    """Return a tree as flat arrays: copies of its tensors by number, and the rest as JSON. An empty tree gives none.

    Args:
        tree: Nested dictionaries and lists of dense tensors, numbers and strings.
    """
    arrays: Arrays = {}

    def shape(item: Any) -> Any:
        if isinstance(item, dict) and all(isinstance(key, str | int) for key in item):
            return {"dict": [[key, shape(value)] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            return [shape(value) for value in item]
        if item is None or isinstance(item, str | int | float | np.number):
            return item.item() if isinstance(item, np.number) else item
        if isinstance(item, torch.Tensor) and not (item.is_sparse or item.is_complex() or item.dtype == torch.bfloat16):
            arrays[name := str(len(arrays))] = np.array(item.detach().cpu().numpy(), order="C")
            return {"tensor": name}
        raise InputError(
            f"A method's state and payloads cannot hold this {type(item).__name__}. Use dense tensors, numbers, "
            "strings, lists, and dictionaries whose keys are strings or integers."
        )

    if not isinstance(tree, dict):
        raise InputError(f"A method's state or payload must be a dictionary, not a {type(tree).__name__}.")
    if tree:
        arrays[_SHAPE] = np.frombuffer(json.dumps(shape(tree), separators=(",", ":")).encode(), np.uint8)
    return arrays


def unpack(arrays: Arrays, device: torch.device = CPU, finite: bool = False) -> Tree:
    """Return the tree that `pack` was given, with tuples as lists, or raise `WireError`.

    Args:
        arrays: What `pack` returned, perhaps at another party.
        device: Where its tensors go.
        finite: Whether to refuse NaN and infinity.
    """
    unused = dict(arrays)

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return [build(value) for value in item]
        if isinstance(item, dict) and "dict" in item:
            return {key: build(value) for key, value in item["dict"]}
        if isinstance(item, dict):
            item = np.array(unused.pop(item["tensor"]))
        if finite and isinstance(item, float | np.ndarray) and not np.isfinite(item).all():
            raise WireError("its payload holds NaN or infinity")
        return torch.from_numpy(item).to(device) if isinstance(item, np.ndarray) else item

    try:
        tree = build(load_json(unused.pop(_SHAPE).tobytes())) if arrays else {}
    except WireError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError):
        tree = None
    if not isinstance(tree, dict):
        raise WireError("its payload is malformed")
    return tree
