"""The registered sources of small graphs. Each imports its reader, and so polars or PyG, only when it reads.

The TU and MoleculeNet data sets are read from the folders in which PyG keeps them. Only a download writes there.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedgraph.data.base import sources
from fedgraph.data.graphs.base import GraphCollection, GraphSet, LabelledGraphSet, ReadRequest, SmilesConfig
from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.schema import Schema
from fedgraph.settings import suggest


@sources.register("graphs")
class GivenGraphs(LabelledGraphSet):
    """The list of `Data` that a Python caller passes.

    Attributes:
        owner: The attribute that names each graph's owner.
    """

    owner: str | None

    def read(self, request: ReadRequest) -> GraphCollection:
        raise InputError(
            "data=graphs stands for the list of graphs given to fedgraph.simulate(). Pass the list to "
            "fedgraph.simulate() or fedgraph.predict(), or choose another data= here."
        )

    def graph_of(self, graphs: Any, seed: int, trained: Schema | None = None) -> Graph:
        """Convert and split the caller's graphs, in place of `load`.

        Args:
            graphs: A list of `Data`, a `Batch` or a `Dataset`. None is refused, with advice.
            seed: The seed of a random split.
            trained: The schema of the model that is to score the graphs, if there is one.
        """
        from fedgraph.data.graphs.lists import collect

        if graphs is None:
            return self.load(seed)
        request = ReadRequest(seed, trained)
        return self.finish(collect(graphs, self, request, self.owner), request)


def from_list(graphs: Any, shares: tuple[float, ...] | None, seed: int) -> Graph:
    """Convert graphs with the default settings, for sources of one graph that turn out to hold many.

    Args:
        graphs: A list of `Data`, a `Batch` or a `Dataset`.
        shares: The [train, val, test] shares. None takes the graphs' attribute `split`, or else 80/10/10.
        seed: The seed of a random split.
    """
    unset = dict.fromkeys(("label_kind", "classes", "owner"))
    return GivenGraphs(reader="graphs", split=shares, split_by="random", fraction=1, **unset).graph_of(graphs, seed)


@sources.register("tu")
class TuDataSet(LabelledGraphSet):
    """One of the TU data sets, as PyG's `TUDataset` gives it.

    Attributes:
        name: Its name, such as `ENZYMES`.
        root: The folder that `TUDataset` takes as its root.
        attributes: Whether to use the continuous attributes of nodes and edges too.
    """

    name: str
    root: str
    attributes: bool

    def read(self, request: ReadRequest) -> GraphCollection:
        from fedgraph.data.graphs.lists import collect

        return collect(_tu_graphs(self), self, request, None)


@sources.register("moleculenet")
class MoleculeNet(GraphSet):
    """One of PyG's MoleculeNet data sets, read as a table of SMILES.

    Attributes:
        name: Its name, such as `freesolv`.
        root: The folder that PyG's `MoleculeNet` takes as its root.
        coordinates: Whether each molecule gets the 3-D coordinates of one conformer.
    """

    name: str
    root: str
    coordinates: bool

    def read(self, request: ReadRequest) -> GraphCollection:
        return _molecule_table(self).read(request)


@sources.register("smiles")
class SmilesTable(SmilesConfig):
    """The user's table with a molecule a row."""

    def read(self, request: ReadRequest) -> GraphCollection:
        from fedgraph.data.graphs.table import read_molecules

        return read_molecules(self, request)


def _open(kind: type, root: str, name: str, then: Callable[[Any], Any]) -> Any:
    """`then` gets the data set with its raw files in place. PyG's pickles are neither written nor read."""
    dataset: Any = object.__new__(kind)
    dataset.root = str(Path(root).expanduser())
    dataset.name = name
    dataset.cleaned = False
    try:
        dataset._download()
        return then(dataset)
    except Exception as error:
        raise InputError(
            f"Cannot load {name} from {dataset.raw_dir}: {type(error).__name__}: {error}. "
            f"Set data.root to the folder that holds {name}/raw, or allow the download."
        ) from error


def _tu_graphs(config: TuDataSet) -> list[Any]:
    """The graphs that `TUDataset` gives."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.datasets import TUDataset
    from torch_geometric.io import read_tu_data

    whole, slices, sizes = _open(
        TUDataset, config.root, config.name, lambda dataset: read_tu_data(dataset.raw_dir, dataset.name)
    )
    if config.attributes and not sizes["num_node_attributes"] + sizes["num_edge_attributes"]:
        raise InputError(f"{config.name} has no continuous attributes. Leave data.attributes out.")
    counts = slices["x"].diff().tolist() if "x" in slices else whole._num_nodes
    # PyG leaves out the slices of the last graphs if those have no edges.
    edges = torch.nn.functional.pad(slices["edge_index"].diff(), (0, len(counts) + 1 - len(slices["edge_index"])))
    parts = {"edge_index": whole.edge_index.split(edges.tolist(), dim=1)}
    for key, side, lengths in (("x", "node", counts), ("edge_attr", "edge", edges.tolist())):
        skipped = 0 if config.attributes else sizes[f"num_{side}_attributes"]
        if key in whole and whole[key].shape[1] > skipped:
            parts[key] = whole[key][:, skipped:].split(lengths)
    if "y" in whole:
        parts["y"] = whole.y.split(1)
    return [Data(**{key: part[i] for key, part in parts.items()}, num_nodes=count) for i, count in enumerate(counts)]


def _molecule_table(config: MoleculeNet) -> SmilesTable:
    """Columns go by their positions, as in PyG, since copies of the files spell them differently."""
    from torch_geometric.datasets import MoleculeNet as Published

    name = config.name.lower()
    known = sorted(Published.names)
    if name not in known:
        raise InputError(
            f"data.name={name} is not in MoleculeNet.{suggest(name, known)} Choose from {', '.join(known)}."
        )
    *_, smiles, labels = Published.names[name]
    return SmilesTable(
        reader="smiles",
        split=config.split,
        split_by=config.split_by,
        fraction=config.fraction,
        coordinates=config.coordinates,
        file=_open(Published, config.root, name, lambda dataset: dataset.raw_paths[0]),
        smiles=str(smiles),
        label=tuple(map(str, range(labels.start, labels.stop) if isinstance(labels, slice) else [labels])),
        header=True,
        separator=",",
        decimal="point",
        **dict.fromkeys(("id", "owner", "nulls", "encoding", "label_kind", "classes")),
    )
