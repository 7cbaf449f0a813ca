name: node
class_weight: null  # balanced (from the pooled training labels), or one weight for each class
metric: null        # picks the best round; null is accuracy, ap if a class is rare, auc for several labels, or rmse
positive: null      # which of two classes to look for; null is the second, unless the first is much the rarer
alert_budget: null  # a share of the examples, or a number of them; null is 0.01 for two classes
window: null        # [first, last], as dates or the data's own numbers: only these edges count
embedding:          # learnable rows, which stay with their nodes' owners
  width: 0          # 0 is none
  types: null       # node types; null is those without features
  lr: 0.05
