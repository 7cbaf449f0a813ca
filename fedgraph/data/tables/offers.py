"""What owners who imported apart tell each other on joining. Whatever is received is checked first.

An offer lists the cut edges that its sender has with its receiver. It shows the ids of the sender's ends,
the keys of the receiver's ends, and each edge's direction, hashed id and time. The answer shows which of
those ends the receiver does not have.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedgraph.data.tables.pending import Pending
from fedgraph.data.tables.schema import schema_of
from fedgraph.errors import InputError, RunError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import NODE

Arrays = Mapping[str, np.ndarray]

_OFFER = {
    "ids": np.uint8,
    "ids_indptr": np.int64,
    "ends": np.int64,
    "keys": np.int64,
    "outgoing": np.bool_,
    "tags": np.int64,
    "times": np.float64,
    "has_edge_ids": np.bool_,
}


class Offer(NamedTuple):
    """Edge i joins the sender's node `ids[ends[i]]` and the receiver's node with the key `keys[i]`."""

    ids: Text
    ends: np.ndarray
    keys: np.ndarray
    outgoing: np.ndarray
    tags: np.ndarray
    times: np.ndarray


def keys_at(imported: Partition, owner: str, ids: Text) -> np.ndarray:
    """The keys of `owner`'s nodes."""
    if schema_of(imported.schema.encoding).ids == "global":
        return node_keys(NODE, ids)
    return node_keys(NODE, ids, take(Text.of([owner]), np.zeros(len(ids), np.int64)))


def listed_with(pending: Pending, peer: str) -> np.ndarray:
    """The places of the listed edges whose far end belongs to `peer`."""
    is_peer = np.array([name == peer for name in pending.peers.tolist()], bool)
    return np.flatnonzero(is_peer[pending.far_peers][pending.far])


def make_offer(imported: Partition, peer: str) -> dict[str, np.ndarray]:
    """What this owner tells `peer`. Every peer gets one, with no edges if none are listed."""
    pending = Pending.of(imported)
    rows = listed_with(pending, peer)
    near, ends = np.unique(pending.near[rows], return_inverse=True)
    ids = take(imported.nodes[NODE].book.ids, near)
    assert isinstance(ids, Text)
    return {
        "ids": ids.values,
        "ids_indptr": ids.indptr,
        "ends": ends.astype(np.int64),
        "keys": keys_at(imported, peer, take(pending.far_ids, pending.far[rows])),
        "outgoing": pending.outgoing[rows],
        "tags": pending.tags[rows],
        "times": pending.times[rows],
        "has_edge_ids": pending.has_edge_ids,
    }


def answer_offer(imported: Partition, peer: str, offer: Arrays) -> dict[str, np.ndarray]:
    """The reply to `peer`'s offer: `unknown` marks the edges whose end this owner does not have."""
    return {"unknown": imported.nodes[NODE].book.find(read_offer(imported, peer, offer).keys) < 0}


def _malformed(peer: str, what: str) -> RunError:
    return RunError(f"{peer} sent a malformed message on joining: {what}. Check that it runs this version.")


def _require_vectors(peer: str, arrays: Arrays, dtypes: Mapping[str, type]) -> None:
    if set(arrays) != set(dtypes):
        raise _malformed(peer, f"its arrays are not {', '.join(dtypes)}")
    for name, dtype in dtypes.items():
        array = arrays[name]
        if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype != dtype:
            raise _malformed(peer, f"{name} is not a vector of {np.dtype(dtype)}")


def read_offer(imported: Partition, peer: str, offer: Arrays) -> Offer:
    _require_vectors(peer, offer, _OFFER)
    data, indptr, ends = offer["ids"], offer["ids_indptr"], offer["ends"]
    if len({len(offer[name]) for name in Offer._fields[1:]}) != 1 or len(offer["has_edge_ids"]) != 1:
        raise _malformed(peer, "its arrays differ in length")
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] <= indptr[:-1]).any():
        raise _malformed(peer, "the offsets of its ids are out of order")
    try:
        data.tobytes().decode()
    except UnicodeDecodeError:
        raise _malformed(peer, "its ids are not UTF-8") from None
    if (data[indptr[:-1]] & 0xC0 == 0x80).any():
        raise _malformed(peer, "its ids are not UTF-8")
    if ((ends < 0) | (ends >= len(indptr) - 1)).any() or not np.isfinite(offer["times"]).all():
        raise _malformed(peer, "an end or a time is out of range")
    if bool(offer["has_edge_ids"][0]) != bool(Pending.of(imported).has_edge_ids[0]):
        raise InputError(
            f"Only one of {imported.name} and {peer} imported with data.edge_id, so their edges cannot be "
            "matched. Import both with it, or both without."
        )
    return Offer(Text(indptr, data), ends, offer["keys"], offer["outgoing"] != 0, offer["tags"], offer["times"])


def read_answer(peer: str, answer: Arrays, edges: int) -> np.ndarray:
    _require_vectors(peer, answer, {"unknown": np.bool_})
    if len(answer["unknown"]) != edges:
        raise _malformed(peer, f"it answers for {len(answer['unknown'])} edges, not {edges}")
    return answer["unknown"] != 0
