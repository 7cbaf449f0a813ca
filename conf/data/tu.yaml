# @package _global_
# Any of the TU data sets.
defaults:
  - override /task: graph

data:
  reader: tu
  name: ???         # such as ENZYMES
  root: data        # the folder that PyG's TUDataset takes as its root; only what is missing is downloaded
  attributes: false # also use the continuous attributes of nodes and edges
  split: null       # [train, val, test] shares; null is 80/10/10
  split_by: random  # or scaffold: molecules with one scaffold stay in one part
  fraction: 1.0     # the share of the graphs to use
  label_kind: null  # class, multilabel or regression; null guesses
  classes: null     # all classes, in order; null is those in the labels
