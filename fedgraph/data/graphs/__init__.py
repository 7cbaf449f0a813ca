"""Sets of small graphs: molecules from SMILES, TU data sets and lists of PyG's `Data`."""
