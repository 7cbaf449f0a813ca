name: gcfl
fraction: 1.0  # the share of clients that train in a round
eps1: 0.05     # a cluster is halved when the norm of its mean update is below this, ...
eps2: 0.1      # ... and that of a member's update is above this
length: 10     # rounds of update norms that are compared
warmup: 20     # rounds before the first split
