from typing import Any, ClassVar, Literal

from fedgraph.data.base import sources
from fedgraph.data.graphs.base import Collection, GraphSet, Labelling, Request
from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.schema import Schema
from fedgraph.settings import Count


@sources.register("graphs")
class GivenGraphs(Labelling):
    """The list of `Data` that a Python caller passes."""

    owner: str | None

    def read(self, request: Request) -> Collection:
        raise InputError(
            "data=graphs stands for the list of graphs given to fedgraph.simulate(). Pass the list to "
            "fedgraph.simulate() or fedgraph.predict(), or choose another data= here."
        )

    def graph_of(self, graphs: Any, seed: int, trained: Schema | None = None) -> Graph:
        from fedgraph.data.graphs.lists import collect

        if graphs is None:
            return self.load(seed)
        request = Request(seed, trained)
        return self.finish(collect(graphs, self, request, self.owner), request)


def from_list(graphs: Any, shares: tuple[float, ...] | None, seed: int) -> Graph:
    """For sources of one graph that turn out to hold many."""
    unset = dict.fromkeys(("label_kind", "classes", "owner"))
    return GivenGraphs(reader="graphs", split=shares, split_by="random", fraction=1, **unset).graph_of(graphs, seed)


@sources.register("tu")
class TuDataSet(Labelling):
    name: str
    root: str
    attributes: bool

    def read(self, request: Request) -> Collection:
        from fedgraph.data.graphs.lists import collect
        from fedgraph.data.graphs.published import tu_graphs

        return collect(tu_graphs(self), self, request, None)


@sources.register("moleculenet")
class MoleculeNet(GraphSet):
    name: str
    root: str
    coordinates: bool

    def read(self, request: Request) -> Collection:
        from fedgraph.data.graphs.published import molecule_table

        return molecule_table(self).read(request)


@sources.register("smiles")
class SmilesTable(Labelling):
    file: str
    smiles: str | None
    id: str | None
    label: str | tuple[str, ...] | None
    owner: str | None
    nulls: str | tuple[str, ...] | None
    coordinates: bool

    header: bool | Count | None
    separator: str | None
    encoding: str | None
    decimal: Literal["point", "comma"] | None
    dates: ClassVar[None] = None

    def read(self, request: Request) -> Collection:
        from fedgraph.data.graphs.table import read_molecules

        return read_molecules(self, request)
