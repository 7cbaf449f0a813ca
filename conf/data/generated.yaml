# A heavy-tailed graph of any size, for trials of speed and scale.
reader: generated
nodes: 500000
edges: 12000000  # directed; each is there in both directions
features: 100
classes: 16
split: [0.08, 0.02, 0.02]  # [train, val, test] shares
normalize: none  # or row: each node's features sum to 1
