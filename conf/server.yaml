defaults:
  - _self_
  - shared/connection
  - shared/run
  - trainer: neighbor
  - optimizer: adam
  - model: sage
  - strategy: fedavg
  - exchange: features
  - partition: null
  - task: node
  - data: null
  - experiment: null

clients: null       # how many must join; null takes it from their partitions
wait: 600           # seconds to wait for them
health: null        # HOST:PORT for gRPC health checks without TLS
metrics: null       # HOST:PORT for Prometheus
runtime: grpc       # or superlink: the rounds travel over Flower's SuperLink and SuperNodes
superlink:
  port: null        # the port that SuperNodes dial; null is a free one, which the clients are told
  address: null     # HOST:PORT of a SuperLink that already runs; null starts one
  ca: null          # the CA file of that SuperLink; null is the federation's
  secret: null      # its --superexec-auth-secret-file, if it has one
