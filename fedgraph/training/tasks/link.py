"""Links that the graph does not show: whether they exist, or what label they would have."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fedgraph.data.preparation import Shares, labelled
from fedgraph.errors import InputError
from fedgraph.exchange import FEATURES, NONE
from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS, EdgeType, Schema, Target
from fedgraph.graph.views import EdgeSplit, View
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.relabel import KeyTable
from fedgraph.models import Network
from fedgraph.models.pairs import LabelHead, LinkHead
from fedgraph.sampling.negatives import negatives
from fedgraph.settings import Count, suggest
from fedgraph.training.link_prediction import predict_links
from fedgraph.training.objectives import Objective
from fedgraph.training.objectives.links import Links
from fedgraph.training.prediction import Predictions
from fedgraph.training.tasks import tasks
from fedgraph.training.tasks.edge import edge_labels
from fedgraph.training.tasks.pairs import Candidates, PairBench, PairTask, StoredEdges
from fedgraph.training.workbench import Site, Workbench

if TYPE_CHECKING:
    from fedgraph.training.learning import Learning

_SHARES = (0.85, 0.05, 0.10)
_REDRAWS = 2


@tasks.register("link")
class LinkTask(PairTask):
    """Without labels, an example lies with its source's owner if it can, and a negative replaces the far end."""

    edge_type: str | None
    negatives: Literal["auto", "binary", "triplet", "none"]
    amount: Count
    ranked: Count
    hits: tuple[Count, ...]
    split: Shares | str | None

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        if run.exchange.name not in (FEATURES, NONE):
            raise InputError(
                f"task=link needs exchange=features or none, not {run.exchange.name}: "
                "a negative is a node that no cut edge leads to."
            )
        if self.hits and max(self.hits) > self.ranked:
            raise InputError(f"task.hits={list(self.hits)} goes past task.ranked={self.ranked}. Raise task.ranked.")

    def relation(self, schema: Schema) -> EdgeType:
        named = {name.relation: name for name in schema.edge_columns if not name.is_reverse}
        named |= {"/".join(name): name for name in schema.edge_columns if not name.is_reverse}
        if self.edge_type is not None:
            if self.edge_type not in named:
                hint = suggest(self.edge_type, list(named))
                raise InputError(f"task.edge_type={self.edge_type} is unknown.{hint} Choose from {', '.join(named)}.")
            if sum(name.relation == self.edge_type for name in schema.edge_columns) < 2:
                return named[self.edge_type]
        elif schema.target is not None and schema.target.edge_type is not None:
            return schema.target.edge_type
        elif len(set(named.values())) == 1:
            return next(iter(named.values()))
        options = ", ".join(name for name in named if "/" in name) or "none: the graph has no edges"
        raise InputError(f"Set task.edge_type to the type of link to predict. The types are {options}.")

    def is_labelled(self, schema: Schema) -> bool:
        """Whether the links' labels are learned, in place of their existence."""
        has_labels = schema.target is not None and schema.target.edge_type == self.relation(schema)
        if self.negatives == "none" and not has_labels:
            raise InputError("task.negatives=none needs labels on the links, and these have none. Set data.label.")
        return has_labels and self.negatives in ("auto", "none")

    def target(self, schema: Schema) -> Target:
        if schema.target is not None and schema.target.level == "graph":
            raise InputError("task=link needs one large graph, and this data holds many small ones. Set task=graph.")
        relation = self.relation(schema)
        if schema.target is not None and self.is_labelled(schema):
            return schema.target
        return Target(node_type=relation.target, kind="class", names=("link",), level="edge", edge_type=relation)

    def head(self, schema: Schema, width: int) -> LinkHead | LabelHead:
        relation = self.relation(schema)
        if self.is_labelled(schema):
            return LabelHead(width, 0, len(self.target(schema).names))
        return LinkHead(width, relation.reverse() in schema.edge_columns or relation.source != relation.target)

    def edge_split(self, run: "Learning", schema: Schema) -> EdgeSplit:
        train, val, test = self.split if isinstance(self.split, tuple) else _SHARES
        return EdgeSplit(edge_type=self.relation(schema), shares=(train, val, test), seed=run.held_out_seed)

    def view(self, run: "Learning", schema: Schema) -> View:
        return replace(super().view(run, schema), hidden=self.edge_split(run, schema))

    def labels(self, run: "Learning", partition: Partition) -> np.ndarray:
        stored = StoredEdges(partition, self.relation(partition.schema))
        if self.is_labelled(partition.schema):
            return edge_labels(stored)
        return np.where(stored.is_primary(), 0, -1)

    def examples(self, run: "Learning", partition: Partition, split: str) -> np.ndarray:
        schema = partition.schema
        stored, view, parts = (
            StoredEdges(partition, self.relation(schema)),
            self.view(run, schema),
            self.edge_split(run, schema),
        )
        chosen = stored.joined(
            lambda name: (parts.flags(partition, name) & SPLITS[split] > 0) & view.in_window(partition, name)
        )
        if run.exchange.name == NONE and split == "train":
            chosen &= ~stored.is_cut()
        return np.flatnonzero(chosen & labelled(self.labels(run, partition)))

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        if self.is_labelled(schema):
            return super().objective(schema, label_sums)
        for setting in ("class_weight", "positive", "alert_budget"):
            if getattr(self, setting) is not None:
                raise InputError(f"task.{setting} needs labels, and these links have none. Leave it out.")
        return Links(self.negatives == "triplet", self.hits)

    def workbench(self, run: "Learning", site: Site, network: Network) -> Workbench:
        return LinkBench(run, site, network)


class LinkBench(PairBench):
    def __init__(self, run: "Learning", site: Site, network: Network) -> None:
        super().__init__(run, site, network)
        assert isinstance(run.task, LinkTask)
        self._task, self.repeatable = run.task, run.task.is_labelled(site.partition.schema)
        self._far = "targets" if self.stored.mirrored else "sources"
        if self.times is not None:
            self.times = np.nextafter(self.times, -np.inf)  # so a link never sees itself
        everything = np.arange(len(self.sources))
        self._all_links, self._training_links = (
            KeyTable(self._links(rows)) for rows in (everything, self.examples["train"])
        )

    def _links(self, examples: np.ndarray) -> np.ndarray:
        pairs = super().candidates(examples, None)
        return combine(pairs.sources.keys[:, 0], pairs.targets.keys[:, 0])

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        pairs = super().candidates(examples, step)
        if self.repeatable:
            return pairs
        far, drawn = getattr(pairs, self._far), self._negatives(pairs, self.keys(examples), step)
        both = NodeRefs(*(np.concatenate(parts, axis=1) for parts in zip(far, drawn, strict=True)))
        return replace(pairs, **{self._far: both})  # type: ignore[arg-type]

    def _negatives(self, pairs: Candidates, keys: np.ndarray, step: object) -> NodeRefs:
        """A draw that is the near end itself is replaced. Without times, so is one that is linked to it.

        Training knows only the training links, and with times an earlier partner is a fair negative.
        """
        amount, forward = self._task.ranked if step is None else self._task.amount, self._far == "targets"
        node_type = self.relation.target if forward else self.relation.source
        spare = 1 + (_REDRAWS if step is not None else 0)
        seed = self.run.held_out_seed if step is None else self.seed
        drawn = negatives(self.asker, node_type, keys, amount * spare + _REDRAWS, pairs.times, seed=seed, step=step)
        far, owners = (part.reshape(len(keys), -1) for part in drawn)
        near = np.broadcast_to((pairs.sources if forward else pairs.targets).keys, far.shape)
        wrong = (far == near) | (far == getattr(pairs, self._far).keys)
        if pairs.times is None:
            links = combine(near.ravel(), far.ravel()) if forward else combine(far.ravel(), near.ravel())
            wrong |= (self._all_links if step is None else self._training_links).find(links).reshape(far.shape) >= 0
        first = np.argsort(wrong, axis=1, kind="stable")[:, :amount]
        return NodeRefs(np.take_along_axis(far, first, 1), np.take_along_axis(owners, first, 1))

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, flag: bool) -> Predictions:
        return predict_links(self, objective, val, embed, flag)
