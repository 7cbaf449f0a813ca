name: file
halo_hops: 1  # hops of structure that each partition stores
path: ???  # a file or folder that gives each node's owner: text, CSV, JSON, .npy or .npz
