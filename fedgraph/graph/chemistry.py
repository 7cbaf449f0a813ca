"""Parsing SMILES and grouping molecules by scaffold. RDKit is an optional extra, so it is imported on use."""

from functools import cache
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.small import SMILES
from fedgraph.kernels.hashing import shuffled


@cache
def _parser() -> tuple[Any, Any, Any]:
    """RDKit's SMILES parser, its options, and a context manager that silences its log."""
    try:
        from rdkit import Chem, rdBase
    except ImportError:
        raise InputError(
            "Reading SMILES needs RDKit, which is not installed. Run `pip install rdkit`, or install this package "
            "with its extra `molecules`."
        ) from None
    options: Any = Chem.SmilesParserParams()
    options.parseName = False  # or "C CO" would be methane, named CO
    return Chem.MolFromSmiles, options, rdBase.BlockLogs


def molecule(smiles: str) -> Any:
    """Parse the string `smiles` to an RDKit `Mol`, or return None if it is not a molecule with at least one atom."""
    parse, options, quiet = _parser()
    with quiet():
        parsed = parse(smiles, options) if smiles.isascii() else None  # RDKit would drop other characters at the ends
    return parsed if parsed is not None and parsed.GetNumAtoms() else None


def _scaffold(smiles: str) -> str:
    if (parsed := molecule(smiles)) is None:
        return ""
    from rdkit.Chem import RemoveStereochemistry
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    RemoveStereochemistry(parsed)
    return str(MurckoScaffoldSmiles(mol=parsed))


def scaffolds(molecules: Nodes, setting: str) -> np.ndarray:
    """Return a key for each molecule's Bemis-Murcko scaffold. All molecules without a ring share one.

    Args:
        molecules: The nodes that stand for the small graphs, with a `SMILES` column.
        setting: The setting that asked for scaffolds, for the error message.
    """
    if not isinstance(smiles := molecules.columns.get(SMILES), Text):
        raise InputError(f"{setting}=scaffold needs molecules with SMILES, and this data has none. Choose another.")
    return node_keys("scaffold", Text.of(map(_scaffold, smiles.tolist())))


def deal_groups(groups: np.ndarray, room: np.ndarray, seed: np.uint64, *, in_turn: bool) -> np.ndarray:
    """Assign whole groups to parts, such as clients or splits, greedily and largest group first.

    Args:
        groups: [members] the key of each member's group.
        room: [parts] how many members each part should get.
        seed: Orders the groups of equal size.
        in_turn: Whether a group goes to the first part that it fits. Otherwise, or if it fits none, it goes to the
            part with most room left.

    Returns:
        [members] the part of each member.
    """
    keys, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = shuffled(keys, seed)
    parts = np.empty(len(keys), np.int64)
    room = room.astype(float)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fits = room + 0.5 > sizes[group]
        parts[group] = part = fits.argmax() if in_turn and fits.any() else room.argmax()
        room[part] -= sizes[group]
    return parts[members]
