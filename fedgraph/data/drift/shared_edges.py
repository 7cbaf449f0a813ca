"""Comparing what two owners say about the edges that both of them list."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from fedgraph.data.drift.findings import FEWEST_ROWS, DriftFinding
from fedgraph.data.drift.rows import flag_spans
from fedgraph.data.tables.build.links import FLAGS, NUMBERS, TAG
from fedgraph.data.tables.join import protocol
from fedgraph.data.tables.join.pending import PendingJoin
from fedgraph.data.tables.schema.model import ENCODING_KEY, Feature, Part
from fedgraph.graph.columns import take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition, in_name_order
from fedgraph.kernels.hashing import KeyTable, combine

# Each pair is the least that is warned of, and the least that is gross.
_SHARE = (0.01, 0.2)  # of the shared edges
_DIFFERENCE = (0.02, 0.2)  # between two numbers, as a share of the larger. Rounding and fees stay below it.

Columns = Mapping[str, np.ndarray]


def check_shared_edges(imported: Partition, peer: str, offer: protocol.Arrays) -> list[DriftFinding]:
    """Compare the features of the edges that an owner and a peer both list under the same id and ends.

    Edges without ids are matched by their features, so that two owners cannot disagree on them.

    Args:
        imported: The owner's partition, as it was imported.
        peer: The other owner's name.
        offer: What that peer offered on joining.
    """
    pending = PendingJoin.of(imported)
    listed = protocol.listed_with(imported, peer, pending)
    offered = protocol.read_offer(imported, peer, offer)
    names = in_name_order((imported.name, peer))
    findings: list[DriftFinding] = []
    for (name, part), has_ids in zip(pending.schema.edges.items(), pending.edge_ids, strict=True):
        if has_ids != 1 or not part.features:
            continue
        ours, our_keys, theirs, their_keys = [], [], [], []
        for way, rows, near, far in (edges for edges in listed if edges.way.edge_type == name and len(edges.rows)):
            ours.append({column: pending.cut[name][column][rows] for column in (TAG, NUMBERS, FLAGS)})
            far_ids = take(pending.far[way.far_type].ids, far)
            our_keys.append(combine(imported.nodes[way.near_type].book.keys[near], node_keys("", far_ids)))
        for edges in (edges for edges in offered if edges.way.edge_type == name and len(edges.keys)):
            theirs.append({column: np.asarray(edges.columns[column]) for column in (TAG, NUMBERS, FLAGS)})
            their_keys.append(combine(edges.keys, node_keys("", take(edges.ids, edges.ends))))
        if ours and theirs:
            own, other = _matched(_chained(ours, our_keys), _chained(theirs, their_keys))
            first, second = (own, other) if names[0] == imported.name else (other, own)
            findings += _disagreements(part, first, second, names)
    return findings


def check_all_shared_edges(partitions: Sequence[Partition]) -> list[DriftFinding]:
    """Compare the shared edges of every two of the `partitions`, if they are imported tables of one schema."""
    findings = []
    tables = [part for part in partitions if part.pending and ENCODING_KEY in part.schema.encoding]
    schemas = {part.name: PendingJoin.of(part).schema.unscaled() for part in tables}
    for one, other in combinations(tables, 2):
        if schemas[one.name] == schemas[other.name] and (one.pending["edge_ids"] == 1).any():
            findings += check_shared_edges(one, other.name, protocol.make_offer(other, one.name))
    return findings


def _chained(parts: Sequence[Columns], ends: Sequence[np.ndarray]) -> Columns:
    """The edges of both directions, with tags that stand for their ids and their `ends`."""
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return columns | {TAG: combine(columns[TAG], np.concatenate(ends))}


def _matched(ours: Columns, theirs: Columns) -> tuple[Columns, Columns]:
    """The edges that both have, in the same order."""
    table = KeyTable()
    _, firsts = table.add(ours[TAG])
    places = table.find(theirs[TAG])
    rows = firsts[places[places >= 0]]
    return {name: of[rows] for name, of in ours.items()}, {name: of[places >= 0] for name, of in theirs.items()}


def _disagreements(part: Part, ours: Columns, theirs: Columns, names: Sequence[str]) -> Iterator[DriftFinding]:
    """A cell that one side leaves empty, or withholds, is no disagreement. Dates may differ, as bookings do."""
    shared = len(ours[TAG])

    def judged(feature: Feature, differing: int, far_apart: int, detail: str = "") -> Iterator[DriftFinding]:
        if differing and differing >= _SHARE[0] * shared:
            gross = far_apart >= max(_SHARE[1] * shared, FEWEST_ROWS)
            what = f"The owners {' and '.join(names)} disagree on the column {feature.column} of their shared edges"
            yield DriftFinding(what, f"{differing:,} of {shared:,} differ{detail}", gross)

    for feature, own, other in zip(part.numeric, ours[NUMBERS].T, theirs[NUMBERS].T, strict=True):
        if feature.type == "date" or feature.column == part.columns.time:
            continue
        gaps, sizes = np.abs(own - other), np.maximum(np.abs(own), np.abs(other))
        differing, far_apart = (gaps > limit * sizes for limit in _DIFFERENCE)
        if differing.any():
            first, second = (np.abs(side[differing]).sum() for side in (own, other))
            larger = names[int(second > first)]
            with np.errstate(divide="ignore"):
                factor = max(first, second) / min(first, second)
            detail = f", and their sum is {factor:,.3g} times as large at {larger}" if 1.5 < factor < np.inf else ""
            yield from judged(feature, differing.sum(), far_apart.sum(), detail)
    for feature, span in flag_spans(part):
        if feature.values:
            own, other = (side[FLAGS][:, span][:, : len(feature.values)] for side in (ours, theirs))
            count = np.count_nonzero(own.any(axis=1) & other.any(axis=1) & (own != other).any(axis=1))
            # A column such as debit or credit is rightly opposite at the two ends, so categories never stop a job.
            yield from judged(feature, int(count), 0)
