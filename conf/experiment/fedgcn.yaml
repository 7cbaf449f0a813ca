# @package _global_
# The recipe of the FedGCN paper, with 100 rounds instead of 300.
defaults:
  - override /trainer: full_batch
  - override /optimizer: sgd
  - override /model: gcn
  - override /partition: dirichlet
  - override /data: cora

clients: 10
rounds: 100
partition:
  beta: 10000
model:
  layers: 2
  hidden: 16
  dropout: 0.5
optimizer:
  lr: 0.5
  weight_decay: 5.0e-4
trainer:
  epochs: 3
