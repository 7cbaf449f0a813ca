# @package _global_
defaults:
  - override /trainer: packed
  - override /model: gin
  - override /exchange: none
  - override /partition: random

task:
  name: graph
  class_weight: null  # balanced (from the pooled training labels), or one weight for each class
  metric: null        # picks the best round; null is accuracy, ap if a class is rare, auc for several labels, or rmse
  positive: null      # which of two classes to look for; null is the second, unless the first is much the rarer
  alert_budget: null  # a share of the examples, or a number of them; null is 0.01 for two classes
optimizer:
  lr: 0.005
  weight_decay: 0.0
