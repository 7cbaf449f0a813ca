"""Finding each column's role (id, label, source, owner and so on), and each row's type of node or edge.

Start with `read_inputs` in `inputs.py`. It reads the files through `nodes.py` and `edges.py`, which return a `Sheet`
(`sheets.py`) for each type. A column comes from the settings, else from the schema, else from a guess.

Several files of nodes become one table in `node_files.py`, and owners' files of edges in `owner_files.py`, with the
owners that `file_names.py` reads from their paths. `masks.py` reads mask columns, and `ids.py` doubts the id column.
"""
