"""Molecules as small graphs. Atoms and bonds get the codes that PyG's `from_smiles` gives them."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedgraph.graph.chemistry import molecule
from fedgraph.graph.small import FeatureFormat, SmallGraphs

log = logging.getLogger(__name__)

# Element, chirality, degree, charge, hydrogens, radical electrons, hybridisation, aromatic, in a ring.
ATOMS = FeatureFormat(kind="codes", sizes=(119, 9, 11, 12, 9, 5, 8, 2, 2))
# Type, stereo, conjugated.
BONDS = FeatureFormat(kind="codes", sizes=(22, 6, 2))

_LOWEST_CHARGE = -5
_HYBRIDS = ("UNSPECIFIED", "S", "SP", "SP2", "SP3", "SP3D", "SP3D2")


def _coordinates(parsed: Any) -> np.ndarray:
    """Of one ETKDG conformer, which is the same at every owner. NaN if RDKit finds none."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDistGeom

    whole = Chem.AddHs(parsed)
    with suppress(RuntimeError, ValueError), rdBase.BlockLogs():
        if rdDistGeom.EmbedMolecule(whole, maxAttempts=10, randomSeed=1) >= 0:
            return whole.GetConformer().GetPositions()[: parsed.GetNumAtoms()]
    return np.full((parsed.GetNumAtoms(), 3), np.nan)


def _codes(values: list[int], form: FeatureFormat) -> np.ndarray:
    """A value beyond a feature's range gets the nearest code."""
    return np.array(values, np.int32).reshape(-1, len(form.sizes)).clip(0, np.array(form.sizes, np.int32) - 1)


def molecules(smiles: Sequence[str], coordinates: bool) -> SmallGraphs:
    """Parse SMILES into graphs. A text that does not parse gives a graph without nodes.

    Args:
        smiles: One text for each molecule.
        coordinates: Whether to compute a conformer for each.
    """
    sizes = []
    atoms: list[int] = []
    bonds: list[int] = []
    ends: list[int] = []
    positions = [np.empty((0, 3))]
    hybrids = {name: code for code, name in enumerate(_HYBRIDS)}
    start = 0
    for text in smiles:
        parsed = molecule(text)
        sizes.append(0 if parsed is None else parsed.GetNumAtoms())
        if parsed is None:
            continue
        for atom in map(parsed.GetAtomWithIdx, range(sizes[-1])):
            atoms += (
                atom.GetAtomicNum(),
                int(atom.GetChiralTag()),
                atom.GetTotalDegree(),
                atom.GetFormalCharge() - _LOWEST_CHARGE,
                atom.GetTotalNumHs(),
                atom.GetNumRadicalElectrons(),
                hybrids.get(atom.GetHybridization().name, len(hybrids)),
                atom.GetIsAromatic(),
                atom.IsInRing(),
            )
        for bond in map(parsed.GetBondWithIdx, range(parsed.GetNumBonds())):
            first, second = start + bond.GetBeginAtomIdx(), start + bond.GetEndAtomIdx()
            ends += (first, second, second, first)
            bonds += 2 * (int(bond.GetBondType()), int(bond.GetStereo()), bond.GetIsConjugated())
        if coordinates:
            positions.append(_coordinates(parsed))
        start += sizes[-1]
    if failed := sum(np.isnan(conformer).any() for conformer in positions):
        log.warning("RDKit found no conformer for %d molecules, so they have no coordinates.", failed)
    return SmallGraphs.of(
        np.array(sizes, np.int64),
        np.array(ends, np.int64).reshape(-1, 2).T,
        _codes(atoms, ATOMS),
        _codes(bonds, BONDS),
        np.concatenate(positions).astype(np.float32) if coordinates else None,
    )
