# @package _global_
device: cpu         # cpu, cuda, cuda:N or auto
threads: null       # torch threads a client; null is this machine's cores divided by the clients
cache_mb: 1024      # room at each client for its peers' feature rows
