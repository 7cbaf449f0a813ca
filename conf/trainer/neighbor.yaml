name: neighbor
epochs: 1           # passes over a client's examples in a round
steps: null         # if set, a round is this many batches instead
fanout: 10          # neighbours a hop, as one number or one for each layer; -1 takes all
batch_size: 512
replace: false      # sample with replacement
prefetch: 2         # batches prepared ahead
balance: false      # draw seed nodes equally often from each of a client's classes
