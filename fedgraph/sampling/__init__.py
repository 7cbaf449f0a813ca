"""Samplers that build mini-batches from a graph whose nodes belong to several owners (docs/sampling.md).

Start with `base.py`, which defines `MiniBatch` and `SamplerOptions`, and then `sample_from` in `neighbor.py`, the
neighbour sampler, for which `local.py` is a shortcut. `layerwise.py` (LADIES), `walks.py`, `saint.py` (GraphSAINT) and
`links.py` (seed edges and negatives) build on it. `packing.py` batches sets of small graphs. `loader.py` is the public
`Sampler`, which gives PyG batches to a user's own training loop.
"""
