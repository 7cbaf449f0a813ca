defaults:
  - shared/splitting
  - _self_
  - trainer: null
  - optimizer: null
  - model: null
  - strategy: null
  - exchange: null
  - partition: metis
  - task: node
  - data: demo
  - experiment: null

seed: 0
plugins: []         # Python files or modules that register models, strategies, hooks or partitioners
out: parts          # receives one folder per client
overwrite: false    # replace an earlier result in out
