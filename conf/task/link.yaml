# @package _global_
defaults:
  - override /model: gcn

task:
  name: link
  edge_type: null     # a relation, or source/relation/target; null is the only one, or the one with labels
  negatives: auto     # binary, triplet, or none: learn the links' labels. auto is none if they have any, else binary
  amount: 1           # negatives for each link in training
  ranked: 20          # negatives among which an evaluation ranks each link
  hits: [1, 3, 10]
  split: ${oc.select:data.split,null}  # shares, where the data does not split its edges; null is 85/5/10
  metric: null        # picks the best round; null is auc, or with labels as for task=node
  class_weight: null  # these three are for labels, as for task=node
  positive: null
  alert_budget: null
  window: null        # [first, last], as dates or the data's own numbers: only these edges count
  embedding:          # learnable rows, which stay with their nodes' owners
    width: 32         # 0 is none
    types: null       # node types; null is those without features
    lr: 0.05
model:
  dropout: 0.1
optimizer:
  weight_decay: 0.0
