"""What one client does with a model: train it, evaluate it and predict with it. Nothing here knows of Flower.

Start with `loop.py`, the training loop, and `interfaces.py`, which defines the parts that the loop combines:

- `tasks/`: which examples a client has, and how the network runs on them.
- `trainers/`: which batches a round trains on.
- `modes/`: how each exchange changes training.
- `objectives/`: losses and metrics.

`context.py` has what a client lends to a run, and `batches.py` what a loader yields and the network returns.
`inference.py` evaluates within a memory budget, in the chunks that `chunks.py` plans. `embeddings.py` trains the rows
of nodes without features, and `prediction.py` holds the input and the result of a prediction.
`split_inference.py` spreads inference over a client's workers.
"""
