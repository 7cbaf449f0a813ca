"""A schema, guessed from the tables of one or more owners."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import polars as pl

from fedgraph.data.preparation import DEFAULT_SHARES, labelled
from fedgraph.data.tables import Tables, listed, values
from fedgraph.data.tables.dates import dates, look_like_dates, times
from fedgraph.data.tables.features import READERS, read_features, read_values
from fedgraph.data.tables.inputs import Inputs, read_inputs, split_column
from fedgraph.data.tables.labels import read_labels
from fedgraph.data.tables.layout import fold
from fedgraph.data.tables.scaling import sums_of, with_scaling
from fedgraph.data.tables.schema import FORMAT, Feature, Label, TableSchema
from fedgraph.data.tables.table import Table, some
from fedgraph.errors import InputError
from fedgraph.graph.columns import SPARSE_BELOW
from fedgraph.graph.partition import in_name_order

log = logging.getLogger(__name__)

_MAX_CATEGORIES, _MAX_TOKENS, _MAX_NUMBERED_CLASSES = 1000, 20_000, 50
_FEW = 10  # So few distinct values are categories, however short the table.
_MOSTLY = 0.8  # A column with this share of numbers is one of numbers, and the rest are mistakes.


class _Column(NamedTuple):
    """One column over all owners' tables, each of which may spell its name another way."""

    parts: list[tuple[Table, str]]
    nulls: tuple[str, ...]

    def read(self, reader: Callable[..., values.Parsed]) -> values.Parsed:
        found = [reader(table, name, self.nulls) for table, name in self.parts]
        return values.Parsed(*(np.concatenate(arrays) for arrays in zip(*found, strict=True)))

    def raw(self) -> pl.Series:
        return pl.concat([values.without(table[name], self.nulls).alias("") for table, name in self.parts])

    def names(self) -> pl.Series:
        return pl.concat([values.categories(table, name, self.nulls).alias("") for table, name in self.parts])


def draft_schema(owners: Sequence[Tables], *, scaling: bool = False) -> TableSchema:
    """The schema that `data=tables` would give the owners' tables if they were put end to end.

    The first owner's settings say what the columns mean. With `scaling`, the schema also holds the means
    and scales of these tables; without it, owners pool sums when they join.
    """
    inputs = [read_inputs(options) for options in owners]
    schema = draft(inputs)
    if not scaling:
        return schema
    sums = [sums_of(read_features(each.nodes, schema).numbers) for each in inputs if each.nodes is not None]
    return with_scaling(schema, np.sum(sums, axis=0)) if sums else schema


def draft(inputs: Sequence[Inputs]) -> TableSchema:
    options, roles = inputs[0].options, inputs[0].roles
    nulls = values.NULLS if options.nulls is None else listed(options.nulls)
    tables = [each.nodes for each in inputs if each.nodes is not None]
    if tables and len(tables) < len(inputs):
        raise InputError("Some owners have a node table and some have none. Give one for each.")
    features, inputs_set = _features(inputs, tables, nulls) if tables else ((), 0.0)
    width = sum((len(feature.values) or 1) + feature.missing for feature in features)
    for each in inputs[1:]:
        roles = replace(roles, **{k: v for k, v in vars(each.roles).items() if not getattr(roles, k)})
    schema = TableSchema(
        format=FORMAT,
        columns=roles,
        directed=bool(options.directed),
        ids=options.ids or "per_owner",
        nulls=nulls,
        label=_label([each for each in inputs if each.roles.label], nulls, options),
        shares=options.split if isinstance(options.split, tuple) else DEFAULT_SHARES,
        sparse=bool(inputs_set < SPARSE_BELOW * width * sum(map(len, tables))),
        features=features,
    )
    if schema.label and roles.node_time and not roles.split:
        schema = replace(schema, time_cuts=_time_cuts(inputs, schema))
    return schema


def _features(
    inputs: Sequence[Inputs], tables: list[Table], nulls: tuple[str, ...]
) -> tuple[tuple[Feature, ...], float]:
    """The features in the order of their names, and how many of the inputs that they give are not zero."""
    options, roles, first = inputs[0].options, inputs[0].roles, tables[0]
    types = {first.require(name, "data.types"): kind for name, kind in (options.types or {}).items()}
    reserved = {roles.id, roles.owner, roles.split, split_column(first), *roles.label}
    excluded = {first.require(name, "data.exclude") for name in listed(options.exclude)}
    named = [first.require(name, "data.features") for name in listed(options.features)]
    if clash := reserved.intersection([*named, *types]):
        raise InputError(
            f"{clash.pop()} is an id, owner, label or split column, so it cannot be a feature. "
            "Take it out of data.features and data.types."
        )
    if options.features is None:
        named = [name for name in first.names if name not in reserved and name != roles.node_time]
    if unused := types.keys() - (set(named) - excluded):
        raise InputError(f"data.types names {unused.pop()}, which is not a feature. Add it to data.features.")
    features, left_out, inputs_set = [], {}, 0.0
    for name in _ordered(set(named) - excluded):
        parts = [(table, found) for table in tables if (found := table.find(name))]
        asked = options.features is not None or name in types
        if len(parts) < len(tables):
            guess: tuple[Feature, int] | str = "not in every owner's table"
        elif name in first.unnamed and not first.headerless and not asked:
            guess = "no name"
        else:
            guess = _feature(name, _Column(parts, nulls), types.get(name), asked)
        if isinstance(guess, tuple):
            features.append(guess[0])
            inputs_set += guess[1]
        elif asked:
            raise InputError(
                f"{first.path}, column {name} cannot be a feature: {guess}. Take it out of data.features, "
                f"or set data.types={{{name}:category}} or data.types={{{name}:tokens}}."
            )
        else:
            left_out[name] = guess
    for table in tables[1:]:
        left_out |= {name: "not in every owner's table" for name in table.names if not first.find(name)}
    if left_out:
        reasons = some((f"{name} ({reason})" for name, reason in left_out.items()), 20)
        log.warning("Left out of the features: %s. data.types brings a column in.", reasons)
    return tuple(features), inputs_set


def _ordered(names: set[str]) -> list[str]:
    by_key = {f"{fold(name)} {name}": name for name in names}
    return [by_key[key] for key in in_name_order(by_key)]


def _feature(name: str, column: _Column, kind: Any, asked: bool) -> tuple[Feature, int] | str:
    """The feature and its count of inputs that are not zero, or the reason to leave the column out."""
    read = None
    if kind is None:
        kind, read = _scalar_type(column)
    if kind in READERS:
        if read is None or read.bad.any():
            read = column.read(lambda *args: values.Parsed(read_values(kind, *args), np.zeros(0, bool)))
        known = read.values[~np.isnan(read.values)]
        if not len(known):
            return "empty"
        if not asked and name.casefold().endswith(("_id", " id")) and _FEW < len(np.unique(known)) == len(known):
            return "an id"
        absent = len(read.values) - len(known)
        count = np.count_nonzero(known) + absent if kind == "boolean" else len(read.values) + absent
        return Feature(column=name, type=kind, missing=absent > 0), int(count)
    cells = column.names() if kind == "category" else column.raw()
    known_cells = cells.drop_nulls()
    separator = None if kind == "category" else _separator(known_cells) or (" " if kind else None)
    items = values.tokens(known_cells, separator)[1] if separator else known_cells
    distinct = items.unique()
    if not len(distinct):
        return "empty"
    if kind is None:
        words = distinct.str.count_matches(r"\S+").to_numpy().mean()
        repeats = len(distinct) <= len(items) / 2
        if words >= 6 or (words >= 3 and not repeats):
            return "free text"
        if len(distinct) > (_MAX_TOKENS if separator else _MAX_CATEGORIES) or not (repeats or len(distinct) <= _FEW):
            return f"free text or ids, with {len(distinct)} different values"
        if not separator:
            distinct = column.names().drop_nulls().unique()
            _note_mixed(column, "categories")
    feature = Feature(
        column=name,
        type="tokens" if separator else "category",
        values=in_name_order(distinct),
        separator=separator,
    )
    return feature, len(items)


def _share(read: values.Parsed) -> float:
    """How much of what a column holds could be read."""
    good = np.count_nonzero(~np.isnan(read.values))
    return float(good / (good + read.bad.sum())) if read.bad.any() else 1.0


def _scalar_type(column: _Column) -> tuple[str | None, values.Parsed | None]:
    flags = column.read(values.booleans)
    if not flags.bad.any():
        return "boolean", flags
    cells = column.raw()
    if look_like_dates(cells):
        read = column.read(dates)
        return ("date", read) if _share(read) >= _MOSTLY else (None, None)
    # Codes such as 007 are names, not amounts.
    if cells.str.contains(r"^0\d+$").any() or not cells.str.contains(r"^[^\p{L}]*\d|^[A-Z]{3} ?\d").any():
        return None, None
    read = column.read(values.numbers)
    return ("number", read) if _share(read) >= _MOSTLY else (None, None)


def _separator(cells: pl.Series) -> str | None:
    """What cuts the cells into tokens, if they are lists."""
    for separator in "|;,":
        if cells.str.contains(separator, literal=True).any():
            distinct = cells.unique()
            if separator == "|" or values.tokens(distinct, separator)[1].n_unique() <= len(distinct) - (
                separator == ","
            ):
                return separator
    return "," if len(cells) and cells.str.contains(r"^\[.*\]$").all() else None


def _label(inputs: list[Inputs], nulls: tuple[str, ...], options: Tables) -> Label | None:
    kind = options.label_kind
    if not inputs:
        if kind is not None or options.split is not None:
            raise InputError("data.label_kind and data.split need a label. Name its column with data.label.")
        return None
    names = inputs[0].roles.label
    if any(len(each.roles.label) != len(names) for each in inputs):
        raise InputError("The owners have different numbers of label columns. Give all the same data.label.")
    columns = [
        _Column([(each.nodes, each.roles.label[i]) for each in inputs if each.nodes is not None], nulls)
        for i in range(len(names))
    ]
    if len(names) > 1:
        if kind == "class":
            raise InputError("data.label_kind=class takes one column. Give only one in data.label.")
        flags = not any(column.read(values.booleans).bad.any() for column in columns)
        return Label(kind=kind or ("multilabel" if flags else "regression"), names=names)
    where = f"{columns[0].parts[0][0].path}, column {names[0]}"
    if not len(cells := columns[0].raw().drop_nulls()):
        raise InputError(f"{where} holds no labels. Name another column with data.label.")
    if kind == "regression" or (kind is None and _is_quantity(columns[0])):
        return Label(kind="regression", names=names)
    separator = None if kind == "class" else _separator(cells) or ("," if kind else None)
    if separator and (kind or _scalar_type(columns[0])[0] is None):
        found = in_name_order(values.tokens(cells, separator)[1].unique())
        return Label(kind="multilabel", names=found, separator=separator)
    classes = in_name_order(columns[0].names().drop_nulls().unique())
    if kind is None and len(classes) > max(_MAX_NUMBERED_CLASSES, len(cells) / 2):
        raise InputError(
            f"{where} has {len(classes)} different values in {len(cells)} rows, such as {some(classes, 3)}. "
            "Name another column with data.label, or set data.label_kind=class if these are classes."
        )
    if kind is None:
        _note_mixed(columns[0], "classes")
    note_look_alikes(classes, where)
    return Label(kind="class", names=classes)


def note_look_alikes(classes: tuple[str, ...], where: str) -> None:
    if len({normalize("NFKC", name).casefold().rstrip(".") for name in classes}) < len(classes):
        log.warning("%s: some classes differ only in case or punctuation, and stay apart: %s.", where, some(classes))


def _note_mixed(column: _Column, what: str) -> None:
    """A word for "missing" can make a column of numbers look like one of names."""
    cells = column.raw().drop_nulls()
    words = cells.filter(~cells.str.contains(r"^[-+]?[\d.,]*\d$"))
    if 0 < len(words) <= len(cells) / 2:
        table, name = column.parts[0]
        log.warning(
            "%s, column %s mixes numbers with %s, so its values are %s. Add to data.nulls those that mean missing.",
            *(table.path, name, some(map(repr, words.unique(maintain_order=True).head(3))), what),
        )


def _is_quantity(column: _Column) -> bool:
    """Numbers are classes if they are whole and few."""
    kind, read = _scalar_type(column)
    if kind != "number" or read is None:
        return False
    known = read.values[~np.isnan(read.values)]
    return bool((known % 1).any()) or len(np.unique(known)) > min(_MAX_NUMBERED_CLASSES, max(_FEW, len(known) / 4))


def _time_cuts(inputs: Sequence[Inputs], schema: TableSchema) -> tuple[float, float, float]:
    found = [
        times(each.nodes, each.roles.node_time, schema.nulls)[labelled(read_labels(each, schema))]
        for each in inputs
        if each.nodes is not None and each.roles.node_time
    ]
    ordered = np.sort(np.concatenate(found))
    ordered = ordered[~np.isnan(ordered)]
    if not len(ordered):
        raise InputError("No labelled node has a time. Choose another data.time.")
    places = np.round(np.cumsum(schema.shares) * len(ordered)).astype(int) - 1
    train, val, test = ordered[places.clip(0, len(ordered) - 1)].tolist()
    # Nodes later than any in these tables are for testing too.
    return train, val, test if sum(schema.shares) < 1 - 1e-9 else float(np.finfo(np.float64).max)
