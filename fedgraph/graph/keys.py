"""A key is a stable 64-bit name for a node or an edge, the same at every client."""

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.kernels.hashing import combine, hash_text, stream

Ids = np.ndarray | Text


def node_keys(node_type: str, ids: Ids, owners: Text | None = None) -> np.ndarray:
    """Hash the type and the id, with the owner's name where ids are per owner. 12 and "12" are one id."""
    text = ids if isinstance(ids, Text) else Text.of_integers(ids)
    keys = hash_text(text.values, text.indptr, stream("node", node_type))
    return keys if owners is None else combine(keys, hash_text(owners.values, owners.indptr, stream("owner")))


def key_order(node_type: str, keys: np.ndarray, ids: Ids) -> np.ndarray:
    """The positions that sort `keys`, which must be distinct."""
    order = np.argsort(keys, kind="stable")
    clashes = np.flatnonzero(np.diff(keys[order]) == 0)
    if len(clashes):
        first, second = take(ids, order[clashes[0] : clashes[0] + 2]).tolist()
        if first == second:
            raise InputError(f"The {node_type} id {first!r} is repeated. Give each node one id.")
        raise InputError(f"The {node_type} ids {first!r} and {second!r} have the same key. Rename one of them.")
    return order


def edge_keys(edge_type: tuple[str, str, str], source_keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    """Hash the type, the two ends and the count of earlier edges between them, which must be adjacent."""
    pairs = combine(combine(source_keys, stream("edge", *edge_type)), target_keys)
    positions = np.arange(len(pairs))
    firsts = np.maximum.accumulate(np.where(np.diff(pairs, prepend=~pairs[:1]) != 0, positions, 0))
    return combine(pairs, positions - firsts)
