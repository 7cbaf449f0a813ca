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
plugins: []         # Python files or modules to load, which register partitioners
out: parts          # gets one folder for each client
overwrite: false    # replace the partitions in out
