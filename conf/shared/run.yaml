# @package _global_
rounds: 100
seed: 0             # the seed for initial weights, dropout and sampling
patience: null      # stop at the first evaluation that is this many rounds after the best one
eval:
  every: 1          # rounds between evaluations; the last round is always evaluated
  fanout: auto      # neighbours per hop, as a number or a list; -1 is all; auto is all, or 100 if examples have times
  chunk_mb: 256     # working memory for one chunk of an evaluation
round:
  timeout: 600      # seconds that a round waits for its clients
  quorum: 1.0       # the share of clients that must answer
privacy:
  secure_aggregation: false  # true shows the server only the sum of the updates
  dp:
    noise: null     # the noise multiplier of client-level differential privacy; null is off
    clip: 1.0       # the largest norm of a client's update
    delta: 1.0e-5
compression:
  model: none       # or half or int8: send models in 16 or 8 bits
  features: none    # or half: send feature rows in 16 bits
hooks: []           # names of registered hooks
plugins: []         # Python files or modules that register models, strategies, hooks or partitioners
out: null           # the run's folder; null is runs/<date>-<time>
resume: false       # continue the run in out, or start it if there is none
overwrite: false    # replace an earlier result in out
init: null          # a run or model file, with the same model and schema, to take the initial weights from
tensorboard: false  # also write the metrics to out/tensorboard
