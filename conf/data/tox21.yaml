# @package _global_
defaults: [moleculenet, _self_]

data:
  name: tox21
task:
  metric: auc
trainer:
  batch_size: 64
