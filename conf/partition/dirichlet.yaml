name: dirichlet
halo_hops: 1  # the hops of edges that each partition stores
beta: 1.0  # the concentration; lower values skew the clients' labels more
