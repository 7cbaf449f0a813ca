"""What a client may use of its machine. These settings never come from the server."""

import os

import torch

from fedgraph.errors import InputError
from fedgraph.settings import Count, NonNegative, Settings


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Hardware(Settings):
    device: str
    threads: Count | None
    cache_mb: NonNegative

    def __post_init__(self) -> None:
        self.torch_device()

    def torch_device(self) -> torch.device:
        kind, _, index = self.device.partition(":")
        if self.device not in ("cpu", "cuda", "auto") and not (kind == "cuda" and index.isdecimal()):
            raise InputError(f"device={self.device} is unknown. Choose cpu, cuda, cuda:N or auto.")
        if kind != "cpu" and int(index or 0) < torch.cuda.device_count():
            return torch.device("cuda", int(index or 0))
        if kind == "cuda":
            raise InputError(f"device={self.device}, but torch finds no such GPU here. Use device=cpu or auto.")
        return torch.device("cpu")

    def use_threads(self, clients: int) -> None:
        """By default the cores are shared out as if all clients ran here, as they do in a simulation."""
        torch.set_num_threads(self.threads or max(1, cores() // clients))
