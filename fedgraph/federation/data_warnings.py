"""How warnings about a client's data reach the server, when the client describes itself.

The server's wish and the client's answer are records beside the note. A party that does not know them ignores them.
"""

from collections.abc import Sequence

from flwr.app import ConfigRecord, RecordDict

from fedgraph.federation.messages import Records

_RECORD = "warnings"
_MOST = 20
_LONGEST = 500


def wish() -> Records:
    """Return the record by which the server asks a client to check its data."""
    return {_RECORD: ConfigRecord({})}


def is_wished(content: RecordDict) -> bool:
    """Return whether the server's message with this `content` asks for the checks."""
    return _RECORD in content


def record(sentences: Sequence[str]) -> Records:
    """Return the record that carries a client's warnings, or no record if there are no `sentences`."""
    return {_RECORD: ConfigRecord({"sentences": list(sentences)})} if sentences else {}


def read(content: RecordDict) -> list[str]:
    """Return the warnings in the `content` of a client's reply, each cut to one line of bounded length."""
    found = content.get(_RECORD)
    sentences = found.get("sentences") if isinstance(found, ConfigRecord) else None
    if not isinstance(sentences, list):
        return []
    return [" ".join(sentence[:_LONGEST].splitlines()) for sentence in sentences[:_MOST] if isinstance(sentence, str)]
