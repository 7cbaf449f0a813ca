"""Contexts that change how any torch code runs in this thread: seeded random draws, and bfloat16 products.

Simulated clients are threads of one process, so none of these may leave a trace in torch's global state.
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
    """Hold torch's global generators, seeded for one purpose, and put their state back afterwards.

    Args:
        device: The device whose generator is held besides the CPU's.
        *purpose: What the seed depends on, as for `stream`.
    """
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


class SeededRandomOps(TorchFunctionMode):
    """A torch mode that makes code without a generator argument, such as PyG's dropout, reproducible among threads.

    The n-th random operation draws from a stream that `step_seed` and n decide. The generator is held for that one
    operation, so clients' forward passes still overlap.

    Args:
        device: Where the operations run.
        step_seed: The seed of this training step.
    """

    def __init__(self, device: torch.device, step_seed: int) -> None:
        super().__init__()
        self._device = device
        self._step_seed = step_seed
        self._draws = itertools.count()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name not in _RANDOM and "dropout" not in name:
            return func(*args, **(kwargs or {}))
        with seeded(self._device, self._step_seed, next(self._draws)):
            return func(*args, **(kwargs or {}))


_aten = torch.ops.aten
_PLAIN = (_aten.mm, _aten.bmm)
_ADDING = (_aten.addmm, _aten.addmm_)


class Bfloat16Products(TorchDispatchMode):
    """A torch mode that multiplies float32 matrices in bfloat16, forward and backward, for any model.

    Weights, activations, gradients and sums over edges stay float32. `torch.autocast` would hand bfloat16 rows to
    kernels and peers.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket
        options = kwargs or {}
        if operation not in _PLAIN + _ADDING or args[-1].dtype != torch.float32 or options.keys() - {"out"}:
            return func(*args, **options)
        product = args[-2].bfloat16() @ args[-1].bfloat16()
        if operation is _aten.addmm_:
            return args[0].add_(product)
        result = product.float().add_(args[0]) if operation is _aten.addmm else product
        return options["out"].copy_(result) if "out" in options else result.float()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bfloat16 itself.

    Args:
        device: The CPU or a GPU.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
