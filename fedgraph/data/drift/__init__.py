"""Checks that the data which a finished model is to score is of the kind that it was trained on (docs/drift.md).

Start at `findings.py`, which decides what stops a job. `profile.py` has the figures that each client keeps of its
training data, which `rows.py` reads from a partition. `columns.py`, `shared_edges.py` and `alerts.py` are the checks.
"""
