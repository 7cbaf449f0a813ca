"""A table whose cells are all text, and that can say where in its file a cell is."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self
from unicodedata import normalize

import numpy as np
import polars as pl

from fedgraph.data.tables.io.dialect import fold
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.kernels.segments import offsets
from fedgraph.settings import suggest

log = logging.getLogger(__name__)

_DECIMALS = {
    "point": r"^[-+]?(\d+\.(\d{1,2}|\d{4,})|(0|\d{4,})\.\d+|[\d,]+,\d{3}\.\d+)$",
    "comma": r"^[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|[\d.]+\.\d{3},\d+)$",
}


@dataclass(frozen=True, eq=False)
class Table:
    """Cells are stripped, and empty ones are null. `lines` holds each row's line in the file.

    A Parquet file has no `separator`, and its rows count from 1. `unnamed` columns go by their position.
    `decimal` and `dates` are the user's settings.
    """

    path: Path
    frame: pl.DataFrame
    lines: np.ndarray
    separator: str | None
    unnamed: frozenset[str]
    decimal: str | None
    dates: str | None

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, column: str) -> pl.Series:
        return self.frame.get_column(column)

    @cached_property
    def names(self) -> list[str]:
        return self.frame.columns

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        folded: dict[str, list[str]] = {}
        for name in self.names:
            folded.setdefault(fold(name), []).append(name)
        return folded

    @property
    def headerless(self) -> bool:
        return len(self.unnamed) == len(self.names)

    @cached_property
    def decimal_mark(self) -> str | None:
        """The user's setting, else the one mark that the cells use beyond doubt."""
        if self.decimal is not None or self.separator is None:
            return self.decimal or "point"
        used = [
            mark
            for mark, pattern in _DECIMALS.items()
            if any(self.frame.select(pl.all().str.contains(pattern).any()).row(0))
        ]
        return used[0] if len(used) == 1 else None

    def find(self, name: str) -> str | None:
        """The column with this name, in any case and spacing, or else at this position."""
        matches = self._folded.get(fold(name), [])
        if name in matches:
            return name
        if len(matches) > 1:
            raise InputError(f"{self.path}: {name} could be {' or '.join(matches)}. Spell it as the file does.")
        if not matches and re.fullmatch(r"-?\d+", name) and -len(self.names) <= int(name) < len(self.names):
            return self.names[int(name)]
        return matches[0] if matches else None

    def require(self, name: str, setting: str) -> str:
        if (found := self.find(name)) is None:
            raise InputError(
                f"{self.path} has no column {name!r} ({setting}).{suggest(name, self.names)} "
                f"Its columns are {some(self.names, 20)}."
            )
        return found

    def guess(self, folded_names: Iterable[str]) -> str | None:
        return next((self._folded[name][0] for name in folded_names if name in self._folded), None)

    def place(self, row: int) -> str:
        return f"{'line' if self.separator else 'row'} {self.lines[row]}"

    def error(self, column: str, bad: pl.Series | np.ndarray, problem: str, remedy: str) -> InputError:
        """An error about the first cell marked in `bad`. `problem` follows the cell's value."""
        rows = np.flatnonzero(mask(bad) if isinstance(bad, pl.Series) else bad)
        value = self[column][int(rows[0])]
        cell = "the empty cell" if value is None else f"{value!r:.80}"
        count = f" ({len(rows)} rows in all)" if len(rows) > 1 else ""
        return InputError(f"{self.path}, {self.place(rows[0])}, column {column}: {cell} {problem}{count}. {remedy}")

    def keep(self, rows: np.ndarray) -> Self:
        return replace(self, frame=self.frame.filter(rows), lines=self.lines[rows])


def mask(flags: pl.Series) -> np.ndarray:
    return flags.fill_null(False).to_numpy()


def to_text(cells: pl.Series) -> Text:
    """Null becomes the empty string."""
    cells = cells.fill_null("")
    joined = cells.str.join("").cast(pl.Binary).item()
    return Text(offsets(cells.str.len_bytes().to_numpy()), np.frombuffer(joined, np.uint8))


def some(values: Iterable[object], limit: int = 8) -> str:
    names = [f"{value!s:.60}" for value in values]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def note_look_alikes(names: Iterable[str], where: object, what: str) -> None:
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(normalize("NFKC", name).casefold().rstrip("."), []).append(name)
    if alike := [name for group in groups.values() if len(group) > 1 for name in group]:
        log.warning("%s: some %s differ only in case or punctuation, and stay apart: %s.", where, what, some(alike))
