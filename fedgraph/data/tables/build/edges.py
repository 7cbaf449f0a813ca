"""From the ids in an edge table to positions among the nodes.

From the rows of an edge table, whose ends have been found, to links.
"""

import logging
from typing import NamedTuple

import numpy as np
import polars as pl

from fedgraph.data.splits import labelled
from fedgraph.data.tables.build.links import AT_SOURCE, FLAGS, NUMBERS, TAG, Links, blank_columns, blank_ids
from fedgraph.data.tables.columns.features import read_features
from fedgraph.data.tables.columns.labels import blank_labels, read_labels, read_split
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.table import Table, mask, to_text
from fedgraph.data.tables.roles.sheets import Sheet
from fedgraph.data.tables.schema.model import Part, TableSchema
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, Text
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import EDGE_ID, LABEL, SPLIT, TIME, WEIGHT, EdgeType
from fedgraph.kernels.hashing import KeyTable, combine


class EdgeEnd(NamedTuple):
    """One end of every row. `owners` is null where a row names none, and None with no such column."""

    table: Table
    ids: pl.Series
    owners: pl.Series | None


def read_ends(sheet: Sheet) -> tuple[EdgeEnd, EdgeEnd]:
    table, roles = sheet.table, sheet.columns
    assert roles.source is not None and roles.target is not None
    source, target = (
        EdgeEnd(table, values.ids(table, column), values.names(table, owner) if owner else None)
        for column, owner in ((roles.source, roles.source_owner), (roles.target, roles.target_owner))
    )
    return source, target


def ends_of(node_type: str, ends: dict[EdgeType, tuple[EdgeEnd, EdgeEnd]]) -> list[EdgeEnd]:
    return [end for name, both in ends.items() for of, end in zip(name[::2], both, strict=True) if of == node_type]


def distinct_ends(ends: list[EdgeEnd]) -> tuple[Text, Text | None]:
    """The ids and owners of the nodes that `ends` name. They have owners only if every end has one."""
    if not ends:
        return Text.of([]), None
    owned = all(end.owners is not None and not end.owners.has_nulls() for end in ends)
    frames = [pl.DataFrame({"id": end.ids, **({"owner": end.owners} if owned else {})}) for end in ends]
    nodes = pl.concat(frames).drop_nulls().unique(maintain_order=True)
    return to_text(nodes["id"]), to_text(nodes["owner"]) if owned else None


def require_one_owner_an_id(ends: list[EdgeEnd], remedy: str) -> pl.DataFrame:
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


def locate(end: EdgeEnd, ids: Text, owners: Text | None) -> np.ndarray:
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


log = logging.getLogger(__name__)


def no_links(part: Part, schema: TableSchema) -> Links:
    """A relation of which there are no rows here."""
    columns: dict[str, Column] = {**blank_columns(part, 0)}
    if part.columns.id or part.columns.label:
        columns[EDGE_ID] = blank_ids(0)
    if part.columns.label:
        columns |= {LABEL: blank_labels(schema, 0), AT_SOURCE: np.zeros(0, bool)}
    return Links(np.empty(0, np.int32), np.empty(0, np.int32), columns)


def known_rows(
    sheet: Sheet, ends: tuple[EdgeEnd, EdgeEnd], places: list[np.ndarray], options: TableSource, hint: str
) -> np.ndarray:
    """Marks the rows whose ends both have a place. Others are an error, or are dropped with a count."""
    table, unknown = sheet.table, (places[0] < 0) | (places[1] < 0)
    if unknown.any():
        examples = []
        for row in np.flatnonzero(unknown)[:3].tolist():
            end = ends[0] if places[0][row] < 0 else ends[1]
            name = "no id" if end.ids[row] is None else repr(end.ids[row])
            owner = f" of {end.owners[row]}" if end.owners is not None and end.owners[row] else ""
            examples.append(f"{name}{owner} ({table.place(row)}, column {end.ids.name})")
        count = f"{unknown.sum()} of {len(table)} edges"
        problem = f"{table.path}: {count} name an unknown node: {', '.join(examples)}."
        if options.unknown_nodes == "error":
            raise InputError(f"{problem} Add the nodes, or set data.unknown_nodes=drop to drop these edges.{hint}")
        log.warning("%s Dropped them.", problem)
    return ~unknown


def read_links(
    name: EdgeType, sheet: Sheet, schema: TableSchema, places: list[np.ndarray], known: np.ndarray, *, scoring: bool
) -> Links:
    """Each edge of the `known` rows once. Without an id column, a labelled edge's id is its row's position."""
    part, sheet = schema.edges[name], sheet.keep(known)
    sources, targets = places if known.all() else (ends[known] for ends in places)
    table, roles = sheet.table, sheet.columns
    columns: dict[str, Column] = {**blank_columns(part, len(sheet))}
    if roles.time:
        if (bad := np.isnan(sheet.times)).any():
            raise table.error(roles.time, bad, "is no time", "Give each edge one, or leave data.time out.")
        columns[TIME] = sheet.times
    if roles.weight:
        weights = values.numbers(table, roles.weight, sheet.nulls).values
        if (bad := ~((weights >= 0) & (weights <= np.finfo(np.float32).max))).any():
            raise table.error(roles.weight, bad, "is no weight", "Give each edge a number that is not negative.")
        columns[WEIGHT] = weights.astype(np.float32)
    if part.features:
        numbers, flags = read_features(table, part, sheet.nulls)
        columns |= {NUMBERS: np.ascontiguousarray(numbers), FLAGS: flags.astype(bool).toarray()}
    if roles.id:
        if (cells := values.ids(table, roles.id)).has_nulls():
            raise table.error(
                roles.id, mask(cells.is_null()), "is no id", "Give each edge one, or leave data.edge_id out."
            )
        ids = to_text(cells)
        columns |= {TAG: node_keys("edge", ids)} | ({EDGE_ID: ids} if part.columns.id or part.columns.label else {})
    elif part.features or part.columns.label or roles.weight:
        columns[TAG] = _row_tags(Links(sources, targets, columns))
    elif roles.time:
        columns[TAG] = sheet.times.view(np.int64)
    unlabelled = False
    if part.columns.label:
        labels = read_labels(sheet, schema, scoring=scoring)
        columns |= {LABEL: labels, AT_SOURCE: np.ones(len(sheet), bool)}
        columns.setdefault(EDGE_ID, blank_ids(0) if roles.id else Text.of_integers(sheet.rows))
        unlabelled = not labelled(labels).any()
    if roles.split:
        columns[SPLIT] = read_split(sheet)
    elif part.columns.split and not (scoring or unlabelled):
        table.require(part.columns.split, "by which the schema splits; set data.split")
    links = Links(sources, targets, columns).distinct(schema.symmetric(name))
    if (repeats := len(sheet) - len(links)) and roles.id and (part.features or part.columns.label):
        log.warning("%s: %d rows repeat an edge's id and ends. The first row and label count.", table.path, repeats)
    elif repeats:
        hint = "" if roles.id else " data.edge_id keeps them distinct."
        log.info("%s: %d rows repeat an edge, which counts once.%s", table.path, repeats, hint)
    if roles.id and part.columns.label and (shared := len(links) - len(np.unique(links[TAG]))):
        log.warning("%s: %d edges have another edge's id, so predictions will repeat ids.", table.path, shared)
    return links


def _row_tags(links: Links) -> np.ndarray:
    """Tags that keep all rows apart, yet are the same wherever a row is listed.

    They hash the time, the weight, the features and the count of equal rows before. They never depend on a label.
    """
    tags = np.zeros(len(links), np.int64)
    for name in (TIME, WEIGHT, NUMBERS, FLAGS):
        if name in links.columns and len(links):
            matrix = np.packbits(links[name], axis=1) if name == FLAGS else links[name].reshape(len(links), -1)
            for column in matrix.T:
                tags = combine(tags, (np.nan_to_num(column.astype(np.float64), nan=np.inf) + 0.0).view(np.int64))
    whole = combine(combine(tags, links.sources), links.targets)
    order, positions = np.argsort(whole, kind="stable"), np.arange(len(links))
    fresh = np.diff(whole[order], prepend=whole[order[:1]]) != 0
    counts = np.empty(len(links), np.int64)
    counts[order] = positions - np.maximum.accumulate(np.where(fresh, positions, 0))
    return combine(tags, counts)
