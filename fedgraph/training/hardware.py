"""What a client may use of its machine. These settings never come from the server."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Literal

import torch

from fedgraph.errors import InputError
from fedgraph.kernels.runtime import keep_freed_memory
from fedgraph.models.ops.torch_modes import Bfloat16Products, has_bfloat16
from fedgraph.settings import Count, NonNegative, Settings

log = logging.getLogger(__name__)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _warn_if_emulated(device: torch.device) -> None:
    if not has_bfloat16(device):
        log.warning("precision=bfloat16 is emulated on this %s, and is slower than float32.", device.type.upper())


class Hardware(Settings):
    device: str
    threads: Count | None
    cache_mb: NonNegative
    precision: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        device = self.torch_device()
        if self.precision == "bfloat16":
            _warn_if_emulated(device)

    def torch_device(self) -> torch.device:
        kind, _, index = self.device.partition(":")
        if self.device not in ("cpu", "cuda", "auto") and not (kind == "cuda" and index.isdecimal()):
            raise InputError(f"device={self.device} is unknown. Choose cpu, cuda, cuda:N or auto.")
        if kind != "cpu" and int(index or 0) < torch.cuda.device_count():
            return torch.device("cuda", int(index or 0))
        if kind == "cuda":
            raise InputError(f"device={self.device}, but torch finds no such GPU here. Use device=cpu or auto.")
        return torch.device("cpu")

    def training_precision(self) -> AbstractContextManager[Any]:
        """For a step's forward and backward pass. Evaluation is always in float32."""
        return Bfloat16Products() if self.precision == "bfloat16" else nullcontext()

    def use_threads(self, clients: int) -> None:
        """By default the cores are shared out as if all clients ran here, as they do in a simulation."""
        torch.set_num_threads(self.threads or max(1, cores() // clients))
        keep_freed_memory()
