"""The server's end of every client's gRPC stream. It carries the server's calls, and forwards calls between peers."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import grpc
from cryptography import x509

from fedgraph.errors import InputError
from fedgraph.transport import limits
from fedgraph.transport.channel import SERVER, CallError, Channel, Dispatcher, Fault, Party
from fedgraph.transport.credentials import (
    Credentials,
    Revocations,
    caller_certificate,
    common_name,
    fingerprint,
    is_operator,
)
from fedgraph.transport.frames import Directory, End, Frame, Hello, Kind, Member, control_frame, read_frames
from fedgraph.transport.health import serve_health
from fedgraph.transport.queues import Outbox, PendingCalls, Receiver
from fedgraph.transport.sealing import Keyring, SealedChannel, SealedDispatcher
from fedgraph.transport.signed_keys import SignedKey
from fedgraph.transport.sockets import Listener, split_address
from fedgraph.transport.wire import WireError, load_json

log = logging.getLogger(__name__)

CONNECT = "/fedgraph.Relay/Connect"
JOB_KEY = "fedgraph-job"  # in the metadata of a stream to a standing server, with the id of the job to join
_GREETING_SECONDS = 30
_REVIEW_SECONDS = 1

Admit = Callable[[Hello, set[str]], None]


@dataclass(eq=False)
class _Connection:
    """One client's stream. `hello` is set once its first frame has been read."""

    number: int
    context: Any
    certificate: x509.Certificate | None
    outbox: Outbox = field(default_factory=Outbox)
    hello: Hello | None = None


class _Shortcut(Outbox):
    """An outbox that hands each frame to `deliver` at once, for a party in the server's own process."""

    def __init__(self, deliver: Callable[[Frame], object]) -> None:
        super().__init__()
        self._deliver = deliver

    def put(self, frame: Frame) -> bool:
        self._deliver(frame.joined())
        return True


class _LocalMember:
    """The end of a connection that stays in the server's process. It is a `Channel`, as `RelayClient` is."""

    def __init__(self, route: Callable[[Frame], None], dispatcher: Receiver) -> None:
        self._outbox = _Shortcut(route)
        self._dispatcher = dispatcher
        self._calls = PendingCalls()

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        return self._calls.start(self._outbox, to, to, payload)

    def receive(self, frame: Frame) -> None:
        if frame.kind == Kind.CALL:
            answer = self._dispatcher.submit(frame.party, frame.payload)
            answer.add_done_callback(lambda done: self._outbox.put(frame.answer(done)))
        elif frame.kind in (Kind.REPLY, Kind.FAULT):
            self._calls.settle(frame.party, frame)


class Relay:
    """The gRPC server that clients connect to, and the server's `Channel` to them. It listens from its creation.

    Connections go by `Party.address`, so one name may have several.

    Args:
        address: The HOST:PORT to listen on. With None, another gRPC server hands it streams through `connect`.
        credentials: The server's credentials, or None without TLS.
        admit: Gets each `Hello` and the addresses now connected, and refuses the client by raising `InputError`.

    Attributes:
        port: The port that it listens on, which is a free one if `address` gave 0.
        takes_over: Whether a new process takes the place of a connected one of its name, and is not refused.
    """

    takes_over = False

    def __init__(self, address: str | None, credentials: Credentials | None, admit: Admit) -> None:
        self._credentials = credentials
        self._admit = admit
        self._revocations = Revocations(credentials)
        self._members: dict[str, _Connection] = {}
        self._calls = PendingCalls()
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._ending: End | None = None
        self._told: set[str] = set()  # who has been sent `_ending`
        self._listener = None if address is None else Listener(address, credentials)
        if self._listener:
            self._listener.route(CONNECT, self.connect)
            serve_health(self._listener, lambda: not self._stopped.is_set())
            self._listener.server.start()
        self.port: int = self._listener.port if self._listener else 0
        if credentials:
            threading.Thread(target=self._review_certificates, daemon=True).start()

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        """Send `payload` to the client at the address `to`. See `Channel.call`."""
        member = self._members.get(to)
        return self._calls.start(member.outbox if member else None, to, SERVER, payload)

    def connected(self) -> set[str]:
        """Return the addresses of the admitted parties."""
        with self._changed:
            return set(self._members)

    @contextmanager
    def attach(self, party: Party, dispatcher: Dispatcher) -> Iterator[Channel]:
        """Have `dispatcher` answer for a `party` in this process during the block, and yield that party's channel.

        The others see a member like any other, and encrypt for it.
        """
        keyring = Keyring(party.address, self._credentials, "")
        hello = Hello(
            **party._asdict(),
            protocol=limits.PROTOCOL,
            instance="",
            address=None,
            trial=False,
            introduction={},
            card=keyring.card,
        )
        sealed = SealedDispatcher(dispatcher, keyring, self._signed_key_of)
        member = _LocalMember(lambda frame: self._route(connection, frame), sealed)
        connection = _Connection(next(self._numbers), None, None, _Shortcut(member.receive), hello)
        with self._changed:
            self._members[party.address] = connection
            self._announce(newcomer=party.address)
        try:
            yield SealedChannel(member, keyring, self._signed_key_of)
        finally:
            with self._changed:
                del self._members[party.address]
                self._announce()

    def _signed_key_of(self, address: str) -> SignedKey | None:
        member = self._members.get(address)
        return member.hello.card if member and member.hello else None

    def wait_for(self, count: int, seconds: float) -> bool:
        """Wait up to `seconds` for `count` clients to be connected, and return whether they are."""
        with self._changed:
            return self._changed.wait_for(lambda: len(self._members) >= count, seconds)

    def dismiss(self, ending: End, count: int = 0, seconds: float = 0) -> None:
        """End the run and close the connections. Whoever connects before `stop` hears `ending` too.

        Args:
            ending: What the clients are told.
            count: How many clients to wait for, if fewer have heard it.
            seconds: The longest wait.
        """
        with self._changed:
            self._ending = ending
            for address, member in self._members.items():
                member.outbox.put(control_frame(Kind.END, ending))
                member.outbox.close()
                self._told.add(address)
            self._changed.wait_for(lambda: len(self._told) >= count, seconds)

    def stop(self) -> None:
        """Stop listening. After `dismiss`, the last frames get a moment to go out."""
        self._stopped.set()
        if self._listener:
            self._listener.stop(grace=3 if self._ending else 0)

    def connect(self, chunks: Iterator[bytes], context: Any) -> Iterator[bytes]:
        """The gRPC handler of the stream in `context`. It sends the outbox, while another thread reads the `chunks`."""
        connection = _Connection(next(self._numbers), context, caller_certificate(context))
        if context.add_callback(connection.outbox.close):
            threading.Thread(target=self._read, args=(connection, chunks), daemon=True).start()
            yield from connection.outbox.chunks()

    def _read(self, connection: _Connection, chunks: Iterator[bytes]) -> None:
        """Admit a client, then route its frames until the stream ends."""
        frames = read_frames(chunks, limits.GREETING_BYTES, join=False)
        timer = threading.Timer(_GREETING_SECONDS, connection.context.cancel)
        timer.daemon = True
        timer.start()
        try:
            greeting = next(frames, None)
            timer.cancel()
            if greeting is not None and self._greet(connection, greeting.joined()):
                for frame in frames:
                    self._route(connection, frame)
                    del frame  # it may be large, and the next one far off
        except (InputError, WireError) as error:
            self._refuse(connection, str(error))
        except grpc.RpcError:
            pass  # the connection broke, which `_leave` reports
        finally:
            timer.cancel()
            connection.outbox.close()
            self._leave(connection)

    def _greet(self, connection: _Connection, greeting: Frame) -> bool:
        """Check a client's first frame and admit it. False if it only came for a trial, or after the end."""
        match load_json(greeting.payload) if greeting.kind == Kind.HELLO else None:
            case {"protocol": limits.PROTOCOL}:
                connection.hello = hello = greeting.notice(Hello)
            case {"protocol": other}:
                raise InputError(
                    f"Protocol version mismatch: the client speaks {other!r:.20} and the server {limits.PROTOCOL}. "
                    "Install the same release of fedgraph on both."
                )
            case _:
                raise WireError("the first frame must be a greeting")
        if hello.address:
            split_address(hello.address, "advertise")
        address = hello.party.address
        if hello.name == SERVER or "\0" in hello.name:
            raise WireError("a client needs a name")
        if connection.certificate is not None:
            if (certified := common_name(connection.certificate.subject)) != hello.name:
                raise InputError(f"The certificate is {certified}'s, but the partition is {hello.name}'s.")
            if is_operator(connection.certificate):
                raise InputError(f"The certificate of {certified} is an operator's, which cannot take part in a run.")
            self._revocations.reload()
            self._revocations.check(connection.certificate)
        with self._changed:
            earlier = self._members.get(address)
            another = earlier and earlier.hello and earlier.hello.instance != hello.instance
            if another and not hello.trial and not self.takes_over:
                raise InputError(f"A client named {hello.party} is already connected. Stop that one first.")
            self._admit(hello, set(self._members))
            ending = End(status=0, message="The server would admit this client.") if hello.trial else self._ending
            if ending is not None:
                connection.outbox.close(control_frame(Kind.END, ending))
                if not hello.trial:
                    self._told.add(address)
                self._changed.notify_all()
                return False
            if earlier:
                earlier.context.cancel()
                self._leave(earlier)
            self._members[address] = connection
            log.info("%s joined (%d connected).", hello.party, len(self._members))
            self._announce(newcomer=address)
        return True

    def _route(self, connection: _Connection, frame: Frame) -> None:
        """Complete one of the server's calls, or forward the frame to its recipient under the sender's true address."""
        assert connection.hello is not None
        sender = connection.hello.party.address
        if frame.kind not in (Kind.CALL, Kind.REPLY, Kind.FAULT) or (frame.kind, frame.party) == (Kind.CALL, SERVER):
            raise WireError(f"a client may not send this {frame.kind.name} frame")
        if self._members.get(sender) is not connection:
            return
        if frame.party == SERVER:
            self._calls.settle(sender, frame.joined())
            return
        recipient = self._members.get(frame.party)
        if recipient is not None and recipient.outbox.put(replace(frame, party=sender)):
            return
        if recipient is not None and self._ending is None:
            log.warning("%s is not reading its connection, which is closed. It may reconnect.", Party.at(frame.party))
            recipient.context.cancel()
        if frame.kind == Kind.CALL:
            connection.outbox.put(frame.answer(CallError(Fault.UNREACHABLE, "it is not connected to the server")))

    def _refuse(self, connection: _Connection, why: str) -> None:
        log.warning("Refused %s: %s", connection.hello.party if connection.hello else connection.context.peer(), why)
        ending = End(status=InputError.status, message=f"Refused by the server: {why}")
        connection.outbox.close(control_frame(Kind.END, ending))
        self._leave(connection)

    def _leave(self, connection: _Connection) -> None:
        """Remove a member, fail the server's calls to it, and tell the others."""
        with self._changed:
            if connection.hello is None or self._members.get(name := connection.hello.party.address) is not connection:
                return
            del self._members[name]
            self._calls.abandon(name.__eq__, "its connection was lost")
            if self._ending is None and not self._stopped.is_set():
                log.warning("%s disconnected.", connection.hello.party)
            self._announce()

    def _announce(self, newcomer: str | None = None) -> None:
        """Send every member the new `Directory`. The caller holds the lock."""
        members = {
            name: Member(
                connection=member.number,
                address=member.hello.address if member.hello else None,
                certificate=fingerprint(member.certificate) if member.certificate else None,
            )
            for name, member in self._members.items()
        }
        keys = {name: member.hello.card for name, member in self._members.items() if member.hello and member.hello.card}
        new_keys = {name: key for name, key in keys.items() if name == newcomer}
        frame = control_frame(Kind.DIRECTORY, Directory(members=members, cards=new_keys))
        # The newcomer hears last, so that the others have its key before its first call.
        for name, member in self._members.items():
            if name != newcomer:
                member.outbox.put(frame)
        if newcomer is not None:
            self._members[newcomer].outbox.put(control_frame(Kind.DIRECTORY, Directory(members=members, cards=keys)))
        self._changed.notify_all()

    def _review_certificates(self) -> None:
        """Dismiss a connected client whose certificate is revoked or expires."""
        while not self._stopped.wait(_REVIEW_SECONDS):
            self._revocations.reload()
            for member in list(self._members.values()):
                try:
                    if member.certificate is not None:
                        self._revocations.check(member.certificate)
                except InputError as error:
                    self._refuse(member, str(error))
