"""From the ids in an edge table to positions among the nodes."""

from typing import NamedTuple

import numpy as np
import polars as pl

from fedgraph.data.tables import values
from fedgraph.data.tables.sheets import Sheet
from fedgraph.data.tables.table import Table, mask, to_text
from fedgraph.graph.columns import Text
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.relabel import KeyTable


class End(NamedTuple):
    """One end of every row. `owners` is null where a row names none, and None with no such column."""

    table: Table
    ids: pl.Series
    owners: pl.Series | None


def read_ends(sheet: Sheet) -> tuple[End, End]:
    table, roles = sheet.table, sheet.columns
    assert roles.source is not None and roles.target is not None
    source, target = (
        End(table, values.ids(table, column), values.names(table, owner) if owner else None)
        for column, owner in ((roles.source, roles.source_owner), (roles.target, roles.target_owner))
    )
    return source, target


def ends_of(node_type: str, ends: dict[EdgeType, tuple[End, End]]) -> list[End]:
    return [end for name, both in ends.items() for of, end in zip(name[::2], both, strict=True) if of == node_type]


def distinct_ends(ends: list[End]) -> tuple[Text, Text | None]:
    """The ids and owners of the nodes that `ends` name. They have owners only if every end has one."""
    if not ends:
        return Text.of([]), None
    owned = all(end.owners is not None and not end.owners.has_nulls() for end in ends)
    frames = [pl.DataFrame({"id": end.ids, **({"owner": end.owners} if owned else {})}) for end in ends]
    nodes = pl.concat(frames).drop_nulls().unique(maintain_order=True)
    return to_text(nodes["id"]), to_text(nodes["owner"]) if owned else None


def require_one_owner_an_id(ends: list[End], remedy: str) -> pl.DataFrame:
    """Where the nodes have no owners, ends are found by id alone, which must not join different owners' nodes.

    Returns the ids for which an end names an owner, with that owner.
    """
    named = [end for end in ends if end.owners is not None]
    frames = [pl.DataFrame({"id": end.ids, "owner": end.owners}) for end in named]
    pairs = pl.concat([pl.DataFrame(schema={"id": pl.String, "owner": pl.String}), *frames]).drop_nulls().unique()
    shared = pairs["id"].filter(pairs["id"].is_duplicated()).implode()
    for end in named:
        if (bad := end.ids.is_in(shared)).any():
            raise end.table.error(end.ids.name, bad, "is an id at several owners, and the nodes name no owner", remedy)
    return pairs


def locate(end: End, ids: Text, owners: Text | None) -> np.ndarray:
    """Each end's position among the nodes, or -1. One that names no owner is found by its id alone."""
    wanted, by_id = to_text(end.ids), KeyTable()
    numbers, firsts = by_id.add(node_keys("", ids))
    found = by_id.find(node_keys("", wanted))
    shared = np.append(np.bincount(numbers) > 1, False)[found]
    places = np.append(firsts, -1)[found]
    if owners is not None and end.owners is not None:
        named = mask(end.owners.is_not_null())
        exact = KeyTable(node_keys("", ids, owners)).find(node_keys("", wanted, to_text(end.owners)))
        places, shared = np.where(named, exact, places), shared & ~named
    if shared.any():
        remedy = "Name each end's owner in the columns data.source_owner and data.target_owner."
        raise end.table.error(end.ids.name, shared, "is an id at several owners", remedy)
    return places
