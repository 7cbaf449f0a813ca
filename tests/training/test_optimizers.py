import pytest
import torch

from fedgraph.training.optimizers import optimizers
from fedgraph.training.weights import to_arrays, to_tensors

ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}


@pytest.mark.parametrize(
    ("name", "reference", "settings"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("adam", torch.optim.Adam, ADAM),
        ("adamw", torch.optim.AdamW, ADAM),
    ],
)
def test_steps_from_stored_state_are_torchs(name, reference, settings):
    settings = {"lr": 0.1, "weight_decay": 0.2, **settings}
    ours, theirs = (torch.arange(4.0).requires_grad_() for _ in range(2))
    optimizer, expected, stored = optimizers.parse({"name": name, **settings}), reference([theirs], **settings), {}
    for _ in range(5):
        ours.grad, theirs.grad = ours.detach().cos(), theirs.detach().cos()
        state = to_tensors(stored, torch.device("cpu"))
        optimizer.step({"w": ours, "unused": torch.ones(1)}, state, 0.1)
        stored = to_arrays(state)
        expected.step()
    torch.testing.assert_close(ours, theirs)
