"""What the server does before the first round: settle the graph, and learn the clients' counts.

What the server makes of clients that keep their label counts or scores to themselves.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Message, RecordDict

from fedgraph.data.tables.join.resolve import pooled_encoding
from fedgraph.errors import InputError, RunError
from fedgraph.federation import messages
from fedgraph.federation.messages import PartitionStats, RoundRequest
from fedgraph.federation.server.client_manager import ClientManager, Replies
from fedgraph.graph import small
from fedgraph.training.interfaces import Task
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


def tell_all(client_manager: ClientManager, kind: str, order: RoundRequest, when: str, needed: int) -> Replies:
    """Send one message to every client that `order` does not list as absent."""
    content = RecordDict(messages.note(order))
    requests = {name: Message(content, node, kind) for name, node in client_manager.node_ids.items()}
    return client_manager.ask(requests, list(order.absent), when, needed)


def pool_scaling(client_manager: ClientManager, order: RoundRequest, encoding: dict[str, Any]) -> dict[str, Any]:
    """The encoding of imported tables, with the scaling that their schema leaves to the pooled sums."""
    if small.ENCODING_KEY in encoding:  # molecules have no table schema
        return encoding
    replies = tell_all(client_manager, messages.SCALING, order, "The start", len(client_manager.node_ids))
    try:
        sums = [messages.read_arrays(reply.content, messages.SUMS)[messages.SUMS] for reply in replies.answers.values()]
    except (WireError, KeyError) as error:
        raise RunError(f"A client's sums for scaling are malformed: {error}") from None
    return pooled_encoding(encoding, sums)


def describe(client_manager: ClientManager, order: RoundRequest, needed: int) -> dict[str, PartitionStats]:
    """Clients with imported tables first resolve their cut edges, on the terms in `order.joint`."""
    descriptions = {}
    for name, reply in tell_all(client_manager, messages.DESCRIBE, order, "The start", needed).answers.items():
        try:
            descriptions[name] = messages.read_note(reply.content, PartitionStats)
        except WireError as error:
            raise RunError(f"{name} described itself wrongly: {error}") from None
    if len({len(one.label_sums) for one in descriptions.values()}) > 1:
        raise RunError("The clients describe different numbers of classes.")
    _report_left_out(descriptions.values())
    return descriptions


def check_needs(descriptions: Iterable[PartitionStats]) -> None:
    """One message gives the values that do for all clients."""
    if needs := dict(sorted(item for one in descriptions for item in one.needs.items())):
        wanted = " ".join(f"{setting:.80}={least}" for setting, least in needs.items())
        raise InputError(f"A graph is over the budget of a pack. The largest need {wanted}: set that or more, or null.")


def _report_left_out(descriptions: Iterable[PartitionStats]) -> None:
    counts = [found for one in descriptions for found in one.joined.values()]
    unknown, unresolved = (sum(found.get(key, 0) for found in counts) for key in ("unknown_there", "unresolved"))
    if unknown or unresolved:
        log.warning(
            "Left out %d listed cut edges whose far end its owner does not have, and %d whose owner was not asked "
            "or did not answer. Each client's log gives them by peer.",
            *(unknown, unresolved),
        )


def report_withheld(descriptions: Mapping[str, PartitionStats], task: Task) -> None:
    labels, metrics = (
        [name for name, one in descriptions.items() if what in one.withheld] for what in ("labels", "metrics")
    )
    if metrics:
        log.warning("The loss, the scores and the choice of the best round leave out %s.", ", ".join(metrics))
    if labels:
        log.warning("Label counts, class weights and the scale of regression labels leave out %s.", ", ".join(labels))
    if task.class_weight == "balanced" and labels and not any(any(one.label_sums) for one in descriptions.values()):
        raise InputError(
            "task.class_weight=balanced needs label counts, and no client shows any. Give a weight for each class."
        )
