"""What a client's trainer and evaluator work with."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fedgraph.exchange.asker import Asker
from fedgraph.models import Network
from fedgraph.models.sparse import tensor
from fedgraph.sampling.batch import MiniBatch
from fedgraph.sampling.neighbor import fetch_columns


class Prepared(NamedTuple):
    batch: MiniBatch
    inputs: Any
    labels: torch.Tensor


@dataclass(frozen=True)
class Workbench:
    """`labels` has a row for each own node of `node_type`."""

    asker: Asker
    network: Network
    node_type: str
    labels: np.ndarray
    hops: int
    seed: int
    device: torch.device

    def prepare(self, structure: MiniBatch) -> Prepared:
        batch = fetch_columns(self.asker, structure)
        return Prepared(batch, self.network.inputs(batch, self.device), tensor(self.labels[batch.seeds], self.device))
