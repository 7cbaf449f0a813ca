# @package _global_
defaults:
  - override /trainer: full_batch

rounds: 30
model:
  hidden: 16
  dropout: 0.1
optimizer:
  lr: 0.03
trainer:
  epochs: 2
task:
  class_weight: balanced
eval:
  every: 3
