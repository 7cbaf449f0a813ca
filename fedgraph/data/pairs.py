"""A user's table of node pairs, for a link model to score."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import Text

_NAMES = {
    "source": ("source", "src", "from", "sender", "user", "userid"),
    "target": ("target", "dst", "to", "receiver", "item", "itemid", "movieid"),
    "time": ("time", "timestamp", "date", "ts"),
    "source_owner": ("sourceowner",),
    "target_owner": ("targetowner",),
}


@dataclass(frozen=True)
class PairList:
    path: Path
    sources: Text
    targets: Text
    times: np.ndarray | None
    source_owners: Text | None
    target_owners: Text | None


def read_pairs(file: str, known: dict[str, Any]) -> PairList:
    """`known` are the settings of the run's own tables, whose names for the columns are tried first."""
    from fedgraph.data.tables.io import values
    from fedgraph.data.tables.io.dialect import Hints, fold
    from fedgraph.data.tables.io.read import read_table
    from fedgraph.data.tables.io.table import some, to_text
    from fedgraph.data.tables.io.values import times

    names = {
        role: (*([fold(known[role])] if isinstance(known.get(role), str) else []), *_NAMES[role]) for role in _NAMES
    }
    likely = frozenset(name for of_role in names.values() for name in of_role if not name.isdecimal())
    how: Any = SimpleNamespace(**{key: known.get(key) for key in ("encoding", "decimal", "dates")})
    table = read_table(file, "pairs", how, Hints("pairs: ", None, None, likely, lambda _: False))
    found = {role: table.guess(of_role) for role, of_role in names.items()}
    if ends := [role for role in ("source", "target") if not found[role]]:
        left = [name for name in table.names if name not in found.values()]
        if len(left) not in ((2, 3) if table.headerless else (len(ends),)):
            raise InputError(f"{table.path} needs the columns source and target, and it has {some(table.names)}.")
        found |= zip([*ends, "time"], left, strict=False)
    if not len(table):
        raise InputError(f"{table.path} holds no pairs.")
    text: dict[str, Any] = {
        role: column and to_text(values.ids(table, column)) for role, column in found.items() if role != "time"
    }
    when = np.nan_to_num(times(table, found["time"], ()), nan=np.inf) if found["time"] else None
    return PairList(table.path, text["source"], text["target"], when, text["source_owner"], text["target_owner"])
