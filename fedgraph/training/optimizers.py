"""Optimisers whose whole state is a dictionary of tensors, which can be stored and carried between rounds.

They call the functional forms behind `torch.optim`. Its classes import the compiler, which takes seconds.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedgraph.registry import Component, Registry
from fedgraph.settings import NonNegative, Positive, Rate

Tensors = dict[str, Tensor]


class Optimizer(Component):
    lr: Positive
    weight_decay: NonNegative

    def step(self, parameters: Tensors, state: Tensors, lr: float) -> None:
        """Update, in place, the parameters that have a gradient, and `state`, which starts empty."""
        with torch.no_grad():
            used = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
            if used:
                self.update(used, [p.grad for p in used.values() if p.grad is not None], state, lr)

    def update(self, parameters: Tensors, gradients: list[Tensor], state: Tensors, lr: float) -> None:
        raise NotImplementedError


optimizers: Registry[Optimizer] = Registry("optimizer")


def _slots(state: Tensors, slot: str, parameters: Tensors, scalar: bool = False) -> list[Tensor]:
    for name, parameter in parameters.items():
        if f"{slot}/{name}" not in state:
            state[f"{slot}/{name}"] = parameter.new_zeros(()) if scalar else torch.zeros_like(parameter)
    return [state[f"{slot}/{name}"] for name in parameters]


@optimizers.register("sgd")
class Sgd(Optimizer):
    momentum: Rate

    def update(self, parameters: Tensors, gradients: list[Tensor], state: Tensors, lr: float) -> None:
        sgd(
            list(parameters.values()),
            gradients,
            list(_slots(state, "momentum", parameters)) if self.momentum else [],
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


@optimizers.register("adam", "adamw")
class Adam(Optimizer):
    betas: tuple[Rate, Rate]
    eps: Positive

    def update(self, parameters: Tensors, gradients: list[Tensor], state: Tensors, lr: float) -> None:
        adam(
            list(parameters.values()),
            gradients,
            _slots(state, "mean", parameters),
            _slots(state, "square", parameters),
            [],
            _slots(state, "step", parameters, scalar=True),
            fused=True,
            decoupled_weight_decay=self.name == "adamw",
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=self.weight_decay,
            eps=self.eps,
            maximize=False,
        )
