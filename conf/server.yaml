defaults:
  - _self_
  - shared/connection
  - shared/run
  - trainer: neighbor
  - optimizer: adam
  - model: sage
  - exchange: features
  - strategy: fedavg
  - task: node
  - partition: null
  - data: null
  - experiment: null

clients: null       # how many must join; null takes it from their partitions
wait: 600           # seconds to wait for them
health: null        # HOST:PORT for gRPC health checks without TLS
metrics: null       # HOST:PORT for Prometheus
