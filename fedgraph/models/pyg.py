"""The adapter for any module whose `forward` takes `(x, edge_index)`."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import Model, Network, models
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.ops.torch_modes import OwnRandomness
from fedgraph.sampling.base import MiniBatch
from fedgraph.settings import Count, Rate

log = logging.getLogger(__name__)

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])

# Our settings, by the names that constructors give them.
_SETTINGS = {"hidden_channels": "hidden", "hidden_dim": "hidden", "num_layers": "layers"}
_OUTPUTS = ("out_channels", "num_classes", "out_features", "out_dim", "output_dim")
_COMMON: dict[str, tuple[Any, Any]] = {"hidden": (Count, 64), "dropout": (Rate, 0.5), "layers": (Count, 2)}


class PygInputs(NamedTuple):
    x: Tensor
    edge_index: Tensor
    seeds: int


class PygNetwork(Network):
    columns = (FEATURES, DEGREE)

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        for layer in module.modules():
            if getattr(layer, "cached", False) is True:
                layer.cached = False  # type: ignore[assignment]  # it would reuse one batch's edges for the next

    def inputs(self, batch: MiniBatch, device: torch.device) -> PygInputs:
        """Layers such as GCNConv count degrees in `edge_index`, where the last hop's nodes have no edges.

        So one extra node sends each of them as many edges as it would have been given. Those messages
        are too far away to reach a seed.
        """
        nodes, (edges,) = batch.nodes[batch.seed_type], batch.without_lost().edges.values()
        features, inner, count = nodes.columns[FEATURES], nodes.within[-2], len(nodes.keys)
        x = features.dense() if isinstance(features, SparseRows) else np.asarray(features)
        degrees = np.asarray(nodes.columns[DEGREE])[inner:]
        outer = np.repeat(
            np.arange(inner, count), degrees if batch.fanout[-1] < 0 else degrees.clip(max=batch.fanout[-1])
        )
        sources = np.concatenate([edges.sources, np.full(len(outer), count)])
        targets = np.concatenate([segment_ids(edges.indptr), outer])
        if len(outer) or count == 1:  # batch normalisation refuses a single row
            x = np.concatenate([x, np.zeros_like(x[:1])])
        return PygInputs(tensor(x, device).float(), tensor(np.stack([sources, targets]), device), nodes.within[0])

    def forward(self, inputs: PygInputs, step_seed: int) -> Tensor:
        with OwnRandomness(inputs.x.device, step_seed):
            return self.module(inputs.x, inputs.edge_index)[: inputs.seeds]


def _try_out(model: Model, network: PygNetwork, inputs: int, outputs: int) -> None:
    """Run the module on paths that are longer than it should see. This also gives lazy layers their shapes."""
    length, paths = model.layers + 2, 8
    x = torch.randn(length * paths, inputs, requires_grad=True)
    edge_index = torch.stack([torch.arange(paths, len(x)), torch.arange(len(x) - paths)])
    out = network.module.eval()(x, edge_index)
    if not isinstance(out, Tensor) or out.shape != (len(x), outputs):
        raise InputError(f"model={model.name} must return one tensor of the shape [nodes, {outputs}].")
    if out.requires_grad:
        (reach,) = torch.autograd.grad(out[:paths].square().sum(), x, materialize_grads=True)
        if reach[-paths:].any():
            log.warning(
                "model=%s reads nodes more than model.layers=%d hops away, so its results will differ from "
                "those on the whole graph. Raise model.layers if it has more layers.",
                *(model.name, model.layers),
            )


def _settings_class(name: str, factory: Callable[..., nn.Module], extra: dict[str, Any]) -> type[Model]:
    parameters = [
        parameter
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in extra
    ]
    parameters += [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=value) for key, value in extra.items()
    ]
    free = [
        one.name for one in parameters if _SETTINGS.get(one.name, one.name) not in _COMMON and one.name not in extra
    ]
    output = next((key for key in _OUTPUTS if key in free), free[1] if len(free) > 1 else None)
    if output is None:
        raise InputError(f"The model {name} must take the number of its output channels, such as out_channels.")
    sizes = (None if free[0] == output else free[0], output)  # a lazy module takes no input size
    settings: dict[str, tuple[Any, Any]] = {"name": (str, name), "layers": _COMMON["layers"]}
    passed = {}
    for parameter in parameters:
        setting, default = _SETTINGS.get(parameter.name, parameter.name), parameter.default
        if parameter.name in sizes or setting == "name":
            continue
        if setting in _COMMON:
            kind, usual = _COMMON[setting]
            settings[setting] = (kind, usual if default in (parameter.empty, None) else default)
        elif default is None or isinstance(default, bool | int | float | str) or parameter.name in extra:
            settings[setting] = (Any, default)
        elif default is parameter.empty:
            raise InputError(
                f"The argument {parameter.name} of the model {name} needs a default. Give one to register_model."
            )
        else:
            continue
        passed[parameter.name] = setting

    def network(self: Model, inputs: int, outputs: int) -> Network:
        arguments = {parameter: getattr(self, setting) for parameter, setting in passed.items()}
        try:
            arguments |= {key: size for key, size in zip(sizes, (inputs, outputs), strict=True) if key}
            built = PygNetwork(factory(**arguments))
            _try_out(self, built, inputs, outputs)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"model={name} cannot be built and run: {type(error).__name__}: {error}") from error
        return built

    annotations = {setting: kind for setting, (kind, _) in settings.items()}
    defaults = {setting: default for setting, (_, default) in settings.items()}
    return type(name, (Model,), {"__annotations__": annotations, **defaults, "network": network})


def register_model(name: str, factory: Any = None, /, **defaults: Any) -> Any:
    """Make a PyG model available as `model=<name>`. It also works as a decorator.

    `factory`, usually a class, takes the number of input channels first, and that of output channels
    second or as `out_channels`. Its other arguments, and any in `defaults`, become settings of the `model` group.
    """

    def add(factory: Factory) -> Factory:
        taken = models.load().get(name)
        if not name.isidentifier() or (taken is not None and taken.__module__ != __name__):
            raise InputError(f"{name!r} cannot name a model: it must be an identifier, and not a built-in's name.")
        models.register(name)(_settings_class(name, factory, defaults))
        return factory

    return add if factory is None else add(factory)
