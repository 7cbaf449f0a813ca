"""The GNNs: their configs, their torch modules, and how each reads a batch.

Start with `base`, which defines `Model` (a config) and `Network` (a module that runs on batches), then `conv.stack`.
`conv` has the models of nodes, `graph_level` those of small graphs, and `ops` the sparse operations of both. `spec`
chooses a task's network, `heads` scores pairs of nodes, `encoded` puts an encoder before a network, and `pyg` adapts a
user's PyG module.
"""
