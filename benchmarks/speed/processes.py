"""Whole processes, with their CPU time and peak memory. All traffic stays on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import psutil

from benchmarks.speed import hooks

CLIENTS = 4


class Usage(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int


class Process:
    """A Python process. It is ended when its `with` block is left."""

    def __init__(self, *arguments: object, **environment: str) -> None:
        self.words, self.began = [str(word) for word in arguments], time.perf_counter()
        self.usage: Usage | None = None
        self.child = subprocess.Popen(
            [sys.executable, *self.words], stdout=subprocess.DEVNULL, env=os.environ | environment
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.usage is None:
            self.child.kill()
            self.child.wait()

    def ended(self) -> bool:
        if self.usage is None and (found := os.wait4(self.child.pid, os.WNOHANG))[0]:
            _, status, used = found
            self.child.returncode = os.waitstatus_to_exitcode(status)
            self.usage = Usage(time.perf_counter() - self.began, used.ru_utime + used.ru_stime, 1024 * used.ru_maxrss)
            if self.child.returncode:
                raise SystemExit(f"python {' '.join(self.words)} failed.")
        return self.usage is not None

    def cpu(self) -> tuple[float, float]:
        """Its user time and its system time so far."""
        return psutil.Process(self.child.pid).cpu_times()[:2]


def wait_until(done: Callable[[], bool], pause: float = 0.1) -> None:
    deadline = time.monotonic() + hooks.DEADLINE
    while not done():
        if time.monotonic() > deadline:
            raise SystemExit(f"A process is not done after {hooks.DEADLINE} s.")
        time.sleep(pause)


def python(*arguments: object) -> Usage:
    with Process(*arguments) as process:
        wait_until(process.ended, 0.01)
        assert process.usage is not None
        return process.usage


def fedgraph(*arguments: object) -> Usage:
    return python("-m", "fedgraph", *arguments)


class Epoch(NamedTuple):
    """The times are the epoch's alone, for all processes. `usages` are whole lives, the server's first."""

    cpu: float
    system: float
    wall: float
    sizes: list[int]
    line: dict[str, Any]
    summary: dict[str, Any]
    usages: list[Usage]


def deployed_epoch(parts: Path, server: Sequence[str] = (), client: Sequence[str] = (), rounds: int = 1) -> Epoch:
    """The last of some `rounds` of a server and its clients, over mutual TLS through the relay."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"address=127.0.0.1:{probe.getsockname()[1]}"
    names = [f"client-{i}" for i in range(CLIENTS)]
    with tempfile.TemporaryDirectory(dir=parts.parent) as scratch, ExitStack() as stack:
        folder = Path(scratch)
        fedgraph("certs", f"names=[{','.join(names)}]", "hosts=[127.0.0.1]", f"out={folder}/certs")
        common = (address, f"certs={folder}/certs", f"plugins=[{hooks.__file__}]")
        run = (*hooks.TRAINING, f"rounds={rounds}", "hooks=[marks]", f"out={folder}/run")
        deadlines = (f"round.timeout={hooks.DEADLINE}", f"exchange.timeout={hooks.DEADLINE}")
        commands = [("server", *run, *deadlines, *server)] + [
            ("client", f"folder={parts / name}", "allow=features", f"out={folder}/state/{name}", *client)
            for name in names
        ]
        started = [
            stack.enter_context(
                Process("-m", "fedgraph", *command, *common, BENCH_MARKS=scratch, BENCH_ROUND=str(rounds))
            )
            for command in commands
        ]

        def read_clocks(mark: str) -> np.ndarray:
            def reached() -> bool:
                if any(process.ended() for process in started):
                    raise SystemExit(f"A process ended before the epoch's {mark}.")
                return all((folder / f"{mark}-{name}").exists() for name in names)

            wait_until(reached)
            clocks = np.array([*np.sum([process.cpu() for process in started], 0), time.perf_counter()])
            (folder / mark).touch()
            return clocks

        before = read_clocks("begin")
        user, system, wall = read_clocks("end") - before
        for process in started:
            wait_until(process.ended)
        sizes = np.sum([json.loads((folder / f"end-{name}").read_text()) for name in names], 0).tolist()
        line = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
        summary = json.loads((folder / "run/summary.json").read_text())
        usages = [process.usage for process in started if process.usage]
        return Epoch(user + system, system, wall, sizes, line, summary, usages)
