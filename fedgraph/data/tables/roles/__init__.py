"""Finding each column's role (id, label, source, owner and so on), and each row's type of node or edge.

Start with `read_inputs` in `inputs.py`. It reads the files through `nodes.py` and `edges.py`, which return a `Sheet`
(`sheets.py`) for each type. A column comes from the settings, else from the schema, else from a guess.
"""
