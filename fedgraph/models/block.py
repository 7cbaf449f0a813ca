"""The edges that one layer reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import filter_offsets, segment_ids
from fedgraph.models.sparse import Pattern, tensor
from fedgraph.sampling.batch import SampledEdges


@dataclass(frozen=True, eq=False)
class Block:
    """A bipartite graph whose targets are the first of its sources.

    `keys` and `degrees` have a row for each source; `degrees` are those in the whole graph, without
    self-loops, and are there only for a model that asks for them.
    """

    edges: SampledEdges
    keys: np.ndarray
    degrees: np.ndarray | None
    device: torch.device

    @property
    def targets(self) -> int:
        return len(self.edges.indptr) - 1

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.edges.indptr, self.edges.sources, len(self.keys), self.device)

    @cached_property
    def mean_weights(self) -> Tensor:
        counts = np.diff(self.edges.indptr)
        weights = np.repeat(1 / np.maximum(counts, 1).astype(np.float32), counts)
        return tensor(weights if self.edges.scales is None else weights * self.edges.scales, self.device)

    @cached_property
    def looped(self) -> Pattern:
        """The edges with exactly one self-loop a target, as its last entry. PyG's GCN and GAT do the same."""
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        indptr, targets = filter_offsets(self.edges.indptr, keep), np.arange(self.targets)
        sources = np.insert(self.edges.sources[keep], indptr[1:], targets)
        return Pattern(indptr + np.arange(len(indptr)), sources, len(self.keys), self.device)

    @cached_property
    def looped_scales(self) -> np.ndarray | None:
        """The sampler's factors for `looped`, if it gave any."""
        if self.edges.scales is None:
            return None
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        return np.insert(self.edges.scales[keep], filter_offsets(self.edges.indptr, keep)[1:], 1)

    @cached_property
    def looped_keys(self) -> np.ndarray:
        """A key for each entry of `looped`."""
        return combine(self.keys[self.looped.indices], self.keys[segment_ids(self.looped.indptr)])

    @cached_property
    def gcn_weights(self) -> Tensor:
        """For `looped`. Sampled neighbours are scaled up to stand for all, so the sum is unbiased."""
        assert self.degrees is not None
        indptr, roots = self.looped.indptr, (self.degrees + 1.0) ** -0.5
        counts = np.diff(indptr)
        scales = self.degrees[: self.targets] / np.maximum(counts - 1, 1)
        weights = np.repeat(roots[: self.targets] * scales, counts) * roots[self.looped.indices]
        weights[indptr[1:] - 1] = roots[: self.targets] ** 2
        if self.looped_scales is not None:
            weights *= self.looped_scales
        return tensor(weights.astype(np.float32), self.device)
