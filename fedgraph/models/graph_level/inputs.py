"""A batch of packs as the tensors that a model reads, and what the regularisers do to them in training.

Every draw follows the keys of graphs and nodes, so a graph is treated alike in whatever pack and at whatever client.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedgraph.graph.small import Forms, SmallGraphs
from fedgraph.kernels.hashing import combine, stream
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.base import Model
from fedgraph.models.graph_level.base import SPATIAL, GraphModel
from fedgraph.models.graph_level.ops import PackedOps, packed_ops
from fedgraph.models.graph_level.positional import PositionalInputs
from fedgraph.models.ops.linear import Dropout
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.packing import Packs


@dataclass(frozen=True, eq=False)
class PackedInputs:
    """`groups` holds a row for each node or edge slot, or for shortest paths [packs, nodes, nodes], by group.

    `shown` has a factor of 0 or 1 for each graph slot, for those groups that some graphs go without. `clean` holds the
    codes from before they were corrupted, and `kept` dropout's factors for the graphs' hidden rows.
    """

    packs: Packs
    wiring: PackedOps
    graph_keys: np.ndarray
    node_keys: np.ndarray
    groups: dict[str, Tensor]
    shown: dict[str, Tensor]
    clean: dict[str, Tensor] = field(default_factory=dict)
    kept: Tensor | None = None


class Collator:
    """A set of graphs, with all that `model` reads of them computed once. `keys` has one for each graph."""

    def __init__(self, graphs: SmallGraphs, keys: np.ndarray, model: Model) -> None:
        self.graphs, self.keys = graphs, keys
        self._node_keys = combine(keys[segment_ids(graphs.node_starts)], graphs.places)
        self._of_nodes, self._of_edges = {"atoms": graphs.node_features}, {}
        self._structure, self._spatial = None, set()
        if isinstance(model, GraphModel):
            self._structure = PositionalInputs.of(graphs, model.inputs, model.eigenvectors, model.walk_steps)
            self._of_nodes |= self._structure.nodes
            self._of_edges = {"bonds": graphs.edge_features, **self._structure.edges} if model.reads_edges else {}
            self._spatial = set(SPATIAL) & set(model.inputs)
        if self._spatial:
            assert graphs.positions is not None
            unplaced = np.isnan(graphs.positions).any(axis=1)
            self._placed = np.bincount(segment_ids(graphs.node_starts), unplaced, len(graphs)) == 0
            self._of_nodes |= {"distances": np.nan_to_num(graphs.positions)} if "distances" in self._spatial else {}

    def inputs(self, packs: Packs, device: torch.device) -> PackedInputs:
        groups = {name: _rows(column, packs.node_rows) for name, column in self._of_nodes.items()}
        groups |= {name: _rows(column, packs.edge_rows) for name, column in self._of_edges.items()}
        if self._structure is not None and self._structure.hops is not None:
            groups["shortest_paths"] = self._structure.packed_hops(self.graphs, packs)
        return PackedInputs(
            packs,
            packed_ops(packs, device),
            self.keys[packs.graph_rows],
            self._node_keys[packs.node_rows],
            {name: tensor(rows, device) for name, rows in groups.items()},
            {name: tensor(self._placed[packs.graph_rows].astype(np.float32), device) for name in self._spatial},
        )


def _rows(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return column.take(rows, axis=0) if len(column) else np.zeros((len(rows), column.shape[1]), column.dtype)


def _uniform(keys: np.ndarray, width: int, *purpose: object) -> np.ndarray:
    """[keys, width] in [0, 1)."""
    bits = combine(combine(keys, stream(*purpose)).repeat(width), np.tile(np.arange(width), len(keys)))
    return ((bits.view(np.uint64) >> 11) * 2.0**-53).reshape(len(keys), width)


def _corrupted(codes: Tensor, sizes: tuple[int, ...], keys: np.ndarray, rate: float, *purpose: object) -> Tensor:
    """With probability `rate`, a code is replaced by any of the others of its feature."""
    draws, counts = _uniform(keys, len(sizes), *purpose), np.array(sizes)
    steps = np.where(draws < rate, 1 + (draws / rate * (counts - 1)).astype(np.int64), 0)
    moved = (codes + tensor(steps, codes.device)) % tensor(counts, codes.device)
    return moved.to(codes.dtype).where(codes >= 0, codes)


def regularised(inputs: PackedInputs, model: GraphModel, forms: Forms, step_seed: int) -> PackedInputs:
    """The inputs of the training step that `step_seed` stands for."""
    packs, groups, shown, clean = inputs.packs, dict(inputs.groups), dict(inputs.shown), {}
    device, kept = inputs.wiring.node_mask.device, None
    if model.noisy_nodes:
        clean["atoms"] = groups["atoms"]
        groups["atoms"] = _corrupted(
            clean["atoms"], forms.nodes.sizes, inputs.node_keys, model.noisy_nodes, "n", step_seed
        )
    if model.noisy_edges:
        # Both directions of an edge get one key, or each would give the other away.
        keys = combine(*np.sort(inputs.node_keys[np.stack([packs.sources, packs.targets])], axis=0))
        clean["bonds"] = groups["bonds"]
        groups["bonds"] = _corrupted(clean["bonds"], forms.edges.sizes, keys, model.noisy_edges, "e", step_seed)
    if model.mask_groups:
        ends = np.cumsum(model.mask_weights or [1] * len(model.mask_groups))
        drawn = ends.searchsorted(_uniform(inputs.graph_keys, 1, "mask", step_seed)[:, 0] * ends[-1], side="right")
        for group in {group for choice in model.mask_groups for group in choice}:
            factors = np.array([group not in choice for choice in model.mask_groups], np.float32)[drawn]
            shown[group] = tensor(factors, device) * shown.get(group, 1)
    if "laplacian" in groups:
        # An eigenvector's sign is arbitrary, so the model must not learn from it.
        signs = np.ones((len(inputs.graph_keys), 2 * model.eigenvectors), np.float32)
        signs[:, : model.eigenvectors][_uniform(inputs.graph_keys, model.eigenvectors, "signs", step_seed) < 0.5] = -1
        groups["laplacian"] = groups["laplacian"] * tensor(signs[packs.node_graphs], device)
    if model.dropout:
        ones = torch.ones(len(inputs.graph_keys), model.hidden, device=device)
        kept = Dropout(model.dropout, step_seed)(ones, inputs.graph_keys, "dropout")
    return replace(inputs, groups=groups, shown=shown, clean=clean, kept=kept)
