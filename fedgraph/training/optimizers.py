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
    """An option of the `optimizer` setting. It holds only settings, and the caller keeps its state.

    Attributes:
        lr: The learning rate.
        weight_decay: The L2 penalty, or AdamW's decoupled weight decay.
    """

    lr: Positive
    weight_decay: NonNegative

    def step(self, parameters: Tensors, state: Tensors, lr: float) -> None:
        """Take one step, in place.

        Args:
            parameters: The parameters by name. Those without a gradient are left alone.
            state: The optimiser's state, which starts empty and is updated too.
            lr: This step's learning rate.
        """
        with torch.no_grad():
            used = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
            if used:
                self.update(used, [p.grad for p in used.values() if p.grad is not None], state, lr)

    def update(self, parameters: Tensors, gradients: list[Tensor], state: Tensors, lr: float) -> None:
        """Apply the update rule, in place. Subclasses implement this, and `step` calls it.

        Args:
            parameters: The parameters that have a gradient.
            gradients: Their gradients, in the same order.
            state: The optimiser's state.
            lr: This step's learning rate.
        """
        raise NotImplementedError


optimizers: Registry[Optimizer] = Registry("optimizer")


def _slots(state: Tensors, slot: str, parameters: Tensors, scalar: bool = False) -> list[Tensor]:
    """Return each parameter's tensor `<slot>/<name>` of `state`, which is created as zeros on first use."""
    for name, parameter in parameters.items():
        if f"{slot}/{name}" not in state:
            state[f"{slot}/{name}"] = parameter.new_zeros(()) if scalar else torch.zeros_like(parameter)
    return [state[f"{slot}/{name}"] for name in parameters]


@optimizers.register("sgd")
class Sgd(Optimizer):
    """Stochastic gradient descent, as in `torch.optim.SGD`.

    Attributes:
        momentum: The momentum factor. With 0, there is no state.
    """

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
    """Adam or AdamW, as in `torch.optim`.

    Attributes:
        betas: The decay rates of the gradient's running mean and of its square's.
        eps: The term that is added to the denominator.
    """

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
