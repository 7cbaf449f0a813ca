"""The clients' replies to a round, checked before any of them is used."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import RecordDict

from fedgraph.federation import messages
from fedgraph.federation.server import costs
from fedgraph.federation.server.client_manager import Replies
from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.objectives.base import Sums, why_invalid
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


@dataclass
class CheckedReplies:
    """What is usable in a round's replies. Each dictionary but `cost` is by client, in name order.

    Attributes:
        cost: The round's bytes, calls, seconds and faults.
        stats: Each client's account of the round.
        updates: The updates that count, as `UpdateCodec.decode` gave them.
        sums: Each client's metric sums, by split.
        dropped: Why a reply, or the update in it, was dropped.
    """

    cost: costs.Account = field(default_factory=dict)
    stats: dict[str, messages.RoundStats] = field(default_factory=dict)
    updates: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, dict[str, Sums]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def add_cost(self, cost: costs.Account) -> None:
        """Add to the round's cost.

        Args:
            cost: What to add.
        """
        self.cost = costs.combine(self.cost, cost)

    def training(self) -> dict[str, object]:
        """Return the `train` section of the round's line of metrics, from the clients whose update counts."""
        trained = [self.stats[name] for name in self.updates]
        losses = [(stats.loss, stats.weight) for stats in trained if stats.loss is not None]
        mean = sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses) if losses else None
        return {"loss": mean, "clients": len(trained), "steps": sum(stats.steps for stats in trained)}

    def why_dropped(self) -> str:
        """Return the end of an error message, with a line for each dropped reply. It is empty if there is none."""
        reasons = "".join(f"\n  {name}: {why}" for name, why in self.dropped.items())
        return reasons and f"{reasons}\nIf training diverged, lower optimizer.lr."


def check_replies(
    replies: Replies, decoders: Mapping[str, Callable[[RecordDict, float], Any]], empty: Sums | None, when: str
) -> CheckedReplies:
    """Read a round's replies. What does not fit is dropped, and named in the log.

    Args:
        replies: As they came.
        decoders: For each client that was to train, what gives its update from its reply's content and weight.
        empty: The shape of the metric sums, or None if the round did not evaluate.
        when: Names the round in the log.
    """
    checked = CheckedReplies({"bytes": {"model": replies.bytes, "exchange": 0}})
    checked.add_cost(costs.of_faults("missed", replies.missed))
    for name, reply in replies.answers.items():
        try:
            checked.stats[name] = stats = messages.read_note(reply.content, messages.RoundStats)
            checked.add_cost(costs.of_client(stats))
            if empty is not None:
                checked.sums[name] = {split: _sums(reply.content, split, empty) for split in HELD_OUT}
            if name in decoders:
                if not stats.weight:
                    raise WireError("its weight is 0")
                checked.updates[name] = decoders[name](reply.content, stats.weight)
        except WireError as error:
            log.warning("%s drops the update of %s: %s.", when, name, error)
            checked.dropped[name] = str(error)
    checked.add_cost(costs.of_faults("dropped", checked.dropped))
    return checked


def _sums(content: RecordDict, split: str, empty: Sums) -> Sums:
    sums = messages.read_arrays(content, split)
    if why := why_invalid(sums, empty):
        raise WireError(f"its {split} metrics {why}")
    return sums
