"""Training alone: the baseline that a federation has to beat. It has no settings."""

from collections.abc import Iterable

from torch import nn

from fedgraph.federation.strategies.base import Method, register_method


@register_method("alone")
class Alone(Method):
    """Each client trains by itself, and keeps its own best round. No weight leaves it."""

    own_best = True

    def local(self, model: nn.Module) -> Iterable[str]:
        return model.state_dict()
