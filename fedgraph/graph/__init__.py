"""Graphs and their partitions as NumPy arrays, in memory and on disk.

Start with `partition.py`: a `Partition` is what one client holds. `schema.py`, `columns.py` and `keys.py` define its
types, its attributes and its global ids. `neighbors.py` samples its edges, and `views.py` hides some of them.

A whole `Graph` (`graph.py`) gets its owners from `partitioners/` and is cut up by `splitting.py`. `small.py` and
`chemistry.py` cover sets of small graphs. `storage.py`, `array_files.py` and `node_lists.py` deal with files.
"""
