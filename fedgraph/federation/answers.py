"""The clients' replies to a round, checked before any of them is used."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from flwr.app import Message

from fedgraph.federation import account, messages
from fedgraph.federation.aggregation import Contribution
from fedgraph.federation.fleet import Replies
from fedgraph.training.objectives import Sums, flaw
from fedgraph.training.weights import Weights
from fedgraph.training.workbench import HELD_OUT
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


@dataclass
class Answers:
    """Each dictionary is by client, in name order."""

    cost: account.Account
    work: dict[str, messages.Work] = field(default_factory=dict)
    updates: dict[str, Contribution] = field(default_factory=dict)
    sums: dict[str, dict[str, Sums]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def training(self) -> dict[str, object]:
        losses = [
            (work.loss, work.weight) for work in map(self.work.get, self.updates) if work and work.loss is not None
        ]
        return {
            "loss": sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses)
            if losses
            else None,
            "clients": len(self.updates),
            "steps": sum(self.work[name].steps for name in self.updates),
        }


def check_replies(
    requests: Mapping[str, Message], replies: Replies, like: Weights, empty: Sums | None, when: str
) -> Answers:
    """`empty` is the shape of an evaluation, if one was asked for. What does not fit is dropped and named."""
    answers = Answers({"bytes": {"model": replies.bytes, "exchange": 0}, **account.of_faults("missed", replies.missed)})
    for name, reply in replies.answers.items():
        try:
            answers.work[name] = work = messages.read_note(reply.content, messages.Work)
            answers.cost = account.combine(answers.cost, account.of_work(work))
            if empty is not None:
                answers.sums[name] = {split: _sums(reply, split, empty) for split in HELD_OUT}
            if requests[name].metadata.message_type == messages.TRAIN:
                weights = messages.read_weights(reply.content)
                if why := like.mismatch(weights) or weights.not_finite() or ("" if work.weight else "its weight is 0"):
                    raise WireError(why)
                answers.updates[name] = Contribution(requests[name], weights, work.weight)
        except WireError as error:
            log.warning("%s drops the update of %s: %s.", when, name, error)
            answers.dropped[name] = str(error)
    answers.cost = account.combine(answers.cost, account.of_faults("dropped", answers.dropped))
    return answers


def _sums(reply: Message, split: str, empty: Sums) -> Sums:
    sums = messages.read_arrays(reply.content, split)
    if why := flaw(sums, empty):
        raise WireError(f"its {split} metrics {why}")
    return sums
