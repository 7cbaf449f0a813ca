"""One round at the server: choose the clients, ask them, score the last model, and aggregate the next.

The message of round r carries the model that round r - 1 made. Clients evaluate it and train from the same
copy, so a round's line of metrics is complete when the next round's replies are in. One last message only evaluates.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from flwr.app import Message
from torch import nn

from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.config import RunConfig
from fedgraph.federation.flower.serde import record_dict
from fedgraph.federation.messages import Records, RoundRequest
from fedgraph.federation.server import costs, selection
from fedgraph.federation.server.checkpoint import Checkpoint, Progress
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.collector import Collector
from fedgraph.federation.server.replies import CheckedReplies, ReplyChecker
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates import make_codec
from fedgraph.federation.updates.codec import EVERYONE
from fedgraph.graph.schema import HELD_OUT
from fedgraph.kernels.hashing import stream
from fedgraph.training.objectives.base import Objective
from fedgraph.training.weights import Weights, unflatten


def out_of_patience(progress: Progress, config: RunConfig) -> bool:
    """Return whether `patience` rounds have gone by since the best one.

    Args:
        progress: How far the run is.
        config: The run's config.
    """
    best = progress.best
    return bool(best and config.patience and progress.round - best.round >= config.patience)


class Rounds:
    """The rounds of one run. `step` takes one, from a checkpoint to the next.

    Args:
        config: The run's config.
        client_manager: Reaches the clients.
        request: What every message of the run has in common.
        module: The model, with the weights that the seed gives.
        objective: Pools the clients' metric sums.
        start: The checkpoint that the first `step` will be given.

    Attributes:
        personal: Whether clients end with models of their own.
    """

    def __init__(
        self,
        config: RunConfig,
        client_manager: ClientManager,
        request: RoundRequest,
        module: nn.Module,
        objective: Objective,
        start: Checkpoint,
    ) -> None:
        self._config = config
        self._client_manager = client_manager
        self._request = request
        self._objective = objective
        self._clock = time.perf_counter()

        method = config.strategy
        local = method._local_names(module)
        shared = start.weights.without(local)
        self.personal = method._is_personal(local)
        # Clients make their first local weights from the seed, unless the run begins from an earlier model.
        self._first_local = {
            name: start.weights.arrays[name]
            for name, seeded in Weights.of(module).arrays.items()
            if name in local and not np.array_equal(seeded, start.weights.arrays[name])
        }

        clients = start.progress.descriptions
        in_step = config.exchange.in_step
        examples = {name: stats.examples.get("train", 0) for name, stats in clients.items()}
        self._examples = {name: count for name, count in examples.items() if count or in_step}
        self._scorers = [name for name, stats in clients.items() if any(map(stats.examples.get, HELD_OUT))]
        self._evaluators = set(clients if in_step or self.personal else self._scorers)

        count = len(self._choose_clients(1, []))
        method.check(count)
        self._codec = make_codec(config)
        self._codec.check_run(method.name, shared, count)
        number = start.progress.round + 1
        self._aggregator = method._aggregator_class()(
            method, config.seed, config.optimizer, self._examples, number, shared, start.strategy_state
        )
        self._downlink = self._codec.downlink(self._aggregator, list(clients), start.held)

    def step(self, checkpoint: Checkpoint) -> tuple[Checkpoint, list[dict[str, Any]]]:
        """Take one round.

        Args:
            checkpoint: `start`, or what the last step returned.

        Returns:
            The next checkpoint, and the lines of metrics that it completes.
        """
        config = self._config
        number = checkpoint.progress.round + 1
        training = number <= config.rounds and not (checkpoint.progress.open and self._aggregator.evaluates_apart)
        replies, updates = self._collect(checkpoint.progress, training)

        lines = []
        if checkpoint.progress.open:
            checkpoint, line = self._score(checkpoint, replies)
            lines.append(line)
            training = training and not out_of_patience(checkpoint.progress, config)
        if training:
            checkpoint = self._aggregate(checkpoint, replies, updates)

        now = time.perf_counter()
        cost = {"seconds": now - self._clock, **replies.cost}
        self._clock = now
        if training:
            line = {"round": number, "train": replies.training(), **cost}
            if self._aggregator.metrics:
                line["strategy"] = {"train": self._aggregator.metrics}
            to_evaluate = number % config.eval.every == 0 or number == config.rounds
            checkpoint = checkpoint.with_progress(line=line, open=to_evaluate)
            lines += [] if to_evaluate else [line]
        else:
            lines[-1] = costs.combine(lines[-1], cost)
        totals = costs.combine(checkpoint.progress.totals, costs.for_summary(cost, checkpoint.progress.round))
        for name, stats in replies.stats.items():
            if count := int(stats.counts.get("withheld_edges", 0)):  # each of a client's processes counts them anew
                totals["withheld_edges"] = totals.get("withheld_edges", {}) | {name: count}
        return checkpoint.with_progress(totals=totals), [line for line in lines if line["round"]]

    def as_held(self, checkpoint: Checkpoint) -> Weights:
        """Return a checkpoint's model as clients evaluate it. Compression may have rounded it.

        Args:
            checkpoint: One of this run's.
        """
        if EVERYONE not in checkpoint.held:
            return checkpoint.weights
        return checkpoint.weights.updated(unflatten(checkpoint.held[EVERYONE], self._aggregator.weights.parameters))

    def _choose_clients(self, round_number: int, absent: list[str]) -> list[str]:
        """A seeded choice among the clients with training labels, of those present first."""
        count = max(1, round(self._config.strategy.fraction * len(self._examples)))
        seed = self._config.seed
        ranked = sorted(self._examples, key=lambda name: (name in absent, stream("clients", seed, round_number, name)))
        return ranked[:count]

    def _collect(self, progress: Progress, training: bool) -> tuple[CheckedReplies, Mapping[str, Contribution]]:
        """The round's replies, and the updates that the strategy may see."""
        node_ids = self._client_manager.node_ids
        absent = self._client_manager.absent(list(node_ids))
        chosen = self._choose_clients(progress.round + 1, absent) if training else []
        if chosen and set(chosen) <= set(absent):
            absent = []
        request = replace(self._request, round=progress.round + 1, evaluate=progress.open, absent=tuple(absent))
        if not chosen:
            return self._send(progress, request, {}), {}
        configs = self._aggregator.configure_train({name: node_ids[name] for name in chosen}, absent)
        if len(configs) < len(chosen):
            self._codec.check_run(self._config.strategy.name, self._aggregator.weights, len(configs))

        def send(request: RoundRequest, added: Mapping[str, Records]) -> CheckedReplies:
            records = {name: {messages.CONFIG: config, **added.get(name, {})} for name, config in configs.items()}
            return self._send(progress, request, records)

        collector = Collector(self._client_manager, request, {name: self._examples[name] for name in configs}, send)
        updates = self._codec.collect(collector, self._aggregator.weights, self._config.strategy.gradients)
        return collector.replies, updates

    def _send(self, progress: Progress, request: RoundRequest, chosen: Mapping[str, Records]) -> CheckedReplies:
        """Send the model, and check the replies. `chosen` are the clients that train, with their records for it."""
        node_ids = self._client_manager.node_ids

        @cache
        def note(last_trained: int, best_round: int) -> Records:
            return messages.note(replace(request, last_trained=last_trained, best_round=best_round))

        def message(name: str, whole: bool = False) -> Message:
            last_trained = progress.last_trained.get(name, 0)
            best_round = progress.best.round_of(name) if progress.best else 0
            records = self._downlink.records(name, whole) | chosen.get(name, {})
            records |= messages.optional_record(messages.LOCAL, {} if last_trained else self._first_local)
            records |= messages.optional_record(messages.PAYLOAD, self._aggregator.payload_for(name, name in chosen))
            records |= note(last_trained, best_round)
            kind = messages.TRAIN if name in chosen else messages.EVALUATE
            return Message(record_dict(records), node_ids[name], kind)

        evaluators = self._evaluators if request.evaluate else ()
        outgoing = {name: message(name) for name in node_ids if name in chosen or name in evaluators}
        when = f"Round {request.round}" if chosen or request.round <= self._config.rounds else "The last evaluation"
        decode = partial(self._codec.decode, is_gradient=self._config.strategy.gradients)
        decoders = {name: partial(decode, sent=self._downlink.model_for(name)) for name in chosen}
        checker = ReplyChecker(decoders, self._objective.no_sums if request.evaluate else None)
        whole = partial(message, whole=True)
        replies = self._client_manager.ask(outgoing, request.absent, when, whole=whole, on_answer=checker.read)
        for name in replies.answers:
            self._downlink.confirm(name)
        return checker.finish(replies, when)

    def _score(self, checkpoint: Checkpoint, replies: CheckedReplies) -> tuple[Checkpoint, dict[str, Any]]:
        """Close the open line with the pooled metrics, and keep the model if it is the best so far."""
        progress = checkpoint.progress
        if replies.dropped and not replies.sums:
            raise RunError(f"The model of round {progress.round} gives no usable scores.{replies.why_dropped()}")
        scored = selection.score_round(self._objective, replies.sums)
        line = progress.line | {"val": scored.val, "test": scored.test}
        if self._config.eval.estimate:
            line["estimate"] = True
        if without := [name for name in self._scorers if name not in replies.sums]:
            line["evaluated_without"] = without
        if progress.round and self._aggregator.reads_scores:
            scores = {name: own["val"] for name, own in scored.clients().items() if own["val"].get("examples")}
            if scores and (metrics := self._aggregator.aggregate_evaluate(scores)):
                line["strategy"] = line.get("strategy", {}) | {"evaluate": metrics}
            checkpoint = replace(checkpoint, strategy_state=self._aggregator.state)
        best = progress.best
        if self._config.strategy.own_best:
            best, pooled, sums = selection.own_bests(scored, progress, checkpoint.best_sums, self._scorers)
            checkpoint = replace(checkpoint, best_sums=sums, pooled_sums=pooled)
        elif selection.leads(scored, best, progress.metric):
            best = selection.best_of(scored, progress.round, progress.metric, self._scorers)
            checkpoint = replace(checkpoint, pooled_sums=scored.pooled())
        if best is not None and best.round == progress.round:
            checkpoint = replace(checkpoint, best_weights=self.as_held(checkpoint))
        return checkpoint.with_progress(open=False, evaluated=progress.round, best=best), line

    def _aggregate(
        self, checkpoint: Checkpoint, replies: CheckedReplies, updates: Mapping[str, Contribution]
    ) -> Checkpoint:
        """Make the next model, and note whose updates went into it."""
        progress = checkpoint.progress
        number = progress.round + 1
        if not replies.updates:
            raise RunError(f"Round {number} has no usable update.{replies.why_dropped()}")
        losses = {name: stats.loss for name, stats in replies.stats.items()}
        self._aggregator.aggregate({name: replace(update, loss=losses.get(name)) for name, update in updates.items()})
        if why := self._aggregator.weights.not_finite():
            raise RunError(f"Round {number} diverged: {why}. Lower the learning rate.")
        self._downlink.advance()
        flops = dict(progress.flops)
        for name in replies.updates:
            earlier = flops.get(name, {"step": replies.stats[name].flops, "steps": 0})
            flops[name] = {"step": earlier["step"], "steps": earlier["steps"] + replies.stats[name].steps}
        checkpoint = checkpoint.with_progress(
            round=number,
            last_trained=progress.last_trained | dict.fromkeys(replies.updates, number),
            updates=costs.combine(progress.updates, dict.fromkeys(replies.updates, 1)),
            flops=flops,
            delivery=None,
        )
        weights = checkpoint.weights.updated(self._aggregator.weights.arrays)
        return replace(checkpoint, weights=weights, strategy_state=self._aggregator.state, held=self._downlink.held)
