# @package _global_
# Owners compute each layer in step, and send hidden messages and their gradients across cut edges.
defaults:
  - override /trainer: full_batch
  - override /strategy: fedsgd

exchange:
  name: activations
  encoder: nonlinear  # each owner's first map of its features; under linear or none, peers can solve for them
  timeout: 60         # seconds that a client waits for a peer's part of one layer
  on_failure: fail    # skip is refused, as every layer needs every client
