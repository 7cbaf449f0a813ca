"""The RPCs that draw and look up nodes among all owners without a table of them, and that find the latest time.

Keys are hashes, so their first bits put the nodes of a type into small buckets. From the buckets' sizes a client finds
the bucket that holds the node of any rank in key order, and asks for that bucket alone. Who owns which node changes
nothing. Nodes that must exist by a time are ranked owner by owner instead, each owner's in order of time.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.rpc.client import NodeRefs, RpcClient
from fedgraph.exchange.rpc.server import RequestContext, array_in, check_size, service
from fedgraph.graph.columns import dense
from fedgraph.graph.partition import NodePart, Partition
from fedgraph.graph.schema import TIME
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import offsets, ranges
from fedgraph.transport.channel import CallError, Fault
from fedgraph.transport.wire import Packet, WireError, narrow

DIRECTORY = "census"
HORIZON = "horizon"

_MOST_BITS = 22  # bounds what one call makes an owner compute; past 32 million nodes the buckets grow
_BUCKET_BITS = 3  # a bucket has 4 to 8 nodes on average

_timelines: WeakKeyDictionary[NodePart, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()
_by_position: WeakKeyDictionary[NodePart, KeyTable] = WeakKeyDictionary()
_cache_lock = threading.Lock()


def _timeline(nodes: NodePart) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the own nodes that have a time, in its order, and their times."""
    with _cache_lock:
        if nodes not in _timelines:
            times = dense(nodes.columns[TIME])[: nodes.inside]
            rows = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
            _timelines[nodes] = rows, times[rows]
        return _timelines[nodes]


def _rows_at(nodes: NodePart, positions: np.ndarray) -> np.ndarray:
    """Local ids for positions in the input; -1 for nodes that are not own."""
    with _cache_lock:
        if nodes not in _by_position:
            _by_position[nodes] = KeyTable(nodes.rows)
    return _by_position[nodes].find(positions)


def _first_rows(nodes: NodePart, buckets: np.ndarray, bits: int) -> np.ndarray:
    """Where each bucket starts among the own nodes, which are in key order. The one past the last starts at the end."""
    lowest = ((buckets.astype(np.uint64) << np.uint64(63 - bits) << np.uint64(1)) ^ np.uint64(1 << 63)).view(np.int64)
    return np.where(buckets >> bits, nodes.inside, np.searchsorted(nodes.book.keys[: nodes.inside], lowest))


def _answer(nodes: NodePart, request: Packet, disclose: Callable[[np.ndarray], None]) -> np.ndarray:
    """The counts or keys that a request's `question` asks for. `disclose` is given the local ids that they reveal."""
    question = request.fields.get("question")
    bits = request.fields.get("bits")
    given = request.arrays.get("given")
    if type(bits) is not int or not 0 <= bits <= _MOST_BITS or given is None or given.ndim != 1:
        raise WireError("the request is malformed")
    if question == "sizes":
        return narrow(np.diff(_first_rows(nodes, np.arange(2**bits + 1), bits)))
    if question == "positions":
        rows = nodes.book.find(request.integers("given"))
        if ((rows < 0) | (rows >= nodes.own)).any():
            raise WireError("some of the ids are not among its nodes")
        disclose(rows)
        return narrow(nodes.rows[rows])
    if question == "keys":
        rows = _rows_at(nodes, request.integers("given"))
        disclose(rows[rows >= 0])
        return np.concatenate([np.flatnonzero(rows >= 0), nodes.book.keys[rows[rows >= 0]]])
    if question == "buckets":
        buckets = request.integers("given", below=2**bits)
        starts = _first_rows(nodes, buckets, bits)
        lengths = _first_rows(nodes, buckets + 1, bits) - starts
        check_size(8 * int(lengths.sum()))
        rows = ranges(starts, lengths)
    elif question == "until" and TIME in nodes.columns:
        until = array_in(request, "given", "float64", len(given))
        return narrow(np.where(np.isnan(until), 0, np.searchsorted(_timeline(nodes)[1], until, side="right")))
    elif question == "ranks" and TIME in nodes.columns:
        rows = _timeline(nodes)[0]
        rows = rows[request.integers("given", below=len(rows))]
    else:
        raise WireError("the question is unknown, or needs times that these nodes lack")
    disclose(rows)
    return nodes.book.keys[rows]


@service(DIRECTORY)
def _serve_directory(context: RequestContext, request: Packet) -> Packet:
    name = request.fields.get("type")
    if not isinstance(name, str) or name not in context.partition.nodes:
        raise WireError("there is no such type of node")
    if not context.gate.policy.confirm_ids:
        raise CallError(Fault.WITHHELD, f"{context.gate.name} neither counts nor lists its nodes (policy.confirm_ids)")
    columns = [TIME] if request.fields.get("question") in ("until", "ranks") else []
    if context.partition.nodes[name].own:
        context.gate.permit(name, columns)
    found = _answer(context.partition.nodes[name], request, lambda rows: context.disclose(name, rows, columns))
    return Packet({}, {"found": found})


class NodeDirectory:
    """Finds and draws nodes among those of all owners. Safe for many threads.

    An owner that is skipped has no nodes for a draw. A node's position is its row in the input, as in PyG's `n_id`.

    Args:
        partition: This client's partition.
        peers: The way to the other owners. With None, there are only the own nodes.
    """

    def __init__(self, partition: Partition, peers: RpcClient | None) -> None:
        self._partition = partition
        self._peers = peers
        self._everyone = sorted([partition.index, *(peers.others if peers else ())])
        self._sizes: dict[str, tuple[int, dict[int, np.ndarray]]] = {}
        self._lock = threading.Lock()

    def all_nodes(self, node_type: str) -> NodeRefs:
        """Return every node of `node_type`, in key order."""
        given = dict.fromkeys(self._everyone, np.zeros(1, np.uint8))
        return _in_key_order(self._ask(node_type, "buckets", given))

    def positions(self, node_type: str, nodes: NodeRefs) -> np.ndarray:
        """Return the position of each of the `nodes` of `node_type`, or -1 if its owner is skipped."""
        places = {int(owner): np.flatnonzero(nodes.owners == owner) for owner in np.unique(nodes.owners)}
        given = {owner: nodes.keys[at] for owner, at in places.items()}
        positions = np.full(len(nodes.keys), -1)
        for owner, found in self._ask(node_type, "positions", given, lambda owner: len(given[owner])).items():
            positions[places[owner]] = found
        return positions

    def at(self, node_type: str, positions: np.ndarray) -> NodeRefs:
        """Return the nodes of `node_type` at `positions`, with the owner -1 where there is none.

        All peers hear of the positions that are not this client's.
        """
        nodes = self._partition.nodes[node_type]
        rows = _rows_at(nodes, positions)
        refs = NodeRefs(np.zeros(len(rows), np.int64), np.where(rows >= 0, self._partition.index, -1).astype(np.int32))
        refs.keys[rows >= 0] = nodes.book.keys[rows[rows >= 0]]
        foreign = np.flatnonzero(rows < 0)
        given = dict.fromkeys(self._peers.others if self._peers and len(foreign) else [], positions[foreign])
        for owner, found in self._ask(node_type, "keys", given).items():
            places, keys = found[: len(found) // 2], found[len(found) // 2 :]
            if len(found) % 2 or ((places < 0) | (places >= len(foreign))).any():
                raise RunError(f"The peer {self._partition.clients[owner]} sent a malformed list of nodes.")
            refs.keys[foreign[places]] = keys
            refs.owners[foreign[places]] = owner
        return refs

    def draw(self, node_type: str, shares: np.ndarray) -> NodeRefs:
        """For each of the `shares` in [0, 1), return the node that far through all of `node_type` in key order."""
        bits, sizes = self._bucket_sizes(node_type)
        while True:
            totals = sum(sizes.values(), np.zeros(2**bits, np.int64))
            indptr = offsets(totals)
            if not indptr[-1]:
                raise InputError(f"Negatives are drawn from the nodes of the type {node_type}, and there are none.")
            ranks = (shares * indptr[-1]).astype(np.int64)
            buckets, places = np.unique(np.searchsorted(indptr, ranks, side="right") - 1, return_inverse=True)
            given = {owner: narrow(buckets[size[buckets] > 0]) for owner, size in sizes.items() if size[buckets].any()}
            lengths = {owner: int(sizes[owner][buckets].sum()) for owner in given}
            found = self._ask(node_type, "buckets", given, lengths.get, bits)
            if found.keys() == given.keys():
                at = offsets(totals[buckets])[places] + ranks - indptr[buckets[places]]
                return NodeRefs(*(array[at] for array in _in_key_order(found)))
            sizes = {owner: size for owner, size in sizes.items() if owner in found or owner not in given}

    def draw_until(self, node_type: str, shares: np.ndarray, times: np.ndarray) -> NodeRefs:
        """For each of the `shares` in [0, 1), return a node of `node_type` that exists by its entry in `times`."""
        moments, places = np.unique(times.astype(np.float64), return_inverse=True)
        counts = self._ask(node_type, "until", dict.fromkeys(self._everyone, moments), lambda owner: len(moments))
        while True:
            ends = np.cumsum(list(counts.values()), axis=0)[:, places]
            if not ends[-1].all():
                raise InputError(
                    f"No node of the type {node_type} exists by the time {times[ends[-1] == 0][0]:g}, so no negative "
                    "can be drawn for it. Give no edge a time before those of its ends."
                )
            ranks = (shares * ends[-1]).astype(np.int64)
            which = (ends <= ranks).sum(0)
            ranks -= np.where(which > 0, ends[which - 1, np.arange(len(ranks))], 0)
            owners = np.array(list(counts), np.int32)[which]
            given = {int(owner): narrow(ranks[owners == owner]) for owner in np.unique(owners)}
            found = self._ask(node_type, "ranks", given, {owner: len(asked) for owner, asked in given.items()}.get)
            if found.keys() == given.keys():
                keys = np.empty(len(owners), np.int64)
                for owner, of_owner in found.items():
                    keys[owners == owner] = of_owner
                return NodeRefs(keys, owners)
            counts = {owner: count for owner, count in counts.items() if owner in found or owner not in given}

    def _bucket_sizes(self, node_type: str) -> tuple[int, dict[int, np.ndarray]]:
        """The number of bits that name a bucket, and each owner's [2**bits] sizes. Cached once all have answered."""
        with self._lock:
            if node_type in self._sizes:
                return self._sizes[node_type]
            given = dict.fromkeys(self._everyone, np.zeros(0, np.uint8))
            total = sum(int(size[0]) for size in self._ask(node_type, "sizes", given, lambda owner: 1).values())
            bits = min(max(total.bit_length() - _BUCKET_BITS, 0), _MOST_BITS)
            sizes = self._ask(node_type, "sizes", given, lambda owner: 2**bits, bits)
            found = bits, {owner: size.astype(np.min_scalar_type(-size.max() - 1)) for owner, size in sizes.items()}
            if len(sizes) == len(given):
                self._sizes[node_type] = found
            return found

    def _ask(
        self,
        node_type: str,
        question: str,
        given: dict[int, np.ndarray],
        length: Callable[[int], Any] = lambda owner: None,
        bits: int = 0,
    ) -> dict[int, np.ndarray]:
        """The answers in the owners' order, this client's too. `length` gives that of an owner's, if it is known."""
        fields = {"kind": DIRECTORY, "type": node_type, "question": question, "bits": bits}
        requests = {owner: Packet(fields, {"given": array}) for owner, array in given.items()}
        own = requests.pop(self._partition.index, None)
        most = 2**40 if question in ("sizes", "until", "positions") else None
        found = {}
        if self._peers is not None:
            found = self._peers.ask_owners(requests, lambda reply, owner: reply.integers("found", length(owner), most))
        if own is not None:
            answer = _answer(self._partition.nodes[node_type], own, lambda rows: None)
            found[self._partition.index] = answer.astype(np.int64)
        return dict(sorted(found.items()))


def _in_key_order(keys: dict[int, np.ndarray]) -> NodeRefs:
    joined = np.concatenate([np.empty(0, np.int64), *keys.values()])
    order = np.argsort(joined, kind="stable")
    owners = np.repeat(np.array(list(keys), np.int32), list(map(len, keys.values())))
    return NodeRefs(joined[order], owners[order])


def _latest(partition: Partition) -> float:
    parts: list[Any] = [*partition.nodes.values(), *partition.edges.values()]
    times = [np.asarray(part.columns[TIME]) for part in parts if TIME in part.columns]
    return max((float(np.fmax.reduce(column, initial=-np.inf)) for column in times), default=0)


@service(HORIZON)
def _serve_horizon(context: RequestContext, request: Packet) -> Packet:
    context.gate.permit(None, [TIME])
    return Packet({}, {TIME: np.array(_latest(context.partition), np.float64)})


def _unpack_time(reply: Packet) -> float:
    time = reply.arrays.get(TIME)
    if time is None or time.shape != () or not time < np.inf:
        raise WireError("the time is missing, or is not one number")
    return float(time)


def horizon(partition: Partition, peers: RpcClient | None) -> float:
    """Return the time of the latest event that carries messages, over `partition` and those of the `peers`."""
    times = [_latest(partition)]
    if peers is not None:
        calls = [peers.start(name, Packet({"kind": HORIZON})) for name in partition.clients if name != partition.name]
        times += [time for call in calls if (time := peers.finish(call, _unpack_time)) is not None]
    return max(times)
