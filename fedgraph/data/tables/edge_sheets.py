"""The edge tables, by relation, and the role of each column."""

import logging
from typing import Any

import numpy as np

from fedgraph.data.tables import listed, values
from fedgraph.data.tables.end_types import by_end_types, names_for
from fedgraph.data.tables.layout import Hints, fold
from fedgraph.data.tables.reading import read_table
from fedgraph.data.tables.schema import Columns
from fedgraph.data.tables.sheets import LABELS, Choices, Sheet, by_type, is_position, split_column
from fedgraph.data.tables.table import Table, mask, some, to_text
from fedgraph.errors import InputError
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import EDGE, NODE, EdgeType
from fedgraph.kernels.relabel import KeyTable

log = logging.getLogger(__name__)

ENDS = {
    "source": ("source", "src", "from", "sender", "payer", "origin", "node1", "id1", "u"),
    "target": ("target", "dst", "to", "receiver", "payee", "destination", "dest", "node2", "id2", "v"),
}
_OWNERS = ("owner", "client", "bank", "org")
END_SUFFIXES = ("", "id", "node", "nodeid", "account")
_IDS = ("edgeid", "transactionid", "transferid", "txid", "txnid", "id", "tx", "txn")


def read_edges(choices: Choices, names: frozenset[str], nodes: dict[str, Sheet]) -> dict[EdgeType, Sheet]:
    options, schema = choices.options, choices.schema
    node_ids = [values.names(sheet.table, str(sheet.columns.id)) for sheet in nodes.values()]
    hints = Hints(
        "data.edge_" if nodes else "data.",
        options.header if options.edge_header is None else options.edge_header,
        options.edge_separator or options.separator,
        names,
        lambda cell: any(cell in ids for ids in node_ids),
    )
    files, column = options.edges, options.edge_type
    if isinstance(files, str):
        relations = {name.relation for name in schema.edges} if schema else set()
        files = {relations.pop() if len(relations) == 1 else EDGE.relation: files}
        if schema is not None:
            column = column or next(filter(None, (part.columns.type for part in schema.edges.values())), None)
    elif column:
        raise InputError("data.edges names each file's relation, so leave data.edge_type out.")
    sheets: dict[EdgeType, Sheet] = {}
    for name, file in files.items():
        table = read_table(file, "data.edges", options, hints)
        for relation, sheet in by_type(
            table, name, column and table.require(column, "data.edge_type"), choices.nulls
        ).items():
            if EdgeType(NODE, relation, NODE).is_reverse:
                raise InputError(
                    f"{table.path}: the relation {relation} is named like a reverse one, which is added by itself. "
                    "Leave its edges out, or rename it."
                )
            known = _known(relation, table, choices)
            sheet = _with_contents(relation, sheet, known, choices, nodes)
            sheet = _with_ends(relation, sheet, known, choices, nodes, len(files) == 1)
            sheets |= by_end_types(relation, sheet, choices, nodes)
    return sheets


def _known(relation: str, table: Table, choices: Choices) -> Columns | None:
    """The relation's columns in the schema, if there is one."""
    if choices.schema is None:
        return None
    found = [part.columns for name, part in choices.schema.edges.items() if name.relation == relation]
    if not found:
        relations = some(sorted({name.relation for name in choices.schema.edges}))
        raise InputError(
            f"{table.path} holds edges of the relation {relation!r}, and the schema has {relations}. "
            "Name each file's relation as in data.edges={relation:file}, or add the relation to the schema."
        )
    return max(found, key=lambda columns: bool(columns.label))


def _with_contents(
    relation: str, sheet: Sheet, known: Columns | None, choices: Choices, nodes: dict[str, Sheet]
) -> Sheet:
    """The columns that say something of an edge: its id, time, weight, label and split."""
    options, table, keys = choices.options, sheet.table, (relation, "edges")
    found: dict[str, Any] = {}
    of_nodes = any(one.columns.time for one in nodes.values()) and any(map(is_position, listed(options.time)))
    for role, setting in {"id": "edge_id", "time": "time", "weight": "weight"}.items():
        stored = getattr(known, role, None)
        if stored or role == "id" or not (known or (role == "time" and of_nodes and isinstance(options.time, str))):
            found[role] = choices.one(setting, table, keys) or (stored and table.require(stored, f"data.{setting}"))
    node_labels, label = any(one.columns.label for one in nodes.values()), tuple[str, ...]()
    if known is None and not (node_labels and not isinstance(options.label, dict)):
        label = choices.all("label", table, keys)
        if options.label is None and options.task == "edge":
            ends = {table.find(name) for name in (*choices.given("source", keys), *choices.given("target", keys))}
            label = tuple({table.guess((*LABELS, "islaundering", "y"))} - {None, *ends})  # type: ignore[arg-type]
    elif known and known.label:
        label = choices.all("label", table, keys, needed=True) or tuple(filter(None, map(table.find, known.label)))
    if isinstance(options.split, str) and (known.split if known else not node_labels or options.task == "link"):
        found["split"] = choices.one("split", table)
    elif known:
        found["split"] = known.split and table.find(known.split)
    elif options.split is None and (not node_labels or options.task == "link"):
        found["split"] = split_column(table)
    return sheet.with_columns(label=label, **found)


def _with_ends(
    relation: str, sheet: Sheet, known: Columns | None, choices: Choices, nodes: dict[str, Sheet], alone: bool
) -> Sheet:
    options, table, keys, found = choices.options, sheet.table, (relation, "edges"), dict[str, Any]()
    ids = [fold(one.columns.id or "") for one in nodes.values()]
    kinds = (*(fold(one.columns.owner or "owner") for one in nodes.values()), fold(options.owner or "owner"), *_OWNERS)
    for end, words in ENDS.items():
        named_type = next(iter(choices.given(f"{end}_type", keys)), "")
        guesses = {
            end: [*(word + suffix for suffix in (*END_SUFFIXES, *ids) for word in words)],
            f"{end}_owner": [name for kind in kinds for word in words for name in (word + kind, kind + word)],
        }
        if named_type and not (table.find(named_type) and fold(named_type).endswith(("type", "kind"))):
            guesses[end] += names_for(named_type, nodes)
            guesses[f"{end}_owner"] += [fold(named_type) + kind for kind in kinds]
        for role, names in guesses.items():
            stored = getattr(known, role, None)
            found[role] = choices.one(role, table, keys, needed=alone) or (stored and table.find(stored))
            found[role] = found[role] or table.guess(names)
        if found[f"{end}_owner"] is None and (column := getattr(known, f"{end}_owner", None)):
            log.warning(
                "%s has no column %s, so no %s is taken for another owner's node. data.%s_owner names the column.",
                *(table.path, column, end, end),
            )
    if options.owner and "owner" not in choices.found:
        if (column := choices.one("owner", table)) and column != found["target_owner"]:
            found["source_owner"] = found["source_owner"] or column
        if any(fold(options.owner) in fold(found[f"{end}_owner"] or "") for end in ENDS):
            choices.found.add("owner")
    taken = {*found.values(), *(name for column in vars(sheet.columns).values() for name in listed(column))}
    taken |= {table.find(name) for end in ENDS for name in choices.given(f"{end}_type", keys) if name not in nodes}
    if known is None and sheet.columns.label and not sheet.columns.id and not options.edge_id:
        column = table.guess(_IDS)
        if column and column not in taken and not table[column].has_nulls() and table[column].is_unique().all():
            found["id"] = column
            taken.add(column)
    if open_ends := [end for end in ENDS if found[end] is None]:
        free = [name for name in table.names if name not in taken]
        free = [name for name in free if name not in table.unnamed] or free
        found |= zip(open_ends, _guess_ends(table, free, len(open_ends), nodes), strict=True)
    if found["source"] == found["target"]:
        raise InputError(f"data.source and data.target are both the column {found['source']} of {table.path}.")
    if clash := {found["source"], found["target"], sheet.columns.id, sheet.columns.split} & {*sheet.columns.label}:
        raise InputError(f"{table.path}: {clash.pop()} is an end, id or split column. Name another with data.label.")
    return sheet.with_columns(**found)


def _starts_with_edge_ids(table: Table, free: list[str]) -> bool:
    """Whether the first column is unique, and the next two have more values in common than it has with them."""
    first, second, third = (set(table[name].head(100_000)) for name in free[:3])
    return len(first) == min(len(table), 100_000) and not first & second and bool(second & third)


def _guess_ends(table: Table, free: list[str], count: int, nodes: dict[str, Sheet]) -> list[str]:
    """The first columns, unless others hold node ids and they do not, or are named after the types of node."""
    types = {name for node_type in nodes for name in names_for(node_type, nodes)} if list(nodes) != [NODE] else set()
    if len(named := [name for name in free if fold(name) in types]) == count:
        return named
    if len(free) == count or (len(free) > count and not len(table)):
        return free[:count]
    if len(free) > count and not nodes and not (count == 2 and _starts_with_edge_ids(table, free)):
        return free[:count]
    if len(free) > count and nodes:
        known, sample = KeyTable(), table.keep(np.arange(len(table)) < 100_000)
        known.add(np.concatenate([node_keys("", one.ids) for one in nodes.values() if one.ids is not None]))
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
