"""A client's connection to the server. The client dials out, and dials again when the connection is lost."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import grpc

from fedgraph.errors import InputError, RunError
from fedgraph.transport import limits
from fedgraph.transport.channel import Party
from fedgraph.transport.credentials import Credentials
from fedgraph.transport.diagnosis import diagnose
from fedgraph.transport.frames import Directory, End, Frame, Hello, Kind, Member, notify, read_frames
from fedgraph.transport.link import Calls, Outbox, Receiver
from fedgraph.transport.relay import CONNECT
from fedgraph.transport.signed_keys import SignedKey
from fedgraph.transport.sockets import Proxy, dial
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 3.0
_WELCOME_SECONDS = 30.0


@dataclass(frozen=True)
class Route:
    address: str
    credentials: Credentials | None
    proxy: Proxy | None


class Uplink:
    """As a `Channel`, it reaches peers through the server's relay."""

    def __init__(self, route: Route, party: Party, introduction: dict[str, Any], card: SignedKey | None = None) -> None:
        self._route, self._party, self._introduction, self._card = route, party, introduction, card
        self._cards: dict[str, SignedKey] = {}
        self._instance = secrets.token_hex(16)
        self._calls = Calls()
        self._outbox: Outbox | None = None
        self._last_contact = time.monotonic()
        self.members: dict[str, Member] = {}

    @property
    def connected(self) -> bool:
        return self._outbox is not None

    def card_of(self, peer: str) -> SignedKey | None:
        """As the server gave it, unchecked."""
        return self._cards.get(peer) if peer in self.members else None

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        return self._calls.start(self._outbox, to, to, payload)

    def serve(
        self,
        dispatcher: Receiver,
        advertise: str | None,
        wait: float,
        on_run_end: Callable[[End], object] | None = None,
    ) -> End:
        """Answer calls until the server ends the run, or has been out of reach for `wait` seconds.

        With `on_run_end`, the end of a run is passed to it, and serving goes on until the server turns this party away.
        """
        pause, reported = _FIRST_PAUSE, None
        self._last_contact = time.monotonic()
        while True:
            began = time.monotonic()
            patience = min(_WELCOME_SECONDS, max(1.0, self._last_contact + wait - began))
            hello = self._hello(advertise, trial=False)
            if (ending := self._session(hello, dispatcher, patience, on_run_end)) is not None:
                return ending
            if self._last_contact > began:
                log.warning("%s lost its connection to the server, and will try again for %g s.", self._party, wait)
                pause, reported = _FIRST_PAUSE, None
            else:
                problem = diagnose(self._route.address, self._route.credentials, self._route.proxy, min(5, wait))
                if problem.lasting:
                    raise InputError(str(problem))
                if time.monotonic() > self._last_contact + wait:
                    raise RunError(f"Gave up on the server after wait={wait:g} s. {problem}")
                if problem != reported:
                    log.info("%s is waiting for the server. %s", self._party, problem)
                pause, reported = min(2 * pause, _LONGEST_PAUSE), problem
            time.sleep(pause * (0.75 + secrets.randbelow(50) / 100))

    def trial(self, seconds: float) -> End | None:
        """Ask the server whether it would admit this client, without joining. None if it is out of reach."""
        return self._session(self._hello(None, trial=True), None, seconds)

    def _hello(self, address: str | None, trial: bool) -> Hello:
        return Hello(
            protocol=limits.PROTOCOL,
            name=self._party.name,
            role=self._party.role,
            rank=self._party.rank,
            instance=self._instance,
            address=address,
            trial=trial,
            introduction=self._introduction,
            card=self._card,
        )

    def _session(
        self,
        hello: Hello,
        dispatcher: Receiver | None,
        patience: float,
        on_run_end: Callable[[End], object] | None = None,
    ) -> End | None:
        outbox = Outbox()
        outbox.put(notify(Kind.HELLO, hello))
        with dial(self._route.address, self._route.credentials, self._route.proxy) as channel:
            stream = channel.stream_stream(CONNECT)(outbox.chunks())
            timer = threading.Timer(patience, stream.cancel)
            timer.daemon = True
            timer.start()
            try:
                for frame in read_frames(stream):
                    timer.cancel()
                    if frame.kind != Kind.END:
                        self._receive(frame, outbox, dispatcher)
                    elif on_run_end is not None and self.connected:
                        on_run_end(frame.notice(End))
                    else:
                        return frame.notice(End)
            except WireError as error:
                log.warning("%s refused a frame from the server: %s", self._party, error)
            except grpc.RpcError as error:
                log.debug("The connection ended: %s", error)
            finally:
                timer.cancel()
                if self.connected:
                    self._last_contact = time.monotonic()
                self._outbox, self.members = None, {}
                outbox.close()
                self._calls.abandon(lambda _: True, "the connection to the server was lost")
        return None

    def _receive(self, frame: Frame, outbox: Outbox, dispatcher: Receiver | None) -> None:
        if frame.kind == Kind.DIRECTORY:
            directory = frame.notice(Directory)
            self._cards |= directory.cards
            earlier, self.members = self.members, directory.members
            self._calls.abandon(
                lambda peer: peer in earlier and self.members.get(peer) != earlier[peer], "its connection was lost"
            )
            if not self.connected:
                log.info("%s joined the server at %s.", self._party, self._route.address)
            self._outbox = outbox
        elif frame.kind == Kind.CALL and dispatcher is not None:
            dispatcher.submit(frame.party, frame.payload).add_done_callback(lambda done: outbox.put(frame.answer(done)))
        elif frame.kind in (Kind.REPLY, Kind.FAULT):
            self._calls.settle(frame.party, frame)
        else:
            raise WireError(f"a {frame.kind.name} frame is out of place")
