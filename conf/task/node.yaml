name: node
class_weight: null  # balanced (from the pooled training labels), or one weight per class
metric: null        # the validation metric that picks the best round; null chooses by the kind of label
positive: null      # which of two classes is positive; null is the second, unless the first is less than half as frequent
alert_budget: null  # a share of a split's examples if under 1, else a count; null is 0.01 for two classes
window: null        # [first, last], as dates or numbers: use only the edges in this period
embedding:          # learnable node embeddings, which stay with their owners
  width: 0          # the width of learnable embeddings; 0 turns them off
  types: null       # the node types that get embeddings; null is those without features
  lr: 0.05
