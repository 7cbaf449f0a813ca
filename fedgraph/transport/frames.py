"""The envelope around a payload, and its division into gRPC messages (docs/formats.md)."""

import json
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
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
    HELLO = 1
    DIRECTORY = 2
    CALL = 3
    REPLY = 4
    FAULT = 5
    END = 6


@dataclass(frozen=True)
class Frame:
    """`party` is the recipient on the way to the relay, and the sender on the way from it."""

    kind: Kind
    payload: bytes
    party: str = SERVER
    call: int = 0

    def chunks(self) -> Iterator[bytes]:
        name, size = self.party.encode(), len(self.payload)
        yield _HEADER.pack(self.kind, self.call, size, len(name)) + name + self.payload[: limits.CHUNK_BYTES]
        for start in range(limits.CHUNK_BYTES, size, limits.CHUNK_BYTES):
            yield self.payload[start : start + limits.CHUNK_BYTES]

    def answer(self, outcome: Future[bytes] | CallError) -> "Frame":
        """The frame that answers this call."""
        error = outcome if isinstance(outcome, CallError) else outcome.exception()
        if error is None and isinstance(outcome, Future):
            return Frame(Kind.REPLY, outcome.result(), self.party, self.call)
        fault = error.fault if isinstance(error, CallError) else Fault.UNREACHABLE
        return Frame(Kind.FAULT, bytes([fault]) + str(error).encode(errors="replace"), self.party, self.call)

    def result(self) -> bytes:
        """The payload of a reply. A fault is raised."""
        if self.kind == Kind.REPLY:
            return self.payload
        code = self.payload[0] if self.payload and self.payload[0] in list(Fault) else Fault.FAILED
        raise CallError(Fault(code), self.payload[1:2000].decode(errors="replace"))

    def notice(self, kind: type[S]) -> S:
        try:
            return parse(kind, load_json(self.payload))
        except InputError as error:
            raise WireError(f"a {self.kind.name} frame is malformed: {error}") from None


def read_frames(chunks: Iterable[bytes], first_limit: int = limits.MESSAGE_BYTES) -> Iterator[Frame]:
    """Put frames together again. One that is too large is refused on its header, before its payload comes."""
    chunks, limit = iter(chunks), first_limit
    for chunk in chunks:
        if len(chunk) < _HEADER.size:
            raise WireError("a frame's header is truncated")
        kind, call, size, name_length = _HEADER.unpack_from(chunk)
        start = _HEADER.size + name_length
        if kind not in list(Kind) or start > len(chunk):
            raise WireError("a frame's header is malformed")
        if size > limit:
            raise WireError(f"a frame has {size} bytes, and the limit is {limit}")
        parts = [chunk[start:]]
        for at in range(0, max(size, 1), limits.CHUNK_BYTES):
            if at:
                parts.append(next(chunks, b""))
            if len(parts[-1]) != min(size - at, limits.CHUNK_BYTES):
                raise WireError("a frame is truncated, or longer than its header says")
        try:
            party = chunk[_HEADER.size : start].decode()
        except UnicodeDecodeError:
            raise WireError("a frame's name is not UTF-8") from None
        yield Frame(Kind(kind), b"".join(parts), party, call)
        limit = limits.MESSAGE_BYTES


class Hello(Settings):
    """A client's first frame. `instance` tells a process that reconnects from a second one of that name."""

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
        """Who is greeting."""
        return Party(self.name, self.role, self.rank)

    def plain(self) -> dict[str, Any]:
        """`role` and `rank` are left out at their defaults, since the first release refuses unknown keys."""
        return {key: value for key, value in super().plain().items() if Party._field_defaults.get(key, ...) != value}


class Member(Settings):
    """`connection` changes when a client reconnects. `certificate` is a SHA-256 fingerprint."""

    connection: int
    address: str | None
    certificate: str | None


class Directory(Settings):
    """Who is connected. The first one that a client gets is its welcome. `cards` are those that it has not had."""

    members: dict[str, Member]
    cards: dict[str, SignedKey]


class End(Settings):
    """The end of a run, or a refusal: the status with which a client exits, unless it stays up, and why."""

    status: int
    message: str


def notify(kind: Kind, notice: Settings) -> Frame:
    return Frame(kind, json.dumps(notice.plain()).encode())
