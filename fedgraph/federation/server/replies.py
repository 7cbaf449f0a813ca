"""The clients' replies to a round, checked before any of them is used."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.federation import messages
from fedgraph.federation.config import RunConfig
from fedgraph.federation.server import costs
from fedgraph.federation.server.client_manager import Replies
from fedgraph.federation.strategies import payloads
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates import compressed
from fedgraph.training.interfaces import HELD_OUT
from fedgraph.training.objectives.base import Sums, flaw
from fedgraph.training.weights import Weights, flatten, unflatten
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


@dataclass
class CheckedReplies:
    """Each dictionary is by client, in name order."""

    cost: costs.Account
    work: dict[str, messages.RoundStats] = field(default_factory=dict)
    updates: dict[str, Contribution] = field(default_factory=dict)
    masked: dict[str, np.ndarray] = field(default_factory=dict)
    sums: dict[str, dict[str, Sums]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    @property
    def trained(self) -> list[str]:
        """The clients whose update counts."""
        return [*self.updates, *self.masked]

    def training(self) -> dict[str, object]:
        work = [self.work[name] for name in self.trained]
        losses = [(one.loss, one.weight) for one in work if one.loss is not None]
        return {
            "loss": sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses)
            if losses
            else None,
            "clients": len(work),
            "steps": sum(one.steps for one in work),
        }


def why_dropped(answers: CheckedReplies) -> str:
    reasons = "".join(f"\n  {name}: {why}" for name, why in answers.dropped.items())
    return reasons and f"{reasons}\nIf training diverged, lower optimizer.lr."


def check_replies(
    replies: Replies, sent: Mapping[str, Weights], settings: RunConfig, empty: Sums | None, when: str
) -> CheckedReplies:
    """`sent` has the model of each client that was to train. `empty` is the shape of an evaluation, if there was one.

    What does not fit is dropped and named.
    """
    answers = CheckedReplies(
        {"bytes": {"model": replies.bytes, "exchange": 0}, **costs.of_faults("missed", replies.missed)}
    )
    for name, reply in replies.answers.items():
        try:
            answers.work[name] = work = messages.read_note(reply.content, messages.RoundStats)
            answers.cost = costs.combine(answers.cost, costs.of_work(work))
            if empty is not None:
                answers.sums[name] = {split: _sums(reply, split, empty) for split in HELD_OUT}
            if name not in sent:
                continue
            if not work.weight:
                raise WireError("its weight is 0")
            if settings.privacy.secure_aggregation:
                answers.masked[name] = _masked(reply.content, sent[name])
            else:
                payload = payloads.unpack(messages.read_optional(reply.content, messages.PAYLOAD), finite=True)
                answers.updates[name] = Contribution(_update(reply.content, sent[name], settings), work.weight, payload)
        except WireError as error:
            log.warning("%s drops the update of %s: %s.", when, name, error)
            answers.dropped[name] = str(error)
    answers.cost = costs.combine(answers.cost, costs.of_faults("dropped", answers.dropped))
    return answers


def _update(content: RecordDict, sent: Weights, settings: RunConfig) -> Weights:
    weights, kind = messages.read_weights(content), settings.compression.model
    if kind != "none" and messages.CHANGE in content:
        # Added to the true model, not the rounded one that the client held, so that the server loses nothing.
        base = flatten(sent.parameters)
        change = compressed.decode(messages.read_arrays(content, messages.CHANGE), kind, len(base))
        weights = Weights(
            unflatten(change if settings.strategy.gradients else base + change, sent.parameters), weights.buffers
        )
    if why := sent.mismatch(weights) or weights.not_finite():
        raise WireError(why)
    return sent.updated(weights.arrays)


def _masked(content: RecordDict, sent: Weights) -> np.ndarray:
    if messages.WITHHELD in content.config_records:
        raise WireError(f"{content.config_records[messages.WITHHELD].get('why')!s:.300}")
    masked = messages.read_arrays(content, messages.MASKED).get(messages.MASKED)
    size = 1 + 2 * sum(array.size for array in sent.arrays.values())
    if masked is None or (masked.dtype, masked.shape) != (np.uint32, (size,)):
        raise WireError("its masked update has the wrong size")
    return masked


def _sums(reply: Message, split: str, empty: Sums) -> Sums:
    sums = messages.read_arrays(reply.content, split)
    if why := flaw(sums, empty):
        raise WireError(f"its {split} metrics {why}")
    return sums
