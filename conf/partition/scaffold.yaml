name: scaffold
halo_hops: 1  # the hops of edges that each partition stores
