"""Mini-batches, sampled over the exchange."""
