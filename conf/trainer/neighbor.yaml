name: neighbor
epochs: 1           # passes over a client's examples per round
steps: null         # optimiser steps per round; if set, it replaces epochs
fanout: 10          # neighbours per hop, as one number, one per layer, or {relation: either}; -1 takes all
batch_size: 512     # the most examples in a batch
replace: false      # sample with replacement
prefetch: 2         # batches prepared ahead
balance: false      # draw seed nodes equally often from each class
temporal: auto      # none, uniform or last; auto is uniform for timed links and edges
disjoint: false     # sample a separate subgraph per seed
weight: null        # an edge column to sample in proportion to
subgraph: directional  # directional, bidirectional or induced
