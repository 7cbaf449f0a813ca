# @package _global_
rounds: 100
seed: 0
patience: null      # stop after this many rounds without a better validation score
eval:
  every: 1          # rounds between evaluations; the last round is always evaluated
  fanout: -1        # neighbours a hop, as one number or a list; anything but -1 gives an estimate
  chunk_mb: 256     # working memory for one chunk of an evaluation
round:
  timeout: 600      # seconds that a round waits for its clients
  quorum: 1.0       # the share of them that must answer
hooks: []           # names of registered hooks
plugins: []         # Python files or modules to load, which register models and hooks
out: null           # the run's folder; null is runs/<date>-<time>
resume: false       # continue the run in out, or start it if there is none
overwrite: false    # replace the run in out
init: null          # a run's folder or a model file to take the first weights from
tensorboard: false  # also write the metrics to out/tensorboard; needs the extra of that name
