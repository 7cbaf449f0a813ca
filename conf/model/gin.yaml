# For task=graph (docs/graphs.md). On one large graph it is PyG's GIN, with the first four settings.
name: gin
layers: 3
hidden: 64
dropout: 0.0        # applies in the head
norm: batch         # batch, layer or none
readout: sum        # sum, mean or max

inputs: []          # extra inputs, such as positional encodings
eigenvectors: 7     # for the input laplacian
walk_steps: 16      # for the input random_walk

noisy_nodes: 0.0    # the probability of corrupting a categorical node feature in training
noisy_edges: 0.0    # the same for edges, with gine or gps
noise_weight: 1.0   # the weight of the reconstruction loss
mask_groups: []     # lists of inputs to hide in training
mask_weights: null  # how often each list is drawn; null is equally often
