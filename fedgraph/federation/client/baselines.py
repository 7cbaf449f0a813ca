"""The baselines that a client computes by itself in a comparison under `exchange=secure`. It sends nothing of them."""

import logging
import tempfile
import threading
from pathlib import Path

from fedgraph.errors import FedgraphError
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation.client.membership import resolve
from fedgraph.federation.comparison import LOCAL, keep_own_scores
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import JoinSpec, RoundRequest
from fedgraph.federation.server.selection import beats
from fedgraph.graph.partition import Partition
from fedgraph.settings import parse
from fedgraph.training.context import ClientContext
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import TaskData
from fedgraph.training.loop import FitOptions, TrainLoop
from fedgraph.training.objectives.base import Objective, Scores
from fedgraph.training.references.scoring import own_scores, reference_scores, reference_sums, references_for

log = logging.getLogger(__name__)


def keep_baselines(
    partition: Partition,
    joined: Partition,
    request: RoundRequest,
    hardware: Hardware,
    state: Path,
    stopping: threading.Event,
) -> None:
    """Add a client's scores alone, and those of the references, to the comparison in its state folder.

    A failure goes to its own log only, since even that would say something about its data.

    Args:
        partition: Its partition, as it was opened.
        joined: That partition in the graph of the secure run, for the pooled scaling.
        request: The note with which that run ends.
        hardware: Its device and threads.
        state: Its state folder.
        stopping: Set when it shuts down.
    """
    arm = request.arm
    assert arm is not None and arm.rounds is not None
    try:
        config = parse(ClientRunConfig, request.plan | {"exchange": {"name": "own"}})
        if partition.pending:
            joint = JoinSpec(clients=joined.clients, encoding=joined.schema.encoding)
            partition = resolve(partition, request.run, joint, config.seed, None, None, outside=True).partition
        owner = RpcServer(partition, Gate(partition, ()))
        with tempfile.TemporaryDirectory(dir=state) as folder:
            parts = (partition, owner, None, Counters(), hardware, Path(folder), False, stopping, request.label_sums)
            hardware.use_threads(len(partition.clients))
            data = config.task_data(config.exchange.context(ClientContext(*parts)))
            objective = config.objective(partition.schema, request.label_sums)
            metric = config.task.deciding_metric(objective)
            scores = _trained_alone(data, objective, metric, arm.rounds)
            keep_own_scores(state, partition.name, arm.renamed(LOCAL), metric, scores)
            objective = config.task.objective(partition.schema, request.label_sums)  # references give logits
            for name in references_for(partition.schema):
                scores = reference_scores(name, objective, data.target.kind, reference_sums(name, data, objective))
                keep_own_scores(state, partition.name, arm.renamed(name), metric, scores)
    except FedgraphError as error:
        log.warning("%s lacks some of its baselines for seed %d: %s", partition.name, arm.seed, error)


def _trained_alone(data: TaskData, objective: Objective, metric: str, rounds: int) -> dict[str, Scores]:
    """The scores of the best validation round, as `strategy=alone` gives them."""
    loop = TrainLoop(data, objective)
    optimizer_state: dict = {}
    best: dict[str, Scores] = {"val": {}}
    for number in range(min(1, rounds), rounds + 1):
        data.begin(number, 0)
        if number and loop.weight:
            loop.fit(number, optimizer_state, FitOptions())
            data.end_training()
        if number % data.run.eval.every == 0 or number == rounds:
            scores = own_scores(objective, loop.evaluate())
            val = scores["val"]
            if best["val"].get(metric) is None or (val.get(metric) is not None and beats(metric, val, best["val"])):
                best = scores
    return best
