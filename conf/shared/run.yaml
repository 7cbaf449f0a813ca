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
privacy:
  secure_aggregation: false  # the server sees only the sum of the clients' updates
  dp:
    noise: null     # the noise multiplier of client-level differential privacy; null is off
    clip: 1.0       # the largest norm of a client's update
    delta: 1.0e-5
compression:
  model: none       # or half or int8: models travel as differences in 16 or 8 bits, both ways
  features: none    # or half: feature rows travel in 16 bits
hooks: []           # names of registered hooks
plugins: []         # Python files or modules to load, which register models, methods and hooks
out: null           # the run's folder; null is runs/<date>-<time>
resume: false       # continue the run in out, or start it if there is none
overwrite: false    # replace the run in out
init: null          # a run's folder or a model file to take the first weights from
tensorboard: false  # also write the metrics to out/tensorboard; needs the extra of that name
