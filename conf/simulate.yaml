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

allow: null         # the exchanges that the clients consent to; null is the run's exchange
policy_of: null     # the clients to which allow and policy apply; null is all
precision: float32  # or bfloat16, for matrix products in training
