name: scaffold
halo_hops: 1  # hops of structure that each partition stores
