"""The server: it opens a run, takes it round by round into a journal, and hands over the finished model."""

import logging
import secrets
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedgraph.errors import InputError
from fedgraph.federation.comparison import Arm
from fedgraph.federation.config import RunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import Introduction, JoinSpec, PartitionStats, RoundRequest
from fedgraph.federation.model_file import ModelFile, state_of
from fedgraph.federation.server import costs
from fedgraph.federation.server.checkpoint import Checkpoint, Progress
from fedgraph.federation.server.client_manager import ClientManager, NoQuorum
from fedgraph.federation.server.delivery import deliver, source_of
from fedgraph.federation.server.rounds import Rounds, out_of_patience
from fedgraph.federation.server.setup import check_needs, describe, pool_scaling, report_withheld
from fedgraph.training.objectives.base import Objective
from fedgraph.training.weights import Weights

log = logging.getLogger(__name__)


class Journal(Protocol):
    """Where a run is kept."""

    def begin(self, checkpoint: Checkpoint) -> None: ...

    def record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]]) -> None:
        """Append the lines, then store the checkpoint."""

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None: ...


def is_finished(progress: Progress, settings: RunConfig) -> bool:
    if progress.evaluated != progress.round:
        return False
    return progress.round >= settings.rounds or out_of_patience(progress, settings)


def is_over(progress: Progress, settings: RunConfig, delivering: bool) -> bool:
    """Whether the clients are no longer needed."""
    return is_finished(progress, settings) and (progress.delivery is not None or not delivering)


class Server:
    """`start` is the checkpoint to resume, an earlier model to begin from, or None.

    With `delivering`, the clients end by scoring their own nodes with the best model. In an `arm` of a
    comparison they evaluate it instead.
    """

    def __init__(
        self,
        settings: RunConfig,
        introduction: Introduction,
        journal: Journal,
        start: Checkpoint | ModelFile | None,
        delivering: bool = False,
        arm: Arm | None = None,
    ) -> None:
        self._settings, self._introduction, self._journal, self._start = settings, introduction, journal, start
        self._plan, self._delivering, self._arm = settings.plan(), delivering, arm

    def run(self, client_manager: ClientManager) -> None:
        """Run the rounds as a `ServerApp` on the fleet's grid."""
        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self._run(client_manager)

        app(client_manager.grid, serde.empty_context())

    def _run(self, client_manager: ClientManager) -> None:
        settings, schema = self._settings, self._introduction.schema
        self._client_manager = client_manager
        resumed = self._start if isinstance(self._start, Checkpoint) else None
        method = settings.strategy._client_settings()
        order = RoundRequest(
            run=resumed.progress.run if resumed else secrets.token_hex(8), plan=self._plan, method=method
        )
        source = source_of(self._start) if isinstance(self._start, ModelFile) else None
        joint = resumed.progress.joint if resumed else self._joint(order)
        self._schema = schema = replace(schema, encoding=joint.encoding) if joint else schema
        descriptions = self._open(replace(order, joint=joint, source=source), resumed.progress if resumed else None)
        self._module = settings.network(schema).module
        self._label_sums = resumed.progress.label_sums if resumed else self._pool_labels(descriptions)
        self._check(descriptions)
        objective = settings.task.objective(schema, self._label_sums)
        checkpoint = resumed or self._first_checkpoint(order.run, joint, descriptions, objective)
        unshown = sum(one.examples.get("train", 0) for one in descriptions.values() if "labels" in one.withheld)
        order = replace(order, label_sums=self._label_sums, unshown=unshown or None)
        self._rounds = Rounds(settings, client_manager, order, self._module, objective, checkpoint)
        if checkpoint.progress.round == settings.rounds != checkpoint.progress.evaluated:
            checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, open=True))
        self._journal.begin(checkpoint)
        try:
            while not is_finished(checkpoint.progress, settings):
                following, lines = self._rounds.step(checkpoint)
                self._journal.record(following, lines)
                checkpoint = following
            if self._delivering and checkpoint.progress.delivery is None:
                away = replace(
                    order, round=checkpoint.progress.round, absent=tuple(client_manager.absent([])), arm=self._arm
                )
                delivery = deliver(client_manager, away, self._models(checkpoint)[0], checkpoint.best_weights, needed=0)
                checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, delivery=delivery))
                self._journal.record(checkpoint, [])
        except BaseException as problem:
            if isinstance(problem, NoQuorum):
                missed = costs.for_summary(costs.of_faults("missed", problem.missed), checkpoint.progress.round + 1)
                totals = costs.combine(checkpoint.progress.totals, missed)
                checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, totals=totals))
            self._journal.end(checkpoint, *self._models(checkpoint), problem)
            raise
        self._journal.end(checkpoint, *self._models(checkpoint), None)

    def _joint(self, order: RoundRequest) -> JoinSpec | None:
        """An earlier model keeps the scaling that it was trained with."""
        introduction = self._introduction
        if not introduction.imported:
            return None
        if isinstance(self._start, ModelFile):
            return JoinSpec(clients=introduction.clients, encoding=self._start.schema.encoding)
        encoding = pool_scaling(self._client_manager, order, introduction.schema.encoding)
        return JoinSpec(clients=introduction.clients, encoding=encoding)

    def _open(self, order: RoundRequest, resumed: Progress | None) -> dict[str, PartitionStats]:
        if resumed is None:
            return describe(self._client_manager, order, len(self._client_manager.node_ids))
        if order.joint and not is_over(resumed, self._settings, self._delivering):
            describe(self._client_manager, replace(order, absent=tuple(self._client_manager.absent([]))), needed=0)
        return resumed.descriptions

    def _pool_labels(self, descriptions: dict[str, PartitionStats]) -> tuple[float, ...]:
        """An earlier regression model keeps the scale that its outputs are in."""
        start, target = self._start, self._schema.target
        if isinstance(start, ModelFile) and target and target.kind == "regression":
            return start.label_sums
        return tuple(np.sum([one.label_sums for one in descriptions.values()], axis=0).tolist())

    def _check(self, descriptions: dict[str, PartitionStats]) -> None:
        settings = self._settings
        check_needs(descriptions.values())
        report_withheld(descriptions, settings.task)
        if settings.rounds and not any(one.examples.get("train") for one in descriptions.values()):
            raise InputError(
                "No client has a labelled node, edge or graph in the training split. Check the labels, the split and "
                "task.window. Under exchange=none, cut links do not count."
            )
        if not any(one.examples.get("val") for one in descriptions.values()):
            if settings.patience:
                raise InputError("patience needs validation data, and no client shows any. Set patience=null.")
            log.warning("No client shows validation scores, so the last round counts as the best.")
        settings.trainer.check_labels(settings.task.target(self._schema))

    def _first_checkpoint(
        self, run: str, joint: JoinSpec | None, descriptions: dict[str, PartitionStats], objective: Objective
    ) -> Checkpoint:
        weights = Weights.of(self._module)
        if isinstance(self._start, ModelFile):
            weights = self._start.weights_for(self._module, self._settings.model.name, self._schema)
        progress = Progress(
            run=run,
            introduction=self._introduction,
            joint=joint,
            descriptions=descriptions,
            label_sums=self._label_sums,
            metric=self._settings.task.deciding_metric(objective),
            round=0,
            line={"round": 0},
            open=False,
            evaluated=None,
            last_trained={},
            best=None,
            totals={"seconds": 0.0, "bytes": {"model": 0, "exchange": 0}, "faults": {}},
            flops={},
            delivery=None,
        )
        return Checkpoint(progress, weights, weights, {})

    def _models(self, checkpoint: Checkpoint) -> tuple[ModelFile, ModelFile]:
        """The best and the last."""
        progress, best = checkpoint.progress, checkpoint.progress.best
        state, clients = state_of(self._module, self._rounds.as_held(checkpoint)), progress.introduction.clients
        own = dict.fromkeys(clients, progress.round) if self._rounds.personal else None
        last = ModelFile(
            self._plan, clients, self._schema, self._label_sums, progress.round, {}, state, progress.run, own
        )
        if best is None:
            return last, last
        own = own and {name: best.round_of(name) for name in clients}
        state = state_of(self._module, checkpoint.best_weights)
        return replace(last, round=best.round, val=best.val, arrays=state, own=own), last
