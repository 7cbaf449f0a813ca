name: packed
epochs: 1           # passes over a client's graphs in a round
steps: null         # if set, a round is this many optimiser steps instead
strategy: best_fit  # largest first, each into the fullest pack with room; or streaming, or pad_to_max (one graph a pack)
nodes: null         # node slots a pack; null is the client's largest graph, and at least 64 unless pad_to_max
edges: null         # directed edge slots a pack; null is as many as the fullest pack needs
graphs: null        # graph slots a pack; null is as many as the fullest pack needs
batch_size: 32      # graphs a batch, on average
packs: null         # if set, a batch is this many packs instead
accumulate: 1       # batches whose gradients make one step
