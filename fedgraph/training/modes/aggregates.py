"""`exchange=aggregates`: peers send sums of feature rows once, and those are the first layer's input for the run.

Deeper layers read only the edges among a client's own nodes. `exchange/services/aggregates.py` has the RPC.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.distributed.partitions import share_columns
from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import Policy
from fedgraph.exchange.privacy.noise import gaussian_epsilon
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks, count_marks, mark_ends, row_bytes
from fedgraph.exchange.services import aggregates
from fedgraph.exchange.services.aggregates import SUMS, PeerSums, SumOptions
from fedgraph.exchange.services.join import MEET
from fedgraph.exchange.services.matching import MATCHING
from fedgraph.graph.columns import SPARSE_BELOW, Column, SparseRows, spec_of
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, UNRESOLVED, Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.stack import Block, LayeredModel, LayeredNetwork
from fedgraph.models.ops.linear import Dropout, Input, head, project
from fedgraph.settings import Count, NonNegative, Positive, Share
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import TaskData, TrainConfig
from fedgraph.training.modes.base import CallingExchange, register_exchange
from fedgraph.training.tasks.node import NodeData


class _PreaggregatedConv(nn.Module):
    """A first layer whose input rows are aggregated already. It shares its parameters, and their names, with `conv`.

    Args:
        conv: The model's first layer.
        normalised: Whether that is a GCN layer. Otherwise it is GraphSAGE's.
    """

    def __init__(self, conv: Any, normalised: bool) -> None:
        super().__init__()
        self._normalised = normalised
        for name, part in (*conv.named_parameters(recurse=False), *conv.named_children()):
            setattr(self, name, part)

    def forward(self: Any, x: Input, block: Block, dropout: Dropout) -> Tensor:
        """Project the aggregated rows `x` of the block's targets. The block's edges are not read."""
        if self._normalised:
            return project(head(x, block.targets), self.lin.weight) + self.bias
        return project(head(x, block.targets), torch.cat([self.lin_l.weight, self.lin_r.weight], 1)) + self.lin_l.bias


def _first_layer_inputs(partition: Partition, received: Iterable[PeerSums], normalised: bool) -> Column:
    """Aggregate for each own node: GCN's sum if `normalised`, or else GraphSAGE's mean beside the node's own row.

    The neighbours that were summed stand in for those whose sums were withheld.
    """
    from scipy import sparse  # every client loads this module, and few need SciPy

    x = aggregates.own_features(partition)
    (degrees,) = partition.degrees.values()
    count = len(degrees)
    roots = (degrees + 1.0) ** -0.5
    local = aggregates.adjacency(partition)[:, :count]
    if normalised:
        local = local - sparse.diags_array(local.diagonal())
    summed = local.sum(axis=1)
    total = (local * roots if normalised else local).tocsr() @ x
    for _, rows, sums, edges in received:
        summed[rows] += edges
        total = total + sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (count, len(rows))) @ sums
    if normalised:
        inputs = sparse.diags_array(roots * degrees / np.maximum(summed, 1)) @ total + sparse.diags_array(roots**2) @ x
    else:
        means = sparse.csr_array(sparse.diags_array(1 / np.maximum(summed, 1)) @ total)
        inputs = sparse.hstack([means, sparse.csr_array(x)])
    matrix = sparse.csr_array(inputs, dtype=np.float32)
    if matrix.nnz >= SPARSE_BELOW * count * matrix.shape[1]:
        return matrix.toarray()
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, matrix.shape[1])


class _PreaggregatedData(NodeData):
    """Node examples whose features are replaced by the first layer's aggregates before the first round.

    The sums are fetched once, so a peer that is skipped then is missing from every round, and counted in each. Of
    several workers, only the leader fetches and counts.
    """

    _skipped: list[PeerSums] | None = None

    def begin(self, round_number: int, best_round: int) -> None:
        super().begin(round_number, best_round)
        assert self.context.peers is not None
        if self._skipped is None:
            workers = self.workers
            columns, skipped = self._fetch_sums() if workers is None or workers.rank == 0 else ({}, [])
            self._use_columns(columns if workers is None else share_columns(workers, columns))
            self._skipped = skipped
        for part in self._skipped:
            self.context.peers.skipped(part.peer, len(part.rows))

    def _fetch_sums(self) -> tuple[dict[str, Column], list[PeerSums]]:
        """Return the node columns that hold the first layer's inputs, and what was skipped."""
        config = self.run.exchange
        assert isinstance(config, AggregateExchange) and self.context.peers is not None
        normalised = aggregates.normalises(self.run.model.name)
        options = SumOptions(min_group=config.min_group, clip=config.clip, noise=config.noise, normalised=normalised)
        skipped = []

        def received(parts: Iterable[PeerSums]) -> Iterator[PeerSums]:
            for part in parts:
                if part.sums is None:
                    skipped.append(part)
                else:
                    yield part

        replies = aggregates.ask_sums(self.partition, self.context.peers, options)
        columns = {FEATURES: _first_layer_inputs(self.partition, received(replies), normalised)}
        if skipped:  # predictions that read these nodes are flagged
            nodes = self.dist_graph.partition.nodes[self.node_type]
            marks = np.array(nodes.columns.get(UNRESOLVED, np.zeros(nodes.own, bool)))
            marks[np.concatenate([part.rows for part in skipped])] = True
            columns[UNRESOLVED] = marks
        return columns, skipped

    def _use_columns(self, columns: dict[str, Column]) -> None:
        """From now on, train on the own nodes with these `columns` in place of the stored ones."""
        local = self.dist_graph.partition
        nodes = local.nodes[self.node_type]
        specs = local.schema.nodes[self.node_type] | {name: spec_of(column) for name, column in columns.items()}
        schema = replace(local.schema, nodes={self.node_type: specs})
        local = replace(local, nodes={self.node_type: replace(nodes, columns=nodes.columns | columns)}, schema=schema)
        self.dist_graph = DistGraph(local, None, self.network.columns, 0)


@register_exchange("aggregates")
class AggregateExchange(CallingExchange):
    """The exchange in which each peer sends, once, a sum of its feature rows for each node that they point to.

    Attributes:
        min_group: The fewest distinct nodes in a sum. Smaller groups are withheld.
        clip: A bound on the norm of all that one node adds to the sums.
        noise: The standard deviation of the Gaussian noise on each sum, as a multiple of `clip`.
        delta: The delta at which the differential privacy guarantee is reported.
    """

    min_group: Count
    clip: Positive | None
    noise: NonNegative
    delta: Share

    services: ClassVar[tuple[str, ...]] = (MEET, MATCHING, SUMS)
    serves_by_run: ClassVar[bool] = True

    def visible(self, partition: Partition) -> Partition:
        return partition.without_cut_edges()

    def check_with(self, run: Any) -> None:
        if self.noise and self.clip is None:
            raise InputError("exchange.noise needs exchange.clip: without a bound on a row, noise guarantees nothing.")
        if not run.task.traits.on_nodes:
            raise InputError(
                f"exchange=aggregates serves task=node, not task={run.task.name}: it gives no far end's row."
            )
        if run.model.name not in ("gcn", "sage"):
            raise InputError(
                f"exchange=aggregates needs a first layer that sums: model=gcn or sage, not {run.model.name}."
            )
        if getattr(run.model, "residual", False):
            raise InputError(
                "exchange=aggregates replaces the features by their sums, and the first shortcut of "
                "model.residual=true reads the features. Set model.residual=false, or choose exchange=activations."
            )
        if run.trainer.name not in ("full_batch", "neighbor"):
            raise InputError(f"exchange=aggregates needs trainer=full_batch or neighbor, not {run.trainer.name}.")
        if run.task.window is not None:
            raise InputError("exchange=aggregates takes no task.window: two windows' sums could be subtracted.")

    def protection(self, withheld_edges: int) -> dict[str, Any]:
        """Report the guarantee too. It covers replacing one node's features by any others, over all sums of a run."""
        section: dict[str, float] = {"withheld_edges": withheld_edges}
        if self.noise:
            section |= {"epsilon": gaussian_epsilon(self.noise / 2, self.delta), "delta": self.delta}
        return {"aggregates": section}

    def objections(self, policy: Policy) -> Iterator[str]:
        if why := policy.objection_to_sums(self.min_group, self.clip, self.noise):
            yield why

    def preview(self, run: TrainConfig, survey: CutSurvey, peer: str) -> tuple[list[Disclosure], Marks]:
        if survey.blind and self.min_group == 1:
            return super().preview(run, survey, peer)
        partition = survey.partition
        marks = mark_ends(partition, [])
        sums = withheld = single = size = 0
        for node_type, near, far in survey.cuts[peer]:
            far, near = np.unique(np.stack([far, near]), axis=1)
            sizes = np.unique(far, return_counts=True)[1]
            kept = sizes >= self.min_group
            members = near[np.repeat(kept, sizes)]
            marks[node_type][members] = True
            sums += kept.sum()
            withheld += (~kept).sum()
            single += (sizes[kept] == 1).sum()
            spec = partition.schema.nodes[node_type].get(FEATURES)
            dense = 4 * math.prod(spec.shape) * int(kept.sum()) if spec else 0
            is_sparse = spec and spec.layout == "sparse" and not self.noise
            size += row_bytes(partition, node_type, members) if is_sparse else dense
        what = f"{sums:,} {'noisy ' if self.noise else ''}sums of feature rows"
        what += f", {single:,} of them of a single row" if single else ""
        what += f" ({withheld:,} smaller groups are withheld)" if withheld else ""
        return [Disclosure(peer, what, "once", count_marks(marks), size)], marks

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        whole = super().network(run, schema)
        if not isinstance(whole, LayeredNetwork):
            raise InputError(
                "exchange=aggregates needs one type of node with features, and one type of edge without features or "
                "sampling by time. Choose exchange=activations or features, or read tables with data.edge_features=[]."
            )
        convs: Any = whole.module.convs
        first = _PreaggregatedConv(convs[0], aggregates.normalises(run.model.name))
        assert isinstance(run.model, LayeredModel)
        layers = [first, *convs[1:]]
        return LayeredNetwork(layers, whole.connections, None, run.model.dropout, whole.columns, whole.hidden)

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return _PreaggregatedData(run, context, network)
