"""From the ids in an edge table to positions among the nodes."""

import logging
from typing import NamedTuple

import numpy as np
import polars as pl

from fedgraph.data.tables import values
from fedgraph.data.tables.dates import times
from fedgraph.data.tables.inputs import Inputs
from fedgraph.data.tables.links import Links
from fedgraph.data.tables.schema import TableSchema
from fedgraph.data.tables.table import mask, to_text
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.keys import node_keys
from fedgraph.kernels.relabel import KeyTable

log = logging.getLogger(__name__)


class End(NamedTuple):
    """One end of every row. `owners` is null where a row names none, and None with no such column."""

    ids: pl.Series
    owners: pl.Series | None


def read_ends(inputs: Inputs) -> tuple[End, End]:
    table, roles = inputs.edges, inputs.roles
    assert roles.source is not None and roles.target is not None
    source, target = (
        End(values.ids(table, column), values.names(table, owner) if owner else None)
        for column, owner in ((roles.source, roles.source_owner), (roles.target, roles.target_owner))
    )
    return source, target


def distinct_ends(ends: list[End]) -> tuple[Text, Text | None]:
    """The ids and owners of the nodes that `ends` name. They have owners only if every end has one."""
    owned = all(end.owners is not None and not end.owners.has_nulls() for end in ends)
    frames = [pl.DataFrame({"id": end.ids, **({"owner": end.owners} if owned else {})}) for end in ends]
    nodes = pl.concat(frames).drop_nulls().unique(maintain_order=True)
    return to_text(nodes["id"]), to_text(nodes["owner"]) if owned else None


def require_one_owner_an_id(inputs: Inputs, ends: tuple[End, End]) -> None:
    """Where the nodes have no owners, ends are found by id alone, which must not join different owners' nodes."""
    named = [(end.ids, end.owners) for end in ends if end.owners is not None]
    if not named:
        return
    remedy = (
        "Name the node table's owner column with data.owner, use `fedgraph import` for one owner's tables, "
        "or set data.ids=global if an id means the same node at every owner."
    )
    pairs = pl.concat([pl.DataFrame({"id": ids, "owner": owners}) for ids, owners in named]).drop_nulls().unique()
    shared = pairs["id"].filter(pairs["id"].is_duplicated()).implode()
    for ids, _ in named:
        if (bad := ids.is_in(shared)).any():
            raise inputs.edges.error(ids.name, bad, "is an id at several owners, and the nodes name no owner", remedy)
    if len(pairs):
        log.warning(
            "%s names owners and the nodes do not, so ends are found by id alone. %s", inputs.edges.path, remedy
        )


def locate(inputs: Inputs, end: End, ids: Text, owners: Text | None) -> np.ndarray:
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
        raise inputs.edges.error(end.ids.name, shared, "is an id at several owners", remedy)
    return places


def known_links(
    inputs: Inputs, schema: TableSchema, ends: tuple[End, End], places: list[np.ndarray], hint: str = ""
) -> Links:
    """The rows whose ends both have a place. Others are an error, or are dropped with a count."""
    table, roles = inputs.edges, inputs.roles
    unknown = (places[0] < 0) | (places[1] < 0)
    if unknown.any():
        examples = []
        for row in np.flatnonzero(unknown)[:3].tolist():
            end = ends[0] if places[0][row] < 0 else ends[1]
            name = "no id" if end.ids[row] is None else repr(end.ids[row])
            owner = f" of {end.owners[row]}" if end.owners is not None and end.owners[row] else ""
            examples.append(f"{name}{owner} ({table.place(row)}, column {end.ids.name})")
        count = f"{unknown.sum()} of {len(table)} edges"
        problem = f"{table.path}: {count} name an unknown node: {', '.join(examples)}."
        if inputs.options.unknown_nodes == "error":
            raise InputError(f"{problem} Add the nodes, or set data.unknown_nodes=drop to drop these edges.{hint}")
        log.warning("%s Dropped them.", problem)
    tags = when = None
    if roles.edge_time is not None:
        when = times(table, roles.edge_time, schema.nulls) + 0.0
        if (bad := np.isnan(when) & ~unknown).any():
            raise table.error(roles.edge_time, bad, "is no time", "Give each edge one, or leave data.time out.")
        tags = when.view(np.int64)
    if roles.edge_id is not None:
        cells = values.ids(table, roles.edge_id)
        if (bad := mask(cells.is_null()) & ~unknown).any():
            raise table.error(roles.edge_id, bad, "is no id", "Give each edge one, or leave data.edge_id out.")
        tags = node_keys("edge", to_text(cells))
    links = Links(places[0], places[1], tags, when)
    return links.take(~unknown) if unknown.any() else links


def distinct_links(inputs: Inputs, schema: TableSchema, links: Links, nodes: int) -> Links:
    distinct = links.distinct(nodes, schema.directed)
    if repeats := len(links.sources) - len(distinct.sources):
        hint = "" if inputs.roles.edge_id else " data.edge_id keeps them distinct."
        log.info("%s: %d rows repeat an edge, which counts once.%s", inputs.edges.path, repeats, hint)
    return distinct
