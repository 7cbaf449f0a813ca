name: node
class_weight: null  # balanced (from the pooled training labels), or one weight for each class
metric: null        # picks the best round: accuracy (null), macro_f1 or loss
