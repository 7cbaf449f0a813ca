defaults:
  - _self_
  - shared/splitting
  - shared/run
  - shared/hardware
  - shared/policy
  - trainer: neighbor
  - optimizer: adam
  - model: sage
  - strategy: fedavg
  - exchange: features
  - partition: metis
  - task: node
  - data: demo
  - experiment: null

allow: null         # the exchanges that the clients consent to; null is the run's
policy_of: null     # the clients that take allow and policy; null is all
precision: float32  # or bfloat16, for the matrix products of training
