name: neighbor
epochs: 1           # passes over a client's examples in a round
steps: null         # if set, a round is this many batches instead
fanout: 10          # neighbours a hop, as one number, one for each layer, or {relation: either}; -1 takes all
batch_size: 512
replace: false      # sample with replacement
prefetch: 2         # batches prepared ahead
balance: false      # draw seed nodes equally often from each of a client's classes
temporal: auto      # none, or how a seed's earlier edges are chosen: uniform or last. auto is uniform for timed edges
disjoint: false     # one subgraph a seed, as there always is with times
weight: null        # an edge column: neighbours are drawn in proportion to it
subgraph: directional  # or bidirectional, or induced: all edges among the sampled nodes
