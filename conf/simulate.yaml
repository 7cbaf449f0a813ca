defaults:
  - _self_
  - shared/run
  - shared/hardware
  - trainer: neighbor
  - optimizer: adam
  - model: sage
  - exchange: features
  - strategy: fedavg
  - task: node
  - partition: metis
  - data: demo
  - experiment: null

clients: null       # null is 3, unless the data or the partition decides
