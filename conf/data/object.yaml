# The PyG Data given to fedgraph.simulate().
reader: object
split: null      # [train, val, test] shares; null keeps its masks, or is 60/20/20 without any
normalize: none  # or row: each node's features sum to 1
reverse: null    # store directed edges from their other end too; null does, but for bare edges among labelled nodes
task: ${oc.select:task.name,null}  # chooses between labels on nodes and on edges
