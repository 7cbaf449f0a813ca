"""Frames: the messages on a gRPC stream between a client and the relay (docs/formats.md).

A frame is a payload with an envelope, sent in chunks. Its payload is either that of a call or a reply, or one of the
JSON control messages `Hello`, `Directory` and `End`.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeVar

from fedgraph.errors import InputError
from fedgraph.settings import Natural, Settings, parse
from fedgraph.transport import limits
from fedgraph.transport.channel import SERVER, CallError, Fault, Party, Role
from fedgraph.transport.signed_keys import SignedKey
from fedgraph.transport.wire import WireError, load_json

_HEADER = struct.Struct("<BQQH")  # kind, call, size of the payload, length of the name

S = TypeVar("S", bound=Settings)


class Kind(IntEnum):
    """What a frame holds: a control message, a call, or the reply or error that answers one."""

    HELLO = 1
    DIRECTORY = 2
    CALL = 3
    REPLY = 4
    FAULT = 5
    END = 6


@dataclass(frozen=True)
class Frame:
    """One message on a stream.

    Attributes:
        kind: What the payload is.
        payload: The bytes that it carries.
        party: The recipient's address on the way to the relay, and the sender's on the way from it.
        call: The number that pairs a call with its answer.
        rest: The chunks that follow `payload`, in a frame that the relay passes on without joining them.
    """

    kind: Kind
    payload: bytes
    party: str = SERVER
    call: int = 0
    rest: tuple[bytes, ...] = ()

    @property
    def size(self) -> int:
        """The number of bytes that it carries."""
        return len(self.payload) + sum(map(len, self.rest))

    def joined(self) -> "Frame":
        """Return the frame with all its bytes in `payload`."""
        return replace(self, payload=b"".join([self.payload, *self.rest]), rest=()) if self.rest else self

    def chunks(self) -> Iterator[bytes]:
        """Yield the frame as gRPC messages. The first one starts with the header."""
        name = self.party.encode()
        header = _HEADER.pack(self.kind, self.call, self.size, len(name))
        yield b"".join([header, name, memoryview(self.payload)[: limits.CHUNK_BYTES]])
        for start in range(limits.CHUNK_BYTES, len(self.payload), limits.CHUNK_BYTES):
            yield self.payload[start : start + limits.CHUNK_BYTES]
        yield from self.rest

    def answer(self, outcome: Future[bytes] | CallError) -> "Frame":
        """Return the REPLY or FAULT frame that answers this call, given its `outcome`: a finished future or error."""
        error = outcome if isinstance(outcome, CallError) else outcome.exception()
        if error is None and isinstance(outcome, Future):
            return Frame(Kind.REPLY, outcome.result(), self.party, self.call)
        fault = error.fault if isinstance(error, CallError) else Fault.UNREACHABLE
        return Frame(Kind.FAULT, bytes([fault]) + str(error).encode(errors="replace"), self.party, self.call)

    def result(self) -> bytes:
        """Return the payload of a REPLY frame, or raise the `CallError` that a FAULT frame holds."""
        if self.kind == Kind.REPLY:
            return self.payload
        code = self.payload[0] if self.payload and self.payload[0] in list(Fault) else Fault.FAILED
        raise CallError(Fault(code), self.payload[1:2000].decode(errors="replace"))

    def notice(self, kind: type[S]) -> S:
        """Parse the payload as a control message of the class `kind`, or raise `WireError`."""
        return decode_control(kind, self.payload, f"a {self.kind.name} frame")


def read_frames(chunks: Iterable[bytes], first_limit: int = limits.MESSAGE_BYTES, join: bool = True) -> Iterator[Frame]:
    """Reassemble frames from gRPC messages. One that is too large is refused on its header, before its payload comes.

    Args:
        chunks: The messages of a stream.
        first_limit: The size limit of the first frame, which arrives before its sender is admitted.
        join: Whether to join each frame's chunks. Otherwise all but the first are its `rest`.

    Raises:
        WireError: If a frame is malformed, truncated or too large.
    """
    chunks = iter(chunks)
    limit = first_limit
    for first in chunks:
        # No variable holds the frame, which may be large, while the next one is awaited.
        yield _read_frame(first, chunks, limit).joined() if join else _read_frame(first, chunks, limit)
        limit = limits.MESSAGE_BYTES


def _read_frame(first: bytes, chunks: Iterator[bytes], limit: int) -> Frame:
    if len(first) < _HEADER.size:
        raise WireError("a frame's header is truncated")
    kind, call, size, name_length = _HEADER.unpack_from(first)
    start = _HEADER.size + name_length
    if kind not in list(Kind) or start > len(first):
        raise WireError("a frame's header is malformed")
    if size > limit:
        raise WireError(f"a frame has {size} bytes, and the limit is {limit}")
    parts = [first[start:]]
    for at in range(0, max(size, 1), limits.CHUNK_BYTES):
        if at:
            parts.append(next(chunks, b""))
        if len(parts[-1]) != min(size - at, limits.CHUNK_BYTES):
            raise WireError("a frame is truncated, or longer than its header says")
    try:
        party = first[_HEADER.size : start].decode()
    except UnicodeDecodeError:
        raise WireError("a frame's name is not UTF-8") from None
    return Frame(Kind(kind), parts[0], party, call, tuple(parts[1:]))


class Hello(Settings):
    """A client's first frame, with which it asks to be admitted.

    Attributes:
        protocol: The version of the protocol that it speaks.
        name: Its name.
        instance: A random id of the process, which tells one that reconnects from a second one of that name.
        address: The HOST:PORT at which peers may call it directly, if it listens.
        trial: Whether it only asks if it would be admitted, and does not join.
        introduction: Plain data by which the server decides. The transport does not read it.
        card: Its signed public key for end-to-end encryption.
        role: See `Party`.
        rank: See `Party`.
    """

    protocol: int
    name: str
    instance: str
    address: str | None
    trial: bool
    introduction: dict[str, Any]
    card: SignedKey | None = None
    role: Role = "client"
    rank: Natural = 0

    @property
    def party(self) -> Party:
        """The sender's identity."""
        return Party(self.name, self.role, self.rank)

    def plain(self) -> dict[str, Any]:
        """Return the fields, without `role` and `rank` at their defaults: the first release refuses unknown keys."""
        return {key: value for key, value in super().plain().items() if Party._field_defaults.get(key, ...) != value}


class Member(Settings):
    """A connected party's entry in the `Directory`.

    Attributes:
        connection: The number of its connection, which changes when it reconnects.
        address: The HOST:PORT for direct calls, if it listens.
        certificate: The SHA-256 fingerprint of its certificate, or None without TLS.
    """

    connection: int
    address: str | None
    certificate: str | None


class Directory(Settings):
    """The connected parties, which the relay sends on each change. The first one tells a client that it is admitted.

    Attributes:
        members: The parties by address.
        cards: By address, the signed public keys that the recipient has not been sent before.
    """

    members: dict[str, Member]
    cards: dict[str, SignedKey]


class End(Settings):
    """The end of a run, or the refusal of a client.

    Attributes:
        status: The status with which the client exits, unless it stays up.
        message: The reason, for the user.
    """

    status: int
    message: str


def control_frame(kind: Kind, notice: Settings) -> Frame:
    """Return the frame of this `kind` that carries the control message `notice`."""
    return Frame(kind, encode_control(notice))


def encode_control(message: Settings) -> bytes:
    """Serialise a control `message` as JSON."""
    return json.dumps(message.plain()).encode()


def decode_control(kind: type[S], payload: bytes, what: str) -> S:
    """Parse `payload` as a control message of the class `kind`, or raise a `WireError` that calls it `what`."""
    try:
        return parse(kind, load_json(payload))
    except InputError as error:
        raise WireError(f"{what} is malformed: {error}") from None
