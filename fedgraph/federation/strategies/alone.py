from collections.abc import Iterable
from typing import ClassVar

from torch import nn

from fedgraph.federation.strategies.base import Method, register_method


@register_method("alone")
class Alone(Method):
    """Each client trains by itself, and keeps its own best round. No weight leaves it."""

    own_best: ClassVar[bool] = True

    def local(self, model: nn.Module) -> Iterable[str]:
        return model.state_dict()
