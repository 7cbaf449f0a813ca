"""Guessing what kind of feature or label a column holds."""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fedgraph.data.tables.columns.features import READERS, read_values
from fedgraph.data.tables.columns.vectors import are_codes, vector_length
from fedgraph.data.tables.columns.words import EDGE_BUCKETS, NODE_BUCKETS, hashed_words
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.table import Table, note_look_alikes, some
from fedgraph.data.tables.roles.ids import named_like_id
from fedgraph.data.tables.schema.model import Feature, Label, LabelKind
from fedgraph.data.tables.schema.tails import choose_log_unit
from fedgraph.errors import InputError
from fedgraph.graph.partition import in_name_order

log = logging.getLogger(__name__)

_MAX_CATEGORIES = 1000
_MAX_TOKENS = 20_000
_MAX_NUMBERED_CLASSES = 50
_MAX_EDGE_VALUES = 100  # Edge features are stored densely.
_NO_LABEL = re.compile(
    r"(?i:unknown|unk|unlabell?ed|no.?label|not.?(labell?ed|known|available|set)|unclassified|unassigned|unspecified"
    r"|undefined|undetermined|missing|tbd|n\.?[/.]?a\.?|nan|null|unbekannt|inconnu|desconocido)|None|[-?\u2013\u2014]+"
)
_FEW = 10  # So few distinct values are categories, however short the table.
_MOSTLY = 0.8  # A column with this share of numbers is one of numbers, and the rest are mistakes.


class PooledColumn(NamedTuple):
    """One column over all owners' tables, put end to end.

    Attributes:
        parts: Each table, and its own spelling of the column's name.
        nulls: The spellings of a missing value.
    """

    parts: list[tuple[Table, str]]
    nulls: tuple[str, ...]

    def read(self, reader: Callable[..., values.Parsed]) -> values.Parsed:
        """Parse the column in each table, and join the results.

        Args:
            reader: A function such as `values.numbers`.
        """
        found = [reader(table, name, self.nulls) for table, name in self.parts]
        return values.Parsed(*(np.concatenate(arrays) for arrays in zip(*found, strict=True)))

    def raw(self) -> pl.Series:
        """Return the cells as they are written, with null for missing ones."""
        return pl.concat([values.without(table[name], self.nulls).alias("") for table, name in self.parts])

    def names(self) -> pl.Series:
        """Return the cells as `values.categories` reads them."""
        return pl.concat([values.categories(table, name, self.nulls).alias("") for table, name in self.parts])


def guess_features(
    name: str, column: PooledColumn, kind: Any, asked: bool, of_edges: bool
) -> list[tuple[Feature, int]] | str:
    """Decide how a column becomes features: one for each place of a vector, and one for any other column.

    Args:
        name: The column's name.
        column: Its cells.
        kind: Its `ColumnType` in `data.types`, or None to guess it.
        asked: Whether the settings name the column. Then numbers are not taken for ids.
        of_edges: Whether it is a column of edges, whose features are stored densely.

    Returns:
        Each feature with its count of inputs that are not zero, or the reason to leave the column out.
    """
    if kind == "text":
        buckets = EDGE_BUCKETS if of_edges else NODE_BUCKETS
        return [(Feature(column=name, type=kind, buckets=buckets), len(hashed_words(column.raw(), buckets)[0]))]
    if (length := vector_length(column.parts, column.nulls, kind)) is None:
        most = _MAX_EDGE_VALUES if of_edges and not asked else None
        guess = _guess_feature(name, column, None if kind == "vector" else kind, asked, most)
        return guess if isinstance(guess, str) else [guess]
    features = []
    for i in range(length):
        place = PooledColumn([(table, f"{own}.{i}") for table, own in column.parts], column.nulls)
        place_kind = "number" if kind == "number" or place.read(values.booleans).bad.any() else "boolean"
        guess = _guess_feature(f"{name}.{i}", place, place_kind, True, None)
        empty = Feature(column=f"{name}.{i}", type="boolean"), 0
        features.append(empty if isinstance(guess, str) else guess)
    return features


def _guess_feature(
    name: str, column: PooledColumn, kind: Any, asked: bool, most: int | None
) -> tuple[Feature, int] | str:
    """As `guess_features`, for a column with one feature. `most` lowers the limit on its distinct values."""
    kind, read = scalar_type(column) if kind is None else (kind, None)
    if kind in READERS:
        if read is None or read.bad.any():
            read = column.read(lambda *args: values.Parsed(read_values(kind, *args), np.zeros(0, bool)))
        known = read.values[~np.isnan(read.values)]
        if not len(known):
            return "empty"
        if not asked and named_like_id(name) and _FEW < len(np.unique(known)) == len(known):
            return "an id"
        absent = len(read.values) - len(known)
        count = np.count_nonzero(known) + absent if kind == "boolean" else len(read.values) + absent
        log_unit = choose_log_unit(known) if kind == "number" else None
        return Feature(column=name, type=kind, missing=absent > 0, log_unit=log_unit), int(count)
    cells = column.names() if kind == "category" else column.raw()
    known_cells = cells.drop_nulls()
    default = " " if kind else None
    separator = None if kind == "category" else _separator(known_cells) or default
    items = values.tokens(known_cells, separator)[1] if separator else known_cells
    distinct = items.unique()
    if not len(distinct):
        return "empty"
    if kind is None:
        words = distinct.str.count_matches(r"\S+").to_numpy().mean()
        repeats = len(distinct) <= len(items) / 2
        if words >= 6 or (words >= 3 and not repeats):
            return "free text"
        most = most or (_MAX_TOKENS if separator else _MAX_CATEGORIES)
        if len(distinct) > most or not (repeats or len(distinct) <= _FEW):
            return f"free text or ids, with {len(distinct)} different values"
        if not separator:
            distinct = column.names().drop_nulls().unique()
            _note_mixed(column, "categories")
    note_look_alikes(distinct, f"{column.parts[0][0].path}, column {name}", "tokens" if separator else "categories")
    kind = "tokens" if separator else "category"
    return Feature(column=name, type=kind, values=in_name_order(distinct), separator=separator), len(items)


def _readable_share(read: values.Parsed) -> float:
    """How much of what a column holds could be read."""
    good = np.count_nonzero(~np.isnan(read.values))
    return float(good / (good + read.bad.sum())) if read.bad.any() else 1.0


def scalar_type(column: PooledColumn) -> tuple[str | None, values.Parsed | None]:
    """Return `boolean`, `date` or `number` with the parsed cells of `column`, or two Nones for a column of text."""
    flags = column.read(values.booleans)
    if not flags.bad.any():
        return "boolean", flags
    cells = column.raw()
    if values.look_like_dates(cells):
        read = column.read(values.dates)
        return ("date", read) if _readable_share(read) >= _MOSTLY else (None, None)
    # Codes such as 007 are names, not amounts.
    if cells.str.contains(r"^0\d+$").any() or not cells.str.contains(r"^[^\p{L}]*\d|^[A-Z]{3} ?\d").any():
        return None, None
    read = column.read(values.numbers)
    return ("number", read) if _readable_share(read) >= _MOSTLY else (None, None)


def _separator(cells: pl.Series) -> str | None:
    """What cuts the cells into tokens, if they are lists."""
    for separator in "|;,":
        if cells.str.contains(separator, literal=True).any():
            distinct = cells.unique()
            most = len(distinct) - 1 if separator == "," else len(distinct)
            if separator == "|" or values.tokens(distinct, separator)[1].n_unique() <= most:
                return separator
    spaced_ids = cells.str.contains(r"^\[?[\d\s]+\]?$").all() and cells.str.contains(r"\d\s+\d").any()
    if spaced_ids and not are_codes(cells):
        return " "
    return "," if len(cells) and cells.str.contains(r"^\[.*\]$").all() else None


def guess_label(names: tuple[str, ...], columns: list[PooledColumn], kind: LabelKind | None) -> Label:
    """Decide what the label columns mean, and list their classes.

    Args:
        names: The columns' names.
        columns: Their cells.
        kind: The setting `data.label_kind`, or None to guess it.
    """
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
    if separator and (kind or scalar_type(columns[0])[0] is None):
        found = in_name_order(values.tokens(cells, separator)[1].unique())
        return Label(kind="multilabel", names=found, separator=separator)
    classes = in_name_order(columns[0].names().drop_nulls().unique())
    if kind is None and not _declared_classes(columns[0]) and len(classes) > max(_MAX_NUMBERED_CLASSES, len(cells) / 2):
        raise InputError(
            f"{where} has {len(classes)} different values in {len(cells)} rows, such as {some(classes, 3)}. "
            "Name another column with data.label, or set data.label_kind=class if these are classes."
        )
    if kind is None and not _note_mixed(columns[0], "classes"):
        _note_no_label(classes, where)
    note_look_alikes(classes, where, "classes")
    return Label(kind="class", names=classes)


def _note_no_label(classes: tuple[str, ...], where: str) -> None:
    """Warn of classes that probably mark the rows without a label, as `unknown` does, or -1 beside 0 and 1."""
    suspects = [name for name in classes if _NO_LABEL.fullmatch(name)]
    if {"0", "1"} <= {*classes}:
        negative = [name for name in classes if re.fullmatch(r"-\d+", name)]
        suspects += negative if len(negative) == 1 else []
    if suspects:
        message = "%s has the class %s; if that marks rows without a label, set data.nulls=[%s]."
        log.warning(message, where, some(map(repr, suspects)), _as_setting(suspects))


def _as_setting(names: Iterable[str]) -> str:
    return ",".join(name if re.fullmatch(r"[\w-]+", name) and name.lower() != "null" else repr(name) for name in names)


def _note_mixed(column: PooledColumn, what: str) -> bool:
    """Warn where a word for "missing" may make numbers look like names, and return whether it did."""
    cells = column.raw().drop_nulls()
    words = cells.filter(~cells.str.contains(r"^[-+]?[\d.,]*\d$"))
    if not 0 < len(words) <= len(cells) / 2:
        return False
    table, name = column.parts[0]
    first = words.unique(maintain_order=True).head(3)
    log.warning(
        "%s, column %s mixes numbers with %s, so its values are %s; if that means missing, set data.nulls=[%s].",
        *(table.path, name, some(map(repr, first)), what, _as_setting(first)),
    )
    return True


def _declared_classes(column: PooledColumn) -> bool:
    return all(name in table.classes for table, name in column.parts)


def _is_quantity(column: PooledColumn) -> bool:
    """Numbers are classes if they are whole and few."""
    kind, read = scalar_type(column)
    if kind != "number" or read is None:
        return False
    known = read.values[~np.isnan(read.values)]
    if (known % 1).any():
        return True
    return not _declared_classes(column) and len(np.unique(known)) > min(
        _MAX_NUMBERED_CLASSES, max(_FEW, len(known) / 4)
    )
