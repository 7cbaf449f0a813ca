# @package _global_
defaults:
  - override /trainer: packed
  - override /model: gin
  - override /exchange: none
  - override /partition: random

task:
  name: graph
  class_weight: null  # balanced (from the pooled training labels), or one weight per class
  metric: null        # the validation metric that picks the best round; null chooses by the kind of label
  positive: null      # which of two classes is positive; null is the second, unless the first is less than half as frequent
  alert_budget: null  # a share of a split's examples if under 1, else a count; null is 0.01 for two classes
optimizer:
  lr: 0.005
  weight_decay: 0.0
