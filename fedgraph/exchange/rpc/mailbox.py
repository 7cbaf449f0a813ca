"""An all-to-all exchange among clients that work in step, built on RPCs.

An owner's answer never waits, so it stores an incoming message at once, and the thread that needs the message waits for
it.
"""

import secrets
import threading
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedgraph.errors import RunError
from fedgraph.exchange.rpc.client import Call, RpcClient
from fedgraph.exchange.rpc.server import RequestContext
from fedgraph.exchange.run_context import RunContext
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, giving_way
from fedgraph.transport.wire import Packet, WireError

Arrays = dict[str, np.ndarray]

_TICK = 0.2
_BYTES_A_MESSAGE = 1 << 16  # beyond its arrays, so that a flood of empty ones is bounded too
_BYTES_A_PEER = 8 * limits.MESSAGE_BYTES


class Tag(NamedTuple):
    """Names one exchange of messages. All clients give the same one.

    Attributes:
        run: The run.
        number: The round, or a barrier's number.
        step: Which exchange of that round.
    """

    run: str
    number: int
    step: str

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Tag":
        """Return the tag in a request's `fields`. Raises `WireError` if there is none."""
        match fields.get("tag"):
            case [str() as run, int() as number, str() as step] if len(run) + len(step) < 1000:
                return cls(run, number, step)
        raise WireError("the message has no tag")


class Mailbox:
    """The messages that a client has received and sent in one run.

    Attributes:
        token: Tells this mailbox from the one that a restart replaced.
        changed: Guards the messages, and is notified when one arrives.
        messages: The received arrays, by sender and tag.
        sent: By recipient and tag, the token of the mailbox that took a message, and its arrays.
    """

    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        self.changed = threading.Condition()
        self.messages: dict[str, dict[Tag, Arrays]] = {}
        self.sent: dict[str, dict[Tag, tuple[Any, Arrays]]] = {}

    def file(self, peer: str, message: Packet) -> None:
        """Store a `message` from `peer`. Raises `CallError` if too many of that peer's are waiting."""
        tag = Tag.read(message.fields)
        with self.changed:
            box = self.messages.setdefault(peer, {})
            sizes = (_BYTES_A_MESSAGE + sum(array.nbytes for array in arrays.values()) for arrays in box.values())
            if tag not in box and sum(sizes) > _BYTES_A_PEER:
                raise CallError(Fault.BUSY, f"it holds at most {_BYTES_A_PEER} bytes of one peer's messages")
            box[tag] = message.arrays
            self.changed.notify_all()

    def tidy(self, run: str, number: int) -> None:
        """Drop the messages of other runs than `run`, and those of rounds before `number`."""
        with self.changed:
            boxes: list[dict[Tag, Any]] = [*self.messages.values(), *self.sent.values()]
            for box in boxes:
                for tag in [tag for tag in box if tag.run != run or tag.number < number]:
                    del box[tag]

    def wake(self, _: object) -> None:
        """Wake the threads that wait on `changed`. It serves as a future's callback."""
        with self.changed:
            self.changed.notify_all()


def receive_message(context: RequestContext, request: Packet) -> Packet:
    """The service that stores the message `request` from `context.peer`, and replies with the mailbox's token."""
    if context.peer not in context.partition.clients:
        raise WireError(f"{context.peer} is not among the clients")
    mailbox = context.run.get(Mailbox)
    mailbox.file(context.peer, request)
    return Packet({"token": mailbox.token})


def resend_message(context: RequestContext, request: Packet) -> Packet:
    """The service that returns a round's next message that went to an earlier process of `context.peer`, if any.

    `request` gives the round, the new process's token and how many messages to skip.
    """
    mailbox = context.run.get(Mailbox)
    wanted = Tag.read(request.fields)
    if type(skip := request.fields.get("skip")) is not int or skip < 0:
        raise WireError("skip is missing, or is not a count")
    with mailbox.changed:
        missed = [
            Packet({"tag": tag}, arrays)
            for tag, (token, arrays) in mailbox.sent.get(context.peer, {}).items()
            if tag[:2] == wanted[:2] and token != request.fields.get("token")
        ]
    return missed[skip] if skip < len(missed) else Packet()


class CollectiveTimeout(RunError):
    """Some peers held up an all-to-all exchange past its deadline. The message is the list of their names."""


class Collectives:
    """Collective operations among clients, as in `torch.distributed`.

    Args:
        peers: Sends this client's messages.
        run: The run, whose mailbox receives the peers' messages.
        keep: Whether messages stay at both ends until their round is over, so that either end can repeat that round.
    """

    def __init__(self, peers: RpcClient, run: RunContext, keep: bool) -> None:
        self.mailbox = run.get(Mailbox)
        self._peers = peers
        self._keep = keep

    def all_to_all(
        self, kind: str, tag: Tag, messages: Mapping[str, Arrays], senders: Collection[str], timeout: float
    ) -> dict[str, Arrays]:
        """Send a message to some peers, and wait for one from each of `senders`.

        Args:
            kind: A kind of RPC that `receive_message` answers.
            tag: Names this exchange.
            messages: The arrays for each recipient.
            senders: The peers from which a message is due.
            timeout: The seconds to wait for both directions.

        Returns:
            The arrays of each sender, unchecked.

        Raises:
            CollectiveTimeout: Some peers did not take or send their message in time.
        """
        mailbox = self.mailbox
        peers = self._peers
        deadline = time.monotonic() + timeout
        calls = [peers.start(peer, Packet({"kind": kind, "tag": tag}, arrays)) for peer, arrays in messages.items()]
        for call in calls:
            assert call.future is not None
            call.future.add_done_callback(mailbox.wake)

        def silent() -> list[str]:
            return [peer for peer in senders if tag not in mailbox.messages.get(peer, ())]

        def ready() -> bool:
            return not silent() and all(call.answered for call in calls)

        while True:
            calls = [call for call in calls if not self._delivered(call, tag, messages[call.peer])]
            if not calls and not silent():
                break
            if peers.stopping.is_set():
                raise RunError(f"{peers.gate.name} is shutting down.")
            if (left := deadline - time.monotonic()) <= 0:
                for call in calls:
                    call.cancel()
                raise CollectiveTimeout(", ".join([call.peer for call in calls] or silent()))
            waiting = time.monotonic()
            with giving_way(), mailbox.changed:
                mailbox.changed.wait_for(ready, min(_TICK, left))
            peers.counters.add("waiting_seconds", time.monotonic() - waiting)
        with mailbox.changed:
            boxes = mailbox.messages
            return {peer: boxes[peer][tag] if self._keep else boxes[peer].pop(tag) for peer in senders}

    def catch_up(self, kind: str, run: str, number: int, senders: Collection[str]) -> None:
        """Fetch the messages of a round that went to the process that this one replaces.

        Args:
            kind: A kind of RPC that `resend_message` answers.
            run: The run in their tags.
            number: The round in their tags.
            senders: The peers to ask.
        """
        fields = {"kind": kind, "tag": Tag(run, number, ""), "token": self.mailbox.token}
        skip = 0
        while senders:
            calls = [self._peers.start(peer, Packet(fields | {"skip": skip})) for peer in senders]
            senders = [call.peer for call in calls if self._peers.finish(call, partial(self._refile, call.peer))]
            skip += 1

    def _refile(self, peer: str, reply: Packet) -> bool:
        """Store the message that a peer sent again, and say whether there was one."""
        if reply.fields:
            self.mailbox.file(peer, reply)
        return bool(reply.fields)

    def _delivered(self, call: Call, tag: Tag, arrays: Arrays) -> bool:
        """Whether the peer has taken the message of `call`, without waiting for that."""
        if not self._peers.settled(call):
            return False
        token = self._peers.finish(call, lambda reply: reply.fields.get("token"))
        if self._keep:
            with self.mailbox.changed:
                self.mailbox.sent.setdefault(call.peer, {})[tag] = token, arrays
        return True
