"""Trainers, which decide the batches that a client trains on in a round. One module holds each.

`full_batch.py` is the shortest, and `neighbor.py` the default. `base.py` has what the sampling trainers share.

To add one:

1. In a new module here, subclass `Trainer`, decorate it with `@trainers.register("<name>")`, and declare its settings
   as fields. The module is found without being imported anywhere.
2. Refuse the tasks, models and exchanges that it cannot serve in `check_with`.
3. Return a `BatchLoader` from `loader`. Seed each draw by the run's seed, the round and the step, and keep no random
   state, so that a restarted client repeats its round.
4. Give the defaults in `conf/trainer/<name>.yaml`.
"""
