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
from fedgraph.graph.columns import Text, take
from fedgraph.graph.keys import node_keys
from fedgraph.kernels.relabel import KeyTable
from fedgraph.models.pairs import LinkHead
from fedgraph.sampling.neighbor import Seeds
from fedgraph.training.encoding import Encoded, Encoding
from fedgraph.training.objectives import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.pairs import Candidates, Scoring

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
    ends = bench.sources[rows], bench.targets[rows]
    return _scored(bench, asker, *ends, None if bench.times is None else bench.times[rows], objective, val, embed, flag)


def _scored(
    bench: "PairBench",
    asker: Asker,
    sources: np.ndarray,
    targets: np.ndarray,
    times: np.ndarray | None,
    objective: Objective,
    val: dict[str, Any],
    embed: bool,
    flag: bool,
) -> Predictions:
    relation, nodes = bench.relation, bench.partition.nodes
    if not len(sources):
        return Predictions(None, [], sources, {"source": [], "target": []}, None, None)
    pairs = Candidates(bench.refs(relation.source, sources), bench.refs(relation.target, targets), times, None)
    scored = Scoring(bench, pairs, asker).run(embed, flag)
    ends = {
        "source": take(nodes[relation.source].book.ids, sources),
        "target": take(nodes[relation.target].book.ids, targets),
    }
    columns = ends | objective.predictions(scored.outputs, val)
    return Predictions(None, [], np.arange(len(sources)), columns, scored.embeddings, scored.incomplete)


def _find(bench: "PairBench", node_type: str, ids: Text, owners: Text | None, end: str) -> np.ndarray:
    book = bench.partition.nodes[node_type].book
    if owners is not None and ((found := book.find(node_keys(node_type, ids, owners))) >= 0).any():
        return found
    if len(KeyTable(node_keys("", book.ids))) < len(book):
        raise InputError(f"Several owners use the same ids, so the pairs need a column {end}_owner.")
    return book.find_ids(ids)


def _score_pairs(
    bench: "PairBench",
    asker: Asker,
    pairs: PairList,
    objective: Objective,
    val: dict[str, Any],
    embed: bool,
    flag: bool,
) -> Predictions:
    """A pair with an end that this client does not know keeps its row, without a score."""
    sources = _find(bench, bench.relation.source, pairs.sources, pairs.source_owners, "source")
    targets = _find(bench, bench.relation.target, pairs.targets, pairs.target_owners, "target")
    known = np.flatnonzero((sources >= 0) & (targets >= 0))
    if not len(known):
        raise InputError(f"No pair in {pairs.path} has two ends that {bench.partition.name} knows. Check its columns.")
    if len(known) < len(sources):
        log.warning("%d pairs in %s name an unknown node, and get no score.", len(sources) - len(known), pairs.path)
    if pairs.times is not None and not bench.timing:
        log.warning("This model was trained without times, so those in %s are not used.", pairs.path)
    times = np.full(len(sources), np.inf) if pairs.times is None else np.nextafter(pairs.times, -np.inf)
    at = times[known] if bench.timing else None
    found = _scored(bench, asker, sources[known], targets[known], at, objective, val, embed, flag)

    def spread(values: Any) -> Any:
        values = np.asarray(values, None if isinstance(values, np.ndarray) else object)
        gap = {"f": np.nan, "b": True}.get(values.dtype.kind)
        full = np.full((len(sources), *values.shape[1:]), gap, values.dtype)
        full[known] = values
        return full.tolist() if full.dtype == object else full

    columns = {"source": pairs.sources, "target": pairs.targets}
    columns |= {name: spread(values) for name, values in found.columns.items() if name not in columns}
    embeddings, marks = (None if part is None else spread(part) for part in (found.embeddings, found.incomplete))
    return Predictions(None, [], np.arange(len(sources)), columns, embeddings, marks)


def _encode(bench: "PairBench", asker: Asker, node_type: str, rows: np.ndarray, flag: bool) -> Encoded:
    refs: NodeRefs = bench.refs(node_type, rows)
    seeds = Seeds(refs.keys[:, 0], refs.owners[:, 0], np.full(len(rows), np.inf) if bench.timing else None)
    return Encoding(bench, node_type, seeds, asker).run(flag=flag)


def _list_top(bench: "PairBench", asker: Asker, top: int, objective: Objective, embed: bool, flag: bool) -> Predictions:
    """Targets are the nodes that this client knows: its own and its halo. Links that exist are left out."""
    relation, head, partition = bench.relation, bench.network.head, bench.partition
    near, far = partition.nodes[relation.source], partition.nodes[relation.target]
    anchors, known = np.argsort(near.rows), len(far.book) if bench.site.peers else far.own
    if not len(anchors) or not known:
        return Predictions(None, [], anchors[:0], {"source": [], "target": []}, None, None)
    assert isinstance(head, LinkHead)
    sources = _encode(bench, asker, relation.source, anchors, flag)
    targets = _encode(bench, asker, relation.target, np.arange(known), flag)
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
    columns = {"source": take(near.book.ids, anchors[rows]), "target": take(far.book.ids, chosen), "rank": ranks + 1}
    columns |= objective.predictions(torch.from_numpy(values[rows, ranks, None]), {})
    if any(len(KeyTable(node_keys("", of.book.ids))) < len(of.book) for of in (near, far)):
        columns["source_owner"] = owner_names(partition, relation.source, anchors[rows])
        columns["target_owner"] = owner_names(partition, relation.target, chosen)
    embeddings = np.concatenate([sources.rows.numpy()[rows], targets.rows.numpy()[chosen]], axis=1) if embed else None
    marks = np.asarray(sources.incomplete)[rows] | np.asarray(targets.incomplete)[chosen] if flag else None
    return Predictions(None, [], near.rows[anchors[rows]].astype(np.int64) * top + ranks, columns, embeddings, marks)
