"""One party's node and edge tables, and the role of each column."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedgraph.data.tables import Tables, listed, values
from fedgraph.data.tables.layout import Hints, fold
from fedgraph.data.tables.reading import read_table
from fedgraph.data.tables.schema import Roles, TableSchema
from fedgraph.data.tables.table import Table, mask, some, to_text
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import NODE
from fedgraph.kernels.relabel import KeyTable

log = logging.getLogger(__name__)

_IDS = ("id", "nodeid", "node", "vertex")
_LABELS = ("label", "labels", "class", "target", "isfraud", "fraud")
_SPLITS = ("split", "set", "subset", "fold", "stage")
_ENDS = {
    "source": ("source", "src", "from", "sender", "payer", "origin", "node1", "id1", "u"),
    "target": ("target", "dst", "to", "receiver", "payee", "destination", "dest", "node2", "id2", "v"),
}
_OWNERS = ("owner", "client", "bank", "org")
_END_SUFFIXES = ("", "id", "node", "nodeid", "account")
_COMMON = ("name", "type", "owner", "weight", "amount", "time", "date", "timestamp")


@dataclass(frozen=True, eq=False)
class Inputs:
    """`roles` holds the tables' own spelling of each name.

    `ids` and `owners` are those of the node table's rows, of which no two are the same node.
    """

    options: Tables
    roles: Roles
    nodes: Table | None
    edges: Table
    ids: Text | None
    owners: Text | None


def read_inputs(options: Tables, schema: TableSchema | None = None) -> Inputs:
    """A column comes from the settings, else from the schema, else from a guess."""
    known = schema.columns if schema else Roles()
    names = _likely_names(options, schema)
    roles, nodes, ids, owners = Roles(), None, None, None
    if options.nodes is not None:
        hints = Hints("data.", options.header, options.separator, names, lambda _: False)
        nodes = read_table(options.nodes, "data.nodes", options, hints)
        if not len(nodes):
            raise InputError(f"{nodes.path} holds no nodes. Give a table with a row for each.")
        roles = _node_roles(nodes, options, schema)
        nodes, ids, owners = _distinct_nodes(nodes, roles, options, schema)
    else:
        for name in ("id", "label", "owner", "features", "exclude", "types", "label_kind", "split"):
            if getattr(options, name):
                setting = "partition.column or data.owner" if name == "owner" else f"data.{name}"
                raise InputError(f"{setting} concerns the node table. Give that table with data.nodes.")
    node_ids = values.names(nodes, roles.id) if nodes is not None and roles.id else None
    hints = Hints(
        "data." if nodes is None else "data.edge_",
        options.header if options.edge_header is None else options.edge_header,
        options.edge_separator or options.separator,
        names,
        lambda cell: node_ids is not None and cell in node_ids,
    )
    edges = read_table(options.edges, "data.edges", options, hints)
    roles = _edge_roles(edges, options, known, roles, ids)
    chosen = {name: column for name, column in vars(roles).items() if column}
    log.info("Columns: %s.", ", ".join(f"{name}={some(listed(column))}" for name, column in chosen.items()))
    return Inputs(options, roles, nodes, edges, ids, owners)


def _likely_names(options: Tables, schema: TableSchema | None) -> frozenset[str]:
    settings = ("id", "label", "owner", "time", "source", "target", "edge_id", "features", "exclude")
    names = [name for setting in settings for name in listed(getattr(options, setting))]
    if schema is not None:
        names += [feature.column for feature in schema.features]
        names += [name for column in vars(schema.columns).values() for name in listed(column)]
    names += [end + suffix for ends in _ENDS.values() for end in ends for suffix in _END_SUFFIXES]
    return frozenset(map(fold, [*names, *_IDS, *_LABELS, "split", *_COMMON]))


def _pick(table: Table, setting: str, given: Any, known: str | None) -> str | None:
    if isinstance(given, str):
        return table.require(given, f"data.{setting}")
    return None if known is None else table.find(known)


def _node_roles(table: Table, options: Tables, schema: TableSchema | None) -> Roles:
    known, guess = schema.columns if schema else Roles(), schema is None
    features = {table.require(one.column, "a feature in the schema") for one in schema.features} if schema else set()
    owner = _pick(table, "owner", options.owner, known.owner) or table.guess(["owner"])
    split = _pick(table, "split", options.split, known.split)
    if guess and options.split is None:
        split = split_column(table)
    label = tuple(table.require(name, "data.label") for name in listed(options.label))
    if options.label is None:
        label = tuple(filter(None, map(table.find, known.label)))
    time = options.time or known.node_time
    time = table.find(time) if time else None
    taken = {owner, split, time, *label}
    id_column = _pick(table, "id", options.id, known.id) or _guess_id(table, taken | features)
    if guess and options.label is None:
        label = _guess_label(table, {*taken, id_column}, options)
    used = [column for column in (id_column, split, *label) if column]
    if len(set(used)) < len(used):
        raise InputError(f"{table.path}: data.id, data.label and data.split must name different columns.")
    return Roles(id=id_column, label=label, owner=owner, split=split, node_time=time)


def split_column(table: Table) -> str | None:
    """A column that says by its name and its values that it holds a split."""
    for column in filter(None, (table.guess([name]) for name in _SPLITS)):
        if fold(column) == "split" or table[column].str.contains(r"(?i)^train(ing)?$").any():
            return column
    return None


def _guess_id(table: Table, taken: set[str | None]) -> str:
    free = [name for name in table.names if name not in taken]
    if not free:
        raise InputError(f"{table.path} has no column left for the ids. Set data.id.")
    if (named := table.guess(_IDS)) in free:
        return str(named)
    free = [name for name in free if name not in table.unnamed] or free
    ending = (name for name in free if name.casefold().endswith(("_id", " id")) or name.endswith("Id"))
    return next((name for name in ending if table[name].n_unique() == len(table)), free[0])


def _guess_label(table: Table, taken: set[str | None], options: Tables) -> tuple[str, ...]:
    taken = taken | {table.find(name) for name in (*listed(options.features), *listed(options.exclude))}
    found = table.guess(_LABELS if table.guess(["x"]) else (*_LABELS, "y"))
    if table.headerless:
        last = table[table.names[-1]]
        if 2 <= last.n_unique() <= len(table) / 2 and last.str.contains(r"^\p{L}").all():
            found = last.name
    return () if found is None or found in taken else (found,)


def _distinct_nodes(
    table: Table, roles: Roles, options: Tables, schema: TableSchema | None
) -> tuple[Table, Text, Text | None]:
    assert roles.id is not None
    ids, owners = values.ids(table, roles.id), values.names(table, roles.owner) if roles.owner else None
    if ids.has_nulls():
        raise table.error(roles.id, ids.is_null(), "is no id", "Give each node one, or correct data.id.")
    if owners is not None and owners.has_nulls():
        raise table.error(owners.name, owners.is_null(), "names no owner", "Give each node an owner.")
    scoped = owners is not None and (schema.ids if schema else options.ids) != "global"
    keys = node_keys(NODE, to_text(ids), to_text(owners) if owners is not None and scoped else None)
    numbers, firsts = KeyTable().add(keys)
    if len(firsts) < len(table):
        keep = np.zeros(len(table), bool)
        keep[firsts] = True
        examples = ", ".join(
            f"{ids[int(row)]!r} ({table.place(row)}, first on {table.place(firsts[numbers[row]])})"
            for row in np.flatnonzero(~keep)[:3]
        )
        problem = f"{table.path}, column {roles.id}: {len(table) - len(firsts)} rows repeat an id: {examples}."
        if options.repeated_ids == "error":
            hint = "" if owners is not None else " If ids are per owner, set data.owner."
            raise InputError(f"{problem} Set data.repeated_ids=drop to keep the first row of each.{hint}")
        log.warning("%s Dropped them.", problem)
        table, ids = table.keep(keep), ids.filter(keep)
        owners = None if owners is None else owners.filter(keep)
    return table, to_text(ids), None if owners is None else to_text(owners)


def _edge_roles(table: Table, options: Tables, known: Roles, roles: Roles, ids: Text | None) -> Roles:
    found: dict[str, Any] = {}
    for end, words in _ENDS.items():
        found[end] = _pick(table, end, getattr(options, end), getattr(known, end)) or table.guess(
            word + suffix for suffix in (*_END_SUFFIXES, fold(roles.id or "")) for word in words
        )
        setting, kinds = f"{end}_owner", (fold(roles.owner or "owner"), *_OWNERS)
        found[setting] = _pick(table, setting, getattr(options, setting), getattr(known, setting)) or (
            table.guess(name for kind in kinds for word in words for name in (word + kind, kind + word))
        )
        if found[setting] is None and (column := getattr(known, setting)):
            log.warning(
                "%s has no column %s, so no %s is taken for another owner's node. data.%s names the column.",
                *(table.path, column, end, setting),
            )
    if (edge_id := options.edge_id or known.edge_id) is not None:
        found["edge_id"] = table.require(edge_id, "data.edge_id")
    if options.time is not None and roles.node_time is None:
        found["edge_time"] = table.require(options.time, "data.time, which is not in the node table either")
    elif known.edge_time is not None:
        found["edge_time"] = table.require(known.edge_time, "data.time")
    if open_ends := [end for end in _ENDS if found[end] is None]:
        free = [name for name in table.names if name not in found.values()]
        free = [name for name in free if name not in table.unnamed] or free
        found |= zip(open_ends, _guess_ends(table, free, len(open_ends), ids), strict=True)
    if found["source"] == found["target"]:
        raise InputError(f"data.source and data.target are both the column {found['source']} of {table.path}.")
    return replace(roles, **found)


def _starts_with_edge_ids(table: Table, free: list[str]) -> bool:
    """Whether the first column is unique, and the next two have more values in common than it has with them."""
    first, second, third = (set(table[name].head(100_000)) for name in free[:3])
    return len(first) == min(len(table), 100_000) and not first & second and bool(second & third)


def _guess_ends(table: Table, free: list[str], count: int, ids: Text | None) -> list[str]:
    """The first columns, unless others hold node ids and they do not."""
    if len(free) == count or (len(free) > count and not len(table)):
        return free[:count]
    if len(free) > count and ids is None and not (count == 2 and _starts_with_edge_ids(table, free)):
        return free[:count]
    if len(free) > count and ids is not None:
        known, sample = KeyTable(node_keys("", ids)), table.keep(np.arange(len(table)) < 100_000)
        shares = {}
        for name in free:
            cells = sample[name].str.replace(r"\.0$", "")
            matched = known.find(node_keys("", to_text(cells))) >= 0
            shares[name] = matched[mask(cells.is_not_null())].sum() / len(sample)
        ranked = sorted(free, key=lambda name: -shares[name])
        least = min(shares[name] for name in free[:count])
        if least >= 0.9 and not fold(free[0]).endswith(("edgeid", "transactionid")) and fold(free[0]) != "id":
            return free[:count]
        if shares[ranked[count - 1]] > max(0.5, shares[ranked[count]] + 0.02):
            return [name for name in free if name in ranked[:count]]
    raise InputError(
        f"{table.path}: cannot tell which columns hold an edge's two ends, among {some(table.names, 20)}. "
        "Set data.source and data.target, and data.separator if these are not the file's columns."
    )
