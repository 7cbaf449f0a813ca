# @package _global_
device: cpu         # cpu, cuda, cuda:N or auto
threads: null       # torch and kernel threads per client; null divides this machine's cores among the clients
cache_mb: 1024      # each client's cache for its peers' feature rows
