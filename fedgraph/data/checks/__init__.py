"""Checks for data that would make a run's scores mean nothing, and the collecting of a run's warnings.

Start with `suite.py`, which runs the checks on a graph or a partition. `examples.py` gathers the rows that they read,
`leaks.py` and `repeats.py` are the checks, and `telling.py` logs and collects warnings.
"""
