"""Tasks, which say what a client's examples are and what is learned from them.

`node.py`, `edge.py`, `link.py` and `graph.py` each hold a `Task` and its `TaskData`. Start with `node.py`.
`sampled.py` is the base of the three tasks on one large graph, and `pairs.py` that of `edge` and `link`.
`link_prediction.py` answers `fedgraph predict` for links.
"""
