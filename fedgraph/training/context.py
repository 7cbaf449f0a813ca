"""What a client lends to a run: its partition, its connections to peers, and its hardware."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedgraph.distributed.group import WorkerGroup
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.partition import Partition
from fedgraph.training.hardware import Hardware
from fedgraph.training.prediction import LinkQuery


class ModelOrigin(NamedTuple):
    """The earlier run that a starting model comes from.

    Attributes:
        folders: Where clients kept their state in that run.
        round: The model's round.
    """

    folders: tuple[Path, ...]
    round: int


@dataclass(frozen=True)
class ClientContext:
    """The data, connections and resources that a client lends to one run.

    Attributes:
        partition: The client's whole partition.
        owner: Answers the peers' RPCs.
        peers: Calls the peers. None if the exchange makes no calls.
        counters: The statistics that the client reports with each round.
        hardware: The device, the cache's size and the precision.
        folder: Where the run's state is kept. Its name is the run's id.
        fsync: Whether that state is synced to disk.
        stopping: Set when the client is shutting down.
        label_sums: Those of all clients together.
        query: Which links to predict.
        origin: Where the starting model comes from, if it was trained before.
        unshown: The number of training examples that `label_sums` leave out, by their owners' policy.
        verbose: Whether the client logs each round.
        workers: The client's workers, if it has several. Use `TaskData.workers`.
    """

    partition: Partition
    owner: RpcServer
    peers: RpcClient | None
    counters: Counters
    hardware: Hardware
    folder: Path
    fsync: bool
    stopping: threading.Event
    label_sums: tuple[float, ...] = ()
    query: LinkQuery = field(default_factory=LinkQuery)
    origin: ModelOrigin | None = None
    unshown: int = 0
    verbose: bool = False
    workers: WorkerGroup | None = None
