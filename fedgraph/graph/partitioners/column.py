"""`partition=column`: owners from a column of the nodes."""

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.graph import Graph, Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.partitioners.base import Partitioner, partitioners
from fedgraph.graph.schema import OWNER
from fedgraph.graph.splitting import Assignment
from fedgraph.kernels.hashing import KeyTable


@partitioners.register("column")
class ByColumn(Partitioner):
    """Makes one client for each value of a node column, named by that value.

    Attributes:
        column: The column, which holds a name or an integer for each node of every type.
    """

    column: str

    def assign_nodes(self, graph: Graph, clients: int | None, seed: int) -> Assignment:
        numbers = {}
        names = {}
        for node_type, nodes in graph.nodes.items():
            values = self._values(nodes)
            numbers[node_type], firsts = KeyTable().add(node_keys("", values))
            names[node_type] = take(values, firsts).tolist()
        named = in_name_order({name for of_type in names.values() for name in of_type})
        if clients is not None and clients != len(named):
            raise InputError(
                f"clients={clients}, but partition.column={self.column} names {len(named)} owners. Leave clients out."
            )
        index = {name: i for i, name in enumerate(named)}
        owners = {
            node_type: np.array([index[name] for name in names[node_type]], np.int64)[found]
            for node_type, found in numbers.items()
        }
        return Assignment(named, owners)

    def _values(self, nodes: Nodes) -> Text:
        if nodes.owner_names and self.column not in nodes.owner_names:
            raise InputError(
                f"partition.column={self.column} is not the owner column, {nodes.owner_names[0]}. "
                "Leave data.owner out, or give both the same column."
            )
        values = nodes.columns.get(OWNER if nodes.owner_names else self.column)
        if isinstance(values, Text):
            return values
        if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and values.size == len(nodes):
            return Text.of_integers(values.reshape(-1).astype(np.int64))
        raise InputError(
            f"partition.column={self.column} is not a node column with one name or integer a node. "
            "Name such a column, or choose another partition."
        )
