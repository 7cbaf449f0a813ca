"""Training on first-layer sums that were put together once. Deeper layers read only the client's own edges."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.services.aggregates import (
    AggregateExchange,
    Received,
    SumOptions,
    adjacency,
    ask_sums,
    own_features,
)
from fedgraph.graph.columns import SPARSE_BELOW, Column, SparseRows, spec_of
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, UNRESOLVED, Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.stack import Block, LayeredModel, LayeredNetwork
from fedgraph.models.ops.linear import Dropout, Input, head, project
from fedgraph.training.interfaces import ClientContext, Mode, TaskData
from fedgraph.training.tasks.node import NodeData

if TYPE_CHECKING:
    from fedgraph.training.interfaces import TrainConfig


class _Summed(nn.Module):
    """A first layer's parameters, under their own names, applied to rows that are aggregated already."""

    def __init__(self, conv: Any, normalised: bool) -> None:
        super().__init__()
        self._normalised = normalised
        for name, part in (*conv.named_parameters(recurse=False), *conv.named_children()):
            setattr(self, name, part)

    def forward(self: Any, x: Input, block: Block, dropout: Dropout) -> Tensor:
        if self._normalised:
            return project(head(x, block.targets), self.lin.weight) + self.bias
        return project(head(x, block.targets), torch.cat([self.lin_l.weight, self.lin_r.weight], 1)) + self.lin_l.bias


def first_layer_inputs(partition: Partition, received: Iterable[Received], terms: SumOptions) -> Column:
    """GCN's normalised sum, or GraphSAGE's mean beside the node's own row.

    The neighbours that were heard stand in for those whose sums were withheld.
    """
    x, (degrees,) = own_features(partition), partition.degrees.values()
    count, roots = len(degrees), (degrees + 1.0) ** -0.5
    local = adjacency(partition)[:, :count]
    if terms.normalised:
        local = local - sparse.diags_array(local.diagonal())
    heard, total = local.sum(axis=1), (local * roots if terms.normalised else local).tocsr() @ x
    for _, rows, sums, edges in received:
        heard[rows] += edges
        total = total + sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (count, len(rows))) @ sums
    if terms.normalised:
        inputs = sparse.diags_array(roots * degrees / np.maximum(heard, 1)) @ total + sparse.diags_array(roots**2) @ x
    else:
        inputs = sparse.hstack(
            [sparse.csr_array(one) for one in (sparse.diags_array(1 / np.maximum(heard, 1)) @ total, x)]
        )
    matrix = sparse.csr_array(inputs, dtype=np.float32)
    if matrix.nnz >= SPARSE_BELOW * count * matrix.shape[1]:
        return matrix.toarray()
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, matrix.shape[1])


class _Bench(NodeData):
    """The sums are asked for once, so a peer that is skipped then is missing from every round, and counted in each."""

    _skipped: list[Received] | None = None

    def begin(self, round_number: int, best_round: int) -> None:
        super().begin(round_number, best_round)
        assert self.context.peers is not None
        if self._skipped is None:
            self._skipped = self._take_sums()
        for part in self._skipped:
            self.context.peers.skipped(part.peer, len(part.rows))

    def _take_sums(self) -> list[Received]:
        """Put the first layer's inputs in place of the features, and return what was skipped."""
        exchange, peers, local = self.run.exchange, self.context.peers, self.dist_graph.partition
        assert isinstance(exchange, AggregateExchange) and peers is not None
        terms, nodes, skipped = exchange.terms(self.run.model.name), local.nodes[self.node_type], []

        def heard() -> Iterator[Received]:
            for part in ask_sums(self.partition, peers, terms):
                if part.sums is None:
                    skipped.append(part)
                else:
                    yield part

        columns = {FEATURES: first_layer_inputs(self.partition, heard(), terms)}
        if skipped:  # predictions that read these nodes are flagged
            marks = np.array(nodes.columns.get(UNRESOLVED, np.zeros(nodes.own, bool)))
            marks[np.concatenate([part.rows for part in skipped])] = True
            columns[UNRESOLVED] = marks
        specs = local.schema.nodes[self.node_type] | {name: spec_of(column) for name, column in columns.items()}
        local = replace(
            local,
            nodes={self.node_type: replace(nodes, columns=nodes.columns | columns)},
            schema=replace(local.schema, nodes={self.node_type: specs}),
        )
        self.dist_graph = DistGraph(local, None, self.network.columns, 0)
        return skipped


class _Aggregates(Mode):
    def network(self, run: "TrainConfig", schema: Schema) -> Network:
        whole = super().network(run, schema)
        if not isinstance(whole, LayeredNetwork):
            raise InputError(
                "exchange=aggregates needs one type of node with features, and one type of edge without features or "
                "sampling by time. Choose exchange=activations or features."
            )
        convs: Any = whole.module.convs
        first, model = _Summed(convs[0], run.model.name == "gcn"), run.model
        assert isinstance(model, LayeredModel)
        return LayeredNetwork([first, *convs[1:]], model.dropout, whole.columns, whole.hidden)

    def task_data(self, run: "TrainConfig", context: ClientContext, network: Network) -> TaskData:
        return _Bench(run, context, network)


MODE = _Aggregates()
