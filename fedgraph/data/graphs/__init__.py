"""Sets of small graphs: molecules from SMILES, TU data sets and lists of PyG's `Data`.

Start with `sources.py`, which holds the registered sources. Each is a `GraphSet` (`base.py`) that reads its graphs with
`lists.py` (from `Data` objects) or with `table.py` and `atoms.py` (from a table of SMILES). `labels.py` decides what
the labels mean, and `importing.py` makes one owner's partition.
"""
