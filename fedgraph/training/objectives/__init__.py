"""Losses, metrics and predictions for each kind of label (docs/metrics.md).

Start with `Objective` in `base.py`. `classification.py`, `multilabel.py`, `regression.py` and `links.py` implement it.
Clients report only sums and score histograms (`histograms.py`), from which the server computes the pooled ranking
metrics (`ranking.py`). `label_sums.py` reads the pooled statistics of the training labels.
"""
