"""What each task's examples are, for code that must adapt to the task without importing it.

Data readers, models and commands lie below `fedgraph.training`, or run without torch. They ask for a trait here, so
that nothing compares a task's name.
"""

from typing import NamedTuple


class TaskTraits(NamedTuple):
    """The kind of examples that a task learns from.

    Attributes:
        on_nodes: An example is a node.
        on_edges: An example is a pair of nodes.
        on_small_graphs: An example is a whole small graph, so no edge runs between clients.
        holds_out_edges: The edges themselves are split into training, validation and test parts, and the held-out
            ones carry no messages. Such a task needs no labels, and can score any pair of nodes.
    """

    on_nodes: bool = False
    on_edges: bool = False
    on_small_graphs: bool = False
    holds_out_edges: bool = False

    @property
    def needs_edge_labels(self) -> bool:
        """Whether the data must have labels on its edges."""
        return self.on_edges and not self.holds_out_edges


_TRAITS = {
    "node": TaskTraits(on_nodes=True),
    "edge": TaskTraits(on_edges=True),
    "link": TaskTraits(on_edges=True, holds_out_edges=True),
    "graph": TaskTraits(on_small_graphs=True),
}


def traits_of(task: str | None) -> TaskTraits:
    """The traits of the task with the name `task`. All are false if the command has no task, or an unknown one."""
    return _TRAITS.get(task or "", TaskTraits())
