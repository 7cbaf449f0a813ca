name: dirichlet
halo_hops: 1  # hops of structure that each partition stores
beta: 1.0  # lower makes the clients' labels more unlike
