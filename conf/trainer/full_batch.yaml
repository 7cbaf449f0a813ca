name: full_batch
epochs: 1           # passes over a client's examples in a round
steps: null         # if set, a round is this many batches instead
