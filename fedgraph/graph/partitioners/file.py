"""`partition=file`: owners from a file, such as a partition that a paper published."""

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.node_lists import read_groups
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.partitioners.base import Partitioner, partitioners
from fedgraph.graph.splitting import Assignment


@partitioners.register("file")
class FromFile(Partitioner):
    """Reads each node's owner from a file. An owner that is a number becomes `client-<number>`.

    Attributes:
        path: A file or folder in one of the formats of `read_groups`.
    """

    path: str

    def assign_nodes(self, graph: Graph, clients: int | None, seed: int) -> Assignment:
        if len(graph.nodes) != 1:
            raise InputError("partition=file takes a graph with one type of node. Try partition=column.")
        ((node_type, nodes),) = graph.nodes.items()
        groups = {
            f"client-{name}" if name.isdecimal() else name: places
            for name, places in read_groups(self.path, "partition.path", nodes.ids).items()
            if len(places) and name not in ("", "-1")
        }
        names = in_name_order(groups)
        owners = np.full(len(nodes), -1)
        for number, name in enumerate(names):
            owners[groups[name]] = number
        if len(missing := np.flatnonzero(owners < 0)):
            raise InputError(
                f"partition.path={self.path} gives no owner to {len(missing)} nodes, such as "
                f"{nodes.ids.tolist()[missing[0]]}. Every node needs one."
            )
        if clients not in (None, len(names)):
            raise InputError(f"clients={clients}, but {self.path} names {len(names)} owners. Set clients=null.")
        return Assignment(names, {node_type: owners})
