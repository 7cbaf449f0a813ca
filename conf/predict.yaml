defaults:
  - _self_
  - shared/hardware
  - trainer: null
  - optimizer: null
  - model: null
  - exchange: null
  - strategy: null
  - partition: null
  - task: null
  - data: null

run: ???            # a run's folder, or a model file
data: {}            # what to score; by default the run's own data, with any data.* given here
out: predictions.csv  # or .parquet
embeddings: false   # add the rows that the last layer reads
pairs: null         # task=link: a table of source, target and maybe time, to score
top: null           # task=link: instead, the links to list for each node; null is 10
window: null        # [first, last] in place of the run's task.window; [null, null] is all edges
eval:
  fanout: -1        # neighbours a hop; anything but -1 gives an estimate
  chunk_mb: 256
round:
  timeout: 3600     # seconds for the scoring
plugins: []         # Python files or modules to load, which register models

address: null       # HOST:PORT: act as the server, and have each client score its own nodes
certs: null
insecure: false
wait: 600           # seconds to wait for the clients
exchange:
  timeout: 60
  on_failure: fail  # or skip: score without a client that is down, and flag the rows affected
