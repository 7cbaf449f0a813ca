"""What `task=link` and `task=edge` share: examples that are edges, scored from the rows of their two ends."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import Column, concatenate
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import REVERSED, TIME, EdgeType, Schema
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero_inputs import dense
from fedgraph.models.heads import LabelHead, LinkHead, PairInputs, PairModule, PairNetwork, Pairs
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.ops.torch_modes import seeded
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import fetch_columns, sample_from
from fedgraph.training.inference import Encoding
from fedgraph.training.interfaces import HELD_OUT, ClientContext, EvalOutput, TrainBatch, TrainConfig
from fedgraph.training.tasks.sampled import SampledData, SampledTask

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 1 << 15
_MANY_SUBGRAPHS = 2000


@dataclass(frozen=True)
class StoredEdges:
    """A client's copies of one relation's edges: those into its nodes, then those of the reverse type, if any.

    An example's number is its place among them.
    """

    partition: Partition
    edge_type: EdgeType

    @property
    def types(self) -> list[EdgeType]:
        return [name for name in (self.edge_type, self.edge_type.reverse()) if name in self.partition.edges]

    def joined(self, values: Callable[[EdgeType], np.ndarray]) -> np.ndarray:
        return np.concatenate([values(name) for name in self.types])

    def column(self, name: str) -> Column | None:
        found = [self.partition.edges[one].columns.get(name) for one in self.types]
        return None if any(one is None for one in found) else concatenate(found)  # type: ignore[arg-type]

    @property
    def mirrored(self) -> bool:
        """Whether each edge has a copy with its source's owner that is marked as the reverse."""
        return len(self.types) == 2 or REVERSED in self.partition.edges[self.edge_type].columns

    def is_reverse(self) -> np.ndarray:
        if len(self.types) == 1 and self.mirrored:
            return np.asarray(self.column(REVERSED))
        return self.joined(lambda name: np.full(self.partition.own_edges(name), name != self.edge_type))

    def is_primary(self) -> np.ndarray:
        """One copy of each edge among all clients, or both if the relation has no direction."""
        return self.is_reverse() == self.mirrored

    def is_cut(self) -> np.ndarray:
        return self.joined(lambda name: self._far(name) >= self.partition.nodes[name.source].own)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Local ids of the sources and the targets, as the relation itself runs."""
        far, near, reverse = self.joined(self._far), self.joined(self._near), self.is_reverse()
        return np.where(reverse, near, far), np.where(reverse, far, near)

    def _far(self, name: EdgeType) -> np.ndarray:
        return self.partition.edges[name].sources[: self.partition.own_edges(name)]

    def _near(self, name: EdgeType) -> np.ndarray:
        return segment_ids(self.partition.edges[name].indptr)[: self.partition.own_edges(name)]


@dataclass(frozen=True)
class Candidates:
    """Pairs to score. The keys and owners of each end are [pairs, 1], or have a column for each negative too."""

    sources: NodeRefs
    targets: NodeRefs
    times: np.ndarray | None
    features: np.ndarray | None

    def __len__(self) -> int:
        return len(self.sources.keys)


class SampledPairs(NamedTuple):
    batch: MiniBatch
    pairs: Pairs
    examples: np.ndarray


def _joined(parts: list[Seeds]) -> Seeds:
    columns: Any = (None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True))
    return Seeds(*columns)


class PairTask(SampledTask):
    def relation(self, schema: Schema) -> EdgeType:
        raise NotImplementedError

    def head(self, schema: Schema, width: int) -> LinkHead | LabelHead:
        raise NotImplementedError

    def has_times(self, schema: Schema) -> bool:
        return TIME in schema.edge_columns[self.relation(schema)]

    def open(self, run: TrainConfig, context: ClientContext) -> None:
        super().open(run, context)
        deep = self.timing(run, context.partition.schema) and run.model.layers > 1 and run.trainer.steps is None
        if (
            deep
            and not context.query.together
            and (count := len(self.examples(run, context.partition, "train"))) > _MANY_SUBGRAPHS
        ):
            log.warning(
                "%s samples %d timed subgraphs of %d hops a round, which is slow. For a quick run, set "
                "model.layers=1 trainer.temporal=last trainer.fanout=20 trainer.steps=2.",
                *(context.partition.name, count, run.model.layers),
            )

    def _parts(self, run: TrainConfig, schema: Schema) -> tuple[ModelSpec, LinkHead | LabelHead, tuple[str, str]]:
        relation, width = self.relation(schema), getattr(run.model, "hidden", 64)
        ends = (relation.source, relation.target)
        with seeded(torch.device("cpu"), "head", run.seed):
            head = self.head(schema, width).float()
        return self.reading(run, schema, tuple(dict.fromkeys(ends)), width), head, ends

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        reading, head, ends = self._parts(run, schema)
        return PairNetwork(reading.network(run.model, schema, run.seed), head, ends)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        reading, head, ends = self._parts(run, schema)
        return PairModule(reading.standalone(run.model, schema), head, ends)


class PairData(SampledData):
    """`sources` and `targets` hold each stored edge's ends as local ids.

    `hides` says that held-out examples carry no message, so that they are scored as of the last edge that does.
    """

    network: PairNetwork
    hides = False

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        assert isinstance(network, PairNetwork) and isinstance(run.task, PairTask)
        super().__init__(run, context, network, network.encoder)
        self.relation = run.task.relation(context.partition.schema)
        self.stored = StoredEdges(context.partition, self.relation)
        self.sources, self.targets = self.stored.ends()
        self.times = dense(times) if self.timing and (times := self.stored.column(TIME)) is not None else None
        self._evaluated = np.union1d(*(self.examples[split] for split in HELD_OUT))
        self._scoring: PairScorer | None = None

    def refs(self, node_type: str, rows: np.ndarray) -> NodeRefs:
        book = self.partition.nodes[node_type].book
        return NodeRefs(book.keys[rows][:, None], book.owners[rows][:, None])

    def reaches(self, owners: np.ndarray) -> np.ndarray:
        return (owners == self.partition.index) | (self.context.peers is not None)

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        """`step` is None in an evaluation."""
        return Candidates(
            self.refs(self.relation.source, self.sources[examples]),
            self.refs(self.relation.target, self.targets[examples]),
            None if self.times is None else self.times[examples],
            None,
        )

    def keys(self, examples: np.ndarray) -> np.ndarray:
        ends = PairData.candidates(self, examples, None)
        keys = combine(ends.sources.keys[:, 0], ends.targets.keys[:, 0])
        return keys if ends.times is None else combine(keys, ends.times.view(np.int64))

    def seeds(self, pairs: Candidates) -> tuple[dict[str, Seeds], list[np.ndarray]]:
        """The seeds of each type, and each end's places among all of them in turn. A pair shares a subgraph."""
        parts: dict[str, list[Seeds]] = {}
        places, count = [], 0
        for node_type, refs in ((self.relation.source, pairs.sources), (self.relation.target, pairs.targets)):
            known = self.reaches(refs.owners)
            rows = np.nonzero(known)[0]
            times = None if pairs.times is None else pairs.times[rows]
            parts.setdefault(node_type, []).append(Seeds(refs.keys[known], refs.owners[known], times, rows))
            places.append(np.where(known, count + known.cumsum().reshape(known.shape) - 1, -1))
            count += len(rows)
        return {node_type: _joined(seeds) for node_type, seeds in parts.items()}, places

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object) -> SampledPairs:
        pairs = self.candidates(examples, step)
        seeds, places = self.seeds(pairs)
        if pairs.times is None and not options.disjoint:
            seeds = {node_type: one._replace(groups=None) for node_type, one in seeds.items()}
        batch = sample_from(self.dist_graph, seeds, options, seed=self.seed, step=step)
        starts = np.cumsum([0, *(batch.nodes[node_type].within[0] for node_type in seeds)])
        rows = np.concatenate([*(start + batch.places[name] for start, name in zip(starts, seeds, strict=False)), [-1]])
        features = None if pairs.features is None else tensor(pairs.features, self.device)
        sources, targets = (tensor(rows[at], self.device) for at in places)
        return SampledPairs(batch, Pairs(sources, targets, features), examples)

    def prepare(self, drawn: SampledPairs) -> TrainBatch:
        batch = fetch_columns(self.dist_graph, drawn.batch)
        inputs = PairInputs(self.encoder.inputs(batch, self.device), drawn.pairs)
        return TrainBatch(batch, inputs, tensor(self.labels[drawn.examples], self.device))

    def evaluate(self) -> dict[str, EvalOutput]:
        if not len(self._evaluated):
            return {}
        self._scoring = self._scoring or PairScorer(self, self.candidates(self._evaluated, None), capped=self.hides)
        outputs = self._scoring.run().outputs
        return {
            split: EvalOutput(outputs[np.searchsorted(self._evaluated, rows)], torch.from_numpy(self.labels[rows]))
            for split in HELD_OUT
            if len(rows := self.examples[split])
        }


class PairScores(NamedTuple):
    """`embeddings` are the source's row and the target's, side by side."""

    outputs: Tensor
    embeddings: np.ndarray | None
    incomplete: np.ndarray | None


class PairScorer:
    """The network's outputs for fixed pairs, from the whole neighbourhood of their ends."""

    def __init__(
        self, data: PairData, pairs: Candidates, dist_graph: DistGraph | None = None, capped: bool = False
    ) -> None:
        self._data, self._features = data, pairs.features
        seeds, places = data.seeds(pairs)
        self._encodings = [
            Encoding(data, name, one, dist_graph, capped) for name, one in seeds.items() if len(one.keys)
        ]
        starts = np.cumsum([0, *map(len, self._encodings)])
        rows = np.concatenate([*(at + one.places for at, one in zip(starts, self._encodings, strict=False)), [-1]])
        self._sources, self._targets = (rows[at] for at in places)

    def run(self, embed: bool = False, mark_incomplete: bool = False) -> PairScores:
        data, found = self._data, [one.distinct(mark_incomplete=mark_incomplete) for one in self._encodings]
        rows, outputs = torch.cat([one.rows for one in found]).to(data.device), []
        size = max(1, _SCORED_AT_ONCE // max(self._sources.shape[1], self._targets.shape[1]))
        scorer = data.network.scorer(rows)
        for start in range(0, len(self._sources), size):
            parts = (self._sources, self._targets, self._features)
            chunk: Any = (None if part is None else tensor(part[start : start + size], data.device) for part in parts)
            outputs.append(scorer(Pairs(*chunk)).cpu())
        ends = (self._sources[:, 0], self._targets[:, 0])
        embeddings = marks = None
        if embed:
            padded = np.concatenate([rows.cpu().numpy(), np.zeros((1, rows.shape[1]), np.float32)])
            embeddings = np.concatenate([padded[at] for at in ends], axis=1)
        if mark_incomplete:
            flags = np.concatenate([*(np.asarray(one.incomplete) for one in found), [True]])
            marks = flags[ends[0]] | flags[ends[1]]
        return PairScores(torch.cat(outputs), embeddings, marks)
