"""Starts and ends the workers of `fedgraph client`: its own child processes, or those that torchrun has started.

A child runs this module, and reads its settings from standard input.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedgraph.config.compose import Job
from fedgraph.distributed.follower import Follower
from fedgraph.distributed.group import Placement
from fedgraph.distributed.leader import Leader
from fedgraph.distributed.rendezvous import join_workers, launched_placement
from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.federation.client.workers import CommandHandler
from fedgraph.graph.partition import Partition
from fedgraph.graph.storage import MANIFEST, open_partition
from fedgraph.kernels.runtime import use_one_heap
from fedgraph.machine import require_memory
from fedgraph.registry import load_plugins
from fedgraph.report.console import showing_log
from fedgraph.settings import pick
from fedgraph.training.hardware import Hardware

log = logging.getLogger(__name__)

_BYTES_A_WORKER = 150 * 2**20  # that it shares with no other, once it has imported torch
_EXIT_SECONDS = 2


class _WorkerConfig(Hardware):
    """The settings of a client that its workers read.

    Attributes:
        workers: The number of workers to start on this machine.
        folder: The partition.
        stay: Whether the client stays up. Each job then has a copy of the partition, which the leader sends.
        plugins: What to import.
    """

    workers: Annotated[int, Field(ge=1, le=1024)]
    folder: str
    stay: bool
    plugins: str | tuple[str, ...] | None


def _launched(job: Job) -> Placement | None:
    """This process's place under torchrun. `workers=1` makes it a client of its own."""
    asked = pick(_WorkerConfig, job.config).workers if job.mentions("workers") else None
    placement = None if asked == 1 else launched_placement()
    if placement and asked not in (None, placement.size):
        raise InputError(f"workers={asked}, but torchrun has started {placement.size} in all. Leave out workers.")
    return placement


def _join(config: _WorkerConfig, placement: Placement, file: str | None, wait: float, check: Callable[[], None]) -> Any:
    """Return this worker's `Leader` or `Follower`. The other arguments are those of `join_workers`."""
    manifest = b"" if config.stay else (Path(config.folder).expanduser() / MANIFEST).read_bytes()
    device = config.for_worker(placement.local_rank).torch_device()
    return join_workers(placement, file, device, hashlib.sha256(manifest).hexdigest(), wait, check)


@contextmanager
def leading(job: Job, wait: float, partition: Partition | None) -> Iterator[Leader | None]:
    """Hold a client's further workers for the block, if it has any. For the main thread.

    Args:
        job: The client's settings.
        wait: The seconds for which they may take to start.
        partition: The one that `folder` holds, or None for a client that stays.

    Raises:
        RunError: A worker did not start, or was lost. The block is then interrupted as by Ctrl-C.
    """
    config = pick(_WorkerConfig, job.config)
    placement = _launched(job)
    if placement is None and config.workers == 1:
        yield None
        return
    with ExitStack() as stack:
        file = None
        children: list[subprocess.Popen[bytes]] = []
        if placement is None:
            require_memory(config.workers * _BYTES_A_WORKER, f"{config.workers} workers", "workers")
            placement = Placement(0, config.workers, 0, config.workers)
            file = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedgraph-")), "store"))
            stack.callback(_end, children)
            for rank in range(1, config.workers):
                children.append(_spawn(config, placement._replace(rank=rank, local_rank=rank), file, wait))

        def check_children() -> None:
            for rank, child in enumerate(children, 1):
                if child.poll() is not None:
                    raise RunError(f"Worker {rank} ended with status {child.returncode} before it joined the others.")

        leader: Leader = _join(config, placement, file, wait, check_children)
        leader.mapped = partition
        log.info("The client has %d workers, which sum gradients over %s.", leader.size, leader.backend)
        with _ending(leader):
            leader.start()
            yield leader


@contextmanager
def _ending(leader: Leader) -> Iterator[None]:
    """Tell the followers how the block ended, and report the loss of one in place of the interrupt that it causes."""
    status = RunError.status
    try:
        try:
            yield
            status = 0
        except FedgraphError as error:
            status = error.status
            raise
        finally:
            leader.close(status)
    except KeyboardInterrupt:
        if leader.loss is None:
            raise
        raise RunError(f"{leader.loss} Start the client again, and it goes on with the run.") from None


def _spawn(config: _WorkerConfig, placement: Placement, file: str, wait: float) -> subprocess.Popen[bytes]:
    """Start a follower that finds the same modules as this process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, env=environment)
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin:  # the wait for it reports that it has ended
        child.stdin.write(json.dumps([config.plain(), placement, file, wait, os.getpid()]).encode())
    return child


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    """They hold no state, so any that has not exited by itself is killed."""
    for child in children:
        child.kill()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)


def follow_if_launched(job: Job, wait: float) -> None:
    """If torchrun has made this process a follower, be one, and then raise `SystemExit` with the leader's status.

    Args:
        job: The client's settings.
        wait: The seconds for which the other workers may take to start.
    """
    if (placement := _launched(job)) is not None and placement.rank:
        raise SystemExit(_follow(pick(_WorkerConfig, job.config), placement, None, wait, lambda: None))


def _follow(
    config: _WorkerConfig, placement: Placement, file: str | None, wait: float, check: Callable[[], None]
) -> int:
    logging.getLogger("fedgraph").setLevel(logging.WARNING)  # the leader logs the progress
    mapped = None if config.stay else open_partition(Path(config.folder).expanduser())
    follower: Follower = _join(config, placement, file, wait, check)
    return follower.follow(CommandHandler(follower, config, mapped).perform)


def _follow_parent() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader gets it too, and ends this process
    use_one_heap()
    settings, placement, file, wait, parent = json.load(sys.stdin)

    def check_parent() -> None:
        if os.getppid() != parent:
            raise RunError("Its client has ended.")

    try:
        with showing_log(timestamps=True):
            config = pick(_WorkerConfig, settings)
            load_plugins([config.plugins] if isinstance(config.plugins, str) else config.plugins or ())
            return _follow(config, Placement(*placement), file, wait, check_parent)
    except FedgraphError as error:
        print(f"Error in worker {placement[0]}: {error}", file=sys.stderr)
        return error.status


if __name__ == "__main__":
    os._exit(_follow_parent())
