"""Generated graphs, which need no download: `data=demo` and `data=generated`."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedgraph.data.base import sources
from fedgraph.data.preparation import DataSet
from fedgraph.errors import InputError
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, Target
from fedgraph.machine import require_memory
from fedgraph.settings import Size

_CLASSES = 4
_FEATURES = 16
_LINKS_A_NODE = 5
_BYTES_A_NODE = 500  # of the demo graph while it is made: its features, both ends of ten edges, and their votes
_MOST_NODES = 2**31 - 1
_MOST_EDGES = 10**12


@sources.register("demo")
class Demo(DataSet):
    """A generated graph, the same for every seed, on which cut edges matter.

    A node's class is whichever of the first four features is largest over its neighbours, so its own features say
    nothing. The edges are random, so every partitioner cuts many of them.

    Attributes:
        nodes: The number of nodes.
    """

    nodes: Annotated[int, Field(ge=1, le=_MOST_NODES)]

    def read(self) -> Graph:
        if self.nodes < 2:
            raise InputError("data.nodes must be at least 2.")
        require_memory(self.nodes * _BYTES_A_NODE, f"The graph of data.nodes={self.nodes}", "data.nodes")
        generator = np.random.default_rng(0)
        features = generator.standard_normal((self.nodes, _FEATURES), dtype=np.float32)
        near = np.repeat(np.arange(self.nodes), _LINKS_A_NODE)
        far = (near + generator.integers(1, self.nodes, len(near))) % self.nodes
        edges = Edges(np.concatenate([near, far]), np.concatenate([far, near]))
        votes = np.zeros((self.nodes, _CLASSES))
        np.add.at(votes, edges.targets, features[edges.sources, :_CLASSES])
        nodes = Nodes(np.arange(self.nodes), {FEATURES: features, LABEL: votes.argmax(axis=1)})
        target = Target(node_type=NODE, kind="class", names=tuple(map(str, range(_CLASSES))))
        return Graph({NODE: nodes}, {EDGE: edges}, target)


_BLOCK = 2**20  # pairs or feature values drawn at a time
_WITHIN_CLASS = 0.5
_SIGNAL = 1.5  # the length of a class's mean, beside noise of 1 in each feature


@sources.register("generated")
class Generated(DataSet):
    """A heavy-tailed graph of any size, the same for every seed.

    Both ends of an edge are drawn with a chance that falls as the root of a node's rank, so the share of nodes with d
    edges falls as the cube of d. Half the edges are kept within a class. Each is there in both directions, and two busy
    nodes may be joined more than once.

    Attributes:
        nodes: The number of nodes.
        edges: The number of directed edges, which is even.
        features: The number of features of a node.
        classes: The number of classes.
    """

    nodes: Annotated[int, Field(ge=2, le=_MOST_NODES)]
    edges: Annotated[int, Field(ge=1, le=_MOST_EDGES)]
    features: Size
    classes: Annotated[int, Field(ge=2)]

    def __post_init__(self) -> None:
        if self.edges % 2:
            raise InputError(f"data.edges={self.edges} must be even, since each edge is counted in both directions.")
        if 2 * self.classes > self.nodes:
            raise InputError(f"data.nodes={self.nodes} must be at least twice data.classes={self.classes}.")

    def read(self) -> Graph:
        size = 8 * self.edges + (20 + 4 * self.features) * self.nodes
        require_memory(size, "This graph", "data.nodes, data.edges or data.features")
        generator = np.random.default_rng(0)
        by_rank = generator.permutation(self.nodes).astype(np.int32)
        labels = np.argsort(by_rank) % self.classes
        ends = np.empty((2, 2, self.edges // 2), np.int32)
        features = generator.standard_normal((self.nodes, self.features), dtype=np.float32)
        for start in range(0, ends.shape[2], _BLOCK):
            pairs = by_rank[self._ranks(generator, min(_BLOCK, ends.shape[2] - start))]
            ends[:, 0, start : start + _BLOCK] = pairs
            ends[:, 1, start : start + _BLOCK] = pairs[::-1]
        means = generator.standard_normal((self.classes, self.features), dtype=np.float32)
        means *= _SIGNAL / self.features**0.5
        for start in range(0, self.nodes, rows := max(1, _BLOCK // self.features)):
            features[start : start + rows] += means[labels[start : start + rows]]
        nodes = Nodes(np.arange(self.nodes), {FEATURES: features, LABEL: labels})
        target = Target(node_type=NODE, kind="class", names=tuple(map(str, range(self.classes))))
        return Graph({NODE: nodes}, {EDGE: Edges(*ends.reshape(2, -1))}, target)

    def _ranks(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """[2, count] ends that differ. A node's class is its rank modulo the number of classes."""
        near, far = ranks = (generator.random((2, count)) ** 2 * self.nodes).astype(np.int64)
        far += (generator.random(count) < _WITHIN_CLASS) * ((near - far) % self.classes)
        far += (far == near) * self.classes
        beyond = np.flatnonzero(far >= self.nodes)
        far[beyond] %= self.classes
        far[beyond] += (far[beyond] == near[beyond]) * self.classes
        return ranks
