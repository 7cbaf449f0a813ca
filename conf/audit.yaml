defaults:
  - _self_
  - shared/run
  - shared/policy
  - trainer: neighbor
  - optimizer: adam
  - model: sage
  - strategy: fedavg
  - exchange: features
  - partition: null
  - task: node
  - data: null
  - experiment: null

run: null           # a simulated run or a client's state folder, whose ledgers are shown; with folder, the run to preview
client: null        # show only this client of a simulated run
folder: null        # a partition: preview what a run with these settings would send from it
allow: none         # for the preview, as at the client
json: false         # print JSON instead of tables
