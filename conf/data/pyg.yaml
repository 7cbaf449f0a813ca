reader: pyg
kind: ???        # a class in torch_geometric.datasets
name: null       # its name argument
root: data       # its root argument; only what is missing is downloaded
split: null      # [train, val, test] shares; null keeps the data set's split, or is 60/20/20 without one
largest_component: false  # keep only the largest connected part
normalize: none  # or row: each node's features sum to 1
reverse: null    # store directed edges from their other end too; null does, but for bare edges among labelled nodes
task: ${oc.select:task.name,null}  # chooses between labels on nodes and on edges
