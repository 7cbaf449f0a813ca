"""Flower's `Grid` over our transports: threads in a simulation, and the relay's connections otherwise."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedgraph.errors import RunError
from fedgraph.federation.flower import serde
from fedgraph.transport.channel import CallError, Channel
from fedgraph.transport.wire import WireError

_FIRST_NODE = 2  # Flower reserves 0 and 1


class ServerChannel(Channel, Protocol):
    """A `Channel` that also knows who is at its other ends."""

    def connected(self) -> set[str]:
        """Return the names of the clients that can be called now."""


@dataclass
class _Sent:
    """A message whose reply has not been pulled. `future` is None while it waits for its client to connect."""

    message: Message
    parts: list[bytes]
    expires: float
    future: Future[bytes] | None = None


class ChannelGrid(Grid):
    """A Flower `Grid` that sends each message as one call on a channel.

    A message waits for its client to connect, and is sent again if the connection breaks, until its TTL.

    Args:
        channel: Reaches the clients.
        names: All clients, in name order.
        lost_status: If given, a message is sent only once and at once. One that is lost gets an error with this code.

    Attributes:
        channel: As given.
        node_ids: Flower's id of each client.
        call: Sends a message, given a client's name and the parts of the payload. By default it uses `channel`.
    """

    def __init__(self, channel: ServerChannel, names: Sequence[str], lost_status: int | None = None) -> None:
        self.node_ids = {name: _FIRST_NODE + i for i, name in enumerate(names)}
        self.channel = channel
        self.call: Callable[[str, list[bytes]], Future[bytes]] = lambda to, parts: channel.call(to, b"".join(parts))
        self._lost_status = lost_status
        self._names = dict(enumerate(names, _FIRST_NODE))
        self._run = serde.begin_run()
        self._sent: dict[str, _Sent] = {}
        self._in_flight: set[str] = set()  # the ids of those whose call has not ended
        self._numbers = itertools.count()
        self._news = threading.Event()

    def set_run(self, run: serde.Run) -> None:
        self._run = run

    @property
    def run(self) -> serde.Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        connected = self.channel.connected()
        return [node for name, node in self.node_ids.items() if name in connected]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        connected = self.channel.connected()
        for message in messages:
            serde.set_message_id(message, message_id := f"{next(self._numbers):012}")
            # Serialised in a simulation too, so no client can alter what another was sent.
            sent = _Sent(message, serde.serialise_in_parts(message), time.monotonic() + message.metadata.ttl)
            self._sent[message_id] = sent
            self._deliver(sent, connected)
            ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._news.clear()
        connected = self.channel.connected()
        landed = [message_id for message_id in message_ids if message_id not in self._in_flight]
        replies = {message_id: self._reply(self._sent[message_id], connected) for message_id in landed}
        for message_id, reply in replies.items():
            if reply is not None:
                del self._sent[message_id]
        return [reply for reply in replies.values() if reply is not None]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        replies: list[Message] = []
        deadline = time.monotonic() + (timeout or max((message.metadata.ttl for message in messages), default=0))
        waiting = set(self.push_messages(messages))
        while waiting and time.monotonic() < deadline:
            self.wait(0.1)
            replies += self.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies

    def wait(self, seconds: float) -> None:
        """Sleep until there may be something to pull.

        Args:
            seconds: The longest to sleep.
        """
        self._news.wait(seconds)

    def _deliver(self, sent: _Sent, connected: set[str]) -> None:
        if (name := self._names[sent.message.metadata.dst_node_id]) in connected:
            sent.future = self.call(name, sent.parts)
            self._in_flight.add(message_id := sent.message.metadata.message_id)
            sent.future.add_done_callback(lambda _: self._land(message_id))

    def _land(self, message_id: str) -> None:
        self._in_flight.discard(message_id)
        self._news.set()

    def _reply(self, sent: _Sent, connected: set[str]) -> Message | None:
        """The reply or the error, or None if there is neither yet."""
        if sent.future is None:
            if self._lost_status is not None:
                return Message(Error(self._lost_status, "Its connection was lost."), reply_to=sent.message)
            if time.monotonic() > sent.expires:
                return Message(Error(RunError.status, "It is not connected."), reply_to=sent.message)
            self._deliver(sent, connected)
        if sent.future is None or not sent.future.done():
            return None
        try:
            # The envelope is ours to write: a client cannot answer in another's name.
            return serde.deserialise(sent.future.result(), reply_to=sent.message)
        except (CallError, WireError) as error:
            if isinstance(error, CallError) and error.retryable:
                sent.future = None
                return self._reply(sent, set())  # it expires, or is sent again at the next pull
            return Message(Error(RunError.status, f"The message failed: {error}."), reply_to=sent.message)
