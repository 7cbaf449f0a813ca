"""The rows of one type of node or edge, and the search for the columns that the settings name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from fedgraph.data.tables.config import listed
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import Table, mask, note_look_alikes, some
from fedgraph.data.tables.io.values import times
from fedgraph.data.tables.schema.model import Columns, Kind, TableSchema
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.settings import suggest

LABELS = ("label", "labels", "class", "isfraud", "fraud")
_SPLITS = ("split", "set", "subset", "fold", "stage")
_MAX_TYPES = 500


@dataclass(frozen=True, eq=False)
class Sheet:
    """`columns` holds the table's own spelling of each name, and `rows` the rows' positions in the file.

    `withheld` columns look like labels, and are features only on request. A sheet of nodes has their `ids` and
    `owners`, and no two of its rows are the same node.
    """

    table: Table
    columns: Columns
    rows: np.ndarray
    nulls: tuple[str, ...]
    withheld: tuple[str, ...] = ()
    ids: Text | None = None
    owners: Text | None = None

    def __len__(self) -> int:
        return len(self.table)

    def keep(self, marks: np.ndarray) -> Self:
        return self if marks.all() else replace(self, table=self.table.keep(marks), rows=self.rows[marks])

    def with_columns(self, **roles: object) -> Self:
        return replace(self, columns=replace(self.columns, **roles))  # type: ignore[arg-type]

    @cached_property
    def times(self) -> np.ndarray:
        """NaN where there is none."""
        column = self.columns.time
        return times(self.table, column, self.nulls) + 0.0 if column else np.full(len(self), np.nan)


def is_position(name: str) -> bool:
    return re.fullmatch(r"-?\d+", name) is not None


def spelled(kind: Kind) -> str:
    return kind if isinstance(kind, str) else f"{kind.relation} ({kind.source} to {kind.target})"


def missing_column(tables: list[Table], name: str, setting: str) -> InputError:
    if len(tables) == 1:
        tables[0].require(name, setting)
    files = {str(table.path): table.names for table in tables}
    hint = suggest(name, [column for names in files.values() for column in names])
    found = " ".join(f"{path} has {some(names, 20)}." for path, names in files.items())
    return InputError(f"The tables have no column {name!r} ({setting}).{hint} {found}")


class Choices:
    """Finds the columns that the settings name. `check` refuses a name that no table had."""

    def __init__(self, options: TableSource, schema: TableSchema | None) -> None:
        self.options, self.schema = options, schema
        self.nulls = schema.nulls if schema else values.NULLS if options.nulls is None else listed(options.nulls)
        self.found: set[str] = set()
        self._sought: dict[str, list[Table]] = {}

    def given(self, setting: str, keys: Iterable[str]) -> tuple[str, ...]:
        """What the setting says for a table that goes by `keys`: its type or relation, then nodes or edges."""
        value = getattr(self.options, setting)
        return listed(next((value[key] for key in keys if key in value), None) if isinstance(value, dict) else value)

    def all(self, setting: str, table: Table, keys: Iterable[str] = (), *, needed: bool = False) -> tuple[str, ...]:
        names = self.given(setting, keys)
        needed |= isinstance(getattr(self.options, setting), dict)
        if not names or not (needed or any(map(table.find, names))):
            self._sought.setdefault(setting, []).extend([table] * bool(names))
            return ()
        self.found.add(setting)
        return tuple(table.require(name, f"data.{setting}") for name in names)

    def one(self, setting: str, table: Table, keys: Iterable[str] = (), *, needed: bool = False) -> str | None:
        return next(iter(self.all(setting, table, keys, needed=needed)), None)

    def check(self, keys: set[str]) -> None:
        for setting, tables in self._sought.items():
            if tables and setting not in self.found:
                name = "partition.column or data.owner" if setting == "owner" else f"data.{setting}"
                raise missing_column(tables, listed(getattr(self.options, setting))[0], name)
        for setting in ("id", "label", "time", "source", "target", "source_type", "target_type"):
            if isinstance(value := getattr(self.options, setting), dict) and (stray := sorted(value.keys() - keys)):
                raise InputError(f"data.{setting} names the type {stray[0]!r}. Choose from {some(sorted(keys), 20)}.")


def type_cells(table: Table, column: str) -> pl.Series:
    cells = values.categories(table, column, ("\\N",))
    if cells.has_nulls():
        raise table.error(column, cells.is_null(), "names no type", "Give each row one.")
    if cells.n_unique() > _MAX_TYPES:
        raise InputError(f"{table.path}, column {column} names {cells.n_unique()} types. Name a column with fewer.")
    note_look_alikes(cells.unique(), f"{table.path}, column {column}", "types")
    return cells


def by_type(table: Table, name: str, column: str | None, nulls: tuple[str, ...]) -> dict[str, Sheet]:
    """The whole table under `name`, or its rows by their values in `column`."""
    whole = Sheet(table, Columns(type=column), np.arange(len(table)), nulls)
    if column is None:
        return {name: whole}
    cells = type_cells(table, column)
    return {found: whole.keep(mask(cells == found)) for found in sorted(cells.unique())}


def split_column(table: Table) -> str | None:
    """A column that says by its name and its values that it holds a split."""
    for column in filter(None, (table.guess([name]) for name in _SPLITS)):
        if fold(column) == "split" or table[column].str.contains(r"(?i)^train(ing)?$").any():
            return column
    return None
