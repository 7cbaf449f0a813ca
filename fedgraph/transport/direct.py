"""Calls that go straight to a peer that listens, under the same certificates as the relay."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from fedgraph.transport import limits
from fedgraph.transport.channel import SERVER, CallError, Fault
from fedgraph.transport.credentials import Credentials, caller_certificate, client_host, fingerprint
from fedgraph.transport.frames import Frame, Kind, read_frames
from fedgraph.transport.link import Receiver
from fedgraph.transport.sockets import Listener, Proxy, dial
from fedgraph.transport.uplink import Uplink
from fedgraph.transport.wire import WireError
from fedgraph.workers import Workers

log = logging.getLogger(__name__)

CALL = "/fedgraph.Peer/Call"
_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 3600  # a backstop; the caller's own deadline cancels the call sooner
_RELAY_SECONDS = 300  # before a direct route that failed is tried again


def listen(address: str, credentials: Credentials | None, uplink: Uplink, dispatcher: Receiver) -> Listener:
    """Answer the peers that the server has admitted, so that a revocation closes this door too."""

    def answer(chunks: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            frame = next(read_frames(chunks), None)
            if frame is None or frame.kind != Kind.CALL or frame.party == SERVER:
                raise WireError("expected a call from a peer")
        except WireError as error:
            log.warning("Refused a direct call from %s: %s", context.peer(), error)
            yield from Frame(Kind.CALL, b"").answer(CallError(Fault.REFUSED, str(error))).chunks()
            return
        member, shown = uplink.members.get(frame.party), caller_certificate(context)
        if member is None or member.certificate != (shown and fingerprint(shown)):
            yield from frame.answer(CallError(Fault.UNREACHABLE, "it does not know the caller as a member")).chunks()
            return
        outcome = dispatcher.submit(frame.party, frame.payload)
        outcome.exception(_ANSWER_SECONDS)
        yield from frame.answer(outcome).chunks()

    listener = Listener(address, credentials, "listen")
    listener.route(CALL, answer)
    listener.server.start()
    return listener


class DirectChannel:
    """Calls a peer at its address if it gave one, and through the relay otherwise or if that fails."""

    def __init__(
        self,
        name: str,
        uplink: Uplink,
        credentials: Credentials | None,
        proxy: str | None,
        count: Callable[[str], None],
    ) -> None:
        self._name, self._uplink, self._credentials, self._proxy, self._count = (
            name,
            uplink,
            credentials,
            proxy,
            count,
        )
        self._channels: dict[tuple[str, str], Any] = {}
        self._relay_until: dict[tuple[str, str], float] = {}
        self._workers = Workers(limits.CONNECTIONS, f"{name} calling")

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        member = self._uplink.members.get(to)
        if member is None or member.address is None:
            return self._uplink.call(to, payload)
        if time.monotonic() < self._relay_until.get((to, member.address), 0):
            self._count("direct_failures")
            return self._uplink.call(to, payload)
        future: Future[bytes] = Future()
        self._workers.submit(self._settle, future, to, member.address, payload)
        return future

    def _settle(self, future: Future[bytes], to: str, address: str, payload: bytes) -> None:
        with suppress(InvalidStateError):
            try:
                future.set_result(self._call(future, to, address, payload))
            except CallError as error:
                future.set_exception(error)

    def _call(self, future: Future[bytes], to: str, address: str, payload: bytes) -> bytes:
        try:
            chunks = Frame(Kind.CALL, payload, self._name).chunks()
            stream = self._channel(to, address).stream_stream(CALL)(chunks, timeout=_ANSWER_SECONDS)
            future.add_done_callback(lambda _: stream.cancel())
            reply = next(read_frames(stream))
        except (grpc.RpcError, grpc.FutureTimeoutError, WireError, StopIteration):
            if not future.cancelled():
                log.warning("%s cannot reach %s at %s, and uses the relay for now.", self._name, to, address)
                self._channels.pop((to, address), None)
                self._relay_until[to, address] = time.monotonic() + _RELAY_SECONDS
            raise CallError(Fault.UNREACHABLE, f"its address {address} does not answer") from None
        self._count("direct_calls")
        return reply.result()

    def _channel(self, to: str, address: str) -> Any:
        if (channel := self._channels.get((to, address))) is None:
            channel = dial(address, self._credentials, Proxy.to(address, self._proxy), client_host(to))
            ready = grpc.channel_ready_future(channel)
            try:
                ready.result(_CONNECT_SECONDS)
            finally:
                ready.cancel()
            self._channels[to, address] = channel
        return channel
