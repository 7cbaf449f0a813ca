"""Reading files into tables of text cells, and reading values from those cells. Nothing here knows of graphs.

Start with `read_table` in `read.py`. It decodes the bytes with `text.py`, finds the separator and the header with
`dialect.py`, and returns a `Table` (`table.py`). `values.py` reads a column as numbers, dates, ids or tokens.
"""
