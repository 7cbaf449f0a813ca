# The PyG Data given to fedgraph.simulate().
reader: object
split: null      # [train, val, test] shares; null keeps its masks, or is 60/20/20 without any
normalize: none  # or row: each node's features sum to 1
