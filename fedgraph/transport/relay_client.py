"""A client's gRPC stream to the server's relay. The client dials out, and dials again when the stream is lost."""

import logging
import secrets
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc

from fedgraph.errors import InputError, RunError
from fedgraph.transport import limits
from fedgraph.transport.channel import Party
from fedgraph.transport.credentials import Credentials
from fedgraph.transport.diagnosis import Problem, diagnose
from fedgraph.transport.frames import Directory, End, Frame, Hello, Kind, Member, control_frame, read_frames
from fedgraph.transport.queues import Outbox, PendingCalls, Receiver
from fedgraph.transport.relay import CONNECT, JOB_KEY
from fedgraph.transport.signed_keys import SignedKey
from fedgraph.transport.sockets import Proxy, dial
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 3.0
_WELCOME_SECONDS = 30.0


class Route(NamedTuple):
    """How a client reaches the server.

    Attributes:
        address: The server's HOST:PORT.
        credentials: The client's credentials, or None without TLS.
        proxy: The proxy on the way, if any.
        job: At a standing server, the id of the job to join.
    """

    address: str
    credentials: Credentials | None
    proxy: Proxy | None
    job: str | None = None


class Backoff:
    """The pauses between attempts to reach the server, with the diagnosis of each failure and the deadline.

    Args:
        route: The way to the server.
        name: Who dials, for the log.
        wait: How many seconds the server may be out of reach, from now or from the last loss.
        setting: The setting that gave `wait`, for the error.
    """

    def __init__(self, route: Route, name: object, wait: float, setting: str = "wait") -> None:
        self._setting = setting
        self._route = route
        self._name = name
        self._wait = wait
        self._deadline = time.monotonic() + wait
        self._pause = _FIRST_PAUSE
        self._reported: Problem | None = None

    @property
    def timeout(self) -> float:
        """The seconds within which the next attempt must get its first answer."""
        return min(_WELCOME_SECONDS, max(1.0, self._deadline - time.monotonic()))

    def pause(self, lost: bool) -> None:
        """Sleep before the next attempt. `lost` says whether the last one had reached the server.

        Raises:
            InputError: If the connection fails for a cause that retrying cannot mend.
            RunError: If the server has been out of reach for `wait` seconds.
        """
        if lost:
            log.warning("%s lost its connection to the server, and will try again for %g s.", self._name, self._wait)
            self._deadline = time.monotonic() + self._wait
            self._pause = _FIRST_PAUSE
            self._reported = None
        else:
            problem = diagnose(self._route.address, self._route.credentials, self._route.proxy, min(5, self._wait))
            if problem.lasting:
                raise InputError(str(problem))
            if time.monotonic() > self._deadline:
                raise RunError(f"Gave up on the server after {self._setting}={self._wait:g} s. {problem}")
            if problem != self._reported:
                log.info("%s is waiting for the server. %s", self._name, problem)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._reported = problem
        time.sleep(self._pause * (0.75 + secrets.randbelow(50) / 100))


class RelayClient:
    """A client's connection to the relay. It receives the client's calls, and is its `Channel` to its peers.

    Nothing is dialled before `serve` or `trial`.

    Args:
        route: How to reach the server.
        party: The client's identity.
        introduction: Plain data by which the server decides whether to admit it.
        signed_key: Its public key for end-to-end encryption, which the relay passes on to its peers.

    Attributes:
        members: The connected parties by address, from the latest `Directory`. Empty while it is disconnected.
        disconnections: How many streams have ended.
    """

    def __init__(
        self, route: Route, party: Party, introduction: dict[str, Any], signed_key: SignedKey | None = None
    ) -> None:
        self._route = route
        self._party = party
        self._introduction = introduction
        self._signed_key = signed_key
        self._peer_keys: dict[str, SignedKey] = {}
        self._instance = secrets.token_hex(16)
        self._calls = PendingCalls()
        self._outbox: Outbox | None = None
        self._admitted = False  # on the latest stream
        self._stream: Any = None
        self._ending: End | None = None
        self.members: dict[str, Member] = {}
        self.disconnections = 0

    @property
    def connected(self) -> bool:
        """Whether the server has admitted the client on a stream that is still open."""
        return self._outbox is not None

    def signed_key_of(self, peer: str) -> SignedKey | None:
        """Return the signed key of a connected `peer` as the server gave it, unverified, or None if there is none."""
        return self._peer_keys.get(peer) if peer in self.members else None

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Send `payload` to the peer at the address `to` through the relay. See `Channel.call`."""
        return self._calls.start(self._outbox, to, to, payload)

    def serve(self, dispatcher: Receiver, advertise: str | None, wait: float) -> End:
        """Connect, and answer calls until the server ends the run. A lost connection is dialled again, with back-off.

        Args:
            dispatcher: Handles the incoming calls.
            advertise: The HOST:PORT at which peers may call this client directly, if any.
            wait: How many seconds the server may be out of reach.

        Returns:
            The server's last message, which is the end of the run or a refusal, or what `leave` was given.

        Raises:
            InputError: If the connection fails for a cause that retrying cannot mend.
            RunError: If the server has been out of reach for `wait` seconds.
        """
        backoff = Backoff(self._route, self._party, wait)
        hello = self._hello(advertise, trial=False)
        while (ending := self._ending or self._connect(hello, dispatcher, backoff.timeout) or self._ending) is None:
            backoff.pause(lost=self._admitted)
        return ending

    def leave(self, ending: End) -> None:
        """From another thread, hang up and have `serve` return `ending`."""
        self._ending = ending
        if (stream := self._stream) is not None:
            stream.cancel()

    def trial(self, seconds: float) -> End | None:
        """Ask the server whether it would admit this client, without joining. None if no answer comes in `seconds`."""
        return self._connect(self._hello(None, trial=True), None, seconds)

    def _hello(self, address: str | None, trial: bool) -> Hello:
        return Hello(
            **self._party._asdict(),
            protocol=limits.PROTOCOL,
            instance=self._instance,
            address=address,
            trial=trial,
            introduction=self._introduction,
            card=self._signed_key,
        )

    def _connect(self, hello: Hello, dispatcher: Receiver | None, timeout: float) -> End | None:
        """Serve one stream until its `End`. None if it breaks, or no first frame comes within `timeout` seconds."""
        outbox = Outbox()
        outbox.put(control_frame(Kind.HELLO, hello))
        with dial(self._route.address, self._route.credentials, self._route.proxy) as channel:
            metadata = [(JOB_KEY, self._route.job)] if self._route.job else None
            self._stream = stream = channel.stream_stream(CONNECT)(outbox.chunks(), metadata=metadata)
            timer = threading.Timer(0 if self._ending else timeout, stream.cancel)
            timer.daemon = True
            timer.start()
            try:
                for frame in read_frames(stream):
                    timer.cancel()
                    if frame.kind == Kind.END or self._ending:
                        return self._ending or frame.notice(End)
                    self._receive(frame, outbox, dispatcher)
                    del frame  # it may be large, and the next one far off
            except WireError as error:
                log.warning("%s refused a frame from the server: %s", self._party, error)
            except grpc.RpcError as error:
                log.debug("The connection ended: %s", error)
            finally:
                timer.cancel()
                self._admitted = self.connected
                self._outbox = None
                self.disconnections += 1
                self.members = {}
                outbox.close()
                self._calls.abandon(lambda _: True, "the connection to the server was lost")
        return None

    def _receive(self, frame: Frame, outbox: Outbox, dispatcher: Receiver | None) -> None:
        if frame.kind == Kind.DIRECTORY:
            directory = frame.notice(Directory)
            self._peer_keys |= directory.cards
            earlier = self.members
            self.members = directory.members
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
