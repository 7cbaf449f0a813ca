"""The layers of GIN, GINE and GPS."""

import torch
from torch import Tensor, nn

from fedgraph.models.graphs.wiring import MaskedBatchNorm, Wiring


class GinLayer(nn.Module):
    """With `edges`, a row for each edge slot, it is GINE's. The node's own row counts once (epsilon is 0)."""

    def __init__(self, hidden: int, norm: str) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden, hidden, bias=norm != "batch")
        self.norm = {"batch": MaskedBatchNorm, "layer": nn.LayerNorm, "none": nn.Identity}[norm](hidden)
        self.outer = nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, edges: Tensor | None, wiring: Wiring) -> Tensor:
        if edges is None:
            total = wiring.neighbours(x)
        else:
            total = wiring.received((x.index_select(0, wiring.sources) + edges).relu_())
        rows = self.inner(total + x)
        return self.outer(self.norm(rows, wiring) if isinstance(self.norm, MaskedBatchNorm) else self.norm(rows).relu())


class Attention(nn.Module):
    """Self-attention within each pack, which `biases` confines to each graph."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.inner, self.outer = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, biases: Tensor) -> Tensor:
        packs, heads, size, _ = biases.shape
        queries, keys, values = self.inner(self.norm(x)).view(packs, size, 3, heads, -1).permute(2, 0, 3, 1, 4)
        shares = torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT + biases, dim=-1)
        return self.outer((shares @ values).transpose(1, 2).reshape(x.shape))
