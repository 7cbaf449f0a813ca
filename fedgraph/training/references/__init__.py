"""The references of `fedgraph compare`: what a client scores by guessing, and with trees on its own tables.

Start with `reference_sums` in `scoring.py`. `inputs.py` makes the trees' columns, and `trees.py` fits them.
"""
