# @package _global_
defaults:
  - override /model: gcn

task:
  name: link
  edge_type: null     # a relation, or source/relation/target; null is the only one, or the one with labels
  negatives: auto     # binary, triplet, or none: learn the links' labels. auto is none if they have any, else binary
  amount: null        # negatives for each link in training; null is 1
  ranked: null        # negatives among which an evaluation ranks each link; null is 20
  hits: null          # each k of hits_at_<k>; null is [1, 3, 10]
  split: null         # [train, val, test] shares, where the data does not split its edges; null is data.split, or 85/5/10
  data_split: ${oc.select:data.split,null}  # follows data.split
  metric: null        # picks the best round; null is auc, or with labels as for task=node
  class_weight: null  # these three are for labels, as for task=node
  positive: null
  alert_budget: null
  window: null        # [first, last], as dates or the data's own numbers: only these edges count
  embedding:          # learnable rows, which stay with their nodes' owners
    width: null       # 0 is none; null is 32, if there are nodes to give them to
    types: null       # node types; null is those without features
    lr: 0.05
model:
  dropout: 0.1
optimizer:
  weight_decay: 0.0
