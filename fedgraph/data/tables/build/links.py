"""Edges as owners list them, the rule by which repeats count once, and the copies that a graph stores."""

from dataclasses import dataclass

import numpy as np

from fedgraph.data.relations import unordered_keys
from fedgraph.data.splits import labelled, no_labels, random_split, time_split
from fedgraph.data.tables.schema.model import Part, TableSchema
from fedgraph.data.tables.schema.scaling import scaled_numbers
from fedgraph.graph.columns import Column, Text, concatenate, take
from fedgraph.graph.graph import Edges
from fedgraph.graph.schema import EDGE_ID, FEATURES, LABEL, REVERSED, SPLIT, TIME, WEIGHT, EdgeType

# Columns of links alone. The others are the edges' own: time, weight, split, id and label.
TAG = "tag"  # int64: rows between the same nodes are one edge unless their tags differ
NUMBERS = "numbers"  # float64 [links, part.numeric], unscaled
FLAGS = "flags"  # bool [links, part.flag_count]
AT_SOURCE = "at_source"  # bool: the label goes to the copy at the source's owner, and not at the target's


def blank_columns(part: Part, count: int) -> dict[str, np.ndarray]:
    """The arrays that every owner's links of this relation have, in zeros. Ids and labels come on top."""
    known, columns = part.columns, {}
    if known.time:
        columns[TIME] = np.zeros(count)
    if known.weight:
        columns[WEIGHT] = np.zeros(count, np.float32)
    if known.split:
        columns[SPLIT] = np.zeros(count, np.uint8)
    if part.features:
        columns |= {NUMBERS: np.zeros((count, len(part.numeric))), FLAGS: np.zeros((count, part.flag_count), bool)}
    return columns


def blank_ids(count: int) -> Text:
    return Text(np.zeros(count + 1, np.int64), np.empty(0, np.uint8))


@dataclass(frozen=True, eq=False)
class Links:
    """The rows of one relation, each edge once."""

    sources: np.ndarray
    targets: np.ndarray
    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.columns[name])

    def take(self, rows: np.ndarray) -> "Links":
        return Links(self.sources[rows], self.targets[rows], {k: take(one, rows) for k, one in self.columns.items()})

    def where(self, marks: np.ndarray) -> "Links":
        return self if marks.all() else self.take(np.flatnonzero(marks))

    @staticmethod
    def chain(parts: "list[Links]") -> "Links":
        """With the columns of the first."""
        return Links(
            np.concatenate([one.sources for one in parts]),
            np.concatenate([one.targets for one in parts]),
            {name: concatenate([one.columns[name] for one in parts]) for name in parts[0].columns},
        )

    def distinct(self, symmetric: bool) -> "Links":
        """Each edge once, in an order that the order of the rows cannot change.

        Of its rows, the earliest in time counts, else the first. It takes the first label and id that any of them
        has, and the split that holds it out longest.
        """
        low, high = self.sources, self.targets
        if symmetric:
            low, high = np.minimum(low, high), np.maximum(low, high)
        width = int(high.max(initial=0)) + 1
        dtype = np.int32 if max(width, low.max(initial=0)) < 2**31 else np.int64
        pairs = low.astype(np.int64) * width + high
        if not self.columns or not len(self):
            pairs.sort()
            pairs = pairs[np.diff(pairs, prepend=-1) != 0]
            return Links((pairs // width).astype(dtype), (pairs % width).astype(dtype), self.columns)
        order = np.lexsort([*(self[name] for name in (TIME, TAG) if name in self.columns), pairs])
        first = np.diff(pairs[order], prepend=-1) != 0
        if TAG in self.columns:
            first |= np.diff(self[TAG][order], prepend=0) != 0
        starts = np.flatnonzero(first)
        rows = order[starts]
        columns = self.take(rows).columns
        if SPLIT in columns:
            columns[SPLIT] = np.maximum.reduceat(self[SPLIT][order], starts)
        for name in {LABEL, EDGE_ID} & columns.keys() if len(starts) < len(order) else ():
            column = self.columns[name]
            filled = np.diff(column.indptr) > 0 if isinstance(column, Text) else labelled(self[name])
            found = np.minimum.reduceat(np.where(filled[order], np.arange(len(order)), len(order)), starts)
            columns[name] = take(column, order[np.where(found < len(order), found, starts)])
        if AT_SOURCE in columns:
            columns[AT_SOURCE] = self[AT_SOURCE][rows] ^ (low != self.sources)[rows]
        return Links(low[rows].astype(dtype), high[rows].astype(dtype), columns)


def edge_split(
    links: Links, name: EdgeType, schema: TableSchema, keys: dict[str, np.ndarray], seed: int
) -> np.ndarray | None:
    """By the split column, else by time, else at random if there are labels. Both owners of an edge get the same."""
    if SPLIT in links.columns:
        return links[SPLIT]
    if TIME in links.columns and schema.edge_time_cuts:
        return time_split(links[TIME], schema.edge_time_cuts)
    if LABEL not in links.columns:
        return None
    pairs = unordered_keys(keys[name.source][links.sources], keys[name.target][links.targets])
    return random_split(pairs, schema.shares, seed)


def stored_edges(
    links: Links, name: EdgeType, schema: TableSchema, keys: dict[str, np.ndarray], seed: int
) -> dict[EdgeType, Edges]:
    """The relation's types of edge under a scaled schema. An undirected edge goes both ways, a self-loop once."""
    columns: dict[str, Column] = {}
    if NUMBERS in links.columns:
        columns[FEATURES] = np.hstack([scaled_numbers(links[NUMBERS], schema.edges[name]), links[FLAGS]])
    columns |= {column: links.columns[column] for column in (TIME, WEIGHT, EDGE_ID) if column in links.columns}
    if (flags := edge_split(links, name, schema, keys, seed)) is not None:
        columns[SPLIT] = flags
    symmetric = schema.symmetric(name)
    ahead, back = Links(links.sources, links.targets, columns), Links(links.targets, links.sources, dict(columns))
    twice = links.sources != links.targets if symmetric else np.ones(len(links), bool)
    if LABEL in links.columns:
        labels, blank = links[LABEL], no_labels(links[LABEL], len(links))
        behind = (links[AT_SOURCE] & twice).reshape(-1, *[1] * (labels.ndim - 1))
        ahead.columns[LABEL], back.columns[LABEL] = np.where(behind, blank, labels), np.where(behind, labels, blank)
        if symmetric:
            ahead.columns[REVERSED], back.columns[REVERSED] = ~behind.ravel(), behind.ravel()
    stored = {name: Links.chain([ahead, back.where(twice)]) if symmetric else ahead}
    if schema.reverse and not symmetric:
        stored[name.reverse()] = back
    return {edge_type: Edges(one.sources, one.targets, one.columns) for edge_type, one in stored.items()}
