"""Torch's random draws, made reproducible for code that takes no generator, among many threads.

Matrix products in bfloat16, for any model. Weights, activations, gradients and sums over edges stay float32.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedgraph.kernels.hashing import stream

_global_generator = threading.RLock()

_RANDOM = {
    *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("poisson", "uniform", "random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like"),
    *("randint_like", "rrelu", "gumbel_softmax", "standard_gamma", "sample_dirichlet"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}


@contextmanager
def seeded(device: torch.device, *purpose: object) -> Iterator[None]:
    """Hold the device's global generator, seeded for `purpose`, and put its state back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    with _global_generator:
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(int(stream(*purpose)))
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


class OwnRandomness(TorchFunctionMode):
    """In this thread, the n-th random operation draws from a stream that `step_seed` and n decide.

    The generator is held for that one operation, so clients' forward passes still overlap.
    """

    def __init__(self, device: torch.device, step_seed: int) -> None:
        super().__init__()
        self._device, self._step_seed, self._draws = device, step_seed, itertools.count()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name not in _RANDOM and "dropout" not in name:
            return func(*args, **(kwargs or {}))
        with seeded(self._device, self._step_seed, next(self._draws)):
            return func(*args, **(kwargs or {}))


_aten = torch.ops.aten
_PLAIN, _ADDING = (_aten.mm, _aten.bmm), (_aten.addmm, _aten.addmm_)


class Bfloat16Products(TorchDispatchMode):
    """It holds in this thread, forward and backward. `torch.autocast` would hand bfloat16 rows to kernels and peers."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operation, options = func.overloadpacket, kwargs or {}
        if operation not in _PLAIN + _ADDING or args[-1].dtype != torch.float32 or options.keys() - {"out"}:
            return func(*args, **options)
        product = args[-2].bfloat16() @ args[-1].bfloat16()
        if operation is _aten.addmm_:
            return args[0].add_(product)
        result = product.float().add_(args[0]) if operation is _aten.addmm else product
        return options["out"].copy_(result) if "out" in options else result.float()


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
