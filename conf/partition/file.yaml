name: file
halo_hops: 1  # the hops of edges that each partition stores
path: ???  # a file or folder that lists each node's owner
