# The PyG Data given to fedgraph.simulate().
reader: object
split: null      # [train, val, test] shares; null keeps the graph's masks, or is 60/20/20 without any
normalize: none  # or row: scale each node's features to sum to 1
reverse: null    # whether to add a reverse type for directed edges; null decides from the graph
task: ${oc.select:task.name,null}  # mirrors task, which decides where labels are looked for
