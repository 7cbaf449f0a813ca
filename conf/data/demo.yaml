# A generated graph on which cut edges matter.
reader: demo
nodes: 4000
split: null      # [train, val, test] shares; null is 60/20/20
normalize: none  # or row: scale each node's features to sum to 1
