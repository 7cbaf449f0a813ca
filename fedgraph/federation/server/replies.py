"""The clients' replies to a round, checked before any of them is used."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message, RecordDict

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


@dataclass
class ReplyChecker:
    """Reads a round's replies in the order in which they come. What does not fit is dropped, and named in the log.

    Attributes:
        decoders: For each client that was to train, what gives its update from its reply's content and weight.
        empty: The shape of the metric sums, or None if the round did not evaluate.
    """

    decoders: Mapping[str, Callable[[RecordDict, float], Any]]
    empty: Sums | None
    _read: CheckedReplies = field(default_factory=CheckedReplies)

    def read(self, name: str, reply: Message) -> None:
        """Check the `reply` of the client `name`."""
        content = reply.content
        try:
            self._read.stats[name] = stats = messages.read_note(content, messages.RoundStats)
            if self.empty is not None:
                self._read.sums[name] = {split: _sums(content, split, self.empty) for split in HELD_OUT}
            if name in self.decoders:
                if not stats.weight:
                    raise WireError("its weight is 0")
                self._read.updates[name] = self.decoders[name](content, stats.weight)
        except WireError as error:
            self._read.dropped[name] = str(error)

    def finish(self, replies: Replies, when: str) -> CheckedReplies:
        """Return what was usable, in name order.

        Args:
            replies: All of them. `read` has been given each answer.
            when: Names the round in the log.
        """

        def in_order(by_client: dict[str, Any]) -> dict[str, Any]:
            return {name: by_client[name] for name in replies.answers if name in by_client}

        parts = (self._read.stats, self._read.updates, self._read.sums, self._read.dropped)
        checked = CheckedReplies({"bytes": {"model": replies.bytes, "exchange": 0}}, *map(in_order, parts))
        checked.add_cost(costs.of_faults("missed", replies.missed))
        checked.add_cost(costs.of_clients(checked.stats.values()))
        checked.add_cost(costs.of_faults("dropped", checked.dropped))
        for name, why in checked.dropped.items():
            log.warning("%s drops the update of %s: %s.", when, name, why)
        return checked


def _sums(content: RecordDict, split: str, empty: Sums) -> Sums:
    sums = messages.read_arrays(content, split)
    if why := why_invalid(sums, empty):
        raise WireError(f"its {split} metrics {why}")
    return sums
