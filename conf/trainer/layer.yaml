name: layer
epochs: 1           # passes over a client's examples in a round
steps: null         # if set, a round is this many batches instead
batch_size: 512     # examples a batch, at most
nodes: 1024         # nodes that each hop adds, as one number or one for each layer
prefetch: 2         # batches prepared ahead
