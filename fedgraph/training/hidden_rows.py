"""A forward pass that also gives the hidden rows: what the model's last layer read for each example.

They are found by watching the module's layers run, so built-in models and users' modules need no code for it.
"""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.models.conv.stack import Conv
from fedgraph.training.batches import TrainBatch
from fedgraph.training.interfaces import TaskData

# Autograd's nodes for a product of matrices, each with the attribute that holds its left factor.
_PRODUCTS = {"MmBackward0": "_saved_self", "AddmmBackward0": "_saved_mat1"}


@dataclass(frozen=True)
class ModelOutput:
    """The result of a forward pass, with a row for each example.

    Attributes:
        outputs: The logits, or the numbers that the model predicts.
        auxiliary: The losses that the model adds to the task's.
    """

    outputs: Tensor
    _hidden: Tensor | None
    auxiliary: Tensor | float = 0.0

    @property
    def hidden(self) -> Tensor:
        """What the model's last layer read. Raises `InputError` if that is not a learned row for each example."""
        if self._hidden is None:
            raise InputError(
                "This strategy reads the hidden rows that the model's last layer takes for each example, and this run "
                "has none. Choose a model of two or more layers with weights, and task=node, edge or graph."
            )
        return self._hidden

    def detach(self) -> "ModelOutput":
        """Return the same rows without their gradient."""
        return ModelOutput(self.outputs.detach(), None if self._hidden is None else self._hidden.detach())


def forward_with_hidden(data: TaskData, batch: TrainBatch, step_seed: int) -> ModelOutput:
    """Run the network on a batch, recording the gradient even where the caller has turned that off.

    Args:
        data: The network and its task.
        batch: One of its batches.
        step_seed: Decides dropout's masks.
    """
    outputs = []
    hidden = []
    auxiliary: Tensor | float = 0.0
    with torch.enable_grad(), _watching(data.network.module) as calls:
        for part in data.passes(batch, step_seed):
            rows = _last_input(calls, part.outputs)
            calls.clear()
            outputs.append(part.outputs)
            auxiliary = auxiliary + part.auxiliary
            if rows is not None and part.slots in (None, len(rows)) and len(rows) >= len(part.outputs):
                hidden.append(rows[: len(part.outputs)])
        has_hidden = len(hidden) == len(outputs) and not data.run.task.traits.holds_out_edges
        return ModelOutput(torch.cat(outputs), torch.cat(hidden) if has_hidden else None, auxiliary)


class _LayerCall(NamedTuple):
    """One call of a layer: the rows that it read, and the autograd node of its result.

    A layer is `composite` if it is no convolution, and is the model itself or holds other layers.
    """

    rows: Tensor | None
    result: Any
    composite: bool


def _passes_messages(module: nn.Module) -> bool:
    """Whether it is one of PyG's convolutions. This goes by name, so that built-in models need not import PyG."""
    return any(kind.__name__ == "MessagePassing" for kind in type(module).__mro__)


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, Conv) or _passes_messages(module)


def _is_layer(module: nn.Module) -> bool:
    """Whether it is a convolution with a weight matrix, or another module that holds one itself."""
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=_is_convolution(module)))


def _rows_among(arguments: tuple[Any, ...]) -> Tensor | None:
    """The first dense matrix of floats. Of a bipartite layer's pair, that is the targets'."""
    for argument in arguments:
        rows = argument[-1] if type(argument) is tuple and argument else argument
        if isinstance(rows, Tensor) and rows.dim() == 2 and rows.is_floating_point() and rows.layout == torch.strided:
            return rows
    return None


@contextmanager
def _watching(module: nn.Module) -> Iterator[list[_LayerCall]]:
    """Record the calls of the module's layers, in the order in which they begin. PyG's convolutions count as one."""
    calls: list[_LayerCall] = []
    running: list[tuple[nn.Module, int]] = []

    def begin(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        inner = any(_passes_messages(outer) for outer, _ in running)
        running.append((layer, -1 if inner else len(calls)))
        if not inner:
            holds_layers = layer is module or any(map(_is_layer, list(layer.modules())[1:]))
            composite = holds_layers and not _is_convolution(layer)
            calls.append(_LayerCall(_rows_among((*arguments, *named.values())), None, composite))

    def end(layer: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        _, index = running.pop()
        result = result[0] if isinstance(result, tuple) else result
        if index >= 0 and isinstance(result, Tensor):
            calls[index] = calls[index]._replace(result=result.grad_fn)

    with ExitStack() as stack:
        for layer in module.modules():
            if _is_layer(layer) and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(begin, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(end))
        yield calls


def _upstream(start: Any, ends: Container[Any] = ()) -> list[Any]:
    """The autograd node `start` and those that it depends on, nearest first. The search does not go beyond `ends`."""
    found = [] if start is None else [start]
    seen = {start, None}
    for node in found:
        for earlier, _ in () if node in ends else node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def _bare_product_input(calls: list[_LayerCall], outputs: Tensor) -> Tensor | None:
    """The `h` of an `h @ self.weight` or an `F.linear(h, weight)` that follows all calls of layers, if there is one."""
    results = {call.result for call in calls if not call.composite}
    for node in _upstream(outputs.grad_fn, results):
        if node.name() in _PRODUCTS and node not in results:
            (rows, _), (weight, _) = node.next_functions[-2:]
            from_data = any(one in results or one.name() in _PRODUCTS for one in _upstream(weight))
            if rows is not None and weight is not None and not from_data:
                return getattr(node, _PRODUCTS[node.name()])
    return None


def _last_input(calls: list[_LayerCall], outputs: Tensor) -> Tensor | None:
    """The rows that the outputs' last weight matrix read. None if they are the model's own input."""
    if (rows := _bare_product_input(calls, outputs)) is not None:
        return rows
    reached = set(_upstream(outputs.grad_fn))
    index = max((index for index, call in enumerate(calls) if call.result in reached), default=None)
    if index is None or (rows := calls[index].rows) is None:
        return None
    return rows if index or rows.requires_grad else None
