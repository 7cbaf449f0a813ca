"""Explaining predictions: which columns, edges and peers drove a score (docs/explanations.md).

Start with `explainer.py`. It has `examples.py` choose the rows and `subgraphs.py` find what the model read for each.
`masked.py` runs the network on that with differentiable edges, `gradients.py` integrates the gradients, and
`reasons.py` sums them under the names that `names.py` finds. `results.py` has the query and the answer.
"""
