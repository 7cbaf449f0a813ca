# @package _global_
# Before training, each owner sends a peer the summed features of the neighbours of each of that peer's nodes.
exchange:
  name: aggregates
  min_group: 2      # sums over fewer nodes are withheld
  clip: null        # the largest norm of one node's total contribution to the sums
  noise: 0.0        # the deviation of Gaussian noise on the sums, as a multiple of clip
  delta: 1.0e-5     # the delta at which the summary reports epsilon
  timeout: 60       # seconds to keep retrying an RPC to a peer
  on_failure: fail  # or skip: continue without that peer's nodes, and count them
optimizer:
  weight_decay: 0.0  # under Adam, decay would take a full step on every feature that a client's rows lack
