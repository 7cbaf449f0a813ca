"""How the server enrols a client's SuperNode over the relay, and how their messages are then authenticated.

The server asks for an `Offer`, registers the key in it, and sends a `NodeAssignment`. The client answers that call only
when its SuperNode has stopped serving, with the reason. A lost connection thus ends the assignment for the server too.

A SuperLink checks who a node is, but not that a reply names that node as its source, and anyone who reaches its
Control API can write to any node. So each payload carries an HMAC tag under a secret that came over the relay.
"""

import hmac
from typing import Annotated, Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field

from fedgraph.settings import Count, Settings
from fedgraph.transport.wire import WireError

# How the server's two calls begin. No serialised Flower message begins with a zero byte.
ASK_OFFER = b"\0superlink offer"
ASSIGN = b"\0superlink duty"


class Offer(Settings):
    """The SuperNode that a client proposes to use.

    Attributes:
        node: The public key, as PEM, of a SuperNode that the client will start, or the id of one that runs.
    """

    node: str | Count


class NodeAssignment(Settings):
    """The server's instruction to a client to serve a run through its SuperNode. On the wire it is called `duty`.

    Attributes:
        port: The SuperLink's port, for the SuperNode to dial.
        run: Flower's id of the run.
        secret: The HMAC key of the messages between the server and this client.
    """

    port: Annotated[int, Field(ge=1, le=65535)]
    run: Count
    secret: str

    def tag(self, payload: bytes, answering: bytes = b"") -> bytes:
        """Return the HMAC of `payload`. For a reply, `answering` is the request's tag, which binds the two."""
        digest = hmac.new(self.secret.encode(), bytes([len(answering)]) + answering, "sha256")
        digest.update(payload)
        return digest.digest()

    def seal(self, payload: bytes, answering: bytes = b"") -> RecordDict:
        """Wrap `payload` and its tag as the content of a Flower message. `answering` is as for `tag`."""
        # Flower sends an array in chunks, and any other value whole.
        array = Array("uint8", (len(payload),), "fedgraph", payload)
        seal = ConfigRecord({"tag": self.tag(payload, answering)})
        return RecordDict({"payload": ArrayRecord({"bytes": array}), "seal": seal})

    def unseal(self, content: RecordDict, answering: bytes = b"") -> bytes:
        """Return the payload in a message's `content`, or raise `WireError` if its tag is wrong.

        It undoes `seal`, which must have had the same `answering`.
        """
        try:
            payload = content.array_records["payload"]["bytes"].data
            tag: Any = content.config_records["seal"]["tag"]
            if hmac.compare_digest(tag, self.tag(payload, answering)):
                return payload
        except (KeyError, TypeError):
            pass
        raise WireError("it does not bear the seal of the party that it claims to come from")
