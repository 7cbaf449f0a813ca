format: 1
clients: 2
rounds: 2
seed: 0
patience: null
eval:
  every: 1
  fanout: -1
  chunk_mb: 256
round:
  timeout: 600
  quorum: 1.0
hooks: []
plugins: []
out: run
resume: false
overwrite: false
init: null
tensorboard: false
device: cpu
threads: null
cache_mb: 1024
data:
  reader: partitions
  root: imported
exchange:
  name: features
  timeout: 60
  on_failure: fail
model:
  name: sage
  layers: 2
  hidden: 2
  dropout: 0.5
optimizer:
  name: adam
  lr: 0.01
  weight_decay: 0.0005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
strategy:
  name: fedadam
  fraction: 1.0
  lr: 0.01
  betas:
  - 0.9
  - 0.99
  tau: 0.001
task:
  name: node
  class_weight: null
  metric: null
  positive: null
  alert_budget: null
trainer:
  name: neighbor
  epochs: 1
  steps: null
  fanout: 10
  batch_size: 512
  replace: false
  prefetch: 2
  balance: false
versions:
  python: 3.11.7
  fedgraph-platform: 0.1.0
  flwr: 1.42.0
  torch: 2.13.0+cpu
  torch-geometric: 2.8.1
  numpy: 2.4.6
  numba: 0.68.1
