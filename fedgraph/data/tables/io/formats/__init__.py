"""One reader for each file format. Each takes a `TableRequest` (`base.py`) and returns a `Table` of text cells.

A new format needs a signature in `signatures.py`, a reader here, and a line in `_READERS` in `../read.py`.
"""
