"""GraphSAGE and GAT with weights of their own for each type of edge.

Schlichtkrull et al., Modeling Relational Data with Graph Convolutional Networks (2018), take the mean over each
relation and add a node's own row. That is relational GraphSAGE, so `gcn` and `sage` are one model here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.data.relations import structural_inputs
from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.schema import FEATURES, TIME, EdgeType
from fedgraph.kernels.segments import offsets
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero_inputs import Relation, TypedBlock, TypedInputs, Widths, age_features, typed_inputs
from fedgraph.models.conv.stack import glorot_linear
from fedgraph.models.ops.linear import Dropout, Input, aggregate_projected, head, project
from fedgraph.models.ops.messages import spmm
from fedgraph.models.ops.softmax import softmax
from fedgraph.models.ops.spmm import CSR, tensor
from fedgraph.sampling.base import MiniBatch

RELATIONAL = ("sage", "gcn", "gat", "mlp")

_EDGE_WIDTH = 16

Rows = dict[str, Input]


class EdgeSummary(nn.Module):
    """How many edges of one type a node has, and the mean, the largest and the sum of what they carry."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.encode = nn.Linear(features, _EDGE_WIDTH) if features else None
        self.out = nn.Linear(1 + 3 * _EDGE_WIDTH * bool(features), outputs, bias=False)

    def forward(self, relation: Relation) -> Tensor:
        parts = [relation.counts.log1p()]
        if self.encode is not None:
            rows = self.encode(relation.features).relu()
            mean, largest = (spmm(relation.pattern, edge=rows, reduce=how) for how in ("mean", "max"))
            parts += [mean, largest, (mean * relation.counts).log1p()]
        return self.out(torch.cat(parts, 1))


class MeanMessages(nn.Module):
    def __init__(self, sources: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(sources, outputs, bias=False)

    def forward(self, sources: Input, targets: Input, relation: Relation) -> Tensor:
        return aggregate_projected(relation.pattern, relation.mean_weights, sources, self.lin.weight)


class AttendedMessages(nn.Module):
    def __init__(self, sources: int, targets: int, features: int, outputs: int, heads: int) -> None:
        super().__init__()
        self.lin, self.att_dst = glorot_linear(sources, outputs), glorot_linear(targets, heads)
        self.att_src = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, outputs // heads)))
        self.att_edge = glorot_linear(features, heads) if features else None

    def forward(self, sources: Input, targets: Input, relation: Relation) -> Tensor:
        return self.attend(project(sources, self.lin.weight), targets, relation)

    def attend(self, projected: Tensor, targets: Input, relation: Relation) -> Tensor:
        """The rest, for sources that have been through `lin`."""
        edges, projected = relation.pattern, projected.unflatten(1, self.att_src.shape)
        scores = (projected * self.att_src).sum(-1).index_select(0, edges.columns)
        scores = scores + project(targets, self.att_dst.weight).index_select(0, edges.rows)
        if self.att_edge is not None:
            scores = scores + self.att_edge(relation.features)
        scores = nn.functional.leaky_relu(scores, 0.2)
        if relation.scales is not None:
            scores = scores + tensor(np.log(relation.scales, dtype=np.float32), edges.device).unsqueeze(1)
        attention = softmax(edges, scores)
        return spmm(edges, projected, attention.unsqueeze(2), "mul").flatten(1)


class RelationalLayer(nn.Module):
    """Computes the rows of `types`. Modules go by place, as a user's type may have any name."""

    def __init__(self, model: Any, widths: Widths, inputs: Mapping[str, int], types: list[str]) -> None:
        super().__init__()
        self.types = types
        self.edge_types = [name for name in widths.edges if name.target in types and model.name != "mlp"]
        self.roots = nn.ModuleList(nn.Linear(inputs[name], model.hidden) for name in types)
        self.edges = nn.ModuleList(EdgeSummary(widths.of_edges(name), model.hidden) for name in self.edge_types)
        self.messages = nn.ModuleList(
            AttendedMessages(inputs[name.source], inputs[name.target], widths.of_edges(name), model.hidden, model.heads)
            if model.name == "gat"
            else MeanMessages(inputs[name.source], model.hidden)
            for name in self.edge_types
        )

    def forward(self, rows: Rows, block: TypedBlock) -> dict[str, Tensor]:
        own = {name: head(rows[name], len(block.keys[name])) for name in self.types}
        roots: Any = self.roots
        out = {name: project(own[name], root.weight) + root.bias for name, root in zip(self.types, roots, strict=True)}
        for name, messages, edges in zip(self.edge_types, self.messages, self.edges, strict=True):
            relation = block.relations[name]
            heard = messages(rows[name.source], own[name.target], relation)
            out[name.target] = out[name.target] + heard + edges(relation)
        return out


class RelationalModule(nn.Module):
    """Layers, then one linear map for each type of seed. A layer computes only the types that the next one reads."""

    def __init__(self, model: Any, widths: Widths, seed_types: tuple[str, ...], outputs: int) -> None:
        super().__init__()
        self.widths, self.seed_types, self.dropout = widths, seed_types, model.dropout
        wanted = [list(seed_types)]
        while len(wanted) < model.layers:
            read = {*wanted[0], *(name.source for name in widths.edges if name.target in wanted[0])}
            wanted.insert(0, [name for name in widths.nodes if name in read])
        self.mixed = [name for name in widths.embedded if widths.nodes[name]]
        self.into_embeddings = nn.ModuleList(
            glorot_linear(widths.nodes[one], widths.embedded[one]) for one in self.mixed
        )
        first = {name: widths.embedded.get(name) or width or 1 for name, width in widths.nodes.items()}
        later = dict.fromkeys(widths.nodes, model.hidden)
        self.layers = nn.ModuleList(
            RelationalLayer(model, widths, later if index else first, types) for index, types in enumerate(wanted)
        )
        self.out = nn.ModuleList(nn.Linear(model.hidden, outputs) for _ in seed_types)

    def first_rows(self, features: Rows, embeddings: Mapping[str, Tensor], counts: Mapping[str, int]) -> Rows:
        """A node with neither features nor an embedding has the constant 1."""
        like: Any = self.out[0].weight
        rows: Rows = {name: like.new_ones(count, 1) for name, count in counts.items()} | features | {**embeddings}
        linears: Any = self.into_embeddings
        for name, linear in zip(self.mixed, linears, strict=True):
            rows[name] = embeddings[name] + project(features[name], linear.weight)
        return rows

    def layer(self, index: int, rows: Rows, block: TypedBlock, step_seed: int = 0) -> Rows:
        dropout = Dropout(self.dropout if self.training else 0, (step_seed, index))
        out = self.layers[index](rows, block)
        return {name: dropout(x, block.keys[name], "dropout", relu=True) for name, x in out.items()}

    def outputs(self, rows: Rows) -> dict[str, Tensor]:
        return {name: linear(rows[name]) for name, linear in zip(self.seed_types, self.out, strict=True)}

    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, ages: Any = None, embeddings: Any = None) -> Any:
        """On a whole graph, as PyG's tensors or dictionaries of them by type. The result takes the form of `x`.

        A type without features is given as [nodes, 0]. `ages` say how long ago each edge was.
        """
        widths, lone = self.widths, isinstance(x, Tensor)
        x, embeddings = (_by_type(one, widths.nodes) for one in (x, embeddings))
        edge_index, edge_attr, ages = (_by_type(one, widths.edges) for one in (edge_index, edge_attr, ages))
        if lacking := [name for name in widths.embedded if name not in embeddings]:
            raise InputError(
                f"This model reads learnable rows for the type {lacking[0]}, which stay with the nodes' owners. "
                "Score with fedgraph predict, or pass rows as embeddings=."
            )
        relations = {}
        for name in widths.edges:
            stored, (sources, targets) = name, edge_index[name if name in edge_index else name.reverse()].cpu().numpy()
            if name not in edge_index:
                stored, sources, targets = name.reverse(), targets, sources
            order, degrees = targets.argsort(kind="stable"), np.bincount(targets, minlength=len(x[name.target]))
            device = x[name.target].device
            if widths.edges[name] and stored not in edge_attr:
                raise InputError(
                    f"This model reads the features of the edges {tuple(stored)}. Pass them as edge_attr=."
                )
            parts = [edge_attr[stored].reshape(len(order), -1)] if widths.edges[name] else []
            if widths.timed:
                known = age_features(ages[stored].cpu().numpy() if stored in ages else np.full(len(order), np.nan))
                parts.append(tensor(known, device))
            pattern = CSR(offsets(degrees), sources[order], len(x[name.source]), device)
            relations[name] = Relation(pattern, degrees, torch.cat(parts, 1)[order].float() if parts else None)
        block = TypedBlock(relations, {name: np.arange(len(rows)) for name, rows in x.items()})
        features: Rows = {name: x[name].float() for name, width in widths.nodes.items() if width}
        for kind in features.keys() & {name for name in widths.structural if not x[name].shape[1]}:
            incoming = [one.degrees for into, one in relations.items() if into.target == kind]
            degrees = np.sum([np.zeros(len(x[kind]), np.int64), *incoming], axis=0)
            features[kind] = tensor(structural_inputs(degrees, timed=widths.nodes[kind] == 1), x[kind].device)
        rows = self.first_rows(features, embeddings, {name: len(of_type) for name, of_type in x.items()})
        for index in range(len(self.layers)):
            rows = self.layer(index, rows, block, int(torch.randint(2**62, ())) if self.training else 0)
        return self.outputs(rows)[self.seed_types[0]] if lone else self.outputs(rows)


def _by_type(given: Any, types: Mapping[Any, int]) -> dict[Any, Tensor]:
    if isinstance(given, Tensor):
        return {next(iter(types)): given}
    return {EdgeType(*name) if isinstance(name, tuple) else name: value for name, value in (given or {}).items()}


class RelationalNetwork(Network):
    """Its outputs are those of each type of seed in turn. `embeddings` must be set if a type has learnable rows."""

    module: RelationalModule
    embeddings: Callable[[str, NodeRefs], Tensor]

    def __init__(self, model: Any, widths: Widths, seed_types: tuple[str, ...], outputs: int) -> None:
        self.module, self.widths, self.hidden = (
            RelationalModule(model, widths, seed_types, outputs),
            widths,
            model.hidden,
        )
        timed = (TIME,) if widths.timed else ()
        self.columns = (*((FEATURES,) if any(widths.nodes.values()) else ()), *timed)
        self.edge_columns = (*((FEATURES,) if any(widths.edges.values()) else ()), *timed)

    def inputs(self, batch: MiniBatch, device: torch.device) -> TypedInputs:
        return typed_inputs(batch, self.widths, device)

    def hidden_rows(self, inputs: TypedInputs, step_seed: int) -> Rows:
        learned = {name: self.embeddings(name, inputs.nodes[name]) for name in self.widths.embedded}
        counts = {name: len(refs.keys) for name, refs in inputs.nodes.items()}
        rows = self.module.first_rows(inputs.features, learned, counts)
        for index, block in enumerate(inputs.blocks):
            rows = self.module.layer(index, rows, block, step_seed)
        return rows

    def forward(self, inputs: TypedInputs, step_seed: int) -> Tensor:
        return torch.cat(list(self.module.outputs(self.hidden_rows(inputs, step_seed)).values()))
