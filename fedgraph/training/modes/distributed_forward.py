"""The built-in networks on a client's own nodes, layer by layer, in step with its peers.

A source's owner projects its row, so features never cross. Means and GCN's sums are added up for each target before
they leave. Attention needs each source's row at the target.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, EdgeType, Schema
from fedgraph.models.base import Network
from fedgraph.models.conv.gat import GatConv
from fedgraph.models.conv.gcn import GcnConv
from fedgraph.models.conv.hetero import AttendedMessages, RelationalLayer, RelationalModule, RelationalNetwork
from fedgraph.models.conv.hetero_inputs import Relation, dense
from fedgraph.models.conv.stack import Block
from fedgraph.models.encoded import EncodedModule
from fedgraph.models.ops.linear import Dropout, Input, as_input, project
from fedgraph.models.ops.spmm import CSR, tensor
from fedgraph.sampling.base import SampledEdges
from fedgraph.training.modes.halo_exchange import HaloExchange


class Computed(NamedTuple):
    """A row for each own node, by type. `hidden` is what the last layer read."""

    outputs: dict[str, Tensor]
    hidden: dict[str, Any]


class DistributedForward:
    """`network` is the part that reads the graph, and `partition` is in the run's view."""

    def __init__(
        self,
        partition: Partition,
        crossing: HaloExchange,
        network: Network,
        encoder: EncodedModule | None,
        dropout: float,
        device: torch.device,
    ) -> None:
        self._partition, self._crossing, self._network, self._encoder = partition, crossing, network, encoder
        self._rate, self._device = dropout, device
        self._keys = {name: nodes.book.keys[: nodes.own] for name, nodes in partition.nodes.items()}
        self._features = {
            name: as_input(partition.nodes[name].columns[FEATURES], device)
            for name in read_types(network, partition.schema)
        }

    def run(self, step_seed: int) -> Computed:
        rows = dict(self._features)
        if (encoder := self._encoder) is not None:
            linears: Any = encoder.encoders
            for name, linear in zip(encoder.types, linears, strict=True):
                x = project(rows[name], linear.weight) + linear.bias
                rows[name] = self._between(x, name, (step_seed, "encoder")) if encoder.nonlinear else x
        if isinstance(self._network, RelationalNetwork):
            return self._relational(self._network.module, rows, step_seed)
        ((name, x),) = rows.items()
        convs: Any = self._network.module.get_submodule("convs")
        for index, conv in enumerate(convs):
            hidden, x = x, self._conv(conv, x, self._dropout((step_seed, index)))
            x = x if index == len(convs) - 1 else self._between(x, name, (step_seed, index))
        return Computed({name: x}, {name: hidden})

    def _dropout(self, step_seed: object) -> Dropout:
        return Dropout(self._rate if self._network.module.training else 0, step_seed)

    def _between(self, x: Tensor, node_type: str, step_seed: object) -> Tensor:
        return self._dropout(step_seed)(x, self._keys[node_type], "dropout", relu=True)

    def _conv(self, conv: Any, x: Input, dropout: Dropout) -> Tensor:
        (name,) = self._partition.edges
        if isinstance(conv, GatConv):
            (sources,) = self._crossing.halo({(name,): project(x, conv.lin.weight)}).values()
            return conv.attend(sources, self._block, dropout)
        if isinstance(conv, GcnConv):
            sent = project(x, conv.lin.weight) * self._roots
            return (self._crossing.sums({name: sent}, loops=False)[name] + sent) * self._roots + conv.bias
        mean = self._crossing.sums({name: project(x, conv.lin_l.weight)})[name] * self._shares[name]
        return mean + conv.lin_l.bias + project(x, conv.lin_r.weight)

    def _relational(self, module: RelationalModule, features: dict[str, Input], step_seed: int) -> Computed:
        rows = module.first_rows(features, {}, {name: len(keys) for name, keys in self._keys.items()})
        layers: Any = module.layers
        for index, layer in enumerate(layers):
            roots = zip(layer.types, layer.roots, strict=True)
            out = {name: project(rows[name], root.weight) + root.bias for name, root in roots}
            for (name, heard), summary in zip(self._messages(layer, rows).items(), layer.edges, strict=True):
                out[name.target] = out[name.target] + heard + summary(self._relations[name])
            rows = {name: self._between(x, name, (step_seed, index)) for name, x in out.items()}
        return Computed(module.outputs(rows), rows)

    def _messages(self, layer: RelationalLayer, rows: dict[str, Input]) -> dict[EdgeType, Tensor]:
        modules: dict[EdgeType, Any] = dict(zip(layer.edge_types, layer.messages, strict=True))
        sent = {name: project(rows[name.source], one.lin.weight) for name, one in modules.items()}
        if not any(isinstance(one, AttendedMessages) for one in modules.values()):
            return {name: total * self._shares[name] for name, total in self._crossing.sums(sent).items()}
        sources = self._crossing.halo({(name,): x for name, x in sent.items()})
        return {
            name: one.attend(sources[name,], rows[name.target], self._relations[name]) for name, one in modules.items()
        }

    def _edges(self, name: EdgeType) -> SampledEdges:
        edges = self._partition.edges[name]
        indptr = edges.indptr[: self._partition.nodes[name.target].own + 1]
        return SampledEdges(indptr, edges.sources[: indptr[-1]])

    def _column(self, values: np.ndarray) -> Tensor:
        return tensor(values.astype(np.float32), self._device).unsqueeze(1)

    @cached_property
    def _shares(self) -> dict[EdgeType, Tensor]:
        return {name: self._column(1 / np.diff(self._edges(name).indptr).clip(1)) for name in self._partition.edges}

    @cached_property
    def _roots(self) -> Tensor:
        (degrees,) = self._partition.degrees.values()
        return self._column((degrees + 1.0) ** -0.5)

    @cached_property
    def _block(self) -> Block:
        (name,) = self._partition.edges
        return Block(self._edges(name), self._partition.nodes[name.source].book.keys, None, self._device)

    @cached_property
    def _relations(self) -> dict[EdgeType, Relation]:
        """An edge's features are read where it is stored, at its target."""
        relations = {}
        for name, part in self._partition.edges.items():
            edges, known = self._edges(name), len(self._partition.nodes[name.source].book)
            features = part.columns.get(FEATURES)
            relations[name] = Relation(
                CSR(edges.indptr, edges.sources, known, self._device),
                np.diff(edges.indptr),
                None if features is None else tensor(dense(features), self._device).float(),
            )
        return relations


def read_types(network: Network, schema: Schema) -> list[str]:
    """The node types whose features a network reads."""
    if isinstance(network, RelationalNetwork):
        return [name for name, width in network.widths.nodes.items() if width]
    return list(schema.nodes)
