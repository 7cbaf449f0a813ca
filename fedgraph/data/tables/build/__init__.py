"""Building a `Graph` from sheets and a schema.

Start with `read_graph` in `graph.py`. `ends.py` finds the node at each end of an edge, and the nodes' owners.
`edges.py` reads the rows into `Links`, and `links.py` merges their repeats and makes the stored copies.
"""
