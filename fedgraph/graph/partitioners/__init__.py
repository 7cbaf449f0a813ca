"""Partitioners: the options of `partition=`, which give each node of a pooled graph an owner.

Start with `Partitioner` in `base.py`. `randomized.py` and `structural.py` compute the owners, without and with a look
at the edges. `column.py` and `file.py` read owners that the user gives.
"""
