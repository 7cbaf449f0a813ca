"""Scoring given pairs, and listing each node's likeliest links. Every known edge carries messages here."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedgraph.data.pairs import PairList
from fedgraph.errors import InputError
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.book import Book
from fedgraph.graph.columns import take
from fedgraph.graph.keys import node_keys
from fedgraph.kernels.relabel import KeyTable
from fedgraph.models.pairs import LinkHead
from fedgraph.sampling.neighbor import Seeds
from fedgraph.training.encoding import Encoded, Encoding
from fedgraph.training.naming import find_nodes, known_nodes
from fedgraph.training.objectives import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.pairs import Candidates, Scored, Scoring

if TYPE_CHECKING:
    from fedgraph.training.tasks.pairs import PairBench

log = logging.getLogger(__name__)

_TOP = 10
_SCORES_AT_ONCE = 1 << 23


def predict_links(
    bench: "PairBench", objective: Objective, val: dict[str, Any], embed: bool, flag: bool
) -> Predictions:
    site, run = bench.site, bench.run
    view = replace(run.task.view(run, site.partition.schema), hidden=None)
    visible, peers = run.exchange.visible(view.of(site.partition)), site.peers and site.peers.viewing(view)
    asker = Asker(visible, peers, bench.network.columns, int(site.hardware.cache_mb * 2**20))
    if site.query.pairs is not None:
        return _score_pairs(bench, asker, site.query.pairs, objective, val, embed, flag)
    if isinstance(bench.network.head, LinkHead):
        return _list_top(bench, asker, site.query.top or _TOP, objective, embed, flag)
    if site.query.top is not None:
        raise InputError("top= ranks links by whether they exist, and this model learned their labels. Give pairs=.")
    rows = np.flatnonzero(bench.stored.is_primary())
    rows = rows if site.peers else rows[~bench.stored.is_cut()[rows]]
    relation, nodes = bench.relation, bench.partition.nodes
    sources, targets = bench.sources[rows], bench.targets[rows]
    times = None if bench.times is None else bench.times[rows]
    pairs = Candidates(bench.refs(relation.source, sources), bench.refs(relation.target, targets), times, None)
    scored = _scored(bench, asker, pairs, embed, flag)
    ends = {
        "source": take(nodes[relation.source].book.ids, sources),
        "target": take(nodes[relation.target].book.ids, targets),
    }
    columns = ends | objective.predictions(scored.outputs, val)
    return Predictions(None, [], np.arange(len(rows)), columns, scored.embeddings, scored.incomplete)


def _scored(bench: "PairBench", asker: Asker, pairs: Candidates, embed: bool, flag: bool) -> Scored:
    if not len(pairs):
        return Scored(torch.empty(0, len(bench.target.names)), None, None)
    return Scoring(bench, pairs, asker).run(embed, flag)


def _score_pairs(
    bench: "PairBench",
    asker: Asker,
    pairs: PairList,
    objective: Objective,
    val: dict[str, Any],
    embed: bool,
    flag: bool,
) -> Predictions:
    """A pair with an unknown end keeps its row, without a score.

    Where all clients write one file, a pair is its source's owner's, and those unknown go with the first that is not.
    """
    together, index = bench.site.query.together, bench.partition.index
    sources = find_nodes(asker, together, bench.relation.source, pairs.sources, pairs.source_owners, "source")
    targets = find_nodes(asker, together, bench.relation.target, pairs.targets, pairs.target_owners, "target")
    known = (sources.owners >= 0) & (targets.owners >= 0)
    if not known.any():
        raise InputError(f"No pair in {pairs.path} has two ends that are nodes of the graph. Check its columns.")
    writers = np.where(known, sources.owners, sources.owners[known][0])
    rows = np.flatnonzero(writers == index) if together else np.arange(len(known))
    known = known[rows]
    if unknown := np.count_nonzero(~known):
        log.warning("%d pairs in %s name an unknown node, and get no score.", unknown, pairs.path)
    if pairs.times is not None and not bench.timing and 0 in rows[:1]:
        log.warning("This model was trained without times, so those in %s are not used.", pairs.path)
    times = np.full(len(writers), np.inf) if pairs.times is None else pairs.times
    times, at = np.where(np.isfinite(times), np.nextafter(times, -np.inf), np.inf), rows[known]
    near, far = (NodeRefs(end.keys[at, None], end.owners[at, None]) for end in (sources, targets))
    scored = _scored(bench, asker, Candidates(near, far, times[at] if bench.timing else None, None), embed, flag)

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


def _encode(bench: "PairBench", asker: Asker, node_type: str, book: Book, rows: np.ndarray, flag: bool) -> Encoded:
    seeds = Seeds(book.keys[rows], book.owners[rows], np.full(len(rows), np.inf) if bench.timing else None)
    return Encoding(bench, node_type, seeds, asker).run(flag=flag)


def _list_top(bench: "PairBench", asker: Asker, top: int, objective: Objective, embed: bool, flag: bool) -> Predictions:
    """Targets are the nodes that this client can name and reach. Links that exist are left out."""
    relation, head, partition = bench.relation, bench.network.head, bench.partition
    near, together = partition.nodes[relation.source], bench.site.query.together
    ours_named, far = (known_nodes(partition, together, name) for name in (relation.source, relation.target))
    anchors, known = np.argsort(near.rows), len(far) if bench.site.peers else partition.nodes[relation.target].own
    if not len(anchors) or not known:
        return Predictions(None, [], anchors[:0], {"source": [], "target": []}, None, None)
    assert isinstance(head, LinkHead)
    sources = _encode(bench, asker, relation.source, near.book, anchors, flag)
    targets = _encode(bench, asker, relation.target, far, np.arange(known), flag)
    left, right = head.source(sources.rows.to(bench.device)), head.target(targets.rows.to(bench.device))
    taken = [(bench.sources, bench.targets)]
    if relation.source == relation.target:
        taken += [(anchors, anchors)] + [(bench.targets, bench.sources)] * (len(bench.stored.types) == 1)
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
    marks = np.asarray(sources.incomplete)[rows] | np.asarray(targets.incomplete)[chosen] if flag else None
    return Predictions(None, [], near.rows[anchors[rows]].astype(np.int64) * top + ranks, columns, embeddings, marks)
