# @package _global_
defaults:
  - override /model: gcn

task:
  name: link
  edge_type: null     # the relation to predict, or source/relation/target; null is the only or the labelled one
  negatives: auto     # binary, triplet or none; auto is none if the links have labels, else binary
  amount: null        # negatives per link in training; null is 1
  ranked: null        # negatives per link in evaluation; null is 20
  hits: null          # each k of hits_at_<k>; null is [1, 3, 10]
  split: null         # [train, val, test] shares, unless the data has a split; null is data.split, or 85/5/10
  data_split: ${oc.select:data.split,null}  # mirrors data.split
  metric: null        # null is auc, unless the links have labels
  class_weight: null  # balanced (from the pooled training labels), or one weight per class
  positive: null    # which of two classes is positive; null is the second, unless the first is less than half as frequent
  alert_budget: null  # a share of a split's examples if under 1, else a count; null is 0.01 for two classes
  window: null        # [first, last], as dates or numbers: use only the edges in this period
  embedding:          # learnable node embeddings, which stay with their owners
    width: null       # null is 32 if any nodes qualify
    types: null       # the node types that get embeddings; null is those without features
    lr: 0.05
model:
  dropout: 0.1
optimizer:
  weight_decay: 0.0
