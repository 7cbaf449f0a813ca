# @package _global_
# All owners compute each layer at the same time, and send activations and their gradients across cut edges.
defaults:
  - override /trainer: full_batch
  - override /strategy: fedsgd

exchange:
  name: activations
  encoder: nonlinear  # the owner's first map of its features: nonlinear, linear or none
  timeout: 60         # seconds to wait for a peer's part of one layer, including its compute time
  on_failure: fail    # skip is refused
