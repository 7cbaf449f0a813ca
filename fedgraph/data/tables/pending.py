"""What an imported partition keeps, in `Partition.pending`, until it joins the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.partition import Partition


@dataclass(frozen=True, eq=False)
class Pending:
    """The cut edges that the owner listed, and what is needed to scale and split its nodes again."""

    peers: Text  # the other owners that its edges name
    far_ids: Text  # their nodes
    far_peers: np.ndarray  # [far nodes] index into `peers`
    near: np.ndarray  # [edges] local id of the own end
    far: np.ndarray  # [edges] index into `far_ids`
    outgoing: np.ndarray  # [edges] bool: the own end is the source
    tags: np.ndarray  # [edges] see `Links`; 0 where rows have none
    times: np.ndarray  # [edges] 0 where rows have none
    numbers: np.ndarray  # [own nodes, numeric features] unscaled
    has_edge_ids: np.ndarray  # [1] bool
    drawn_split: np.ndarray  # [1] bool

    def arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for name, value in vars(self).items():
            is_text = isinstance(value, Text)
            arrays |= {name: value.values, f"{name}_indptr": value.indptr} if is_text else {name: value}
        return arrays

    @classmethod
    def of(cls, partition: Partition) -> Self:
        arrays = partition.pending
        try:
            texts = {name: Text(arrays[f"{name}_indptr"], arrays[name]) for name in ("peers", "far_ids")}
            plain = {name: arrays[name] for name in cls.__dataclass_fields__ if name not in texts}
        except KeyError:
            raise InputError(
                f"The partition of {partition.name} did not come from `fedgraph import`, so it cannot join "
                "imported ones. Import every owner's tables, or partition one graph for all."
            ) from None
        return cls(peers=texts["peers"], far_ids=texts["far_ids"], **plain)
