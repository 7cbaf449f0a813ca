"""Models that give one row of outputs for each small graph."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.graph.small import Forms
from fedgraph.models.base import Model
from fedgraph.settings import Count, NonNegative, Positive, Rate

Extra = Literal["laplacian", "random_walk", "degree", "differences", "bond_lengths", "shortest_paths", "distances"]
Group = Literal["atoms", "bonds", Extra]

OF_NODES = ("laplacian", "random_walk", "degree")
OF_EDGES = ("differences", "bond_lengths")
OF_PAIRS = ("shortest_paths", "distances")
SPATIAL = ("bond_lengths", "distances")


class GraphModel(Model):
    """The settings that conf/model/gin.yaml describes."""

    hidden: Count
    dropout: Rate
    norm: Literal["batch", "layer", "none"]
    readout: Literal["sum", "mean", "max"]

    inputs: tuple[Extra, ...]
    eigenvectors: Annotated[int, Field(ge=1, le=256)]
    walk_steps: Annotated[int, Field(ge=1, le=256)]

    noisy_nodes: Rate
    noisy_edges: Rate
    noise_weight: Positive
    mask_groups: tuple[tuple[Group, ...], ...]
    mask_weights: tuple[NonNegative, ...] | None

    reads_edges: ClassVar[bool] = False
    reads_pairs: ClassVar[bool] = False

    def __post_init__(self) -> None:
        masked = {group for choice in self.mask_groups for group in choice}
        for name in self.inputs:
            if name in OF_PAIRS and not self.reads_pairs:
                raise InputError(f"model={self.name} has no attention, so it cannot read {name}. Use model=gps.")
        wanted = {"bonds", *OF_EDGES} & {*self.inputs, *masked} | ({"noisy_edges"} if self.noisy_edges else set())
        if wanted and not self.reads_edges:
            raise InputError(f"model={self.name} reads no edge features, so {min(wanted)} has no use. Use model=gine.")
        if "differences" in self.inputs and not set(OF_NODES) & set(self.inputs):
            raise InputError(f"model.inputs has differences, so it also needs one of {', '.join(OF_NODES)}.")
        if absent := masked - {"atoms", "bonds", *self.inputs}:
            raise InputError(f"model.mask_groups names {min(absent)}, which is not in model.inputs. Add it there.")
        if (weights := self.mask_weights) is not None and (len(weights) != len(self.mask_groups) or not any(weights)):
            raise InputError(
                f"model.mask_weights needs a weight for each of the {len(self.mask_groups)} entries of "
                "model.mask_groups, and not all of them 0."
            )

    def check_with(self, run: Any) -> None:
        if not run.task.traits.on_small_graphs:
            raise InputError(
                f"model={self.name} is for task=graph, not task={run.task.name}. Choose sage, gcn, gat or gin."
            )

    def check_data(self, forms: Forms) -> None:
        masked = {group for choice in self.mask_groups for group in choice}
        for side, group, form in (("nodes", "atoms", forms.nodes), ("edges", "bonds", forms.edges)):
            if getattr(self, f"noisy_{side}") and not (form.categorical and max(form.sizes) > 1):
                raise InputError(f"model.noisy_{side} needs {side} with categories, and these have none. Leave it out.")
            if group in masked and form.kind == "none":
                raise InputError(f"model.mask_groups names {group}, and the {side} have no features. Leave it out.")
        if (spatial := set(SPATIAL) & set(self.inputs)) and not forms.coordinates:
            raise InputError(
                f"model.inputs has {min(spatial)}, and no graph has coordinates. Give the graphs a pos, or for SMILES "
                "set data.coordinates=true."
            )
