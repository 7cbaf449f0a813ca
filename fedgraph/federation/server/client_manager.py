"""Sending messages to clients over any Flower `Grid`, with a deadline and a quorum."""

import logging
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedgraph.errors import InputError, RunError
from fedgraph.federation.config import RoundConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import StaleModel

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class NoQuorum(RunError):
    """Too few clients answered for the run to go on.

    Args:
        message: For the user.
        missed: Why each client's answer is lacking, by name.
    """

    def __init__(self, message: str, missed: dict[str, str]) -> None:
        super().__init__(message)
        self.missed = missed


@dataclass
class Replies:
    """What came of one set of messages.

    Attributes:
        answers: The replies, by client in name order.
        missed: Why each of the other clients is not there.
        bytes: The size of the messages' contents, in both directions.
    """

    answers: dict[str, Message] = field(default_factory=dict)
    missed: dict[str, str] = field(default_factory=dict)
    bytes: int = 0


@dataclass
class ClientManager:
    """The server's clients: it sends them messages, and remembers who is late or away.

    Attributes:
        grid: Carries the messages.
        node_ids: Flower's id of each client, in name order.
        config: The deadline and the quorum.
        wait: Sleeps for so many seconds. It may return early when a reply comes.
    """

    grid: Grid
    node_ids: Mapping[str, int]
    config: RoundConfig
    wait: Callable[[float], None] = time.sleep
    _overdue: dict[str, str] = field(default_factory=dict)  # message id -> client
    _away: set[str] = field(default_factory=set)

    def excuse(self, names: set[str]) -> None:
        """Do not wait for some clients until they connect.

        Args:
            names: Those clients.
        """
        self._away |= names

    def absent(self, wanted: list[str]) -> list[str]:
        """Return the clients that missed a deadline and are not back, in name order.

        Args:
            wanted: The clients that are about to be asked. If a quorum of them needs an absent one, nobody is absent.
        """
        for reply in self.grid.pull_messages(list(self._overdue)) if self._overdue else ():
            del self._overdue[reply.metadata.reply_to_message_id]
        if self._away:
            connected = set(self.grid.get_node_ids())
            busy = set(self._overdue.values())
            self._away = {name for name in self._away if name in busy or self.node_ids[name] not in connected}
        if len(set(wanted) - self._away) < self.config.needed(len(wanted)):
            return []
        return [name for name in self.node_ids if name in self._away]

    def ask(
        self,
        messages: Mapping[str, Message],
        absent: Container[str],
        when: str,
        needed: int | None = None,
        whole: Callable[[str], Message] | None = None,
        on_answer: Callable[[str, Message], None] | None = None,
    ) -> Replies:
        """Send messages, and wait for all the replies or for the deadline.

        Args:
            messages: By client.
            absent: Clients that are not sent theirs, and count as missed.
            when: Names the occasion in errors and in the log, such as "Round 3".
            needed: How many must answer, in place of the quorum.
            whole: Makes the message that a client is sent, once, if it cannot use a compressed model.
            on_answer: Is given each client's name and answer as it comes, while other clients may still be at work.

        Raises:
            NoQuorum: Too few answered.
            InputError: A client refuses the run's settings.
        """
        needed = self.config.needed(len(messages)) if needed is None else needed
        replies = Replies(missed={name: "It is still away." for name in messages if name in absent})
        sending = {name: message for name, message in messages.items() if name not in absent}
        deadline = time.monotonic() + self.config.timeout
        waiting = self._push(sending, replies)
        resent = set()
        while waiting and len(messages) - len(replies.missed) >= needed:
            if time.monotonic() >= deadline:
                reason = f"It did not answer within round.timeout={self.config.timeout:g} s."
                replies.missed |= dict.fromkeys(waiting.values(), reason)
                self._away |= set(waiting.values())
                break
            for reply in self.grid.pull_messages(list(waiting)):
                name = waiting.pop(reply.metadata.reply_to_message_id)
                if whole and name not in resent and reply.has_error() and reply.error.code == StaleModel.status:
                    resent.add(name)
                    waiting |= self._push({name: whole(name)}, replies)
                else:
                    self._take(replies, name, reply)
                if on_answer and name in replies.answers:
                    on_answer(name, reply)
            if waiting:
                self.wait(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))
        self._overdue |= waiting
        if len(replies.answers) < needed:
            reasons = "".join(f"\n  {name}: {why}" for name, why in replies.missed.items())
            raise NoQuorum(
                f"{when} needs {needed} of {len(messages)} clients (round.quorum={self.config.quorum:g}).{reasons}\n"
                "Once that is mended, resume=true continues the run.",
                replies.missed,
            )
        for name, why in replies.missed.items():
            log.warning("%s goes on without %s. %s", when, name, why)
        replies.answers = {name: replies.answers[name] for name in self.node_ids if name in replies.answers}
        return replies

    def _push(self, messages: Mapping[str, Message], replies: Replies) -> dict[str, str]:
        """Returns the clients by their messages' ids."""
        for message in messages.values():
            message.metadata.ttl = self.config.timeout
            replies.bytes += serde.content_size(message)
        return dict(zip(self.grid.push_messages(list(messages.values())), messages, strict=True))

    def _take(self, replies: Replies, name: str, reply: Message) -> None:
        """File a reply as an answer, or its error as the reason why the client was missed."""
        if not reply.has_error():
            replies.answers[name] = reply
            replies.bytes += serde.content_size(reply)
            return
        reason = f"{reply.error.reason:.2000}"
        if reply.error.code == InputError.status:
            raise InputError(reason if reason.startswith(f"{name} ") else f"At {name}: {reason}")
        replies.missed[name] = reason
