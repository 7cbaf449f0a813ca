"""A schema, guessed from the tables of one or more owners."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from fedgraph.data.splits import DEFAULT_SHARES, EVENT_SHARES, labelled, time_cuts
from fedgraph.data.tables.columns.features import read_features
from fedgraph.data.tables.columns.kinds import Cells, guess_feature, guess_label
from fedgraph.data.tables.columns.labels import read_labels
from fedgraph.data.tables.config import listed
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import some
from fedgraph.data.tables.roles.inputs import Inputs, read_inputs
from fedgraph.data.tables.roles.sheets import Sheet, is_position, missing_column, spelled, split_column
from fedgraph.data.tables.schema.model import FORMAT, Columns, Cuts, Feature, Kind, Label, Part, TableSchema
from fedgraph.data.tables.schema.scaling import sums_of, with_scaling
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.columns import SPARSE_BELOW
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.schema import EDGE, NODE, EdgeType
from fedgraph.task_traits import traits_of

log = logging.getLogger(__name__)

ALL = "all"
_MAX_EDGE_VALUES = 100  # Edge features are stored densely.

Sheets = dict[Kind, list[Sheet]]


def draft_schema(owners: Sequence[TableSource], *, scaling: bool = False) -> TableSchema:
    """The schema that `data=tables` would give the owners' tables if they were put end to end.

    The first owner's settings say what the columns mean. With `scaling`, the schema also holds the means
    and scales of these tables; without it, owners pool sums when they join.
    """
    inputs = [read_inputs(options) for options in owners]
    schema = draft(inputs)
    if not scaling:
        return schema
    sheets = _gathered(inputs)
    sums = [
        sum(sums_of(read_features(sheet.table, part, schema.nulls).numbers) for sheet in sheets[kind])
        for kind, part in schema.parts.items()
        if part.numeric
    ]
    return with_scaling(schema, np.hstack(sums)) if sums else schema


def _gathered(inputs: Sequence[Inputs]) -> Sheets:
    """Each type's sheets, over all owners."""
    sheets: Sheets = {}
    for each in inputs:
        for kind, sheet in each.sheets.items():
            sheets.setdefault(kind, []).append(sheet)
    for name in [kind for kind in sheets if isinstance(kind, EdgeType)]:
        sheets = {name.source: [], name.target: []} | sheets
    return sheets


def draft(inputs: Sequence[Inputs]) -> TableSchema:
    options, sheets = inputs[0].options, _gathered(inputs)
    if 0 < len(sheets.get(NODE, ())) < len(inputs):
        raise InputError("Some owners have a node table and some have none. Give one for each.")
    if not any(isinstance(kind, EdgeType) for kind in sheets):
        raise InputError("The edge tables hold no edges, so their types are unknown. Check data.edges.")
    _require_named(options, sheets)
    parts = [_part(kind, sheets, options) for kind in sheets]
    features = {fold(feature.column) for part in parts for feature in part.features}
    if unused := [name for name in options.types or () if not is_position(name) and fold(name) not in features]:
        raise InputError(f"data.types names {unused[0]}, which is not a feature. Add it to data.features.")
    on_edges = [part for part in parts if isinstance(part.type, EdgeType)]
    edge_labels = any(part.columns.label for part in on_edges)
    described = edge_labels or any(part.features for part in on_edges)
    directed = described if options.directed is None else options.directed
    if described and options.directed is None:
        log.info("The edges have labels or features, so they keep their direction; data.directed=false drops it.")
    label, bipartite = _label(sheets, options), any(part.type[0] != part.type[2] for part in on_edges)
    if options.reverse is not None and not (directed or bipartite):
        raise InputError("data.reverse concerns directed edges. Leave it out, or set data.directed=true.")
    if options.reverse is False and edge_labels:
        raise InputError("data.reverse=false does not go with labels on edges, which need both ends. Leave it out.")
    wanted = described or len(parts) > 2 or label is None or traits_of(options.task).holds_out_edges
    blank = TableSchema(
        format=FORMAT,
        directed=directed,
        reverse=(directed or bipartite) and wanted if options.reverse is None else options.reverse,
        ids=options.ids or "per_owner",
        nulls=next(iter(inputs[0].sheets.values())).nulls,
        shares=options.split if isinstance(options.split, tuple) else DEFAULT_SHARES,
    )
    schema = blank.with_parts(parts, label=label)
    edge_shares = options.split if isinstance(options.split, tuple) else EVENT_SHARES
    return replace(schema, time_cuts=_node_cuts(sheets, schema), edge_time_cuts=_edge_cuts(sheets, schema, edge_shares))


def _require_named(options: TableSource, sheets: Sheets) -> None:
    tables = {kind: of_kind[0].table for kind, of_kind in sheets.items() if of_kind}
    for setting in ("features", "edge_features", "exclude", "types"):
        names = tuple(options.types or ()) if setting == "types" else listed(getattr(options, setting))
        among = [table for kind, table in tables.items() if setting != "edge_features" or isinstance(kind, EdgeType)]
        for name in () if (setting, names) == ("edge_features", (ALL,)) else names:
            if not any(table.find(name) for table in among):
                raise missing_column(among, name, f"data.{setting}")


def _part(kind: Kind, sheets: Sheets, options: TableSource) -> Part:
    if not (own := sheets[kind]):
        return Part(type=kind)
    columns = reduce(lambda ours, theirs: ours.filled_from(theirs, vars(ours)), (sheet.columns for sheet in own))
    features, inputs_set = _features(kind, sheets, columns, options)
    part = Part(type=kind, columns=columns, features=features)
    inputs = (len(part.numeric) + part.flag_count) * sum(map(len, own))
    return replace(part, sparse=isinstance(kind, str) and bool(inputs_set < SPARSE_BELOW * inputs))


def _named_features(kind: Kind, sheets: Sheets, labelled_here: bool, options: TableSource) -> tuple[str, ...] | None:
    """What the settings ask of this type, or None for every column with no other role."""
    if isinstance(kind, str):
        return None if options.features is None else listed(options.features)
    if options.edge_features is not None:
        return None if listed(options.edge_features) == (ALL,) else listed(options.edge_features)
    if options.features is None:
        return None if labelled_here else ()
    nodes = [of_type[0].table for name, of_type in sheets.items() if isinstance(name, str) and of_type]
    return tuple(
        name
        for name in listed(options.features)
        if (labelled_here and not is_position(name)) or not any(table.find(name) for table in nodes)
    )


def _features(kind: Kind, sheets: Sheets, columns: Columns, options: TableSource) -> tuple[tuple[Feature, ...], float]:
    """The features in the order of their names, and how many of the inputs that they give are not zero."""
    own, of_edges = sheets[kind], isinstance(kind, EdgeType)
    first, tables = own[0].table, [sheet.table for sheet in own]
    edge_labels = any(sheet.columns.label for name in sheets if isinstance(name, EdgeType) for sheet in sheets[name])
    chosen = _named_features(kind, sheets, edge_labels, options)

    def find(name: str) -> str | None:
        """A position is one in the node table, if there is one."""
        nodes_first = of_edges and is_position(name) and options.nodes is not None
        return None if nodes_first else first.find(name)

    types = {column: one for name, one in (options.types or {}).items() if (column := find(name))}
    roles = (value for role, value in vars(own[0].columns).items() if role not in ("time", "weight"))
    reserved = {split_column(first), *(name for value in roles for name in listed(value))}
    excluded = set(map(find, listed(options.exclude)))
    spare = set(first.names) - reserved - excluded - {own[0].columns.time}
    named = set(filter(None, map(first.find, chosen or ())))
    if clash := reserved.intersection([*named, *(() if of_edges else types)]):
        raise InputError(
            f"{clash.pop()} is an id, end, owner, type, label or split column, so it cannot be a feature. "
            "Take it out of data.features and data.types."
        )
    features, left_out, inputs_set = [], {}, 0.0
    if chosen is None:
        named = spare - (set(own[0].withheld) - types.keys())
        left_out = {name: "a label or split" for name in spare - named if first[name].is_not_null().any()}
    elif of_edges and options.features is options.edge_features is None and (unread := spare - {columns.weight}):
        log.info("%s: not read, unless data.edge_features lists them: %s.", first.path, some(sorted(unread)))
    for name in _ordered(named - excluded):
        parts = [(table, found) for table in tables if (found := table.find(name))]
        asked = chosen is not None or name in types
        if len(parts) < len(tables):
            guess: tuple[Feature, int] | str = "not in every owner's table"
        elif name in first.unnamed and not first.headerless and not asked:
            guess = "no name"
        else:
            most = _MAX_EDGE_VALUES if of_edges and not asked else None
            guess = guess_feature(name, Cells(parts, own[0].nulls), types.get(name), asked, most)
        if isinstance(guess, tuple):
            features.append(guess[0])
            inputs_set += guess[1]
        elif guess == "empty" and (columns.type or columns.source_type or columns.target_type):
            continue  # It belongs to another type in the same file.
        elif asked:
            raise InputError(
                f"{first.path}, column {name} cannot be a feature: {guess}. Take it out of data.features, "
                f"or set data.types={{{name}:category}} or data.types={{{name}:tokens}}."
            )
        else:
            left_out[name] = guess
    for table in tables[1:] if chosen is None else ():
        left_out |= {name: "not in every owner's table" for name in table.names if not first.find(name)}
    if left_out:
        reasons = some((f"{name} ({reason})" for name, reason in left_out.items()), 20)
        whose = {NODE: "", EDGE: " of the edges"}.get(kind, f" of {spelled(kind)}")
        log.warning("Left out of the features%s: %s. data.types brings a column in.", whose, reasons)
    return tuple(features), inputs_set


def _ordered(names: set[str]) -> list[str]:
    by_key = {f"{fold(name)} {name}": name for name in names}
    return [by_key[key] for key in in_name_order(by_key)]


def _label(sheets: Sheets, options: TableSource) -> Label | None:
    found = {kind: own for kind in sheets if (own := [sheet for sheet in sheets[kind] if sheet.columns.label])}
    if not found:
        if options.label_kind is not None:
            raise InputError("data.label_kind needs a label. Name its column with data.label.")
        if options.label:
            raise InputError(f"The column {listed(options.label)[0]} holds no labels. Name another with data.label.")
        return None
    own, *others = found.values()
    names = own[0].columns.label
    if others or any(len(sheet.columns.label) != len(names) for sheet in own):
        raise InputError("The owners have different label columns. Give all the same data.label.")
    columns = [Cells([(one.table, one.columns.label[i]) for one in own], own[0].nulls) for i in range(len(names))]
    return guess_label(names, columns, options.label_kind)


def _times(sheets: list[Sheet], schema: TableSchema, of_labels: bool) -> np.ndarray:
    found = [
        one.times[labelled(read_labels(one, schema))] if of_labels else one.times
        for one in sheets
        if one.columns.label or not of_labels
    ]
    times = np.concatenate([np.empty(0), *found])
    return times[~np.isnan(times)]


def _node_cuts(sheets: Sheets, schema: TableSchema) -> Cuts | None:
    part = schema.labelled
    if part is None or isinstance(part.type, EdgeType) or not part.columns.time or part.columns.split:
        return None
    if not len(times := _times(sheets[part.type], schema, of_labels=True)):
        raise InputError("No labelled node has a time. Choose another data.time.")
    return time_cuts(times, schema.shares)


def _edge_cuts(sheets: Sheets, schema: TableSchema, shares: tuple[float, ...]) -> Cuts | None:
    """One set of times cuts every relation. They share out the labelled edges, if those have times."""
    timed = [part for part in schema.edges.values() if part.columns.time and not part.columns.split]
    with_labels = [part for part in timed if part.columns.label]
    times = _times([sheet for part in with_labels or timed for sheet in sheets[part.type]], schema, bool(with_labels))
    return time_cuts(times, shares) if len(times) else None
