name: saint
epochs: 1           # passes over a client's examples in a round
steps: null         # if set, a round is this many batches instead
batch_size: 512     # examples from which a subgraph's walks start, at most
walk_length: 2      # steps a walk
traces: 1           # walks from each example
restart: 0          # the chance that a walk ends before each step
weight: null        # an edge column: steps are drawn in proportion to it
metapath: []        # the relations that the steps take in turn; none allows any
coverage: 20        # epochs of subgraphs from which the chances of nodes and edges are estimated
prefetch: 2         # batches prepared ahead
