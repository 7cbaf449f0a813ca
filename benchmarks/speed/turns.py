"""What both sides' workers share. It runs in the peer's environment too, so it imports nothing of fedgraph.

A worker does one row. It takes a turn for each line on its input, and answers with one line of JSON. The first turn
warms up, and gives the figures by which the two sides are checked against each other.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

FANOUT, SEEDS, HIDDEN, WIDTH, GAT_HIDDEN, HEADS = [15, 10, 5], 1024, 128, 64, 64, 4
BATCHES = 4  # in a turn


def clock() -> float:
    """On one thread, the CPU time of the whole process, which other work on the machine disturbs least."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def await_turn() -> bool:
    return bool(sys.stdin.readline())


def answer(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def take_turns(work: Callable[[int], dict[str, Any]], units: int = 1) -> None:
    turn = 0
    while await_turn():
        began = clock()
        figures = work(turn)
        answer(seconds=(clock() - began) / units, **figures)
        turn += 1


def seed_batches(nodes: int, turn: int) -> np.ndarray:
    return np.random.default_rng(turn).choice(nodes, (BATCHES, SEEDS), replace=False)


def norms(tensors: Iterable[torch.Tensor]) -> list[float]:
    return [float(tensor.detach().double().norm()) for tensor in tensors]


def gradients(module: torch.nn.Module) -> list[float]:
    return norms(parameter.grad for _, parameter in sorted(module.named_parameters()))


def spmm_turns(multiply: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, grad: torch.Tensor) -> None:
    def work(turn: int) -> dict[str, Any]:
        x.grad, out = None, multiply(x.requires_grad_())
        out.backward(grad)
        return {} if turn else {"exact": norms([out, x.grad])}

    take_turns(work)


def spmm_operands(nodes: int) -> tuple[torch.Tensor, ...]:
    """The rows, and the gradient that comes back to their means."""
    return tuple(map(torch.from_numpy, np.random.default_rng(0).random((2, nodes, WIDTH), np.float32) - 0.5))


def peak_growth(work: Callable[[], object]) -> int:
    """Bytes by which resident memory rises during `work`. This needs Linux."""

    def status(name: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def gat_turns(module: torch.nn.Module, forward: Callable[[], torch.Tensor], labels: torch.Tensor) -> None:
    optimizer = torch.optim.Adam(module.parameters(), 0.01)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    def work(turn: int) -> dict[str, Any]:
        if turn == 0:
            return {"exact": [step(), *gradients(module)], "bytes": peak_growth(step)}
        return {"losses": [step() for _ in range(BATCHES)]}

    take_turns(work, BATCHES)


def serve(rows: dict[str, Callable[[Path], None]]) -> None:
    row, folder, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    rows[row](Path(folder))
