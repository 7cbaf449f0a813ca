name: column
halo_hops: 1  # hops of structure that each partition stores
column: ???  # the node column that names each node's owner
