"""Safetensors files with a versioned JSON header: models, checkpoints and clients' state (docs/formats.md).

Groups of arrays in one stored file.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedgraph.errors import InputError
from fedgraph.files import check_format, write_file

Arrays = dict[str, np.ndarray]

_HEADER = "fedgraph"


def save_arrays(path: Path, version: int, header: dict[str, Any], arrays: Arrays, sync: bool = True) -> None:
    text = json.dumps({"format": version, **header}, allow_nan=False)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_file(path, save(contiguous, {_HEADER: text}), sync=sync)


def load_arrays(path: Path, version: int) -> tuple[dict[str, Any], Arrays]:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            check_format(header.pop("format"), version, path)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    except (SafetensorError, ValueError, KeyError) as error:
        raise InputError(f"{path} is truncated, damaged or not from fedgraph ({error}).") from None


__all__ = ["group", "grouped", "load_arrays", "save_arrays"]


def grouped(groups: Mapping[str, Arrays]) -> Arrays:
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def group(arrays: Arrays, name: str) -> Arrays:
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}
