"""What `task=link` and `task=edge` share: examples that are edges, scored from the rows of their two ends."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import Column, concatenate, dense, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import REVERSED, TIME, EdgeType, Schema
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.heads import LabelHead, LinkHead, PairInputs, PairModule, PairNetwork, Pairs
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.ops.torch_modes import seeded
from fedgraph.models.pyg.model import PairSpec, PygModel
from fedgraph.models.pyg.network import PygPairNetwork
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.links import join_seeds
from fedgraph.sampling.neighbor import NeighborSource, fetch_columns, sample_from
from fedgraph.sampling.parts import part_source
from fedgraph.training.batches import TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.inference import chunk_planner, incomplete_seeds
from fedgraph.training.interfaces import TrainConfig
from fedgraph.training.split_inference import split_among
from fedgraph.training.tasks.sampled import SampledData, SampledTask

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 1 << 15
_SCORED_ON_A_SUBGRAPH = 1 << 17
_MANY_SUBGRAPHS = 2000


class StoredEdges(NamedTuple):
    """A client's copies of one relation's edges: those into its nodes, then those of the reverse type, if any.

    An example's number is its place among them. Each method's result has an entry for each copy.

    Attributes:
        partition: The client's whole partition.
        edge_type: The relation.
    """

    partition: Partition
    edge_type: EdgeType

    @property
    def types(self) -> list[EdgeType]:
        """The relation and its reverse, as far as the partition has them."""
        return [name for name in (self.edge_type, self.edge_type.reverse()) if name in self.partition.edges]

    def joined(self, values: Callable[[EdgeType], np.ndarray]) -> np.ndarray:
        """The `values` of each of `types`, end to end."""
        return np.concatenate([values(name) for name in self.types])

    def column(self, name: str) -> Column | None:
        """The edge column `name`, or None unless all of `types` have it."""
        parts: list[Any] = [self.partition.edges[edge_type].columns.get(name) for edge_type in self.types]
        return None if any(part is None for part in parts) else concatenate(parts)

    @property
    def mirrored(self) -> bool:
        """Whether each edge has a copy with its source's owner that is marked as the reverse."""
        return len(self.types) == 2 or REVERSED in self.partition.edges[self.edge_type].columns

    def is_reverse(self) -> np.ndarray:
        """Marks the copies that run against the relation."""
        if len(self.types) == 1 and self.mirrored:
            return np.asarray(self.column(REVERSED))
        return self.joined(lambda name: np.full(self.partition.own_edges(name), name != self.edge_type))

    def is_primary(self) -> np.ndarray:
        """Marks one copy of each edge among all clients, or both if the relation has no direction."""
        return (self.is_reverse() == self.mirrored) & self._ends_inside()

    def is_cut(self) -> np.ndarray:
        """Marks the copies whose other end belongs to another owner."""
        far = self.joined(lambda name: self._far(name) >= self.partition.nodes[name.source].inside)
        return far & self._ends_inside()

    def is_from_outside(self, members: bool) -> np.ndarray:
        """Marks the copies whose other end is an outside node. Those of the run's clients count only with `members`."""

        def marks(name: EdgeType) -> np.ndarray:
            nodes = self.partition.nodes[name.source]
            outside = np.zeros(len(nodes.book), bool)
            outside[nodes.inside : nodes.own] = members or ~np.isin(nodes.outside.tolist(), self.partition.clients)
            return outside[self._far(name)]

        return self.joined(marks)

    def _ends_inside(self) -> np.ndarray:
        """The copies into outside nodes only carry messages."""

        def marks(name: EdgeType) -> np.ndarray:
            last = self.partition.edges[name].indptr[self.partition.nodes[name.target].inside]
            return np.arange(self.partition.own_edges(name)) < last

        return self.joined(marks)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Local ids of the sources and the targets, as the relation itself runs."""
        partition = self.partition
        far = self.joined(self._far)
        near = self.joined(lambda name: segment_ids(partition.edges[name].indptr)[: partition.own_edges(name)])
        reverse = self.is_reverse()
        return np.where(reverse, near, far), np.where(reverse, far, near)

    def _far(self, name: EdgeType) -> np.ndarray:
        return self.partition.edges[name].sources[: self.partition.own_edges(name)]


class Candidates(NamedTuple):
    """Pairs of nodes to score.

    Attributes:
        sources: Their keys and owners are [pairs, 1], or have a column for each negative too.
        targets: Likewise.
        times: The time as of which each pair is scored, if the run uses times.
        features: Each pair's edge features, if the head reads any.
    """

    sources: NodeRefs
    targets: NodeRefs
    times: np.ndarray | None
    features: np.ndarray | None = None

    def part(self, rows: slice | np.ndarray) -> "Candidates":
        """The pairs in these `rows`."""
        sources, targets = (NodeRefs(end.keys[rows], end.owners[rows]) for end in (self.sources, self.targets))
        return Candidates(sources, targets, *(None if x is None else x[rows] for x in (self.times, self.features)))


class SampledPairs(NamedTuple):
    """The structure of a training batch of pairs, before its features are fetched.

    Attributes:
        batch: The subgraph around all ends.
        pairs: The ends' places among the encoder's outputs.
        examples: The examples' numbers.
    """

    batch: MiniBatch
    pairs: Pairs
    examples: np.ndarray


class PairScores(NamedTuple):
    """The result of scoring pairs, with a row for each, on the CPU.

    Attributes:
        outputs: The head's outputs.
        embeddings: The source's row and the target's, side by side, if they were asked for.
        incomplete: Marks for the pairs whose neighbourhood lacks a peer's part, if they were asked for.
    """

    outputs: Tensor
    embeddings: np.ndarray | None
    incomplete: np.ndarray | None


class PairTask(SampledTask):
    """A task whose network is an encoder of nodes, and a head that scores a pair from the rows of its ends.

    A user's module may be both in one.
    """

    def relation(self, schema: Schema) -> EdgeType:
        """The edge type of the examples, among those of `schema`."""
        raise NotImplementedError

    def head(self, schema: Schema, width: int) -> LinkHead | LabelHead:
        """A new head for rows of `width` numbers, with the outputs that the target in `schema` needs."""
        raise NotImplementedError

    def pair_features(self, schema: Schema) -> int:
        """The width of the features that an example has of its own, in a graph of this `schema`."""
        return 0

    def has_times(self, schema: Schema) -> bool:
        return TIME in schema.edge_columns[self.relation(schema)]

    def open(self, run: TrainConfig, context: ClientContext) -> None:
        super().open(run, context)
        deep = self.timing(run, context.partition.schema) and run.model.layers > 1 and run.trainer.steps is None
        if not deep or context.query.together:
            return
        if (count := len(self.examples(run, context.partition, "train"))) > _MANY_SUBGRAPHS:
            log.warning(
                "%s samples %d timed subgraphs of %d hops a round, which is slow. For a quick run, set "
                "model.layers=1 trainer.temporal=last trainer.fanout=20 trainer.steps=2.",
                *(context.partition.name, count, run.model.layers),
            )

    def _spec(self, run: TrainConfig, schema: Schema) -> ModelSpec:
        types = tuple(dict.fromkeys(self.relation(schema)[::2]))
        return self.model_spec(run, schema, types, getattr(run.model, "hidden", 64))

    def _own_scorer(self, run: TrainConfig, schema: Schema) -> PygPairNetwork | None:
        """The network of a user's module, if that scores pairs itself."""
        if not isinstance(run.model, PygModel):
            return None
        spec = self._spec(run, schema)
        pairs = PairSpec(self.target(schema), self.pair_features(schema), spec.outputs, not self.traits.holds_out_edges)
        return run.model.pair_network_for(schema, spec.widths(schema), pairs, run.seed)

    def _parts(self, run: TrainConfig, schema: Schema) -> tuple[ModelSpec, LinkHead | LabelHead, tuple[str, str]]:
        """The encoder's spec, the head with its first weights, and the types of the two ends."""
        source, _, target = self.relation(schema)
        spec = self._spec(run, schema).for_head(run.model, schema)
        with seeded(torch.device("cpu"), "head", run.seed):
            head = self.head(schema, spec.outputs).float()
        return spec, head, (source, target)

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        if scorer := self._own_scorer(run, schema):
            return scorer
        spec, head, ends = self._parts(run, schema)
        encoder = spec.network(run.model, schema, run.seed)
        if isinstance(head, LinkHead) and isinstance(encoder, RelationalNetwork):
            encoder.module.zero_edge_summaries()
        return PairNetwork(encoder, head, ends)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        if scorer := self._own_scorer(run, schema):
            return scorer.module
        spec, head, ends = self._parts(run, schema)
        if isinstance(run.model, PygModel):
            encoder: Any = spec.network(run.model, schema, 0)
            return PairModule(encoder.module, head, ends, encoder.call.on_pyg)
        return PairModule(spec.standalone(run.model, schema), head, ends)


class PairData(SampledData):
    """A client's examples that are edges.

    Args:
        run: The run's config.
        context: The client.
        network: The network to run. Batches are sampled only for a `PairNetwork` or a `PygPairNetwork`.

    Attributes:
        hides_held_out: Whether held-out examples carry no message, and so are scored as of the last edge that does.
        relation: The examples' edge type.
        stored: The client's copies of its edges.
        sources: The local id of each copy's source.
        targets: The local id of each copy's target.
        times: The time of each copy, if the run uses times.
    """

    network: PairNetwork | PygPairNetwork
    hides_held_out = False

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        assert isinstance(run.task, PairTask)
        super().__init__(run, context, network, network.encoder if isinstance(network, PairNetwork) else network)
        self.relation = run.task.relation(context.partition.schema)
        self.stored = StoredEdges(context.partition, self.relation)
        self.sources, self.targets = self.stored.ends()
        self.times = dense(times) if self.timing and (times := self.stored.column(TIME)) is not None else None

    def reaches(self, owners: np.ndarray) -> np.ndarray:
        """Marks those of `owners` whose nodes this client can sample around."""
        return (owners == self.partition.index) | (self.context.peers is not None)

    def stored_pairs(self, examples: np.ndarray) -> Candidates:
        """The ends and the times of `examples`, without negatives or features."""
        return Candidates(
            self._refs(self.relation.source, self.sources[examples]),
            self._refs(self.relation.target, self.targets[examples]),
            None if self.times is None else self.times[examples],
        )

    def _refs(self, node_type: str, rows: np.ndarray) -> NodeRefs:
        book = self.partition.nodes[node_type].book
        return NodeRefs(book.keys[rows][:, None], book.owners[rows][:, None])

    def end_ids(self, examples: np.ndarray) -> dict[str, Any]:
        """The columns `source` and `target` of a table of predictions for `examples`."""
        return {
            "source": take(self.partition.nodes[self.relation.source].book.ids, self.sources[examples]),
            "target": take(self.partition.nodes[self.relation.target].book.ids, self.targets[examples]),
        }

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        """The pairs that the head scores for `examples`. `step` seeds any negatives, and is None in an evaluation."""
        raise NotImplementedError

    def keys(self, examples: np.ndarray) -> np.ndarray:
        pairs = self.stored_pairs(examples)
        keys = combine(pairs.sources.keys[:, 0], pairs.targets.keys[:, 0])
        return keys if pairs.times is None else combine(keys, pairs.times.view(np.int64))

    def seeds(self, pairs: Candidates) -> tuple[dict[str, Seeds], list[np.ndarray]]:
        """The ends of `pairs` as seeds. A pair shares a subgraph.

        Returns:
            The seeds of each type, and the places of the sources and of the targets among all seeds in turn. An end
            that is out of reach has the place -1.
        """
        parts: dict[str, list[Seeds]] = {}
        places = []
        count = 0
        for node_type, refs in ((self.relation.source, pairs.sources), (self.relation.target, pairs.targets)):
            known = self.reaches(refs.owners)
            rows = np.nonzero(known)[0]
            times = None if pairs.times is None else pairs.times[rows]
            parts.setdefault(node_type, []).append(Seeds(refs.keys[known], refs.owners[known], times, rows))
            places.append(np.where(known, count + known.cumsum().reshape(known.shape) - 1, -1))
            count += len(rows)
        return {node_type: join_seeds(seeds) for node_type, seeds in parts.items()}, places

    def draw(
        self, examples: np.ndarray, options: SamplerOptions, step: object, rows: slice | None = None
    ) -> SampledPairs:
        pairs = self.candidates(examples, step)
        if rows is None:
            return SampledPairs(*self.sample(pairs, self.dist_graph, options, step), examples)
        graph = part_source(self.dist_graph, self.seeds(pairs)[0], options, seed=self.seed, step=step)
        return SampledPairs(*self.sample(pairs.part(rows), graph, options, step), examples[rows])

    def sample(
        self, pairs: Candidates, dist_graph: NeighborSource, options: SamplerOptions, step: object
    ) -> tuple[MiniBatch, Pairs]:
        """Sample the structure around some pairs, and find their ends among its seeds.

        Args:
            pairs: The pairs.
            dist_graph: The graph to sample from.
            options: How to sample.
            step: Seeds the draws.
        """
        seeds, places = self.seeds(pairs)
        if pairs.times is None and not options.disjoint:
            seeds = {node_type: part._replace(groups=None) for node_type, part in seeds.items()}
        batch = sample_from(dist_graph, seeds, options, seed=self.seed, step=step)
        starts = np.cumsum([0, *(batch.nodes[node_type].within[0] for node_type in seeds)])
        rows = np.concatenate([*(start + batch.places[name] for start, name in zip(starts, seeds, strict=False)), [-1]])
        features = None if pairs.features is None else tensor(pairs.features, self.device)
        sources, targets = (tensor(rows[at], self.device) for at in places)
        return batch, Pairs(sources, targets, features)

    def prepare(self, drawn: SampledPairs) -> TrainBatch:
        batch = fetch_columns(self.dist_graph, drawn.batch)
        inputs = PairInputs(self.encoder.inputs(batch, self.device), drawn.pairs)
        return TrainBatch(batch, inputs, tensor(self.labels[drawn.examples], self.device))

    def evaluator(self, examples: np.ndarray) -> Callable[[], PairScores]:
        return self._inference(self.candidates(examples, None), self.dist_graph, self.hides_held_out)

    def _inference(self, pairs: Candidates, dist_graph: DistGraph, capped: bool = False) -> Callable[..., PairScores]:
        if not isinstance(self.network, PygPairNetwork):
            return PairInference(self, pairs, dist_graph, capped).run  # workers split the ends
        rows = np.arange(len(pairs.sources.keys))
        return split_among(self.workers, rows, lambda own: SubgraphPairInference(self, pairs.part(own), dist_graph).run)

    def score_pairs(self, pairs: Candidates, dist_graph: DistGraph, embed: bool, mark_incomplete: bool) -> PairScores:
        """Score pairs once, from the whole neighbourhood of their ends.

        Args:
            pairs: The pairs. There may be none.
            dist_graph: The graph to sample from.
            embed: Whether to give embeddings too.
            mark_incomplete: Whether to mark the rows whose neighbourhood lacks a peer's part.
        """
        if not len(pairs.sources.keys):
            return PairScores(torch.empty(0, len(self.target.names)), None, None)
        if self.recording is not None:
            self.recording.pairs = pairs
            self.recording.dist_graph = dist_graph
        return self._inference(pairs, dist_graph)(embed, mark_incomplete)


class PairInference:
    """Computes the network's outputs for fixed pairs, from the whole neighbourhood of their ends.

    Args:
        data: The network and its client.
        pairs: The pairs. There is at least one.
        dist_graph: The graph to sample from.
        capped: See `SampledData.batch_inference`.
    """

    def __init__(self, data: PairData, pairs: Candidates, dist_graph: DistGraph, capped: bool = False) -> None:
        self._data = data
        self._features = pairs.features
        seeds, places = data.seeds(pairs)
        self._by_type = [
            data.batch_inference(name, part, dist_graph, capped) for name, part in seeds.items() if len(part.keys)
        ]
        starts = np.cumsum([0, *map(len, self._by_type)])
        rows = np.concatenate([*(at + part.places for at, part in zip(starts, self._by_type, strict=False)), [-1]])
        self._sources, self._targets = (rows[at] for at in places)

    def run(self, embed: bool = False, mark_incomplete: bool = False) -> PairScores:
        """Run the network as it is now. `embed` asks for `embeddings`, and `mark_incomplete` for `incomplete`."""
        data = self._data
        encoded = [inference.run_distinct(mark_incomplete=mark_incomplete) for inference in self._by_type]
        rows = torch.cat([part.outputs for part in encoded]).to(data.device)
        outputs = []
        size = max(1, _SCORED_AT_ONCE // max(self._sources.shape[1], self._targets.shape[1]))
        assert isinstance(data.network, PairNetwork)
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
            flags = np.concatenate([*(np.asarray(part.incomplete) for part in encoded), [True]])
            marks = flags[ends[0]] | flags[ends[1]]
        return PairScores(torch.cat(outputs), embeddings, marks)


class SubgraphPairInference:
    """Computes the outputs of a `PygPairNetwork` for fixed pairs. Each chunk of them has a subgraph of its own.

    Args:
        data: The network and its client.
        pairs: The pairs. There is at least one, and they have no times.
        dist_graph: The graph to sample from.
    """

    def __init__(self, data: PairData, pairs: Candidates, dist_graph: DistGraph) -> None:
        self._data = data
        self._pairs = pairs
        self._dist_graph = dist_graph
        fanout = data.run.model.per_hop(data.run.eval_fanout(data.partition.schema), "eval.fanout", data.hops)
        self._options = data.sampling(fanout, independent=False)
        self._planner = chunk_planner(data, data.network)
        self._only: tuple[MiniBatch, PairInputs] | None = None

    def run(self, embed: bool = False, mark_incomplete: bool = False) -> PairScores:
        """Run the network as it is now. `mark_incomplete` asks for `incomplete`, and `embed` is refused."""
        data = self._data
        if embed:
            raise InputError(f"model={data.run.model.name} returns scores and no embeddings. Set embeddings=false.")
        outputs, marks = [], []
        for batch, inputs in [self._only] if self._only else self._chunks():
            outputs.append(data.network.forward(inputs, 0).cpu())
            if mark_incomplete:
                by_type = incomplete_seeds(data, self._dist_graph, batch)
                flags = np.concatenate([*(by_type[name] for name in dict.fromkeys(data.relation[::2])), [True]])
                sources, targets = (places[:, 0].cpu().numpy() for places in inputs.pairs[:2])
                marks.append(flags[sources] | flags[targets])
        return PairScores(torch.cat(outputs), None, np.concatenate(marks) if marks else None)

    def _chunks(self) -> Iterator[tuple[MiniBatch, PairInputs]]:
        """Sample the chunks. One that holds all the pairs is kept for the next run."""
        data = self._data
        sources, targets, *_ = self._pairs
        count = len(sources.keys)
        size = max(1, _SCORED_ON_A_SUBGRAPH // max(sources.keys.shape[1], targets.keys.shape[1]))
        places: Any = None

        def sample(rows: slice) -> MiniBatch:
            nonlocal places
            batch, places = data.sample(self._pairs.part(rows), self._dist_graph, self._options, "eval")
            return batch

        for rows, structure in self._planner.seed_chunks(sample, slice(0, count), size, adaptive=False):
            batch = fetch_columns(self._dist_graph, structure)
            chunk = (batch, PairInputs(data.network.inputs(batch, data.device), places))
            if rows == slice(0, count) and batch.complete:
                self._only = chunk
            yield chunk
