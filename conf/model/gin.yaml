# For task=graph (docs/graphs.md). On one large graph it is PyG's GIN, with the first four settings.
name: gin
layers: 3
hidden: 64
dropout: 0.0        # in the head
norm: batch         # inside each layer: batch, layer or none
readout: sum        # sum, mean or max

inputs: []          # laplacian, random_walk, degree; with gine also differences, bond_lengths; with gps also shortest_paths, distances
eigenvectors: 7     # of the input laplacian
walk_steps: 16      # of the input random_walk

noisy_nodes: 0.0    # in training, the probability that a node's category is corrupted
noisy_edges: 0.0    # the same for edges, with gine or gps
noise_weight: 1.0   # of the loss for reconstructing them
mask_groups: []     # in training, each graph draws one of these lists of atoms, bonds or inputs, and goes without them
mask_weights: null  # how often each list is drawn; null is equally
