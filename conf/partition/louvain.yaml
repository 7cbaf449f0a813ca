name: louvain
halo_hops: 1  # hops of structure that each partition stores
resolution: 1.0  # higher gives smaller communities
