name: gcfl
fraction: 1.0  # the share of clients that train in a round
eps1: 0.05     # a cluster splits only if its mean update's norm is below this
eps2: 0.1      # a cluster splits only if a member's update norm is above this
length: 10     # rounds of update norms that are compared
warmup: 20     # rounds before the first split
