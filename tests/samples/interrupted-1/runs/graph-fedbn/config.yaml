format: 1
id: 2505cab6d3c27b83
allow: null
policy_of: null
precision: float32
clients: 2
partition_seed: null
split_seed: null
split_file: null
rounds: 4
seed: 0
patience: null
eval:
  every: 1
  fanout: -1
  chunk_mb: 256
round:
  timeout: 600
  quorum: 1.0
privacy:
  secure_aggregation: false
  dp:
    noise: null
    clip: 1.0
    delta: 1.0e-05
compression:
  model: none
  features: none
hooks:
- sample_interrupt
plugins:
- interrupt.py
out: runs/graph-fedbn
resume: false
overwrite: false
init: null
tensorboard: false
device: cpu
threads: 1
cache_mb: 1024
policy:
  peers: null
  columns: null
  node_types: null
  max_rows: null
  confirm_ids: true
  show_labels: true
  show_metrics: null
  min_group: null
  min_noise: 0
  require: []
data:
  reader: smiles
  file: tables/molecules.csv
  smiles: null
  id: null
  label: null
  owner: owner
  label_kind: null
  classes: null
  nulls: null
  split: null
  split_by: random
  fraction: 1.0
  coordinates: false
  header: null
  separator: null
  encoding: null
  decimal: null
exchange:
  name: none
model:
  name: gin
  layers: 1
  hidden: 2
  dropout: 0.0
  norm: batch
  readout: sum
  inputs: []
  eigenvectors: 7
  walk_steps: 16
  noisy_nodes: 0.0
  noisy_edges: 0.0
  noise_weight: 1.0
  mask_groups: []
  mask_weights: null
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 0.0005
  momentum: 0.0
partition:
  name: column
  halo_hops: 1
  column: owner
strategy:
  name: fedbn
  fraction: 1.0
task:
  name: graph
  class_weight: null
  metric: null
  positive: null
  alert_budget: null
trainer:
  name: packed
  epochs: 1
  steps: null
  strategy: best_fit
  nodes: null
  edges: null
  graphs: null
  batch_size: 32
  packs: null
  accumulate: 1
versions:
  python: 3.11.7
  fedgraph-platform: 0.1.0
  flwr: 1.42.0
  torch: 2.13.0+cpu
  torch-geometric: 2.8.1
  numpy: 2.4.6
  numba: 0.68.1
