"""One round at the server.

The message of round r carries the model that round r - 1 made. Clients evaluate it and train from the same
copy, so a round's line is complete when the next round's replies are in. One last message only evaluates.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from torch import nn

from fedgraph.errors import InputError, RunError
from fedgraph.federation import messages
from fedgraph.federation.config import RunConfig
from fedgraph.federation.flower.secagg import FEWEST_CLIENTS
from fedgraph.federation.messages import RoundRequest
from fedgraph.federation.server import costs
from fedgraph.federation.server.checkpoint import Checkpoint, Progress
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.replies import CheckedReplies, check_replies, why_dropped
from fedgraph.federation.server.secure_sum import SecureSum
from fedgraph.federation.server.selection import best_of, leads, own_bests, score_round
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates.compressed import EVERYONE, Sender
from fedgraph.federation.updates.dp import noisy_mean, unprotected_buffer
from fedgraph.kernels.hashing import stream
from fedgraph.training.interfaces import HELD_OUT
from fedgraph.training.objectives.base import Objective
from fedgraph.training.weights import Weights, unflatten

_POOLED = ""  # stands for all clients where only their mean is known


def out_of_patience(progress: Progress, settings: RunConfig) -> bool:
    best = progress.best
    return bool(best and settings.patience and progress.round - best.round >= settings.patience)


class Rounds:
    """`order` holds what every message of the run has in common. `module` has the weights that the seed gives."""

    def __init__(
        self,
        settings: RunConfig,
        client_manager: ClientManager,
        order: RoundRequest,
        module: nn.Module,
        objective: Objective,
        start: Checkpoint,
    ) -> None:
        self._settings, self._client_manager, self._order, self._objective = settings, client_manager, order, objective
        self._clock, strategy, described = time.perf_counter(), settings.strategy, start.progress.descriptions
        local = strategy._local_names(module)
        self.personal, shared = strategy._is_personal(local), start.weights.without(local)
        # Clients make their first local weights from the seed, unless the run begins from an earlier model.
        self._first_local = {
            name: start.weights.arrays[name]
            for name, seeded in Weights.of(module).arrays.items()
            if name in local and not np.array_equal(seeded, start.weights.arrays[name])
        }
        in_step = settings.exchange.in_step
        examples = {name: one.examples.get("train", 0) for name, one in described.items()}
        self._examples = {name: count for name, count in examples.items() if count or in_step}
        self._scorers = [name for name, one in described.items() if any(map(one.examples.get, HELD_OUT))]
        self._evaluators = set(described if in_step or self.personal else self._scorers)
        self._check(shared)
        self._aggregator = strategy._aggregator_class()(
            strategy,
            settings.seed,
            settings.optimizer,
            self._examples,
            start.progress.round + 1,
            shared,
            start.strategy_state,
        )
        self._sender = Sender(self._aggregator, list(described), settings.compression.model, start.held)

    def _check(self, shared: Weights) -> None:
        settings, count = self._settings, len(self._trainers(1, []))
        settings.strategy.check(count)
        given = "compression.model" if settings.compression.model != "none" else settings.privacy.setting
        if given and not shared.parameters:
            raise InputError(f"strategy={settings.strategy.name} shares no weights, so leave out {given}.")
        if settings.privacy.secure_aggregation and count < FEWEST_CLIENTS:
            raise InputError(
                f"Secure aggregation needs {FEWEST_CLIENTS} clients that train each round, and this run has {count}. "
                "With fewer, the sum gives a client's update away. Add clients, or raise strategy.fraction."
            )
        if settings.privacy.dp.on and (learned := [name for name in shared.buffers if name.endswith("running_mean")]):
            raise unprotected_buffer(learned[0])

    def step(self, checkpoint: Checkpoint) -> tuple[Checkpoint, list[dict[str, Any]]]:
        """The next checkpoint, and the lines of metrics that it completes."""
        settings, progress = self._settings, checkpoint.progress
        number, evaluating = progress.round + 1, progress.open
        training = number <= settings.rounds
        answers, updates = self._collect(progress, training)

        lines = []
        if evaluating:
            checkpoint, line = self._score(checkpoint, answers)
            lines.append(line)
            training = training and not out_of_patience(checkpoint.progress, settings)
        if training:
            checkpoint = self._aggregate(checkpoint, answers, updates)
        now = time.perf_counter()
        cost, self._clock = {"seconds": now - self._clock, **answers.cost}, now
        progress = checkpoint.progress
        if training:
            line = {"round": number, "train": answers.training(), **cost}
            progress = replace(progress, line=line, open=number % settings.eval.every == 0 or number == settings.rounds)
            lines += [] if progress.open else [line]
        else:
            lines[-1] = costs.combine(lines[-1], cost)
        totals = costs.combine(progress.totals, costs.for_summary(cost, progress.round))
        for name, work in answers.work.items():
            if count := int(work.counts.get("withheld_edges", 0)):  # each of a client's processes counts them anew
                totals["withheld_edges"] = totals.get("withheld_edges", {}) | {name: count}
        return replace(checkpoint, progress=replace(progress, totals=totals)), [one for one in lines if one["round"]]

    def _trainers(self, round_number: int, absent: list[str]) -> list[str]:
        """A seeded choice among the clients with training labels, of those present first."""
        count = max(1, round(self._settings.strategy.fraction * len(self._examples)))
        seed = self._settings.seed
        ranked = sorted(self._examples, key=lambda name: (name in absent, stream("clients", seed, round_number, name)))
        return ranked[:count]

    def _collect(self, progress: Progress, training: bool) -> tuple[CheckedReplies, Mapping[str, Contribution]]:
        """The replies, and the updates in them. Under secure aggregation that is their mean alone."""
        client_manager, number, settings = self._client_manager, progress.round + 1, self._settings
        absent = client_manager.absent(list(client_manager.node_ids))
        chosen = self._trainers(number, absent) if training else []
        if chosen and set(chosen) <= set(absent):
            absent = []
        order = replace(self._order, round=number, evaluate=progress.open, absent=tuple(absent))
        config = self._aggregator.train_config([client_manager.node_ids[name] for name in chosen]) if chosen else None

        def ask(order: RoundRequest, more: Mapping[str, dict[str, Any]], lost: list[str]) -> CheckedReplies:
            trainers = {name: {messages.CONFIG: config, **more.get(name, {})} for name in chosen}
            return self._ask(progress, replace(order, absent=tuple(dict.fromkeys([*absent, *lost]))), trainers)

        if not (chosen and settings.privacy.secure_aggregation):
            answers = ask(order, {}, [])
            return answers, answers.updates
        alike = settings.privacy.dp.on
        scale = len(chosen) if alike or settings.exchange.in_step else sum(self._examples[name] for name in chosen)
        secure = SecureSum(client_manager, order, chosen, scale, ask)
        answers = secure.run()
        weight = sum(1 if alike else answers.work[name].weight for name in answers.trained)
        return answers, {_POOLED: secure.mean(self._aggregator.weights, settings.strategy.gradients, weight)}

    def _ask(self, progress: Progress, order: RoundRequest, trainers: Mapping[str, dict[str, Any]]) -> CheckedReplies:
        """`trainers` are the clients that train, with the records that they need for it."""

        def request(name: str, whole: bool = False) -> Message:
            last, best = progress.last_trained.get(name, 0), progress.best.round_of(name) if progress.best else 0
            records = self._sender.records(name, whole) | trainers.get(name, {})
            records |= messages.optional_record(messages.LOCAL, {} if last else self._first_local)
            records |= messages.optional_record(messages.PAYLOAD, self._aggregator.payload_for(name, name in trainers))
            records |= messages.note(replace(order, last_trained=last, best_round=best))
            kind = messages.TRAIN if name in trainers else messages.EVALUATE
            return Message(RecordDict(records), self._client_manager.node_ids[name], kind)

        asked = [
            name
            for name in self._client_manager.node_ids
            if name in trainers or (order.evaluate and name in self._evaluators)
        ]
        when = f"Round {order.round}" if trainers else "The last evaluation"
        replies = self._client_manager.ask(
            {name: request(name) for name in asked}, list(order.absent), when, whole=lambda name: request(name, True)
        )
        for name in replies.answers:
            self._sender.confirm(name)
        sent = {name: self._sender.model_for(name) for name in trainers}
        return check_replies(
            replies, sent, self._settings, self._objective.empty_sums() if order.evaluate else None, when
        )

    def _score(self, checkpoint: Checkpoint, answers: CheckedReplies) -> tuple[Checkpoint, dict[str, Any]]:
        """Close the open line with the pooled metrics, and keep the model if it is the best so far."""
        progress, strategy = checkpoint.progress, self._settings.strategy
        without = [name for name in self._scorers if name not in answers.sums]
        if answers.dropped and not answers.sums:
            raise RunError(f"The model of round {progress.round} gives no usable scores.{why_dropped(answers)}")
        scored, best = score_round(self._objective, answers.sums), progress.best
        line = progress.line | {"val": scored.val, "test": scored.test}
        line |= {"estimate": True} if self._settings.eval.estimate else {}
        line |= {"evaluated_without": without} if without else {}
        if strategy.own_best:
            best, sums = own_bests(self._objective, progress, checkpoint.best_sums, answers.sums, self._scorers)
            checkpoint = replace(checkpoint, best_sums=sums)
        elif leads(scored, best, progress.metric):
            best = best_of(scored, progress.round, progress.metric, self._scorers)
        if best is not None and best.round == progress.round:
            checkpoint = replace(checkpoint, best_weights=self.as_held(checkpoint))
        return replace(checkpoint, progress=replace(progress, open=False, evaluated=progress.round, best=best)), line

    def as_held(self, checkpoint: Checkpoint) -> Weights:
        """The checkpoint's model as clients evaluate it. Compression may have rounded it."""
        shared = self._aggregator.weights.parameters
        rounded = checkpoint.held.get(EVERYONE)
        return checkpoint.weights if rounded is None else checkpoint.weights.updated(unflatten(rounded, shared))

    def _aggregate(
        self, checkpoint: Checkpoint, answers: CheckedReplies, updates: Mapping[str, Contribution]
    ) -> Checkpoint:
        progress, number, aggregator = checkpoint.progress, checkpoint.progress.round + 1, self._aggregator
        if not (trained := answers.trained):
            raise RunError(f"Round {number} has no usable update.{why_dropped(answers)}")
        if (dp := self._settings.privacy.dp).on:
            gradient = self._settings.strategy.gradients
            updates = {_POOLED: noisy_mean(dp, list(updates.values()), len(trained), aggregator.weights, gradient)}
        aggregator.aggregate(updates)
        if why := aggregator.weights.not_finite():
            raise RunError(f"Round {number} diverged: {why}. Lower the learning rate.")
        self._sender.advance()
        flops = dict(progress.flops)
        for name in trained:
            work = answers.work[name]
            first = flops.get(name, {"step": work.flops, "steps": 0})
            flops[name] = {"step": first["step"], "steps": first["steps"] + work.steps}
        progress = replace(
            progress,
            round=number,
            last_trained=progress.last_trained | dict.fromkeys(trained, number),
            updates=costs.combine(progress.updates, dict.fromkeys(trained, 1)),
            flops=flops,
            delivery=None,
        )
        weights = checkpoint.weights.updated(aggregator.weights.arrays)
        return replace(
            checkpoint, progress=progress, weights=weights, strategy_state=aggregator.state, held=self._sender.held
        )
