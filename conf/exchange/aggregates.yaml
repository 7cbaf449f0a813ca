# @package _global_
# Once, before training, owners send the sum of their rows around each outside neighbour.
exchange:
  name: aggregates
  min_group: 2      # a sum over fewer nodes is withheld: a sum of one row is that row
  clip: null        # the largest norm of all that one node adds to the sums
  noise: 0.0        # Gaussian noise on each sum, as a multiple of clip
  delta: 1.0e-5     # the delta at which the summary states that noise's epsilon
  timeout: 60       # seconds for which a call to a peer is retried
  on_failure: fail  # or skip: go on without that peer's sums, and count them
optimizer:
  weight_decay: 0.0  # Adam turns decay into a full step for each feature that a client's few rows lack
