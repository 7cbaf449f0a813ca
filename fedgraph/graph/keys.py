"""Keys: 64-bit hashes that serve as global node ids. Every client computes the same key for a node."""

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.kernels.hashing import combine, hash_text, stream

Ids = np.ndarray | Text


def node_keys(node_type: str, ids: Ids, owners: Text | None = None) -> np.ndarray:
    """Hash each node's type and id to its key.

    Args:
        node_type: The type of all the nodes.
        ids: The user's ids. The integer 12 and the text "12" are one id.
        owners: The name of each node's owner, which is hashed too. Give it where ids are unique only per owner.
    """
    text = ids if isinstance(ids, Text) else Text.of_integers(ids)
    keys = hash_text(text.values, text.indptr, stream("node", node_type))
    return keys if owners is None else combine(keys, hash_text(owners.values, owners.indptr, stream("owner")))


def key_order(node_type: str, keys: np.ndarray, ids: Ids) -> np.ndarray:
    """Return the positions that sort `keys`, and check that the keys are distinct.

    Args:
        node_type: The type of the nodes, for the error message.
        keys: [nodes] the keys.
        ids: [nodes] the ids that were hashed, which tell a repeated id from a hash collision.

    Raises:
        InputError: If two keys are equal.
    """
    order = np.argsort(keys, kind="stable")
    clashes = np.flatnonzero(np.diff(keys[order]) == 0)
    if len(clashes):
        first, second = take(ids, order[clashes[0] : clashes[0] + 2]).tolist()
        if first == second:
            raise InputError(f"The {node_type} id {first!r} is repeated. Give each node one id.")
        raise InputError(f"The {node_type} ids {first!r} and {second!r} have the same key. Rename one of them.")
    return order
