name: layer
epochs: 1           # passes over a client's examples per round
steps: null         # optimiser steps per round; if set, it replaces epochs
batch_size: 512     # the most examples in a batch
nodes: 1024         # nodes added per hop, as one number or one per layer
prefetch: 2         # batches prepared ahead
