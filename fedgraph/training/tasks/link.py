"""`task=link`: learning whether links that the graph does not show exist, or what label they would have."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from fedgraph.data.splits import Shares, labelled
from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLIT, SPLITS, EdgeType, Schema, Target
from fedgraph.graph.views import EdgeSplit, View
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.machine import require_memory
from fedgraph.models.base import Network
from fedgraph.models.heads import LabelHead, LinkHead
from fedgraph.sampling.links import NegativeSampler, OutsideEnds
from fedgraph.settings import Count, Size, suggest
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import TaskData, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.links import LinkExistence
from fedgraph.training.prediction import Predictions
from fedgraph.training.tasks.edge import edge_labels
from fedgraph.training.tasks.link_prediction import LinkPredictor
from fedgraph.training.tasks.pairs import Candidates, PairData, PairTask, StoredEdges

_SHARES = (0.85, 0.05, 0.10)
_RANKED = 20
_BYTES_A_NEGATIVE = 40  # its key and owner, and the random numbers that draw it


@tasks.register("link")
class LinkTask(PairTask):
    """Link prediction. The links are split, and the held-out ones carry no messages.

    Without labels, an example lies with its source's owner if it can, and a negative replaces the far end.

    Attributes:
        edge_type: The relation to predict, or source/relation/target. None takes the only or the labelled one.
        negatives: The loss against negatives, or `none` to learn the links' labels. `auto` is `none` if the links have
            labels, and otherwise `binary`.
        amount: The negatives per link in training. None is 1.
        ranked: The negatives per link in evaluation. None is 20.
        hits: Each k of `hits_at_<k>`. None is 1, 3 and 10, as far as `ranked` allows.
        split: The shares of train, val and test, unless the data has a split. None is `data_split`, or 85/5/10.
        data_split: A copy of `data.split`.
    """

    edge_type: str | tuple[str, str, str] | None
    negatives: Literal["auto", "binary", "triplet", "none"]
    amount: Size | None
    ranked: Size | None
    hits: tuple[Count, ...] | None
    split: Shares | None
    data_split: Shares | str | None = None

    def check_with(self, run: TrainConfig) -> None:
        if not run.exchange.samples_batches:
            raise InputError(
                f"task=link needs exchange=features or none, not {run.exchange.name}: "
                "a negative is a node that no cut edge leads to."
            )
        super().check_with(run)
        if self.hits and max(self.hits) > (ranked := self.ranked or _RANKED):
            raise InputError(f"task.hits={list(self.hits)} goes past task.ranked={ranked}. Raise task.ranked.")
        if self.split and self.data_split and self.split != self.data_split:
            raise InputError("task.split and data.split would both split the links. Give one of them.")

    def relation(self, schema: Schema) -> EdgeType:
        if schema.target is not None and schema.target.level == "graph":
            raise InputError("task=link needs one large graph, and this data holds many small ones. Set task=graph.")
        types = [name for name in schema.edge_columns if not name.is_reverse]
        options = ", ".join(map("/".join, types)) or "none: the graph has no edges"
        if self.edge_type is not None:
            given = self.edge_type if isinstance(self.edge_type, str) else "/".join(self.edge_type)
            types = [name for name in types if given in (name.relation, "/".join(name), "__".join(name))]
            if not types:
                hint = suggest(given, [name.relation for name in schema.edge_columns if not name.is_reverse])
                raise InputError(f"task.edge_type={given} is unknown.{hint} The types are {options}.")
        elif schema.target is not None and schema.target.edge_type is not None:
            return schema.target.edge_type
        if len(types) != 1:
            raise InputError(f"Set task.edge_type to the type of link to predict. The types are {options}.")
        return types[0]

    def is_labelled(self, schema: Schema) -> bool:
        """Whether the links' labels in `schema` are learned, in place of their existence."""
        has_labels = schema.target is not None and schema.target.edge_type == self.relation(schema)
        if self.negatives == "none" and not has_labels:
            raise InputError("task.negatives=none needs labels on the links, and these have none. Set data.label.")
        return has_labels and self.negatives in ("auto", "none")

    def target(self, schema: Schema) -> Target:
        relation = self.relation(schema)
        if schema.target is not None and self.is_labelled(schema):
            return schema.target
        return Target(node_type=relation.target, kind="class", names=("link",), level="edge", edge_type=relation)

    def head(self, schema: Schema, width: int) -> LinkHead | LabelHead:
        relation = self.relation(schema)
        if self.is_labelled(schema):
            return LabelHead(width, 0, len(self.target(schema).names))
        return LinkHead(width, relation.reverse() in schema.edge_columns or relation.source != relation.target)

    def edge_split(self, run: TrainConfig, schema: Schema) -> EdgeSplit:
        """The train, validation and test links that `run` takes from `schema`.

        Both owners of a cut edge find the same.
        """
        if self.split and not self.data_split and SPLIT in schema.edge_columns[self.relation(schema)]:
            raise InputError(
                "task.split is for links that the data does not split, and these have times, labels or a split of "
                "their own. Give data.split where the data is read."
            )
        train, val, test = self.split or (self.data_split if isinstance(self.data_split, tuple) else _SHARES)
        return EdgeSplit(edge_type=self.relation(schema), shares=(train, val, test), seed=run.held_out_seed)

    def view(self, run: TrainConfig, schema: Schema) -> View:
        return replace(super().view(run, schema), hidden=self.edge_split(run, schema))

    def labels(self, run: TrainConfig, partition: Partition) -> np.ndarray:
        stored = StoredEdges(partition, self.relation(partition.schema))
        if self.is_labelled(partition.schema):
            return edge_labels(stored)
        return np.where(stored.is_primary(), 0, -1)

    def examples(self, run: TrainConfig, partition: Partition, split: str) -> np.ndarray:
        stored = StoredEdges(partition, self.relation(partition.schema))
        view = self.view(run, partition.schema)
        parts = self.edge_split(run, partition.schema)
        chosen = stored.joined(
            lambda name: (parts.flags(partition, name) & SPLITS[split] > 0) & view.in_window(partition, name)
        )
        if not run.exchange.services and split == "train":
            chosen &= ~stored.is_cut() | stored.is_from_outside(members=True)
        if not self.is_labelled(partition.schema):  # nobody knows what to draw such a link's negatives from
            chosen &= ~stored.is_from_outside(members=bool(run.exchange.services))
        return np.flatnonzero(chosen & labelled(self.labels(run, partition)))

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        if self.is_labelled(schema):
            for setting in ("amount", "ranked", "hits"):
                if getattr(self, setting) is not None:
                    raise InputError(
                        f"task.{setting} is about negatives, and this run learns the links' labels. Leave it out, "
                        "or set task.negatives=binary."
                    )
            return super().objective(schema, label_sums)
        for setting in ("class_weight", "positive", "alert_budget"):
            if getattr(self, setting) is not None:
                raise InputError(f"task.{setting} needs labels, and these links have none. Leave it out.")
        usual = tuple(k for k in (1, 3, 10) if k <= (self.ranked or _RANKED))
        hits = usual if self.hits is None else tuple(dict.fromkeys(self.hits))
        return LinkExistence(self.negatives == "triplet", hits)

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return LinkData(run, context, network)


class LinkData(PairData):
    """A client's links, with negatives unless their labels are learned.

    Args:
        run: The run's config.
        context: The client.
        network: The `PairNetwork` to run.
    """

    hides_held_out = True

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network)
        assert isinstance(run.task, LinkTask)
        self.repeatable = run.task.is_labelled(context.partition.schema)
        if self.times is not None:
            self.times = np.nextafter(self.times, -np.inf)  # so a link never sees itself
        self._training = self._sampler(self.examples["train"], run.task.amount or 1, run.seed)
        self._evaluation = self._sampler(np.arange(len(self.sources)), run.task.ranked or _RANKED, run.held_out_seed)
        self._from_outside = self.stored.is_from_outside(members=True)
        far_type = self.relation.target if self.stored.mirrored else self.relation.source
        self._outside = OutsideEnds.of(self.dist_graph.partition, far_type)

    def _sampler(self, known: np.ndarray, amount: int, seed: int) -> NegativeSampler:
        """A sampler that replaces the far end, and avoids the links `known`."""
        pairs = self.stored_pairs(known)
        links = KeyTable(combine(pairs.sources.keys[:, 0], pairs.targets.keys[:, 0]))
        return NegativeSampler(self.dist_graph, self.relation, self.stored.mirrored, amount, links, seed)

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        """Each link with its negatives, which replace the far end. Training knows only the training links.

        A far end that is out of reach gets negatives that are too, or that alone would tell it from them. For the
        same reason, an outside node gets outside nodes.
        """
        pairs = self.stored_pairs(examples)
        if self.repeatable:
            return pairs
        sampler = self._evaluation if step is None else self._training
        setting = "task.ranked" if step is None else "task.amount"
        size = len(examples) * sampler.amount * _BYTES_A_NEGATIVE
        require_memory(size, f"{len(examples):,} links with {setting}={sampler.amount} negatives each", setting)
        true_ends = pairs.targets if sampler.replaces_targets else pairs.sources
        far = NodeRefs(*(np.repeat(part, 1 + sampler.amount, axis=1) for part in true_ends))
        outside = self._from_outside[examples]
        for rows, pool in ((self.reaches(far.owners[:, 0]) & ~outside, None), (outside, self._outside)):
            if rows.any():
                links = self.stored_pairs(examples[rows])
                drawn = sampler.draw(links.sources, links.targets, self.keys(examples[rows]), links.times, step, pool)
                far.keys[rows, 1:], far.owners[rows, 1:] = drawn
        far.keys[outside, 0] = self._outside.as_seen(far.keys[outside, 0])
        return pairs._replace(targets=far) if sampler.replaces_targets else pairs._replace(sources=far)

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        return LinkPredictor(self, objective, val, embed, mark_incomplete).predict()
