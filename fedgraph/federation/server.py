"""The server's round loop.

The message of round r carries the model that round r - 1 made. Clients evaluate it and train from the same
copy, so a round's line is complete when the next round's replies are in. One last message only evaluates.
"""

import logging
import secrets
import time
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedgraph.errors import InputError, RunError
from fedgraph.federation import account, flower, messages
from fedgraph.federation.aggregation import Aggregator
from fedgraph.federation.answers import Answers, check_replies
from fedgraph.federation.checkpoint import Best, Checkpoint, Progress
from fedgraph.federation.delivery import deliver
from fedgraph.federation.fleet import Fleet, NoQuorum
from fedgraph.federation.messages import Description, Introduction, Joint, Order
from fedgraph.federation.model_file import ModelFile, state_of
from fedgraph.federation.opening import describe, pool_scaling
from fedgraph.federation.plan import RunSettings
from fedgraph.federation.scoring import leads, score_round
from fedgraph.federation.withheld import report_withheld
from fedgraph.kernels.hashing import stream
from fedgraph.training.weights import Weights
from fedgraph.training.workbench import HELD_OUT

log = logging.getLogger(__name__)


class Journal(Protocol):
    """Where a run is kept."""

    def begin(self, checkpoint: Checkpoint) -> None: ...

    def record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]]) -> None:
        """Append the lines, then store the checkpoint."""

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None: ...


def is_finished(progress: Progress, settings: RunSettings) -> bool:
    if progress.evaluated != progress.round:
        return False
    return progress.round >= settings.rounds or _out_of_patience(progress, settings)


def is_over(progress: Progress, settings: RunSettings, delivering: bool) -> bool:
    """Whether the clients are no longer needed."""
    return is_finished(progress, settings) and (progress.delivery is not None or not delivering)


def _out_of_patience(progress: Progress, settings: RunSettings) -> bool:
    best = progress.best
    return bool(best and settings.patience and progress.round - best.round >= settings.patience)


def _evaluators(progress: Progress) -> list[str]:
    return [name for name, one in progress.descriptions.items() if any(map(one.examples.get, HELD_OUT))]


def _why_dropped(answers: Answers) -> str:
    reasons = "".join(f"\n  {name}: {why}" for name, why in answers.dropped.items())
    return reasons and f"{reasons}\nIf training diverged, lower optimizer.lr."


class Server:
    """`start` is the checkpoint to resume, an earlier model to begin from, or None.

    With `delivering`, the clients end by scoring their own nodes with the best model.
    """

    def __init__(
        self,
        settings: RunSettings,
        introduction: Introduction,
        journal: Journal,
        start: Checkpoint | ModelFile | None,
        delivering: bool = False,
    ) -> None:
        self._settings, self._introduction, self._journal, self._start = settings, introduction, journal, start
        self._plan, self._delivering = settings.plan(), delivering

    def run(self, fleet: Fleet) -> None:
        """Run the rounds as a `ServerApp` on the fleet's grid."""
        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self._run(fleet)

        app(fleet.grid, flower.empty_context())

    def _run(self, fleet: Fleet) -> None:
        settings, schema = self._settings, self._introduction.schema
        self._fleet, self._clock = fleet, time.perf_counter()
        resumed = self._start if isinstance(self._start, Checkpoint) else None
        order = Order(run=resumed.progress.run if resumed else secrets.token_hex(8), plan=self._plan)
        joint = resumed.progress.joint if resumed else self._joint(order)
        self._schema = schema = replace(schema, encoding=joint.encoding) if joint else schema
        descriptions = self._open(replace(order, joint=joint), resumed.progress if resumed else None)
        self._module = settings.network(schema).module
        self._label_sums = resumed.progress.label_sums if resumed else self._pool_labels(descriptions)
        self._eligible = [name for name, one in descriptions.items() if one.examples.get("train")]
        self._check(descriptions)
        if settings.exchange.in_step:
            self._eligible = list(descriptions)
        settings.strategy.check(len(self._trainers(1, [])))
        self._objective = settings.task.objective(schema, self._label_sums)
        checkpoint = resumed or self._first_checkpoint(order.run, joint, descriptions)
        self._aggregator = Aggregator(
            settings.strategy, settings.optimizer, checkpoint.strategy_state, checkpoint.weights
        )
        if checkpoint.progress.round == settings.rounds != checkpoint.progress.evaluated:
            checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, open=True))
        self._journal.begin(checkpoint)
        try:
            while not is_finished(checkpoint.progress, settings):
                following, lines = self._step(checkpoint)
                self._journal.record(following, lines)
                checkpoint = following
            if self._delivering and checkpoint.progress.delivery is None:
                away = replace(order, round=checkpoint.progress.round, absent=tuple(fleet.absent([])))
                delivery = deliver(fleet, away, self._models(checkpoint)[0], checkpoint.best_weights, needed=0)
                checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, delivery=delivery))
                self._journal.record(checkpoint, [])
        except BaseException as problem:
            if isinstance(problem, NoQuorum):
                missed = account.for_summary(account.of_faults("missed", problem.missed), checkpoint.progress.round + 1)
                totals = account.combine(checkpoint.progress.totals, missed)
                checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, totals=totals))
            self._journal.end(checkpoint, *self._models(checkpoint), problem)
            raise
        self._journal.end(checkpoint, *self._models(checkpoint), None)

    def _joint(self, order: Order) -> Joint | None:
        """An earlier model keeps the scaling that it was trained with."""
        introduction = self._introduction
        if not introduction.imported:
            return None
        if isinstance(self._start, ModelFile):
            return Joint(clients=introduction.clients, encoding=self._start.schema.encoding)
        encoding = pool_scaling(self._fleet, order, introduction.schema.encoding)
        return Joint(clients=introduction.clients, encoding=encoding)

    def _open(self, order: Order, resumed: Progress | None) -> dict[str, Description]:
        if resumed is None:
            return describe(self._fleet, order, len(self._fleet.node_ids))
        if order.joint and not is_over(resumed, self._settings, self._delivering):
            describe(self._fleet, replace(order, absent=tuple(self._fleet.absent([]))), needed=0)
        return resumed.descriptions

    def _pool_labels(self, descriptions: dict[str, Description]) -> tuple[float, ...]:
        """An earlier regression model keeps the scale that its outputs are in."""
        start, target = self._start, self._schema.target
        if isinstance(start, ModelFile) and target and target.kind == "regression":
            return start.label_sums
        return tuple(np.sum([one.label_sums for one in descriptions.values()], axis=0).tolist())

    def _check(self, descriptions: dict[str, Description]) -> None:
        settings = self._settings
        report_withheld(descriptions, settings.task)
        if settings.rounds and not self._eligible:
            raise InputError("No client has a labelled node in the training split. Check the labels and the split.")
        if not any(one.examples.get("val") for one in descriptions.values()):
            if settings.patience:
                raise InputError("patience needs validation data, and no client shows any. Set patience=null.")
            log.warning("No client shows validation scores, so the last round counts as the best.")
        settings.trainer.check_labels(settings.task.target(self._schema))

    def _first_checkpoint(self, run: str, joint: Joint | None, descriptions: dict[str, Description]) -> Checkpoint:
        weights = Weights.of(self._module)
        if isinstance(self._start, ModelFile):
            weights = self._start.weights_for(self._module, self._settings.model.name, self._schema)
        progress = Progress(
            run=run,
            introduction=self._introduction,
            joint=joint,
            descriptions=descriptions,
            label_sums=self._label_sums,
            metric=self._settings.task.deciding_metric(self._objective),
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

    def _trainers(self, round_number: int, absent: list[str]) -> list[str]:
        """A seeded choice among the clients with training labels, of those present first."""
        count = max(1, round(self._settings.strategy.fraction * len(self._eligible)))
        seed = self._settings.seed
        ranked = sorted(self._eligible, key=lambda name: (name in absent, stream("clients", seed, round_number, name)))
        return ranked[:count]

    def _step(self, checkpoint: Checkpoint) -> tuple[Checkpoint, list[dict[str, Any]]]:
        settings, progress = self._settings, checkpoint.progress
        number, evaluating = progress.round + 1, progress.open
        training = number <= settings.rounds
        answers = self._ask(checkpoint, training, evaluating)

        lines = []
        if evaluating:
            checkpoint, line = self._score(checkpoint, answers)
            lines.append(line)
            training = training and not _out_of_patience(checkpoint.progress, settings)
        if training:
            checkpoint = self._aggregate(checkpoint, answers)
        now = time.perf_counter()
        cost, self._clock = {"seconds": now - self._clock, **answers.cost}, now
        progress = checkpoint.progress
        if training:
            line = {"round": number, "train": answers.training(), **cost}
            progress = replace(progress, line=line, open=number % settings.eval.every == 0 or number == settings.rounds)
            lines += [] if progress.open else [line]
        else:
            lines[-1] = account.combine(lines[-1], cost)
        totals = account.combine(progress.totals, account.for_summary(cost, progress.round))
        return replace(checkpoint, progress=replace(progress, totals=totals)), [one for one in lines if one["round"]]

    def _ask(self, checkpoint: Checkpoint, training: bool, evaluating: bool) -> Answers:
        progress, fleet, number = checkpoint.progress, self._fleet, checkpoint.progress.round + 1
        absent = fleet.absent(list(fleet.node_ids))
        chosen = self._trainers(number, absent) if training else []
        if chosen and set(chosen) <= set(absent):
            absent = []
        nodes = {name: fleet.node_ids[name] for name in chosen}
        contents = self._aggregator.configure(number, checkpoint.weights, nodes) if chosen else {}
        model = messages.weight_records(checkpoint.weights)
        order = Order(run=progress.run, plan=self._plan, label_sums=self._label_sums, round=number, evaluate=evaluating)
        order = replace(order, best_round=progress.best.round if progress.best else 0)
        requests, evaluators = {}, set(_evaluators(progress) if evaluating else ())
        if evaluating and self._settings.exchange.in_step:
            evaluators = set(fleet.node_ids)
        for name, node in fleet.node_ids.items():
            if name in contents or name in evaluators:
                note = messages.note(
                    replace(order, last_trained=progress.last_trained.get(name, 0), absent=tuple(absent))
                )
                kind = messages.TRAIN if name in contents else messages.EVALUATE
                requests[name] = Message(RecordDict({**contents.get(name, model), **note}), node, kind)
        when = f"Round {number}" if training else "The last evaluation"
        replies = fleet.ask(requests, absent, when)
        empty = self._objective.empty_sums() if evaluating else None
        return check_replies(requests, replies, checkpoint.weights, empty, when)

    def _score(self, checkpoint: Checkpoint, answers: Answers) -> tuple[Checkpoint, dict[str, Any]]:
        """Close the open line with the pooled metrics, and keep the model if it is the best so far."""
        progress = checkpoint.progress
        without = tuple(name for name in _evaluators(progress) if name not in answers.sums)
        if answers.dropped and not answers.sums:
            raise RunError(f"The model of round {progress.round} gives no usable scores.{_why_dropped(answers)}")
        scored, best = score_round(self._objective, answers.sums), progress.best
        line = progress.line | {"val": scored.val, "test": scored.test}
        line |= {"estimate": True} if self._settings.eval.estimate else {}
        line |= {"evaluated_without": list(without)} if without else {}
        if leads(scored, best, progress.metric):
            score, clients = scored.val.get(progress.metric), scored.clients()
            best = Best(
                round=progress.round, score=score, val=scored.val, test=scored.test, clients=clients, without=without
            )
            checkpoint = replace(checkpoint, best_weights=checkpoint.weights)
        return replace(checkpoint, progress=replace(progress, open=False, evaluated=progress.round, best=best)), line

    def _aggregate(self, checkpoint: Checkpoint, answers: Answers) -> Checkpoint:
        progress, number = checkpoint.progress, checkpoint.progress.round + 1
        if not answers.updates:
            raise RunError(f"Round {number} has no usable update.{_why_dropped(answers)}")
        weights = self._aggregator.aggregate(number, checkpoint.weights, list(answers.updates.values()))
        if why := weights.not_finite():
            raise RunError(f"Round {number} diverged: {why}. Lower the learning rate.")
        flops = dict(progress.flops)
        for name in answers.updates:
            work = answers.work[name]
            first = flops.get(name, {"step": work.flops, "steps": 0})
            flops[name] = {"step": first["step"], "steps": first["steps"] + work.steps}
        trained = progress.last_trained | dict.fromkeys(answers.updates, number)
        progress = replace(progress, round=number, last_trained=trained, flops=flops, delivery=None)
        return Checkpoint(progress, weights, checkpoint.best_weights, self._aggregator.state())

    def _models(self, checkpoint: Checkpoint) -> tuple[ModelFile, ModelFile]:
        """The best and the last."""
        progress, best = checkpoint.progress, checkpoint.progress.best
        state = state_of(self._module, checkpoint.weights)
        clients = progress.introduction.clients
        last = ModelFile(self._plan, clients, self._schema, self._label_sums, progress.round, {}, state)
        if best is None:
            return last, last
        return replace(
            last, round=best.round, val=best.val, arrays=state_of(self._module, checkpoint.best_weights)
        ), last
