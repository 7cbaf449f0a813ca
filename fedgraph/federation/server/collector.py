"""Getting one round's replies from the clients: in one exchange of messages, or in the four of secure aggregation."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.flower.secagg import FEWEST_CLIENTS, RecordsByClient, ServerWorkflow
from fedgraph.federation.messages import Masking, RoundRequest
from fedgraph.federation.server import costs
from fedgraph.federation.server.client_manager import ClientManager, NoQuorum
from fedgraph.federation.server.replies import CheckedReplies
from fedgraph.federation.updates.secure import LOST_KEYS

log = logging.getLogger(__name__)


@dataclass
class Collector:
    """Asks one round's clients in the way that the run's codec chooses. It is the codec's `Trainers`.

    Attributes:
        client_manager: Reaches the clients.
        request: What the round's messages have in common.
        examples: The clients that train, with their numbers of examples.
        send: Sends the round's own messages, with this request and with these records added for some clients.
        replies: The replies to those, with the cost of the whole round.
    """

    client_manager: ClientManager
    request: RoundRequest
    examples: dict[str, int]
    send: Callable[[RoundRequest, RecordsByClient], CheckedReplies]
    replies: CheckedReplies = field(default_factory=CheckedReplies)
    # Of the exchanges of keys: who was missed and why, their bytes, and whether the last has begun.
    _missed: dict[str, str] = field(default_factory=dict)
    _bytes: int = 0
    _unmasking: bool = False

    @property
    def updates(self) -> dict[str, Any]:
        """The usable updates in `replies`."""
        return self.replies.updates

    def ask(self) -> None:
        """Send the round's messages, and wait for the replies."""
        self.replies = self.send(self.request, {})

    def ask_masked(self, scale: float) -> np.ndarray:
        """Send the round's messages within secure aggregation, and return the sum of the masked vectors.

        If the round cannot do without a client that restarted, it begins again, once. Nothing was unmasked by then.

        Args:
            scale: What the clients divide their weights by. It is about the sum of those.
        """
        try:
            return self._attempt(scale)
        except NoQuorum as problem:
            if self._unmasking or LOST_KEYS not in problem.missed.values():
                raise
        log.warning("Round %d begins again with new keys, because a client has restarted.", self.request.round)
        total = self._attempt(scale)
        self.replies.add_cost({"faults": {"retries": 1}})
        return total

    def _attempt(self, scale: float) -> np.ndarray:
        self.request = replace(self.request, masking=Masking(attempt=secrets.token_hex(8), scale=scale))
        self._missed = {}
        number = self.request.round
        present = [name for name in self.examples if name not in self.request.absent]
        clients = present if len(present) >= FEWEST_CLIENTS else self.examples
        names = {self.client_manager.node_ids[name]: name for name in clients}
        workflow = ServerWorkflow(names, self._relay_keys, self._train)
        try:
            total = workflow.run(number)
        except (ValueError, KeyError, TypeError, IndexError, ZeroDivisionError) as error:
            raise RunError(f"Round {number}: a client's keys or shares are malformed ({error!r}).") from None
        if total is None:
            missed = self._missed | self.replies.cost.get("faults", {}).get("missed", {})
            reasons = "".join(f"\n  {name}: {why}" for name, why in missed.items()) + self.replies.why_dropped()
            raise RunError(
                f"Round {number} cannot unmask its sum, which takes {workflow.threshold} of each "
                f"{workflow.shares} clients.{reasons}\nOnce that is mended, resume=true continues the run."
            )
        self.replies.add_cost({"bytes": {"model": self._bytes}, **costs.of_faults("missed", self._missed)})
        return total

    def _relay_keys(self, records: RecordsByClient, needed: int | None) -> dict[str, RecordDict]:
        """A client that is lost after it has sent its update still counts, so unmasking has its own `needed`."""
        note = messages.note(self.request)
        outgoing = {
            name: Message(RecordDict(records[name] | note), node, messages.KEYS)
            for name, node in self.client_manager.node_ids.items()
            if name in records
        }
        self._unmasking = needed is not None
        replies = self.client_manager.ask(outgoing, self.request.absent, f"Round {self.request.round}", needed)
        self._missed |= replies.missed
        self._bytes += replies.bytes
        return {name: reply.content for name, reply in replies.answers.items()}

    def _train(self, records: RecordsByClient) -> dict[str, np.ndarray]:
        """Clients that were lost while keys were exchanged are not waited for."""
        absent = tuple(dict.fromkeys([*self.request.absent, *self._missed]))
        self.replies = self.send(replace(self.request, absent=absent), records)
        return {name: update.vector for name, update in self.updates.items()}
