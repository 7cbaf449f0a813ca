"""The tensors that an owner holds beside its partition, as in DGL's KVStore.

Start at `registry.py`, through which peers' requests reach a tensor. `shard.py` holds the rows of a user's tensor, and
`embeddings.py` learnable rows. The RPCs are in `services/tensors.py`, and the public API in `tensor_store.py`.
"""
