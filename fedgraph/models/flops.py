"""Counting floating-point operations: those of torch's matrix products, and of our sparse ones."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_counting = threading.local()


def add_flops(count: int) -> None:
    if (counter := getattr(_counting, "counter", None)) is not None:
        counter.total += count


def is_counting() -> bool:
    """Whether this thread is in the pass that only counts, which must leave no trace and call no peer."""
    return getattr(_counting, "counter", None) is not None


class _Counter(TorchDispatchMode):
    """Torch's own `FlopCounterMode` hooks every module in the process, so it would see other clients."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        operation = torch.ops.aten.addmm if func.overloadpacket is torch.ops.aten.addmm_ else func.overloadpacket
        if (formula := flop_registry.get(operation)) is not None:
            self.total += formula(*args, **(kwargs or {}), out_val=out)
        return out


def count_flops(work: Callable[[], object]) -> int:
    _counting.counter = counter = _Counter()
    try:
        with counter:
            work()
    finally:
        _counting.counter = None
    return int(counter.total)
