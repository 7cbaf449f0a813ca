name: louvain
halo_hops: 1  # the hops of edges that each partition stores
resolution: 1.0  # higher values give smaller communities
