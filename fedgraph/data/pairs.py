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
    """The node pairs of a user's table, one for each row.

    Attributes:
        path: The file, for messages.
        sources: The id of each pair's source.
        targets: The id of each pair's target.
        times: float64 [pairs], with infinity for an empty cell. None if the table has no such column.
        source_owners: The owner of each source, if the table has that column.
        target_owners: The owner of each target, if the table has that column.
    """

    path: Path
    sources: Text
    targets: Text
    times: np.ndarray | None
    source_owners: Text | None
    target_owners: Text | None


def read_pairs(file: str, known: dict[str, Any]) -> PairList:
    """Read a table of node pairs, finding its columns by name or else by position.

    Args:
        file: A CSV, TSV or Parquet file.
        known: The settings of the run's own tables, whose names for the columns are tried first.

    Raises:
        InputError: The table is empty, or its source and target columns cannot be told.
    """
    from fedgraph.data.tables.io import values
    from fedgraph.data.tables.io.dialect import Hints, fold
    from fedgraph.data.tables.io.read import read_table
    from fedgraph.data.tables.io.table import some, to_text

    given = {role: [fold(known[role])] for role in _NAMES if isinstance(known.get(role), str)}
    names = {role: (*given.get(role, ()), *_NAMES[role]) for role in _NAMES}
    likely = frozenset(name for of_role in names.values() for name in of_role if not name.isdecimal())
    config: Any = SimpleNamespace(**{key: known.get(key) for key in ("encoding", "decimal", "dates")})
    table = read_table(file, "pairs", config, Hints("pairs: ", None, None, likely))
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
    times = np.nan_to_num(values.times(table, found["time"], ()), nan=np.inf) if found["time"] else None
    return PairList(table.path, text["source"], text["target"], times, text["source_owner"], text["target_owner"])
