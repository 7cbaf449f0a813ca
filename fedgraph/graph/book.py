"""The partition book."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedgraph.graph.keys import Ids, node_keys
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.relabel import KeyTable


@dataclass(frozen=True, eq=False)
class Book:
    """The key, owner and original id of each node or edge that a client knows, indexed by local id."""

    keys: np.ndarray
    owners: np.ndarray
    ids: Ids

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Local ids for keys; -1 for those that this client does not know."""
        return self._by_key.find(keys)

    def find_ids(self, ids: Ids, owners: np.ndarray | None = None) -> np.ndarray:
        """Local ids for original ids, or -1. Give `owners` too where ids are unique only per owner."""
        known, wanted = node_keys("", self.ids), node_keys("", ids)
        if owners is not None:
            known, wanted = combine(known, self.owners), combine(wanted, owners)
        table = KeyTable()
        _, firsts = table.add(known)
        return np.append(firsts, -1)[table.find(wanted)]

    @cached_property
    def _by_key(self) -> KeyTable:
        return KeyTable(self.keys)
