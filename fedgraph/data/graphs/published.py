"""The TU and MoleculeNet data sets, from the folders in which PyG keeps them. Only a download writes there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedgraph.data.graphs.sources import MoleculeNet, SmilesTable, TuDataSet
from fedgraph.errors import InputError
from fedgraph.settings import suggest


def _open(kind: type, root: str, name: str, then: Callable[[Any], Any]) -> Any:
    """`then` gets the data set with its raw files in place. PyG's pickles are neither written nor read."""
    dataset: Any = object.__new__(kind)
    dataset.root, dataset.name, dataset.cleaned = str(Path(root).expanduser()), name, False
    try:
        dataset._download()
        return then(dataset)
    except Exception as error:
        raise InputError(
            f"Cannot load {name} from {dataset.raw_dir}: {type(error).__name__}: {error}. "
            f"Set data.root to the folder that holds {name}/raw, or allow the download."
        ) from error


def tu_graphs(options: TuDataSet) -> list[Any]:
    """The graphs that `TUDataset` gives."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.datasets import TUDataset
    from torch_geometric.io import read_tu_data

    whole, slices, sizes = _open(
        TUDataset, options.root, options.name, lambda dataset: read_tu_data(dataset.raw_dir, dataset.name)
    )
    if options.attributes and not sizes["num_node_attributes"] + sizes["num_edge_attributes"]:
        raise InputError(f"{options.name} has no continuous attributes. Leave data.attributes out.")
    counts = slices["x"].diff().tolist() if "x" in slices else whole._num_nodes
    # PyG leaves out the slices of the last graphs if those have no edges.
    edges = torch.nn.functional.pad(slices["edge_index"].diff(), (0, len(counts) + 1 - len(slices["edge_index"])))
    parts = {"edge_index": whole.edge_index.split(edges.tolist(), dim=1)}
    for key, side, lengths in (("x", "node", counts), ("edge_attr", "edge", edges.tolist())):
        skipped = 0 if options.attributes else sizes[f"num_{side}_attributes"]
        if key in whole and whole[key].shape[1] > skipped:
            parts[key] = whole[key][:, skipped:].split(lengths)
    if "y" in whole:
        parts["y"] = whole.y.split(1)
    return [Data(**{key: part[i] for key, part in parts.items()}, num_nodes=count) for i, count in enumerate(counts)]


def molecule_table(options: MoleculeNet) -> SmilesTable:
    """Columns go by their positions, as in PyG, since copies of the files spell them differently."""
    from torch_geometric.datasets import MoleculeNet as Published

    name, known = options.name.lower(), sorted(Published.names)
    if name not in known:
        raise InputError(
            f"data.name={name} is not in MoleculeNet.{suggest(name, known)} Choose from {', '.join(known)}."
        )
    *_, smiles, labels = Published.names[name]
    return SmilesTable(
        reader="smiles",
        split=options.split,
        split_by=options.split_by,
        fraction=options.fraction,
        coordinates=options.coordinates,
        file=_open(Published, options.root, name, lambda dataset: dataset.raw_paths[0]),
        smiles=str(smiles),
        label=tuple(map(str, range(labels.start, labels.stop) if isinstance(labels, slice) else [labels])),
        header=True,
        separator=",",
        decimal="point",
        **dict.fromkeys(("id", "owner", "nulls", "encoding", "label_kind", "classes")),
    )
