"""How the server enrols a client's SuperNode over the relay, and how their messages are then sealed.

The server asks for an `Offer`, registers the key in it, and sends a `Duty`. The client answers that call only
when its SuperNode has stopped serving, with the reason. A lost connection thus ends the duty for the server too.

A SuperLink checks who a node is, but not that a reply names that node as its source, and anyone who reaches its
Control API can write to any node. So each payload carries a tag under a secret that came over the relay.
"""

import hmac
import json
from typing import Annotated, Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.settings import Count, Settings, parse
from fedgraph.transport.wire import WireError, load_json

S = TypeVar("S", bound=Settings)

# No serialised Flower message begins with a zero byte.
ASK_OFFER, ASSIGN_DUTY = b"\0superlink offer", b"\0superlink duty"


class Offer(Settings):
    """The public key of a SuperNode that the client will start, or the id of one that runs."""

    node: str | Count


class Duty(Settings):
    port: Annotated[int, Field(ge=1, le=65535)]
    run: Count
    secret: str

    def tag(self, payload: bytes, answering: bytes = b"") -> bytes:
        """A reply's tag covers the tag of the request that it answers."""
        digest = hmac.new(self.secret.encode(), bytes([len(answering)]) + answering, "sha256")
        digest.update(payload)
        return digest.digest()

    def seal(self, payload: bytes, answering: bytes = b"") -> RecordDict:
        # Flower sends an array in chunks, and any other value whole.
        array = Array("uint8", (len(payload),), "fedgraph", payload)
        seal = ConfigRecord({"tag": self.tag(payload, answering)})
        return RecordDict({"payload": ArrayRecord({"bytes": array}), "seal": seal})

    def unseal(self, content: RecordDict, answering: bytes = b"") -> bytes:
        try:
            payload = content.array_records["payload"]["bytes"].data
            tag: Any = content.config_records["seal"]["tag"]
            if hmac.compare_digest(tag, self.tag(payload, answering)):
                return payload
        except (KeyError, TypeError):
            pass
        raise WireError("it does not bear the seal of the party that it claims to come from")


def encode(notice: Settings) -> bytes:
    return json.dumps(notice.plain()).encode()


def decode(kind: type[S], payload: bytes) -> S:
    try:
        return parse(kind, load_json(payload))
    except InputError as error:
        raise WireError(f"the {kind.__name__.lower()} is malformed: {error}") from None
