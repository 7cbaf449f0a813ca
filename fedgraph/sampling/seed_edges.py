"""The edges that a link loader starts from, and the seeds and negatives of a batch of them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs
from fedgraph.exchange.drawing import dense
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLITS, TIME, EdgeType
from fedgraph.graph.views import EdgeSplit
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.negatives import negative_pairs
from fedgraph.sampling.neighbor import Sampling, Seeds, sample_from


class Pairs(NamedTuple):
    """`keys` and `owners` are [2, pairs], sources first. `ids` are what a batch gives as `input_id`.

    `own_times` says that the times are those of the edges themselves, so a batch may see only what is earlier.
    """

    keys: np.ndarray
    owners: np.ndarray
    ids: np.ndarray
    labels: np.ndarray | None
    times: np.ndarray | None
    own_times: bool = False

    def at(self, rows: np.ndarray) -> "Pairs":
        labels, times = (None if array is None else array[rows] for array in self[3:5])
        return Pairs(self.keys[:, rows], self.owners[:, rows], self.ids[rows], labels, times, self.own_times)


def own_pairs(partition: Partition, edge_type: EdgeType, held: EdgeSplit | None, split: str | None) -> Pairs:
    """The edges into own nodes or, if the type has labels, those whose label is here."""
    target, parts = partition.schema.target, []
    labelled = target is not None and target.level == "edge" and target.edge_type == edge_type
    for name in [edge_type, *([edge_type.reverse()] if labelled and edge_type.reverse() in partition.edges else [])]:
        edges, count = partition.edges[name], partition.own_edges(name)
        if labelled and LABEL not in edges.columns:
            continue
        labels, keep = dense(edges.columns[LABEL]) if labelled else None, np.ones(count, bool)
        if labels is not None:
            keep = labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(1)
        if held is not None and split is not None:
            keep &= held.flags(partition, name) & SPLITS[split] > 0
        ends = [(name.source, edges.sources[:count]), (name.target, segment_ids(edges.indptr)[:count])]
        books = [(partition.nodes[end].book, rows) for end, rows in (ends if name == edge_type else ends[::-1])]
        keys, owners = np.stack([b.keys[rows] for b, rows in books]), np.stack([b.owners[rows] for b, rows in books])
        times = dense(edges.columns[TIME]) if TIME in edges.columns else None
        parts.append(Pairs(keys, owners, edges.rows[:count].astype(np.int64), labels, times).at(np.flatnonzero(keep)))
    columns: list[Any] = list(zip(*parts, strict=True))
    rest: list[Any] = [None if of[0] is None else np.concatenate(of) for of in columns[2:5]]
    return Pairs(np.concatenate(columns[0], 1), np.concatenate(columns[1], 1), *rest)


@dataclass(frozen=True)
class Negatives:
    """`amount` for each seed edge: pairs of two random nodes (`binary`), or random targets for its source."""

    mode: Literal["binary", "triplet"] | None
    amount: int

    def check(self, labels: np.ndarray | None) -> None:
        if self.mode not in (None, "binary", "triplet"):
            raise InputError(f"negatives={self.mode} is unknown. Choose binary or triplet.")
        if not isinstance(self.amount, int) or self.amount < 1 or (self.mode is None and self.amount != 1):
            raise InputError("amount is a whole number of negatives for each edge, from 1. It needs negatives= too.")
        if labels is not None and self.mode == "triplet":
            raise InputError("negatives=triplet has no place for labels. Give labels=False, or negatives=binary.")
        if labels is not None and self.mode == "binary" and labels.dtype.kind == "f":
            raise InputError("negatives=binary have no value for labels that are numbers. Give labels=False.")


def around_pairs(
    asker: Asker, edge_type: EdgeType, pairs: Pairs, options: Sampling, wanted: Negatives, seed: int, step: object
) -> tuple[MiniBatch, dict[Any, dict[str, Any]]]:
    """The batch, and PyG's attributes for its seeds. A pair, or a triplet, shares one disjoint subgraph."""
    count, amount, source, target = len(pairs.ids), wanted.amount, edge_type.source, edge_type.target
    ends, groups = [NodeRefs(pairs.keys[i], pairs.owners[i]) for i in (0, 1)], [np.arange(count)] * 2
    times, labels, each = pairs.times, pairs.labels, np.repeat(np.arange(count), amount)
    if wanted.mode is not None:
        anchors = combine(combine(*pairs.keys)[each], np.tile(np.arange(amount), count))
        fixed = NodeRefs(*(array[each] for array in ends[0])) if wanted.mode == "triplet" else None
        drawn = negative_pairs(
            asker, edge_type, anchors, fixed, None if times is None else times[each], seed=seed, step=step
        )
        for end in (1,) if fixed else (0, 1):
            ends[end] = NodeRefs(*map(np.concatenate, zip(ends[end], drawn[end], strict=True)))
            groups[end] = np.concatenate([groups[end], each if fixed else count + np.arange(len(each))])
        if not fixed:
            times = None if times is None else np.concatenate([times, times[each]])
            labels = np.pad(np.ones(count, np.float32) if labels is None else labels + 1, (0, len(each)))
    until = np.nextafter(times, -np.inf) if times is not None and pairs.own_times else times
    given = [Seeds(*end, None if until is None else until[at], at) for end, at in zip(ends, groups, strict=True)]
    seeds = {source: given[0], target: given[1]}
    if source == target:
        joined: list[Any] = [None if of[0] is None else np.concatenate(of) for of in zip(*given, strict=True)]
        seeds[source] = Seeds(*joined)
    batch = sample_from(asker, seeds, options, seed=seed, step=step)
    sources, targets = batch.places[source][: len(groups[0])], batch.places[target][-len(groups[1]) :]

    more: dict[Any, dict[str, Any]] = {source: {}, target: {}, edge_type: {"input_id": pairs.ids}}
    if wanted.mode == "triplet":
        others = targets[count:].reshape(count, amount) if amount > 1 else targets[count:]
        more[source]["src_index"] = sources
        more[target] |= {"dst_pos_index": targets[:count], "dst_neg_index": others, "seed_time": times}
    else:
        more[edge_type] |= {
            "edge_label_index": np.stack([sources, targets]),
            "edge_label": labels,
            "edge_label_time": times,
        }
    return batch, more
