"""End-to-end encryption of peers' calls, replies and errors (docs/privacy.md).

Each process makes an X25519 key and publishes it on a signed card. Two processes derive, with HKDF-SHA256, an
AES-256-GCM key for each direction of calls and another for the replies. A call's nonce is its number, which the
callee accepts once, and the reply takes the same number. A restart changes the keys, so nothing is stored.
"""

import json
import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedgraph.errors import InputError
from fedgraph.transport import limits
from fedgraph.transport.channel import SERVER, CallError, Channel, Fault, failed, oversized
from fedgraph.transport.credentials import Credentials
from fedgraph.transport.frames import Frame, Kind
from fedgraph.transport.link import Receiver
from fedgraph.transport.signed_keys import KeyVerifier, SignedKey, sign_key
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

_NUMBER, _TAG = 8, 16  # bytes
_WINDOW = 1024  # later calls that may overtake one


def _nonce(kind: Kind, number: bytes) -> bytes:
    return kind.to_bytes(4, "little") + number


class PeerCipher:
    """What two processes share. It must last as long as they do: a second one would use its nonces again."""

    def __init__(self, secret: bytes, own: tuple[str, str], other: tuple[str, str]) -> None:
        def key(purpose: str, caller: tuple[str, str], callee: tuple[str, str]) -> AESGCM:
            context = json.dumps(["fedgraph peer 1", purpose, caller, callee]).encode()
            return AESGCM(HKDF(hashes.SHA256(), 32, None, context).derive(secret))

        self._own_calls, self._their_replies = key("call", own, other), key("reply", own, other)
        self._their_calls, self._own_replies = key("call", other, own), key("reply", other, own)
        self._lock = threading.Lock()
        self._sent = self._floor = 0
        self._seen: set[int] = set()

    def seal_call(self, payload: bytes) -> tuple[bytes, bytes]:
        """The call's number, and what is to be sent."""
        with self._lock:
            self._sent += 1
            number = self._sent.to_bytes(_NUMBER, "little")
        return number, number + self._own_calls.encrypt(_nonce(Kind.CALL, number), payload, None)

    def open_call(self, sealed: bytes) -> tuple[bytes, bytes]:
        number = sealed[:_NUMBER].ljust(_NUMBER)
        try:
            payload = self._their_calls.decrypt(_nonce(Kind.CALL, number), memoryview(sealed)[_NUMBER:], None)
        except InvalidTag:
            raise WireError("the call was altered on its way, or sealed for another process") from None
        with self._lock:
            if (count := int.from_bytes(number, "little")) <= self._floor or count in self._seen:
                raise WireError("the call is a replay")
            self._seen.add(count)
            if len(self._seen) > 2 * _WINDOW:
                self._floor, *latest = sorted(self._seen)[-_WINDOW - 1 :]
                self._seen = set(latest)
        return number, payload

    def seal_answer(self, number: bytes, answer: Frame) -> bytes:
        return self._own_replies.encrypt(_nonce(answer.kind, number), answer.payload, None)

    def open_answer(self, number: bytes, sealed: bytes) -> bytes:
        """The reply's payload. The callee's error is raised."""
        for kind in (Kind.REPLY, Kind.FAULT):
            with suppress(InvalidTag):
                return Frame(kind, self._their_replies.decrypt(_nonce(kind, number), sealed, None)).result()
        raise CallError(Fault.UNREACHABLE, "its reply was altered on its way, or answers another call")


class Keyring:
    """Without credentials no card can be checked, so a server that swaps them could read along."""

    def __init__(self, name: str, credentials: Credentials | None, server_host: str) -> None:
        self.name, self._key = name, X25519PrivateKey.generate()
        self.card = sign_key(name, self._key.public_key().public_bytes_raw(), credentials)
        self._examiner = KeyVerifier(credentials, server_host) if credentials else None
        self._sessions: dict[tuple[str, str], PeerCipher] = {}
        self._lock = threading.Lock()

    def check_own(self) -> None:
        """Whether peers will accept this client's card."""
        try:
            if self._examiner is not None:
                self._examiner.check(self.name, self.card)
        except WireError as error:
            raise InputError(f"Peers would not accept {self.name}: {error}. See docs/deployment.md.") from None

    def session(self, peer: str, card: SignedKey | None) -> PeerCipher:
        if card is None or peer == self.name:
            raise WireError("it is not connected to the server")
        with self._lock:
            if self._examiner is not None:
                self._examiner.check(peer, card)
            if (other := (peer, card.key)) not in self._sessions:
                try:
                    secret = self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(card.key)))
                except ValueError:
                    raise WireError("its key is not a usable one") from None
                self._sessions[other] = PeerCipher(secret, (self.name, self.card.key), other)
            return self._sessions[other]


Cards = Callable[[str], SignedKey | None]


def _then(inner: Future[bytes], step: Callable[[Future[bytes]], bytes]) -> Future[bytes]:
    outer: Future[bytes] = Future()

    def settle(done: Future[bytes]) -> None:
        with suppress(InvalidStateError):
            try:
                outer.set_result(step(done))
            except Exception as error:
                outer.set_exception(error)

    inner.add_done_callback(settle)
    return outer


@dataclass(frozen=True)
class SealedChannel:
    """An error that bears no seal may be the relay's own, so it only ever counts as a failure to connect."""

    inner: Channel
    keyring: Keyring
    cards: Cards

    def call(self, to: str, payload: bytes) -> Future[bytes]:
        if len(payload) + _NUMBER + _TAG > limits.MESSAGE_BYTES:
            return failed(Fault.REFUSED, str(oversized(len(payload) + _NUMBER + _TAG, "the call")))
        try:
            session = self.keyring.session(to, self.cards(to))
        except WireError as error:
            return failed(Fault.UNREACHABLE, str(error))
        number, sealed = session.seal_call(payload)

        def opened(done: Future[bytes]) -> bytes:
            if (error := done.exception()) is not None:
                raise CallError(Fault.UNREACHABLE, str(error))
            return session.open_answer(number, done.result())

        outer = _then(inner := self.inner.call(to, sealed), opened)
        # A cycle of the two futures would keep every reply in memory until the collector runs.
        waiting = weakref.ref(inner)
        outer.add_done_callback(lambda done: done.cancelled() and (call := waiting()) is not None and call.cancel())
        return outer


@dataclass(frozen=True)
class SealedDispatcher:
    """The server's own calls pass as they are: TLS ends there."""

    inner: Receiver
    keyring: Keyring
    cards: Cards

    def submit(self, sender: str, payload: bytes) -> Future[bytes]:
        if sender == SERVER:
            return self.inner.submit(sender, payload)
        try:
            session = self.keyring.session(sender, self.cards(sender))
            number, request = session.open_call(payload)
        except WireError as error:
            log.warning("%s refused a call in the name of %s: %s.", self.keyring.name, sender, error)
            return failed(Fault.UNREACHABLE, f"it could not accept the call as {sender}'s ({error})")

        def sealed(done: Future[bytes]) -> bytes:
            answer = Frame(Kind.CALL, b"").answer(done)
            if (size := len(answer.payload) + _TAG) > limits.MESSAGE_BYTES:
                answer = answer.answer(oversized(size, "the reply"))
            return session.seal_answer(number, answer)

        return _then(self.inner.submit(sender, request), sealed)
