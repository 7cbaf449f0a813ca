name: packed
epochs: 1           # passes over a client's examples per round
steps: null         # optimiser steps per round; if set, it replaces epochs
strategy: best_fit  # best_fit, streaming or pad_to_max
nodes: null         # node slots per pack; null fits the client's largest graph, and is at least 64 unless pad_to_max
edges: null         # directed edge slots per pack; null fits the fullest pack
graphs: null        # graph slots per pack; null fits the fullest pack
batch_size: 32      # graphs per batch, on average
packs: null         # packs per batch; if set, it replaces batch_size
accumulate: 1       # batches per optimiser step
