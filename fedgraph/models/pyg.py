"""The adapter that lets any PyG module whose `forward` takes `(x, edge_index)` train as a model."""

import logging
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.graph.columns import dense
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import Model, Network, models
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.ops.torch_modes import SeededRandomOps
from fedgraph.sampling.base import MiniBatch
from fedgraph.settings import Count, Rate

log = logging.getLogger(__name__)

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])

# Our settings, by the names that constructors give them.
_SETTINGS = {"hidden_channels": "hidden", "hidden_dim": "hidden", "num_layers": "layers"}
_OUTPUTS = ("out_channels", "num_classes", "out_features", "out_dim", "output_dim")
_COMMON: dict[str, tuple[Any, Any]] = {"hidden": (Count, 64), "dropout": (Rate, 0.5), "layers": (Count, 2)}


class PygInputs(NamedTuple):
    """A batch as a PyG module reads it.

    Attributes:
        x: [nodes, F] dense features.
        edge_index: [2, edges] sources and targets.
        seeds: The number of seed nodes, which come first.
    """

    x: Tensor
    edge_index: Tensor
    seeds: int


class PygNetwork(Network):
    """Runs a PyG module on the whole sampled subgraph, and keeps the seeds' rows.

    Args:
        module: The module. Its layers' `cached` flags are switched off.
    """

    columns = (FEATURES, DEGREE)

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        for layer in module.modules():
            if getattr(layer, "cached", False) is True:
                layer.cached = False  # type: ignore[assignment]  # it would reuse one batch's edges for the next

    def inputs(self, batch: MiniBatch, device: torch.device) -> PygInputs:
        """Convert a batch to PyG's tensors, with the degrees that the last hop's nodes would have had.

        Layers such as GCNConv count degrees in `edge_index`, where those nodes have no edges. So one extra node sends
        each of them as many edges as it would have been given. These messages are too far away to reach a seed.
        """
        nodes = batch.nodes[batch.seed_type]
        (edges,) = batch.without_lost().edges.values()
        x = dense(nodes.columns[FEATURES])
        start = nodes.within[-2]
        count = len(nodes.keys)  # the last hop's nodes lie between
        degrees = np.asarray(nodes.columns[DEGREE])[start:]
        drawn = degrees if batch.fanout[-1] < 0 else degrees.clip(max=batch.fanout[-1])
        outer = np.repeat(np.arange(start, count), drawn)
        sources = np.concatenate([edges.sources, np.full(len(outer), count)])
        targets = np.concatenate([segment_ids(edges.indptr), outer])
        if len(outer) or count == 1:  # batch normalisation refuses a single row
            x = np.concatenate([x, np.zeros_like(x[:1])])
        return PygInputs(tensor(x, device).float(), tensor(np.stack([sources, targets]), device), nodes.within[0])

    def forward(self, inputs: PygInputs, step_seed: int) -> Tensor:
        with SeededRandomOps(inputs.x.device, step_seed):
            return self.module(inputs.x, inputs.edge_index)[: inputs.seeds]


def _check_module(model: Model, network: PygNetwork, inputs: int, outputs: int) -> None:
    """Run the module on paths that are longer than it should see. This also gives lazy layers their shapes."""
    paths = 8
    x = torch.randn((model.layers + 2) * paths, inputs, requires_grad=True)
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
    """The `Model` subclass whose fields are the factory's arguments, with the defaults in `extra`."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    declared = signature(factory).parameters
    own = {key: value.default for key, value in declared.items() if value.kind not in variadic and key not in extra}
    free = [key for key in own if _SETTINGS.get(key, key) not in _COMMON]
    output = next((key for key in _OUTPUTS if key in free), free[1] if len(free) > 1 else None)
    if output is None:
        raise InputError(f"The model {name} must take the number of its output channels, such as out_channels.")
    sizes = (None if free[0] == output else free[0], output)  # a lazy module takes no input size
    settings: dict[str, tuple[Any, Any]] = {"name": (str, name), "layers": _COMMON["layers"]}
    passed = {}
    for key, default in (own | extra).items():
        setting = _SETTINGS.get(key, key)
        if key in sizes or setting == "name":
            continue
        if setting in _COMMON:
            kind, usual = _COMMON[setting]
            settings[setting] = (kind, usual if default in (Parameter.empty, None) else default)
        elif default is None or isinstance(default, bool | int | float | str) or key in extra:
            settings[setting] = (Any, default)
        elif default is Parameter.empty:
            raise InputError(f"The argument {key} of the model {name} needs a default. Give one to register_model.")
        else:
            continue
        passed[key] = setting

    def network(self: Model, inputs: int, outputs: int) -> Network:
        arguments = {parameter: getattr(self, setting) for parameter, setting in passed.items()}
        try:
            arguments |= {key: size for key, size in zip(sizes, (inputs, outputs), strict=True) if key}
            built = PygNetwork(factory(**arguments))
            _check_module(self, built, inputs, outputs)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"model={name} cannot be built and run: {type(error).__name__}: {error}") from error
        return built

    annotations = {setting: kind for setting, (kind, _) in settings.items()}
    defaults = {setting: default for setting, (_, default) in settings.items()}
    return type(name, (Model,), {"__annotations__": annotations, **defaults, "network": network})


def register_model(name: str, factory: Any = None, /, **defaults: Any) -> Any:
    """Make a PyG model available as `model=<name>`. Without `factory` it works as a decorator.

    Args:
        name: An identifier that no built-in model has.
        factory: Builds the module, and is usually its class. It takes the number of input channels first, and that of
            output channels second or as `out_channels`. Its other arguments become settings of the `model` group.
        **defaults: Defaults for those settings, or further settings to pass to `factory`.

    Returns:
        `factory` itself, or the decorator.

    Raises:
        InputError: If the name cannot be used, or the factory's arguments cannot become settings.
    """

    def add(factory: Factory) -> Factory:
        taken = models.load().get(name)
        if not name.isidentifier() or (taken is not None and taken.__module__ != __name__):
            raise InputError(f"{name!r} cannot name a model: it must be an identifier, and not a built-in's name.")
        models.register(name)(_settings_class(name, factory, defaults))
        return factory

    return add if factory is None else add(factory)
