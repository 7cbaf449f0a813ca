"""What owners who imported apart tell each other on joining. Whatever is received is checked first.

An offer lists the cut edges that its sender has with its receiver, by relation and direction. It shows the ids
of the sender's ends, the keys of the receiver's ends, and each edge's id, time, weight, split and features. It
never shows a label. The answer shows which of those ends the receiver does not have.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedgraph.data.tables.build.links import NUMBERS, TAG, Links, blank_columns
from fedgraph.data.tables.join.pending import Pending, flattened, unflattened
from fedgraph.data.tables.schema.model import TableSchema
from fedgraph.errors import InputError, RunError
from fedgraph.graph.columns import Column, Text, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE_ID, SPLIT, SPLITS, TIME, WEIGHT, EdgeType

Arrays = Mapping[str, np.ndarray]


class Way(NamedTuple):
    """A relation's cut edges in one direction, as the owner who lists them sees it."""

    edge_type: EdgeType
    outgoing: bool
    prefix: str

    @property
    def near_type(self) -> str:
        return self.edge_type.source if self.outgoing else self.edge_type.target

    @property
    def far_type(self) -> str:
        return self.edge_type.target if self.outgoing else self.edge_type.source


class Listed(NamedTuple):
    """The `rows` of `Pending.cut` that go one way with one peer. `near` are local ids, and `far` index `Far`."""

    way: Way
    rows: np.ndarray
    near: np.ndarray
    far: np.ndarray


class Offered(NamedTuple):
    """Edge i joins the sender's node `ids[ends[i]]` and the receiver's node with the key `keys[i]`."""

    way: Way
    ids: Text
    ends: np.ndarray
    keys: np.ndarray
    columns: dict[str, Column]


def _ways(schema: TableSchema) -> Iterator[Way]:
    for i, edge_type in enumerate(schema.edges):
        yield from (Way(edge_type, True, f"out{i}."), Way(edge_type, False, f"in{i}."))


def keys_at(schema: TableSchema, node_type: str, owner: str, ids: Text) -> np.ndarray:
    """The keys of `owner`'s nodes."""
    if schema.ids == "global":
        return node_keys(node_type, ids)
    return node_keys(node_type, ids, take(Text.of([owner]), np.zeros(len(ids), np.int64)))


def listed_with(imported: Partition, peer: str, pending: Pending | None = None) -> list[Listed]:
    """The listed edges whose far end belongs to `peer`, in the order of an offer."""
    pending = pending or Pending.of(imported)
    is_peer, found = np.array([name == peer for name in pending.peers.tolist()], bool), []
    for way in _ways(pending.schema):
        links, own = pending.cut[way.edge_type], imported.nodes[way.far_type].own
        near, far = (links.sources, links.targets) if way.outgoing else (links.targets, links.sources)
        rows = np.flatnonzero(np.append(np.zeros(own, bool), is_peer[pending.far[way.far_type].peers])[far])
        found.append(Listed(way, rows, near[rows], far[rows] - own))
    return found


def nodes_listed_with(imported: Partition, peer: str) -> dict[str, np.ndarray]:
    """The local ids of the own nodes that an offer to `peer` names, by type."""
    found = listed_with(imported, peer)
    return {
        name: np.unique(
            np.concatenate([np.empty(0, np.int64), *(one.near for one in found if one.way.near_type == name)])
        )
        for name in imported.nodes
    }


def with_tags(links: Links) -> Links:
    return (
        links
        if TAG in links.columns
        else Links(links.sources, links.targets, links.columns | {TAG: np.zeros(len(links), np.int64)})
    )


def make_offer(imported: Partition, peer: str) -> dict[str, np.ndarray]:
    """What this owner tells `peer`. Every peer gets one, with no edges if none are listed."""
    pending = Pending.of(imported)
    offer = {"edge_ids": pending.edge_ids}
    for way, rows, near, far in listed_with(imported, peer, pending):
        part, links = pending.schema.edges[way.edge_type], with_tags(pending.cut[way.edge_type])
        shown = [TAG, *blank_columns(part, 0), *[EDGE_ID] * bool(part.columns.id)]
        nodes, ends = np.unique(near, return_inverse=True)
        far_ids = take(pending.far[way.far_type].ids, far)
        columns: dict[str, Column] = {
            "ids": take(imported.nodes[way.near_type].book.ids, nodes),
            "ends": ends.astype(np.int64),
            "keys": keys_at(pending.schema, way.far_type, peer, far_ids),
        }
        offer |= flattened(way.prefix, columns | {name: take(links.columns[name], rows) for name in shown})
    return offer


def offered_edges(offer: Arrays) -> int:
    return sum(len(array) for name, array in offer.items() if name.endswith(".keys"))


def find_ends(imported: Partition, peer: str, offered: list[Offered], confirm: bool) -> list[np.ndarray]:
    """The local ids of the own ends in `peer`'s offer, or -1.

    An owner that does not `confirm` ids knows only the ends that it names to that peer itself.
    """
    found = [imported.nodes[one.way.far_type].book.find(one.keys) for one in offered]
    if confirm:
        return found
    named = nodes_listed_with(imported, peer)
    return [np.where(np.isin(ids, named[one.way.far_type]), ids, -1) for one, ids in zip(offered, found, strict=True)]


def answer_offer(imported: Partition, peer: str, offer: Arrays, confirm: bool = True) -> dict[str, np.ndarray]:
    """The reply to `peer`'s offer: `unknown` marks the edges whose end this owner does not have."""
    return {"unknown": np.concatenate(find_ends(imported, peer, read_offer(imported, peer, offer), confirm)) < 0}


def _malformed(peer: str, what: str) -> RunError:
    return RunError(f"{peer} sent a malformed message on joining: {what}. Check that it runs this version.")


def _require_like(peer: str, arrays: Arrays, models: Arrays) -> None:
    if odd := sorted(set(arrays) ^ set(models)):
        raise _malformed(peer, f"the array {odd[0]!r:.40} is {'missing' if odd[0] in models else 'unknown'}")
    for name, model in models.items():
        array = arrays[name]
        if (
            not isinstance(array, np.ndarray)
            or not array.ndim
            or (array.dtype, array.shape[1:]) != (model.dtype, model.shape[1:])
        ):
            raise _malformed(peer, f"{name} does not hold rows of {model.dtype} with the shape {list(model.shape[1:])}")


def _require_text(peer: str, text: Text) -> None:
    data, indptr = text.values, text.indptr
    if not len(indptr) or indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] <= indptr[:-1]).any():
        raise _malformed(peer, "the offsets of its ids are out of order")
    try:
        data.tobytes().decode()
    except UnicodeDecodeError:
        raise _malformed(peer, "its ids are not UTF-8") from None
    if (data[indptr[:-1]] & 0xC0 == 0x80).any():
        raise _malformed(peer, "its ids are not UTF-8")


def _in_range(name: str, values: np.ndarray) -> bool:
    if name == SPLIT:
        return bool(np.isin(values, [0, *SPLITS.values()]).all())
    if name == NUMBERS:
        return not np.isinf(values).any()
    return name not in (TIME, WEIGHT) or bool(np.isfinite(values).all() and (name == TIME or (values >= 0).all()))


def read_offer(imported: Partition, peer: str, offer: Arrays) -> list[Offered]:
    pending, integers, text = Pending.of(imported), np.empty(0, np.int64), Text.of([])
    models = {"edge_ids": pending.edge_ids}
    for way in _ways(pending.schema):
        part = pending.schema.edges[way.edge_type]
        named = {EDGE_ID: text} if part.columns.id else {}
        models |= flattened(way.prefix, {"ids": text, "ends": integers, "keys": integers, TAG: integers})
        models |= flattened(way.prefix, {**blank_columns(part, 0), **named})
    _require_like(peer, offer, models)
    if len(offer["edge_ids"]) != len(pending.edge_ids):
        raise _malformed(peer, "it has another number of relations")
    if (offer["edge_ids"] + pending.edge_ids == 1).any():
        raise InputError(
            f"Only one of {imported.name} and {peer} imported with data.edge_id, so their edges cannot be "
            "matched. Import both with it, or both without."
        )
    found = []
    for way in _ways(pending.schema):
        columns = unflattened(way.prefix, offer)
        for column in columns.values():
            if isinstance(column, Text):
                _require_text(peer, column)
        ids = columns.pop("ids")
        if len({len(column) for column in columns.values()}) != 1:
            raise _malformed(peer, "its arrays differ in length")
        ends, keys = np.asarray(columns.pop("ends")), np.asarray(columns.pop("keys"))
        plain = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
        if ((ends < 0) | (ends >= len(ids))).any() or not all(map(_in_range, plain, plain.values())):
            raise _malformed(peer, "an end, a time or a value is out of range")
        columns |= {name: column.view(np.uint8) != 0 for name, column in plain.items() if column.dtype == bool}
        assert isinstance(ids, Text)
        found.append(Offered(way, ids, ends, keys, columns))
    return found


def read_answer(peer: str, answer: Arrays, edges: int) -> np.ndarray:
    _require_like(peer, answer, {"unknown": np.empty(0, bool)})
    if len(answer["unknown"]) != edges:
        raise _malformed(peer, f"it answers for {len(answer['unknown'])} edges, not {edges}")
    return answer["unknown"] != 0
