"""Forms the group of a client's workers, in a store that torchrun or the leader provides."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fedgraph.distributed.follower import Follower
from fedgraph.distributed.group import LAG_SECONDS, Placement
from fedgraph.distributed.leader import Leader
from fedgraph.distributed.link import SILENCE_SECONDS, WorkerLink
from fedgraph.errors import InputError, RunError

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.02


def launched_placement() -> Placement | None:
    """Return this process's place among several that torchrun, or a launcher with its variables, has started."""
    if not all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    names = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    values = [os.environ.get(name, default) for name, default in names.items()]
    if not all(value.isdecimal() for value in values) or int(values[0]) >= int(values[1]):
        found = " ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
        raise InputError(f"{found} is no place among workers. Start them with torchrun, or unset these variables.")
    placement = Placement(*map(int, values))
    return placement if placement.size > 1 else None


def join_workers(
    placement: Placement, file: str | None, device: torch.device, terms: str, wait: float, check: Callable[[], None]
) -> Leader | Follower:
    """Meet the other workers. Gradients go over NCCL if each worker has a GPU of its own, and otherwise over gloo.

    Args:
        placement: This worker's place.
        file: The file in which workers of one machine meet. None takes the launcher's `MASTER_ADDR`.
        device: Where this worker computes.
        terms: A digest of the partition that it has mapped, which all must share.
        wait: The seconds for which the others may be missing.
        check: Called while it waits. It may raise.

    Raises:
        InputError: The workers' terms differ.
        RunError: They did not meet.
    """
    rank, size = placement.rank, placement.size
    try:
        if file is None:
            store = next(dist.rendezvous("env://", timeout=timedelta(seconds=wait)))[0]
        else:
            store = dist.FileStore(file, -1)
        store = dist.PrefixStore(_roll_call(dist.PrefixStore("fedgraph", store), placement, wait, check), store)
        store.set_timeout(timedelta(seconds=SILENCE_SECONDS))
        has_gpu = device.type == "cuda" and placement.local_size <= torch.cuda.device_count()
        store.set(f"terms/{rank}", terms)
        store.set(f"gpu/{rank}", str(has_gpu and dist.is_nccl_available()))
        odd = [other for other in range(size) if store.get(f"terms/{other}") != store.get("terms/0")]
        store.set(f"compared/{rank}", "")
        if rank == 0:  # the store may end with this process
            store.wait([f"compared/{other}" for other in range(size)])
        if odd:
            raise InputError(
                f"Worker {odd[0]} has another partition than worker 0. Give each machine a copy of one folder=, and "
                "start all workers with the same settings."
            )
        network = _network(placement)
        if all(store.get(f"gpu/{other}") == b"True" for other in range(size)):
            if placement.local_size == size:  # by default NCCL listens on any interface but loopback
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(device)
            timeout = timedelta(seconds=LAG_SECONDS)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)
            collectives = dist.group.WORLD
        else:
            device = torch.device("cpu")
            collectives = _gloo(dist.PrefixStore("all", store), rank, size, network)
            collectives._set_default_timeout(timedelta(seconds=LAG_SECONDS))
        if rank:
            pair = _gloo(dist.PrefixStore(f"link/{rank}", store), 1, 2, network)
            return Follower(placement, collectives, device, WorkerLink(pair))
        pairs = [_gloo(dist.PrefixStore(f"link/{other}", store), 0, 2, network) for other in range(1, size)]
        return Leader(placement, collectives, device, list(map(WorkerLink, pairs)))
    except (RuntimeError, OSError) as error:
        raise RunError(
            f"Worker {rank} could not connect to the other workers: {str(error).splitlines()[0].rstrip('.')}. "
            "Across machines, set GLOO_SOCKET_IFNAME to the network interface that they share."
        ) from None


def _roll_call(store: Any, placement: Placement, wait: float, check: Callable[[], None]) -> str:
    """Wait for all workers, and return a name for this start of theirs.

    A launcher that restarts workers may keep its store, with the addresses of dead ones. So each worker leaves a fresh
    token, and the leader answers the tokens that it finds with its own.
    """
    token = secrets.token_hex(8)
    followers = range(1, placement.size)
    deadline = time.monotonic() + wait

    def pause(missing: list[int]) -> None:
        check()
        if time.monotonic() > deadline:
            raise RunError(f"Worker {missing[0]} of {placement.size} did not start within wait={wait:g} s.")
        time.sleep(_POLL_SECONDS)

    def absent(name: str) -> list[int]:
        return [rank for rank in followers if not store.check([f"{name}/present/{rank}"])]

    if placement.rank == 0:
        while missing := absent(token):
            for rank in missing:
                if store.check([f"hello/{rank}"]):
                    store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", token)
            pause(missing)
        return token
    store.set(f"hello/{placement.rank}", token)
    while not store.check([f"welcome/{token}"]):
        pause([0])
    name = store.get(f"welcome/{token}").decode()
    store.set(f"{name}/present/{placement.rank}", "")
    while missing := absent(name):
        pause(missing)
    return str(name)


def _network(placement: Placement) -> Any:
    """Where gloo listens: on loopback for one machine, and otherwise on the interface that leads to the leader's."""
    gloo: Any = dist.ProcessGroupGloo
    if placement.local_size == placement.size:
        return gloo.create_device(hostname=_LOOPBACK)
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0])
    family, *_, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # this sends nothing
        return gloo.create_device(hostname=probe.getsockname()[0])


def _gloo(store: Any, rank: int, size: int, network: Any) -> Any:
    """A process group. `init_process_group` would listen at whatever address the machine's name has."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [network]
    options._threads = 1
    options._timeout = timedelta(seconds=SILENCE_SECONDS)
    return gloo(store, rank, size, options)
