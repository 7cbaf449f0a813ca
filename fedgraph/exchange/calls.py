"""Asking about nodes: one call to each of their owners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedgraph.exchange.peers import Peers
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import Schema
from fedgraph.transport.wire import Packet

T = TypeVar("T")

Keys = Mapping[str, np.ndarray]
Places = dict[str, np.ndarray]  # node type -> positions among the nodes asked for


class NodeRefs(NamedTuple):
    """Nodes of one type."""

    keys: np.ndarray
    owners: np.ndarray


def request_for(schema: Schema, keys: Keys, **fields: Any) -> Packet:
    """Types go by their place in the schema, which all clients share."""
    return Packet(fields, {str(i): keys[name] for i, name in enumerate(schema.nodes) if name in keys})


@dataclass(frozen=True)
class Caller:
    """`peers` is None when the partition has no cut edges."""

    partition: Partition
    peers: Peers | None

    def ask(
        self,
        nodes: Mapping[str, NodeRefs],
        wanted: Places,
        most: int,
        request: Callable[..., Packet],
        unpack: Callable[..., T],
        lost: Places,
        beside: Mapping[str, Keys] | None = None,
    ) -> Iterator[tuple[Places, T]]:
        """Send one call to each owner now, and return the replies, in the owners' order, as they are read.

        An owner with more than `most` nodes gets further calls, one at a time. `request` is given an owner's
        keys and, if there are arrays `beside` the nodes, its part of those.
        """
        by_owner: dict[int, Places] = {}
        for node_type, places in wanted.items():
            owners = nodes[node_type].owners[places]
            for owner in np.flatnonzero(np.bincount(owners)):
                by_owner.setdefault(int(owner), {})[node_type] = places[owners == owner]
        if not by_owner:
            return iter(())
        peers, names = self.peers, [self.partition.clients[owner] for owner in sorted(by_owner)]
        assert peers is not None
        waves = zip_longest(*(_portions(by_owner[owner], most) for owner in sorted(by_owner)))

        def packet(places: Places) -> Packet:
            keys = {kind: nodes[kind].keys[at] for kind, at in places.items()}
            if not beside:
                return request(keys)
            return request(keys, {name: {k: of[k][at] for k, at in places.items()} for name, of in beside.items()})

        def start(wave: Sequence[Places | None]) -> list:
            return [(at, peers.start(name, packet(at))) for name, at in zip(names, wave, strict=True) if at]

        def replies(calls: list) -> Iterator[tuple[Places, T]]:
            while calls:
                for places, call in calls:
                    if (reply := peers.finish(call, partial(unpack, asked=places))) is not None:
                        yield places, reply
                        continue
                    peers.skipped(call.peer, sum(map(len, places.values())))
                    for node_type, at in places.items():
                        lost[node_type] = np.concatenate([lost.get(node_type, at[:0]), at])
                calls = start(next(waves, [None] * len(names)))

        return replies(start(next(waves)))

    @property
    def others(self) -> list[int]:
        """The owners that can be called."""
        clients = range(len(self.partition.clients) if self.peers else 0)
        return [owner for owner in clients if owner != self.partition.index]

    def ask_owners(self, requests: Mapping[int, Packet], unpack: Callable[..., T]) -> dict[int, T]:
        """One call to each of these owners. Those that were skipped are left out."""
        peers, replies = self.peers, {}
        if peers is None:
            return {}
        calls = {owner: peers.start(self.partition.clients[owner], packet) for owner, packet in requests.items()}
        for owner, call in calls.items():
            if (reply := peers.finish(call, partial(unpack, owner=owner))) is None:
                peers.skipped(call.peer, 1)
            else:
                replies[owner] = reply
        return replies


def _portions(places: Places, most: int) -> Iterator[Places]:
    if sum(map(len, places.values())) <= most:
        yield places
        return
    for node_type, at in places.items():
        for start in range(0, len(at), most):
            yield {node_type: at[start : start + most]}
