"""SMILES as RDKit's molecules, and their scaffolds. RDKit is an extra, so it is imported on use."""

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
    """None if the text is not a molecule with at least one atom."""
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


def scaffolds(heads: Nodes, setting: str) -> np.ndarray:
    """A key for each molecule's Bemis-Murcko scaffold. All molecules without a ring share one."""
    if not isinstance(smiles := heads.columns.get(SMILES), Text):
        raise InputError(f"{setting}=scaffold needs molecules with SMILES, and this data has none. Choose another.")
    return node_keys("scaffold", Text.of(map(_scaffold, smiles.tolist())))


def deal_groups(groups: np.ndarray, room: np.ndarray, seed: np.uint64, *, in_turn: bool) -> np.ndarray:
    """A part for each member of `groups`, which stay whole and go largest first. `seed` orders those of one size.

    A group goes to the part with most `room` left, or `in_turn` to the first that it fits, if there is one.
    """
    keys, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, parts, room = shuffled(keys, seed), np.empty(len(keys), np.int64), room.astype(float)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fits = room + 0.5 > sizes[group]
        parts[group] = part = fits.argmax() if in_turn and fits.any() else room.argmax()
        room[part] -= sizes[group]
    return parts[members]
