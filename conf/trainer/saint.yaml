name: saint
epochs: 1           # passes over a client's examples per round
steps: null         # optimiser steps per round; if set, it replaces epochs
batch_size: 512     # the most examples from which a batch's walks start
walk_length: 2      # steps per walk
traces: 1           # walks per example
restart: 0          # the probability that a walk ends before each step
weight: null        # an edge column to sample in proportion to
metapath: []        # the relations that the steps follow in turn; [] allows any
coverage: 20        # epochs of subgraphs sampled to estimate the normalisation
prefetch: 2         # batches prepared ahead
