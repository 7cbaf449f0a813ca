"""Reading files into tables of text cells, and reading values from those cells.

Start with `read_table` in `read.py`. It expands a setting into files with `location.py`, hands each to its format's
reader in `formats/`, and puts the parts end to end with `parts.py`. The result is a `Table` (`table.py`).
`text.py` turns a file into text, and `dialect.py` and `edge_list.py` find how delimited text is laid out.
`values.py` reads a column as numbers, dates, ids or tokens.
"""
