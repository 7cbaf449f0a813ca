"""A trainer decides which batches a client trains on in a round."""
