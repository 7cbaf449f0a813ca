name: column
halo_hops: 1  # the hops of edges that each partition stores
column: ???  # the node column that names each node's owner
