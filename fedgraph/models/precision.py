"""Matrix products in bfloat16, for any model. Weights, activations, gradients and sums over edges stay float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
