"""The modules for small graphs: an encoder, layers, a read-out and a head."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.graph.small import Forms
from fedgraph.models.base import Model, Network
from fedgraph.models.graph_level.base import GraphModel
from fedgraph.models.graph_level.encoders import EdgeEncoder, FeatureEncoder, NodeEncoder, PairEncoder
from fedgraph.models.graph_level.gin import Gps
from fedgraph.models.graph_level.inputs import Collator, PackedInputs, regularised
from fedgraph.models.graph_level.layers import Attention, GinLayer
from fedgraph.models.ops.torch_modes import OwnRandomness, seeded
from fedgraph.sampling.packing import Packs

# A sum is as many times larger than a row as its graph has nodes, and would magnify the head's steps as much.
SUM_SCALE = 1 / 16
_ADAPTED_WIDTH = 64  # for a registered model that has no setting `hidden`


class Result(NamedTuple):
    """A row for each graph slot. `reconstruction` sums the auxiliary loss over nodes or edges, by their group."""

    outputs: Tensor
    pooled: Tensor
    reconstruction: dict[str, Tensor]


class GraphModule(nn.Module):
    """Training calls `run` on packs. `forward` is for a user, with PyG's objects."""

    def __init__(self, model: Model, forms: Forms) -> None:
        super().__init__()
        self.settings, self.forms = model, forms

    def run(self, inputs: PackedInputs) -> Result:
        raise NotImplementedError

    def step(self, inputs: PackedInputs, step_seed: int) -> Result:
        """`run`, with whatever `step_seed` draws if the module is training."""
        raise NotImplementedError

    def forward(
        self,
        x: Any,
        edge_index: Tensor | None = None,
        batch: Tensor | None = None,
        edge_attr: Tensor | None = None,
        pos: Tensor | None = None,
    ) -> Tensor:
        """[graphs, outputs], for a `Data`, a `Batch` or a list of `Data`, or else for a batch's tensors."""
        from fedgraph.data.graphs.lists import as_list, convert, unbatched

        given = as_list(x) if edge_index is None else unbatched(x, edge_index, batch, edge_attr, pos)
        graphs, device = convert(given, self.forms)[0], next(self.parameters()).device
        if not (whole := np.flatnonzero(graphs.sizes[:, 0])).size:
            raise ValueError("None of these graphs has a node.")
        graphs = graphs.take(whole)
        inputs = Collator(graphs, whole, self.settings).inputs(Packs.unpadded(graphs), device)
        outputs = self.step(inputs, int(torch.randint(2**62, ())) if self.training else 0).outputs
        blank = outputs.new_full((len(given), outputs.shape[1]), torch.nan)
        return blank.index_copy(0, torch.from_numpy(whole).to(device), outputs)


class GinModule(GraphModule):
    """GIN, GINE or GPS. Each layer adds its result to the nodes' rows."""

    settings: GraphModel

    def __init__(self, model: GraphModel, forms: Forms, outputs: int) -> None:
        super().__init__(model, forms)
        model.check_data(forms)
        hidden, self.sizes = model.hidden, {"atoms": forms.nodes.sizes, "bonds": forms.edges.sizes}
        self.nodes = NodeEncoder(model, forms.nodes)
        self.edges = EdgeEncoder(model, forms.edges) if model.reads_edges else None
        self.pairs = PairEncoder(model, model.heads) if isinstance(model, Gps) else None
        self.layers = nn.ModuleList(GinLayer(hidden, model.norm) for _ in range(model.layers))
        self.attentions = nn.ModuleList(Attention(hidden) for _ in range(model.layers * model.reads_pairs))
        self.hidden, self.head = nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
        rates = {"atoms": model.noisy_nodes, "bonds": model.noisy_edges}
        self.decoders = nn.ModuleDict({key: nn.Linear(hidden, sum(self.sizes[key])) for key in rates if rates[key]})

    def step(self, inputs: PackedInputs, step_seed: int) -> Result:
        return self.run(regularised(inputs, self.settings, self.forms, step_seed) if self.training else inputs)

    def run(self, inputs: PackedInputs) -> Result:
        wiring, x = inputs.wiring, self.nodes(inputs)
        edges = None if self.edges is None else self.edges(inputs)
        biases = None if self.pairs is None else self.pairs(inputs, x)
        for index, layer in enumerate(self.layers):
            local = layer(x, edges, wiring)
            x = local if biases is None else local + self.attentions[index](x, biases)
        pooled = wiring.pooled(x, self.settings.readout)
        hidden = self.hidden(pooled * SUM_SCALE if self.settings.readout == "sum" else pooled).relu()
        outputs = self.head(hidden if inputs.kept is None else hidden * inputs.kept)
        return Result(outputs, pooled, {group: self._reconstruction(x, inputs, group) for group in inputs.clean})

    def _reconstruction(self, x: Tensor, inputs: PackedInputs, group: str) -> Tensor:
        """Cross-entropy with the clean codes: the mean over the features, summed over the real nodes or edges."""
        wiring, sizes = inputs.wiring, self.sizes[group]
        logits, mask = self.decoders[group](x), wiring.node_mask
        if group == "bonds":
            logits = logits.index_select(0, wiring.sources) + logits.index_select(0, wiring.targets)
            mask = wiring.edge_mask
        pairs = zip(logits.split(list(sizes), dim=1), inputs.clean[group].long().unbind(1), strict=True)
        losses = [nn.functional.cross_entropy(*pair, ignore_index=-1, reduction="none") for pair in pairs]
        return (torch.stack(losses).mean(0) * mask).sum()


class Adapted(GraphModule):
    """A model of nodes, between an atom encoder and a mean read-out. It is given the real nodes only."""

    def __init__(self, model: Model, forms: Forms, outputs: int) -> None:
        super().__init__(model, forms)
        width = getattr(model, "hidden", _ADAPTED_WIDTH)
        self.atoms, self.body = FeatureEncoder(forms.nodes, width), model.pyg_module(width, width)
        self.head = nn.Linear(width, outputs)

    def step(self, inputs: PackedInputs, step_seed: int) -> Result:
        with OwnRandomness(inputs.wiring.node_mask.device, step_seed):
            return self.run(inputs)

    def run(self, inputs: PackedInputs) -> Result:
        wiring, x = inputs.wiring, self.atoms(inputs.groups["atoms"], inputs.wiring)
        slots, real = wiring.node_mask.nonzero()[:, 0], wiring.node_mask.cumsum(0) - 1
        edge_index = real[torch.stack([wiring.sources, wiring.targets])[:, wiring.edge_mask]]
        # Batch normalisation refuses a single row.
        rows = self.body(x[slots.repeat(2) if len(slots) == 1 else slots], edge_index)[: len(slots)]
        pooled = wiring.pooled(torch.zeros_like(x).index_copy(0, slots, rows.relu()), "mean")
        return Result(self.head(pooled), pooled, {})


class GraphNetwork(Network):
    """Its inputs are a list of batches, whose gradients add up to one step's."""

    columns = ()
    module: GraphModule

    def __init__(self, model: Model, forms: Forms, outputs: int, seed: int) -> None:
        with seeded(torch.device("cpu"), "weights", seed):
            module = (
                GinModule(model, forms, outputs) if isinstance(model, GraphModel) else Adapted(model, forms, outputs)
            )
        self.module = module.float()

    def forward(self, inputs: list[PackedInputs], step_seed: int) -> Tensor:
        return torch.cat([self.module.step(one, step_seed).outputs[: len(one.packs.members)] for one in inputs])
