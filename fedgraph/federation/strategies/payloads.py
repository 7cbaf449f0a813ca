"""A method's state and payloads, nested as it likes, as flat arrays that can be stored and sent."""

import json
import math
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
    """The tensors by number, and the rest as JSON."""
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
    """With `finite`, NaN and infinity are refused."""
    unused = dict(arrays)

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return [build(value) for value in item]
        if isinstance(item, dict) and "dict" in item:
            return {key: build(value) for key, value in item["dict"]}
        if isinstance(item, dict):
            item = torch.from_numpy(np.array(unused.pop(item["tensor"]))).to(device)
        check = torch.isfinite(item).all() if isinstance(item, torch.Tensor) else True
        if finite and not (math.isfinite(item) if isinstance(item, float) else check):
            raise WireError("its payload holds NaN or infinity")
        return item

    try:
        tree = build(load_json(unused.pop(_SHAPE).tobytes())) if arrays else {}
    except WireError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError):
        tree = None
    if not isinstance(tree, dict):
        raise WireError("its payload is malformed")
    return tree
