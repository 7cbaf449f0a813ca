"""Messages between clients that work in step. An owner files a message at once, and whoever needs it waits for it."""

import secrets
import threading
import time
from collections.abc import Collection, Mapping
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
    """Which message of which round."""

    run: str
    number: int
    step: str

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Tag":
        match fields.get("tag"):
            case [str() as run, int() as number, str() as step] if len(run) + len(step) < 1000:
                return cls(run, number, step)
        raise WireError("the message has no tag")

    def is_over(self, run: str, number: int) -> bool:
        return self.run != run or self.number < number


class Mailbox:
    """`token` tells this process from the one that a restart replaced. `sent` notes which one took each message."""

    def __init__(self) -> None:
        self.token, self.changed = secrets.token_hex(8), threading.Condition()
        self.messages: dict[str, dict[Tag, Arrays]] = {}
        self.sent: dict[str, dict[Tag, tuple[Any, Arrays]]] = {}

    def file(self, peer: str, message: Packet) -> None:
        tag = Tag.read(message.fields)
        with self.changed:
            held = self.messages.setdefault(peer, {})
            sizes = (_BYTES_A_MESSAGE + sum(array.nbytes for array in arrays.values()) for arrays in held.values())
            if tag not in held and sum(sizes) > _BYTES_A_PEER:
                raise CallError(Fault.BUSY, f"it holds at most {_BYTES_A_PEER} bytes of one peer's messages")
            held[tag] = message.arrays
            self.changed.notify_all()

    def tidy(self, run: str, number: int) -> None:
        """Drop what belongs to earlier rounds."""
        with self.changed:
            boxes: list[dict[Tag, Any]] = [*self.messages.values(), *self.sent.values()]
            for held in boxes:
                for tag in [tag for tag in held if tag.is_over(run, number)]:
                    del held[tag]

    def wake(self, _: object) -> None:
        with self.changed:
            self.changed.notify_all()


def receive_message(visit: RequestContext, request: Packet) -> Packet:
    if visit.peer not in visit.partition.clients:
        raise WireError(f"{visit.peer} is not among the clients")
    mailbox = visit.run.get(Mailbox)
    mailbox.file(visit.peer, request)
    return Packet({"token": mailbox.token})


def resend_message(visit: RequestContext, request: Packet) -> Packet:
    """The next of this round's messages that went to an earlier process of the peer, or nothing."""
    mailbox, wanted, skip = visit.run.get(Mailbox), Tag.read(request.fields), request.fields.get("skip")
    if type(skip) is not int or skip < 0:
        raise WireError("skip is missing, or is not a count")
    with mailbox.changed:
        missed = [
            Packet({"tag": tag}, arrays)
            for tag, (token, arrays) in mailbox.sent.get(visit.peer, {}).items()
            if tag[:2] == wanted[:2] and token != request.fields.get("token")
        ]
    return missed[skip] if skip < len(missed) else Packet()


class CollectiveTimeout(RunError):
    def __init__(self, peers: list[str]) -> None:
        super().__init__(", ".join(peers))
        self.peers = peers


class Collectives:
    """With `keep`, messages stay at both ends until their round is over, so that either can repeat it."""

    def __init__(self, peers: RpcClient, run: RunContext, keep: bool) -> None:
        self.mailbox, self._peers, self._keep = run.get(Mailbox), peers, keep

    def all_to_all(
        self, kind: str, tag: Tag, messages: Mapping[str, Arrays], senders: Collection[str], timeout: float
    ) -> dict[str, Arrays]:
        """Deliver `messages`, and return those of `senders`. Raises `CollectiveTimeout`."""
        mailbox, peers, began = self.mailbox, self._peers, time.monotonic()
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
                raise RunError(f"{peers.name} is shutting down.")
            if (left := began + timeout - time.monotonic()) <= 0:
                for call in calls:
                    call.cancel()
                raise CollectiveTimeout([call.peer for call in calls] or silent())
            waiting = time.monotonic()
            with giving_way(), mailbox.changed:
                mailbox.changed.wait_for(ready, min(_TICK, left))
            peers.counters.add("waiting_seconds", time.monotonic() - waiting)
        with mailbox.changed:
            held = mailbox.messages
            return {peer: held[peer][tag] if self._keep else held[peer].pop(tag) for peer in senders}

    def catch_up(self, kind: str, run: str, number: int, senders: Collection[str]) -> None:
        """Fetch the messages of this round that went to the process that this one replaces."""
        fields, skip = {"kind": kind, "tag": Tag(run, number, ""), "token": self.mailbox.token}, 0
        while senders:
            calls = [self._peers.start(peer, Packet(fields | {"skip": skip})) for peer in senders]
            senders, skip = [call.peer for call in calls if self._refile(call)], skip + 1

    def _refile(self, call: Call) -> bool:
        def unpack(reply: Packet) -> bool:
            if reply.fields:
                self.mailbox.file(call.peer, reply)
            return bool(reply.fields)

        return bool(self._peers.finish(call, unpack))

    def _delivered(self, call: Call, tag: Tag, arrays: Arrays) -> bool:
        if not self._peers.settled(call):
            return False
        token = self._peers.finish(call, lambda reply: reply.fields.get("token"))
        if self._keep:
            with self.mailbox.changed:
                self.mailbox.sent.setdefault(call.peer, {})[tag] = token, arrays
        return True
