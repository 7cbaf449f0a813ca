"""From the ids that a user gives to nodes, whoever owns them.

Scoring given pairs, and listing each node's likeliest links. Every known edge carries messages here.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedgraph.data.pairs import PairList
from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import Text, concatenate, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition, PartitionBook
from fedgraph.kernels.hashing import KeyTable
from fedgraph.models.heads import LinkHead
from fedgraph.sampling.base import Seeds
from fedgraph.sampling.links import all_nodes
from fedgraph.training.inference import Encoding, NodeOutputs
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.pairs import Candidates, PairScorer, PairScores

log = logging.getLogger(__name__)


def known_nodes(partition: Partition, together: Sequence[Partition], node_type: str) -> PartitionBook:
    """The partition's book, followed by the nodes of `together` that it lacks."""
    own = partition.nodes[node_type].book
    books = [own]
    for other in together:
        nodes = other.nodes[node_type]
        if len(new := np.flatnonzero(own.find(nodes.book.keys[: nodes.own]) < 0)):
            owners = np.full(len(new), partition.clients.index(other.name), own.owners.dtype)
            books.append(PartitionBook(nodes.book.keys[new], owners, take(nodes.book.ids, new)))
    return PartitionBook(*(concatenate([getattr(book, name) for book in books]) for name in ("keys", "owners", "ids")))  # type: ignore[arg-type]


def find_nodes(
    dist_graph: DistGraph, together: Sequence[Partition], node_type: str, ids: Text, owners: Text | None, end: str
) -> NodeRefs:
    """An id that is nobody's has the owner -1. An owner's name may be empty where the id is unique."""
    book, wanted = known_nodes(dist_graph.partition, together, node_type), node_keys(node_type, ids)
    named = np.zeros(len(ids), bool) if owners is None else np.diff(owners.indptr) > 0
    bare, rows = node_keys(node_type, book.ids), book.find_ids(ids)
    if not np.array_equal(bare, book.keys):  # ids are per owner
        rows = np.where(named, book.find(node_keys(node_type, ids, owners)), rows)
    distinct, counts = np.unique(bare, return_counts=True)
    doubtful = np.isin(wanted, distinct[counts > 1]) & ~named
    found = NodeRefs(np.append(book.keys, 0)[rows], np.append(book.owners, np.int32(-1))[rows])
    if not together and dist_graph.peers is not None and (rows < 0).any():
        keys = [wanted, np.where(named, node_keys(node_type, ids, owners), 0)]
        for name in dist_graph.partition.clients:
            keys.append(np.where(named, 0, node_keys(node_type, ids, take(Text.of([name]), np.zeros_like(rows)))))
        everyone = _everyone(dist_graph, node_type)
        places = KeyTable(everyone.keys).find(np.concatenate(keys)).reshape(len(keys), -1)
        doubtful |= (places >= 0).sum(axis=0) > 1
        new = (rows < 0) & (places.max(axis=0) >= 0)
        found.keys[new], found.owners[new] = (part[places.max(axis=0)[new]] for part in everyone)
    if doubtful.any():
        (first,) = take(ids, np.flatnonzero(doubtful)[:1]).tolist()
        raise InputError(f"Several owners use the id {first!r}, so the pairs need a column {end}_owner.")
    return found


def _everyone(dist_graph: DistGraph, node_type: str) -> NodeRefs:
    try:
        return all_nodes(dist_graph, node_type)
    except InputError as refusal:
        log.warning("%s finds only its own nodes and their neighbours: %s", dist_graph.partition.name, refusal)
        return NodeRefs(np.empty(0, np.int64), np.empty(0, np.int32))


if TYPE_CHECKING:
    from fedgraph.training.tasks.pairs import PairData


_TOP = 10
_SCORES_AT_ONCE = 1 << 23


def predict_links(
    data: "PairData", objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool
) -> Predictions:
    context, run = data.context, data.run
    view = replace(run.task.view(run, context.partition.schema), hidden=None)
    visible, peers = run.exchange.visible(view.of(context.partition)), context.peers and context.peers.viewing(view)
    dist_graph = DistGraph(visible, peers, data.network.columns, int(context.hardware.cache_mb * 2**20))
    if context.query.pairs is not None:
        return _score_pairs(data, dist_graph, context.query.pairs, objective, val, embed, mark_incomplete)
    if isinstance(data.network.head, LinkHead):
        return _list_top(data, dist_graph, context.query.top or _TOP, objective, embed, mark_incomplete)
    if context.query.top is not None:
        raise InputError("top= ranks links by whether they exist, and this model learned their labels. Give pairs=.")
    rows = np.flatnonzero(data.stored.is_primary())
    rows = rows if context.peers else rows[~data.stored.is_cut()[rows]]
    relation, nodes = data.relation, data.partition.nodes
    sources, targets = data.sources[rows], data.targets[rows]
    times = None if data.times is None else data.times[rows]
    pairs = Candidates(data.refs(relation.source, sources), data.refs(relation.target, targets), times, None)
    scored = _scored(data, dist_graph, pairs, embed, mark_incomplete)
    ends = {
        "source": take(nodes[relation.source].book.ids, sources),
        "target": take(nodes[relation.target].book.ids, targets),
    }
    columns = ends | objective.predictions(scored.outputs, val)
    return Predictions(None, [], np.arange(len(rows)), columns, scored.embeddings, scored.incomplete)


def _scored(
    data: "PairData", dist_graph: DistGraph, pairs: Candidates, embed: bool, mark_incomplete: bool
) -> PairScores:
    if not len(pairs):
        return PairScores(torch.empty(0, len(data.target.names)), None, None)
    return PairScorer(data, pairs, dist_graph).run(embed, mark_incomplete)


def _score_pairs(
    data: "PairData",
    dist_graph: DistGraph,
    pairs: PairList,
    objective: Objective,
    val: dict[str, Any],
    embed: bool,
    mark_incomplete: bool,
) -> Predictions:
    """A pair with an unknown end keeps its row, without a score.

    Where all clients write one file, a pair is its source's owner's, and those unknown go with the first that is not.
    """
    together, index = data.context.query.together, data.partition.index
    sources = find_nodes(dist_graph, together, data.relation.source, pairs.sources, pairs.source_owners, "source")
    targets = find_nodes(dist_graph, together, data.relation.target, pairs.targets, pairs.target_owners, "target")
    known = (sources.owners >= 0) & (targets.owners >= 0)
    if not known.any():
        raise InputError(f"No pair in {pairs.path} has two ends that are nodes of the graph. Check its columns.")
    writers = np.where(known, sources.owners, sources.owners[known][0])
    rows = np.flatnonzero(writers == index) if together else np.arange(len(known))
    known = known[rows]
    if unknown := np.count_nonzero(~known):
        log.warning("%d pairs in %s name an unknown node, and get no score.", unknown, pairs.path)
    if pairs.times is not None and not data.timing and 0 in rows[:1]:
        log.warning("This model was trained without times, so those in %s are not used.", pairs.path)
    times = np.full(len(writers), np.inf) if pairs.times is None else pairs.times
    times, at = np.where(np.isfinite(times), np.nextafter(times, -np.inf), np.inf), rows[known]
    near, far = (NodeRefs(end.keys[at, None], end.owners[at, None]) for end in (sources, targets))
    scored = _scored(
        data, dist_graph, Candidates(near, far, times[at] if data.timing else None, None), embed, mark_incomplete
    )

    def spread(values: Any) -> Any:
        values = np.asarray(values, None if isinstance(values, np.ndarray) else object)
        gap = {"f": np.nan, "b": True}.get(values.dtype.kind)
        full = np.full((len(rows), *values.shape[1:]), gap, object if gap is None else values.dtype)
        full[known] = values
        return full.tolist() if gap is None else full

    columns = {"source": take(pairs.sources, rows), "target": take(pairs.targets, rows)}
    columns |= {name: spread(values) for name, values in objective.predictions(scored.outputs, val).items()}
    embeddings, marks = (None if part is None else spread(part) for part in (scored.embeddings, scored.incomplete))
    return Predictions(None, [], rows, columns, embeddings, marks)


def _encode(
    data: "PairData",
    dist_graph: DistGraph,
    node_type: str,
    book: PartitionBook,
    rows: np.ndarray,
    mark_incomplete: bool,
) -> NodeOutputs:
    seeds = Seeds(book.keys[rows], book.owners[rows], np.full(len(rows), np.inf) if data.timing else None)
    return Encoding(data, node_type, seeds, dist_graph).run(mark_incomplete=mark_incomplete)


def _list_top(
    data: "PairData", dist_graph: DistGraph, top: int, objective: Objective, embed: bool, mark_incomplete: bool
) -> Predictions:
    """Targets are the nodes that this client can name and reach. Links that exist are left out."""
    relation, head, partition = data.relation, data.network.head, data.partition
    near, together = partition.nodes[relation.source], data.context.query.together
    ours_named, far = (known_nodes(partition, together, name) for name in (relation.source, relation.target))
    anchors, known = np.argsort(near.rows), len(far) if data.context.peers else partition.nodes[relation.target].own
    if not len(anchors) or not known:
        return Predictions(None, [], anchors[:0], {"source": [], "target": []}, None, None)
    assert isinstance(head, LinkHead)
    sources = _encode(data, dist_graph, relation.source, near.book, anchors, mark_incomplete)
    targets = _encode(data, dist_graph, relation.target, far, np.arange(known), mark_incomplete)
    left, right = head.source(sources.rows.to(data.device)), head.target(targets.rows.to(data.device))
    taken = [(data.sources, data.targets)]
    if relation.source == relation.target:
        taken += [(anchors, anchors)] + [(data.targets, data.sources)] * (len(data.stored.types) == 1)
    ours, theirs = (np.concatenate(ends) for ends in zip(*taken, strict=True))
    usable = (ours < near.own) & (theirs < known)
    ours, theirs = np.argsort(anchors)[ours[usable]], theirs[usable].astype(np.int64)
    best, size = [], max(1, _SCORES_AT_ONCE // known)
    for start in range(0, len(anchors), size):
        scores = (left[start : start + size] @ right.T + head.bias).cpu()
        inside = (ours >= start) & (ours < start + size)
        scores[ours[inside] - start, theirs[inside]] = -torch.inf
        best.append(scores.topk(min(top, known), dim=1))
    values, chosen = (torch.cat(part).numpy() for part in zip(*best, strict=True))
    rows, ranks = np.nonzero(values > -np.inf)
    chosen = chosen[rows, ranks]
    columns: dict[str, Any] = {"source": take(near.book.ids, anchors[rows]), "target": take(far.ids, chosen)}
    columns |= {"rank": ranks + 1, **objective.predictions(torch.from_numpy(values[rows, ranks, None]), {})}
    if any(len(KeyTable(node_keys("", book.ids))) < len(book) for book in (ours_named, far)):
        columns["source_owner"] = owner_names(partition, relation.source, anchors[rows])
        columns["target_owner"] = owner_names(partition, relation.target, chosen, far)
    embeddings = np.concatenate([sources.rows.numpy()[rows], targets.rows.numpy()[chosen]], axis=1) if embed else None
    marks = np.asarray(sources.incomplete)[rows] | np.asarray(targets.incomplete)[chosen] if mark_incomplete else None
    return Predictions(None, [], near.rows[anchors[rows]].astype(np.int64) * top + ranks, columns, embeddings, marks)
