"""FedPer, from Arivazhagan et al., Federated Learning with Personalization Layers (2019)."""

from torch import nn

from fedgraph.errors import InputError
from fedgraph.federation.strategies.base import Method, register_method

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _last_layer(module: nn.Module) -> str:
    """The path of the part called head, or else of the last that holds a matrix, looking into lists of layers."""
    parts = [(name, part) for name, part in module.named_children() if any(one.dim() > 1 for one in part.parameters())]
    if not parts:
        raise InputError("strategy=local_head finds no layer in this model. Name its head with strategy.head=[...].")
    name, part = next((found for found in parts if found[0] == "head"), parts[-1])
    return f"{name}.{_last_layer(part)}" if isinstance(part, _CONTAINERS) or name == "encoder" else name


@register_method("local_head")
class LocalHead(Method):
    """FedAvg, but each client keeps its own head.

    Attributes:
        head: The paths of the modules or tensors that stay local. None stands for the last layer.
    """

    head: tuple[str, ...] | None

    def local(self, model: nn.Module) -> list[str]:
        names = list(model.state_dict())
        kept = []
        for part in self.head or (_last_layer(model),):
            if not (found := [name for name in names if f"{name}.".startswith(f"{part}.")]):
                layers = ", ".join(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
                raise InputError(f"strategy.head names {part}, which the model lacks. It has {layers}.")
            kept += found
        if set(kept) == set(names):
            raise InputError("The head is the whole model, so nothing would be shared. Use strategy=alone.")
        return kept
