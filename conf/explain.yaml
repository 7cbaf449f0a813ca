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
ids: null           # the nodes or edges to explain, as [A7,A9]; null takes the highest alerts
alerts: 20          # how many of those to take
data: {}            # the data to score; by default the run's own
out: explanations.csv  # the file to write, CSV or Parquet; the page goes beside it
pairs: null         # for task=link, a table of node pairs to explain
window: null        # [first, last] replaces the run's task.window; [null, null] scores all edges
on_drift: fail      # or warn: explain even if the data or the alert rate is far from that of training
round:
  timeout: 3600     # seconds allowed for scoring and explaining
plugins: []         # Python files or modules that register models, strategies, hooks or partitioners
