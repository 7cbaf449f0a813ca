"""What a run would send from one partition, worked out from that partition alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedgraph.data.tables.join.pending import Pending
from fedgraph.data.tables.join.protocol import listed_with
from fedgraph.exchange.base import ACTIVATIONS, AGGREGATES, FEATURES, NONE
from fedgraph.exchange.privacy.ledger_file import distinct
from fedgraph.federation.client.blanking import blanked, withheld_columns
from fedgraph.federation.client.policy import Consent, check_names
from fedgraph.federation.config import ClientRunConfig
from fedgraph.graph import schema as names
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.partition import Partition, in_name_order
from fedgraph.graph.small import holds_small_graphs
from fedgraph.kernels.segments import segment_ids
from fedgraph.training.weights import Weights
from fedgraph.transport.channel import SERVER

Marks = dict[str, np.ndarray]  # node type -> a mark for each own node


class CutEnds(NamedTuple):
    """Cut edges with one peer: the local ids of the own ends, and numbers for the far ends."""

    node_type: str
    near: np.ndarray
    far: np.ndarray


@dataclass(frozen=True)
class Item:
    """`nodes` and `bytes` are upper bounds, where they are known. `bytes` counts values, without keys and headers."""

    to: str
    what: str
    when: str
    nodes: int | None = None
    bytes: int | None = None


@dataclass(frozen=True)
class Preview:
    """`refusals` stop the run at its start. `obstacles` may stop it later, unless it skips what is withheld."""

    items: list[Item]
    refusals: list[str]
    obstacles: list[str]
    notes: list[str]


def _cuts(partition: Partition) -> dict[str, list[CutEnds]]:
    cuts: dict[str, list[CutEnds]] = {}
    if holds_small_graphs(partition.schema):
        return cuts
    if partition.pending:
        pending = Pending.of(partition)
        for peer in pending.peers.tolist():
            listed = listed_with(partition, peer, pending)
            cuts[peer] = [CutEnds(one.way.near_type, one.near, one.far) for one in listed if len(one.near)]
    for edge_type, edges in partition.edges.items():
        sources = edges.sources[: partition.own_edges(edge_type)]
        places = np.flatnonzero(sources >= partition.nodes[edge_type.source].own)
        near, far = np.searchsorted(edges.indptr, places, side="right") - 1, sources[places]
        owners = partition.nodes[edge_type.source].book.owners[far]
        for owner in np.unique(owners):
            theirs = owners == owner
            cuts.setdefault(partition.clients[owner], []).append(CutEnds(edge_type.target, near[theirs], far[theirs]))
    others = () if partition.pending else set(partition.clients) - {partition.name}
    return {peer: cuts.get(peer, []) for peer in in_name_order({*cuts, *others})}


def _two_way(partition: Partition) -> bool:
    """Whether edges are stored from both ends, as far as the inner ones show. Only then are outgoing ones known."""
    for edge_type, edges in partition.edges.items():
        if edge_type.reverse() in partition.edges:
            continue
        count, own = partition.own_edges(edge_type), partition.nodes[edge_type.target].own
        if edge_type.source != edge_type.target:
            if not any(
                (other.source, other.target) == (edge_type.target, edge_type.source) for other in partition.edges
            ):
                return False
            continue
        sources, targets = edges.sources[:count].astype(np.int64), segment_ids(edges.indptr)[:count].astype(np.int64)
        sources, targets = sources[sources < own], targets[sources < own]
        if not np.array_equal(np.unique(sources * own + targets), np.unique(targets * own + sources)):
            return False
    return True


def _ends(partition: Partition, cuts: list[CutEnds], everything: bool = False) -> Marks:
    marks = {name: np.full(nodes.own, everything) for name, nodes in partition.nodes.items()}
    for cut in cuts:
        marks[cut.node_type][cut.near] = True
    return marks


def _reach(partition: Partition, first: Marks, others: Marks, hops: int) -> Marks:
    """Own nodes within `hops` of a peer's. From the second hop on, it may come in by way of a third client."""
    marks = first
    for _ in range(hops - 1):
        wider = {name: marked | others[name] for name, marked in marks.items()}
        for edge_type, edges in partition.edges.items():
            degrees = np.diff(edges.indptr[: len(marks[edge_type.target]) + 1])
            sources = edges.sources[: degrees.sum()][np.repeat(marks[edge_type.target], degrees)]
            wider[edge_type.source][sources[sources < len(wider[edge_type.source])]] = True
        marks = wider
    return marks


def _count(marks: Marks) -> int:
    return sum(int(marked.sum()) for marked in marks.values())


def _row_bytes(partition: Partition, node_type: str, rows: np.ndarray) -> int:
    column = partition.nodes[node_type].columns.get(names.FEATURES)
    if isinstance(column, SparseRows):
        return int(np.diff(column.indptr)[rows].sum()) * (4 + np.min_scalar_type(column.width).itemsize)
    return 0 if column is None else len(rows) * np.asarray(column)[:1].nbytes


class _Forecast:
    def __init__(self, partition: Partition, plan: ClientRunConfig) -> None:
        self.partition, self.plan, self.cuts = partition, plan, _cuts(partition)
        self.blind = not _two_way(partition)

    def for_peer(self, peer: str) -> tuple[list[Item], Marks]:
        way = {FEATURES: self._features, AGGREGATES: self._aggregates, ACTIVATIONS: self._activations}
        items, marks = way.get(self.plan.exchange.name, self._unknown)(peer)
        if self.partition.pending:
            ends = _ends(self.partition, self.cuts[peer])
            items.insert(
                0, Item(peer, "the cut edges that you list with it, with your ends' ids", "once", _count(ends))
            )
            marks = {name: marked | ends[name] for name, marked in marks.items()}
        return items, marks

    def _unknown(self, peer: str) -> tuple[list[Item], Marks]:
        marks = _ends(self.partition, [], everything=True)
        return [Item(peer, f"whatever exchange={self.plan.exchange.name} sends", "each round", _count(marks))], marks

    def _features(self, peer: str) -> tuple[list[Item], Marks]:
        partition, plan = self.partition, self.plan
        # Negatives and walks can land anywhere.
        if self.blind or plan.task.name not in ("node", "edge") or plan.trainer.name == "saint":
            marks = _ends(partition, [], everything=True)
        else:
            others = _ends(partition, [cut for name, cuts in self.cuts.items() if name != peer for cut in cuts])
            hops = plan.model.layers + (plan.task.name == "edge")
            marks = _reach(partition, _ends(partition, self.cuts[peer]), others, hops)
        size = sum(_row_bytes(partition, name, np.flatnonzero(marked)) for name, marked in marks.items())
        return [
            Item(peer, "feature rows, as they are", "once if cached", _count(marks), size),
            Item(peer, "neighbour lists, with any edge features and times", "each round"),
        ], marks

    def _aggregates(self, peer: str) -> tuple[list[Item], Marks]:
        settings, marks = self.plan.exchange.plain(), _ends(self.partition, [])
        if self.blind and settings["min_group"] == 1:
            return self._unknown(peer)
        sums = withheld = single = size = 0
        for node_type, near, far in self.cuts[peer]:
            far, near = np.unique(np.stack([far, near]), axis=1)
            sizes = np.unique(far, return_counts=True)[1]
            kept = sizes >= settings["min_group"]
            members = near[np.repeat(kept, sizes)]
            marks[node_type][members] = True
            sums, withheld, single = sums + kept.sum(), withheld + (~kept).sum(), single + (sizes[kept] == 1).sum()
            spec = self.partition.schema.nodes[node_type].get(names.FEATURES)
            dense = 4 * math.prod(spec.shape) * int(kept.sum()) if spec else 0
            sparse = spec and spec.layout == "sparse" and not settings["noise"]
            size += _row_bytes(self.partition, node_type, members) if sparse else dense
        what = f"{sums:,} {'noisy ' if settings['noise'] else ''}sums of feature rows"
        what += f", {single:,} of them of a single row" if single else ""
        what += f" ({withheld:,} smaller groups are withheld)" if withheld else ""
        return [Item(peer, what, "once", _count(marks), size)], marks

    def _activations(self, peer: str) -> tuple[list[Item], Marks]:
        marks = _ends(self.partition, self.cuts[peer], everything=self.blind)
        plan, size = self.plan, None
        if not self.blind and plan.task.name == "node" and plan.model.name in ("sage", "gcn"):
            # A sum for each far end in training and in evaluation, and a gradient for each own end.
            rows = sum(2 * len(np.unique(cut.far)) + len(np.unique(cut.near)) for cut in self.cuts[peer])
            width = max(plan.model.plain()["hidden"], len(plan.task.target(self.partition.schema).names))
            size = 4 * rows * width * plan.model.layers
        what = "hidden messages, and gradients that betray training labels"
        return [Item(peer, what, "each round", _count(marks), size)], marks


def _for_server(partition: Partition, terms: Consent, plan: ClientRunConfig) -> Iterator[Item]:
    policy, weights = terms.policy, Weights.of(plan.network(partition.schema).module)
    yield Item(SERVER, "the schema, and counts of nodes, edges and examples", "once")
    if partition.pending and not holds_small_graphs(partition.schema):
        yield Item(SERVER, "sums of the numeric columns that the schema does not scale", "once")
    if policy.show_labels:
        yield Item(SERVER, "counts or sums of the training labels", "once")
    privacy = plan.privacy
    how = "masked" if privacy.secure_aggregation else "in the clear"
    how += ", for a sum that the server adds noise to" if privacy.dp.on else ""
    values = sum(array.size for part in (weights.parameters, weights.buffers) for array in part.values())
    yield Item(SERVER, f"an update of {values:,} numbers, {how}", "each round")
    if policy.shows_metrics:
        yield Item(SERVER, "the loss, and sums and histograms of scores", "each round")


def preview(partition: Partition, terms: Consent, plan: ClientRunConfig, told: dict[str, np.ndarray]) -> Preview:
    """`told` holds the keys that already count towards `policy.max_rows`."""
    check_names(terms, partition)
    policy, exchange = terms.policy, plan.exchange.name
    partition = blanked(partition, columns := policy.listed("columns"))
    refusals = [] if exchange in (NONE, *terms.allowed) else [f"it needs allow={exchange}"]
    found = Preview(list(_for_server(partition, terms, plan)), [*refusals, *terms.objections(plan)], [], [])
    if exchange == NONE or plan.task.name == "graph":
        return found
    forecast, total = _Forecast(partition, plan), _ends(partition, [])
    for peer, cuts in forecast.cuts.items():
        items, marks = forecast.for_peer(peer)
        if policy.admits("peers", peer):
            found.items.extend(items if _count(marks) else [])
            total = {name: marked | marks[name] for name, marked in total.items()}
        elif cuts or _count(marks) or partition.pending or plan.exchange.in_step:  # the last two call every peer
            found.obstacles.append(f"the run calls for {peer}, which policy.peers does not list")
    for name, marked in total.items():
        if marked.any() and not policy.admits("node_types", name):
            found.obstacles.append(
                f"peers may ask about {marked.sum():,} {name} nodes, a type not in policy.node_types"
            )
    keys = {name: partition.nodes[name].book.keys[np.flatnonzero(marked)] for name, marked in total.items()}
    after = sum(map(len, distinct([keys, told]).values()))
    if policy.max_rows is not None and after > policy.max_rows:
        found.obstacles.append(f"peers may come to {after:,} nodes, and policy.max_rows is {policy.max_rows:,}")
    for name in sorted(withheld_columns(partition.schema, columns)) if exchange == FEATURES else ():
        found.obstacles.append(f"peers may ask for the column {name}, which policy.columns does not list")
    found.notes.append(f"In all, peers are told about at most {_count(total):,} of its nodes.")
    if forecast.blind:
        found.notes.append(
            "Some edges run one way, and only their target's owner knows them, so any node may be asked for."
        )
    if partition.pending:
        found.notes.append("The figures cover the cut edges that you list. A peer may list more.")
    return found
