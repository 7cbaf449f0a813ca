import numpy as np

from fedgraph.data import sources
from fedgraph.data.preparation import DataSet
from fedgraph.errors import InputError
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, Target
from fedgraph.settings import Count

_CLASSES, _FEATURES, _LINKS_A_NODE = 4, 16, 5


@sources.register("demo")
class Demo(DataSet):
    """A generated graph, the same for every seed, on which cut edges matter.

    A node's class is whichever of the first four features is largest over its neighbours, so its own
    features say nothing. The edges are random, so every partitioner cuts many of them.
    """

    nodes: Count

    def read(self) -> Graph:
        if self.nodes < 2:
            raise InputError("data.nodes must be at least 2.")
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
