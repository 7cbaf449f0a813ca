"""The node tables, by type, and the role of each column."""

import logging
from dataclasses import replace

import numpy as np

from fedgraph.data.tables.config import listed
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.dialect import Hints
from fedgraph.data.tables.io.read import read_table
from fedgraph.data.tables.io.table import Table, some, to_text
from fedgraph.data.tables.roles.sheets import LABELS, Choices, Sheet, by_type, is_position, split_column
from fedgraph.data.tables.schema.model import Columns
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import NODE
from fedgraph.kernels.hashing import KeyTable
from fedgraph.task_traits import traits_of

log = logging.getLogger(__name__)

IDS = ("id", "nodeid", "node", "vertex")
_LABELS = (*LABELS[:3], "target", *LABELS[3:])


def read_nodes(choices: Choices, names: frozenset[str]) -> dict[str, Sheet]:
    """`names` are likely names of columns."""
    options, schema = choices.options, choices.schema
    if options.nodes is None:
        for name in ("id", "node_type"):
            if getattr(options, name):
                raise InputError(f"data.{name} concerns the node table. Give that table with data.nodes.")
        return {}
    files, column = options.nodes, options.node_type
    if isinstance(files, str):
        files = {NODE: files}
        if schema is not None:
            column = column or next(filter(None, (part.columns.type for part in schema.nodes.values())), None)
    elif column:
        raise InputError("data.nodes names each file's type, so leave data.node_type out.")
    sheets: dict[str, Sheet] = {}
    for name, file in files.items():
        table = read_table(
            file, "data.nodes", options, Hints("data.", options.header, options.separator, names, _never)
        )
        if not len(table) and isinstance(options.nodes, str):
            raise InputError(f"{table.path} holds no nodes. Give a table with a row for each.")
        sheets |= by_type(table, name, column and table.require(column, "data.node_type"), choices.nulls)
    for name, sheet in sheets.items():
        if schema and name not in schema.nodes:
            raise InputError(
                f"{sheet.table.path} holds nodes of the type {name!r}, and the schema has {some(schema.nodes)}. "
                "Name each file's type as in data.nodes={type:file}, or add the type to the schema."
            )
    return {
        name: _distinct(_with_roles(name, sheet, choices, len(files) == 1), choices) for name, sheet in sheets.items()
    }


def _never(_: str) -> bool:
    return False


def _with_roles(name: str, sheet: Sheet, choices: Choices, alone: bool) -> Sheet:
    options, table, keys = choices.options, sheet.table, (name, "nodes")
    part = choices.schema.nodes[name] if choices.schema else None
    known = part.columns if part else Columns()

    def stored(column: str | None) -> str | None:
        return column and table.find(column)

    owner = choices.one("owner", table) or stored(known.owner) or table.guess(["owner"])
    time, label, split, withheld = None, tuple[str, ...](), None, tuple[str, ...]()
    of_edges = traits_of(options.task).on_edges and any(map(is_position, choices.given("time", keys)))
    if known.time or not (part or of_edges):
        time = choices.one("time", table, keys) or stored(known.time)
    if known.label:
        label = choices.all("label", table, keys, needed=True) or tuple(filter(None, map(table.find, known.label)))
    elif traits_of(options.task).needs_edge_labels:
        withheld = tuple(
            filter(None, (table.find(one) for one in choices.given("label", keys) if not is_position(one)))
        )
    elif part is None:
        label = choices.all("label", table, keys)
    named_split = table.find(options.split) if isinstance(options.split, str) else None
    features = {table.require(one.column, "a feature in the schema") for one in part.features} if part else set()
    taken = {owner, time, named_split, stored(known.split), split_column(table), sheet.columns.type, *label, *withheld}
    id_column = choices.one("id", table, keys, needed=alone) or stored(known.id) or _guess_id(table, taken | features)
    if part is None and not label:
        withheld += _guess_label(table, {*taken, id_column}, options)
        if options.label is None and not traits_of(options.task).on_edges:
            label, withheld = withheld, ()
    if (
        sheet.columns.type
        and part is None
        and all(values.without(table[one], sheet.nulls).is_null().all() for one in label)
    ):
        label, withheld = (), withheld + label
    if label or known.label:
        if isinstance(options.split, str):
            split = choices.one("split", table, needed=not traits_of(options.task).holds_out_edges)
        else:
            split = stored(known.split) if part else split_column(table) if options.split is None else None
    used = [column for column in (id_column, split, *label) if column]
    if len(set(used)) < len(used):
        raise InputError(f"{table.path}: data.id, data.label and data.split must name different columns.")
    sheet = sheet.with_columns(id=id_column, label=label, owner=owner, split=split, time=time)
    return replace(sheet, withheld=withheld + ((named_split,) if named_split and not split else ()))


def _guess_id(table: Table, taken: set[str | None]) -> str:
    free = [name for name in table.names if name not in taken]
    if not free:
        raise InputError(f"{table.path} has no column left for the ids. Set data.id.")
    if (named := table.guess(IDS)) in free:
        return str(named)
    free = [name for name in free if name not in table.unnamed] or free
    ending = (name for name in free if name.casefold().endswith(("_id", " id")) or name.endswith("Id"))
    return next((name for name in ending if table[name].n_unique() == len(table)), free[0])


def _guess_label(table: Table, taken: set[str | None], options: TableSource) -> tuple[str, ...]:
    taken = taken | {table.find(name) for name in (*listed(options.features), *listed(options.exclude))}
    found = table.guess(_LABELS if table.guess(["x"]) else (*_LABELS, "y"))
    if table.headerless and options.label is None:
        last = table[table.names[-1]]
        if 2 <= last.n_unique() <= len(table) / 2 and last.str.contains(r"^\p{L}").all():
            found = last.name
    return () if found is None or found in taken else (found,)


def _distinct(sheet: Sheet, choices: Choices) -> Sheet:
    table, roles, options, schema = sheet.table, sheet.columns, choices.options, choices.schema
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
        sheet, ids = sheet.keep(keep), ids.filter(keep)
        owners = None if owners is None else owners.filter(keep)
    return replace(sheet, ids=to_text(ids), owners=None if owners is None else to_text(owners))
