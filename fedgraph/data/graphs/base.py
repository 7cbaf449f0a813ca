"""Sets of small graphs: molecules from SMILES, TU data sets and lists of PyG's `Data`."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedgraph.data.base import Source
from fedgraph.data.splits import Shares, exact_split, labelled
from fedgraph.data.tables.schema.model import LabelKind
from fedgraph.errors import InputError
from fedgraph.graph.chemistry import deal_groups, scaffolds
from fedgraph.graph.columns import take
from fedgraph.graph.graph import Graph, Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import LABEL, SPLIT, SPLITS, Schema, Target
from fedgraph.graph.small import GRAPH, Forms, SmallGraphs, as_graph
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.settings import Share

log = logging.getLogger(__name__)

SHARES = (0.8, 0.1, 0.1)


@dataclass(frozen=True)
class Request:
    """`trained` is the schema of a model that is to score the graphs: then labels and splits are not read.

    `owner` is the name of a client that imports its own graphs.
    """

    seed: int
    trained: Schema | None = None
    owner: str | None = None


@dataclass(frozen=True)
class Collection:
    """`heads` has a node for each of `graphs`. Without `target` they have no labels."""

    heads: Nodes
    graphs: SmallGraphs
    forms: Forms
    target: Target | None


class GraphSet(Source):
    """A source of small graphs. conf/data/graphs.yaml describes the settings."""

    split: Shares | str | None
    split_by: Literal["random", "scaffold"]
    fraction: Share

    def __post_init__(self) -> None:
        if self.split in ("random", "scaffold"):
            raise InputError(f"data.split gives the shares, or a column. Set data.split_by={self.split} instead.")

    def read(self, request: Request) -> Collection:
        """Only the graphs that `sample` chooses."""
        raise NotImplementedError

    def load(self, seed: int, trained: Schema | None = None, owner: str | None = None) -> Graph:
        request = Request(seed, trained, owner)
        return self.finish(self.read(request), request)

    def sample(self, heads: Nodes, seed: int) -> tuple[np.ndarray, Nodes]:
        """The rows of `fraction` of the graphs, and their heads. A larger fraction includes a smaller one."""
        order = shuffled(node_keys(GRAPH, heads.ids, heads.scopes), stream("fraction", seed))
        rows = np.sort(order[: max(1, round(self.fraction * len(heads)))])
        columns = {name: take(column, rows) for name, column in heads.columns.items()}
        scopes = heads.scopes and take(heads.scopes, rows)
        return rows, Nodes(take(heads.ids, rows), columns, scopes, heads.owner_names)

    def finish(self, found: Collection, request: Request) -> Graph:
        heads, target = found.heads, request.trained.target if request.trained else found.target
        if target is None:
            raise InputError("The graphs have no labels. Give each a y, or name the table's columns in data.label.")
        blank = -1 if target.kind == "class" else np.float32("nan")
        if request.trained:
            shape = () if target.kind == "class" else (len(target.names),)
            labels, flags = np.full((len(heads), *shape), blank), np.zeros(len(heads), np.uint8)
        else:
            labels = np.array(heads.columns[LABEL])
            labels[found.graphs.sizes[:, 0] == 0] = blank
            flags = self._flags(heads, labelled(labels), request.seed)
            parts = ", ".join(f"{np.count_nonzero(flags & flag):,} {name}" for name, flag in SPLITS.items())
            log.info("%s graphs, with labels of the kind %s: %s.", f"{len(heads):,}", target.kind, parts)
        heads = replace(heads, columns=heads.columns | {LABEL: labels, SPLIT: flags})
        return as_graph(heads, found.graphs, target, found.forms)

    def reads_split(self) -> bool:
        """Whether a split that comes with the data is used."""
        if isinstance(self.split, str) and self.split_by != "random":
            raise InputError(f"data.split={self.split} and data.split_by={self.split_by} both split. Choose one.")
        return not isinstance(self.split, tuple) and self.split_by == "random"

    def _flags(self, heads: Nodes, known: np.ndarray, seed: int) -> np.ndarray:
        if SPLIT in heads.columns:
            return np.asarray(heads.columns[SPLIT]) * known
        if isinstance(self.split, str):
            raise InputError(f"This data has no column {self.split}. Give data.split=[train,val,test] as shares.")
        shares, flags = self.split or SHARES, np.zeros(len(known), np.uint8)
        if self.split_by == "random":
            flags[known] = exact_split(node_keys(GRAPH, heads.ids, heads.scopes)[known], shares, seed)
        else:
            room = np.array([*shares, 1 - sum(shares)]) * known.sum()
            parts = deal_groups(scaffolds(heads, "data.split_by")[known], room, stream("split", seed), in_turn=True)
            flags[known] = np.array([*SPLITS.values(), 0])[parts]
        return flags


class Labelling(GraphSet):
    label_kind: LabelKind | None
    classes: tuple[str, ...] | None
