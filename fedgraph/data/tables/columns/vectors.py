"""Telling a column of vectors, whose places are features, from lists of ids that happen to be equally long.

The places of the column `feat` are the features `feat.0`, `feat.1` and so on, as if each had a column of its own.
"""

import logging
import re
from collections.abc import Callable, Iterable
from itertools import combinations

import numpy as np
import polars as pl

from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.table import Table
from fedgraph.data.tables.io.vectors import MOSTLY, has_lists
from fedgraph.errors import InputError

log = logging.getLogger(__name__)

_VECTOR_NAME = re.compile(r"(?i)feat|vec|emb|coord|pos|pair|^xy$")
_BAG_NAME = re.compile(r"(?i)(?<![a-z])ids?$|(tag|token|(?<!of.)word|item|categorie|genre|topic|indice)s$")
# Numbers of telephones, cards and accounts have leading zeros, a plus, or long groups of digits.
_CODE = r"^(\+\d+|0\d+|\(\d+\)) [\d ]+$|^\d{3,4}( \d{3,4}){1,4}$"
_SHORTENED = r"^\w*\(?\[[-+\d\s.,e]+\s\.\.\.,?\s[-+\d\s.,e]+\]"
_SMALL_TRIPLE = r"^[1-9]?\d [1-9]?\d [1-9]?\d$"  # No date is written so.
_NUMBER = r"^[-+(]?(\d{1,3}([,.\s']\d{2,3})*[,.\s']\d{3}|\d*)([.,]\d*)?([eE][-+]?\d+)?\)?$"
_SAMPLE = 2000

_Doubt = Callable[[str, str, str], None]  # takes the reading chosen, the other one, and the type that selects the other


def vector_length(
    parts: list[tuple[Table, str]], nulls: tuple[str, ...], kind: str | None = None, *, quiet: bool = False
) -> int | None:
    """Return the length of a column's vectors, or None if it holds something else.

    Args:
        parts: Each owner's table, and its own spelling of the column's name.
        nulls: The spellings of a missing value.
        kind: The column's type in `data.types`. With `number`, a list of numbers is never taken for a list of ids.
        quiet: Whether to leave a doubt unsaid, as the column is not to be a feature yet.

    Raises:
        InputError: It holds vectors, or is said to, and some cells are none or have another length.
    """
    filled = [(table, name) for table, name in parts if table[name].null_count() < len(table)]
    if not filled or kind not in (None, "number", "vector"):
        return None
    table, name = filled[0]
    if kind != "vector" and not any(has_lists(part[column]) for part, column in filled):
        return None

    def note_doubt(taken: str, other: str, setting: str) -> None:
        if not quiet:
            message = "%s, column %s is read as %s; if it holds %s, set data.types={%s:%s}."
            log.warning(message, table.path, name, taken, other, name, setting)

    if (cut := table[name].head(_SAMPLE).str.contains(_SHORTENED)).any():
        remedy = "Export it again with `.tolist()`, or leave the column out with data.exclude."
        raise table.error(name, cut, "is a vector that was shortened when it was printed", remedy)
    if kind != "vector" and _is_scalar(table, name, nulls, note_doubt):
        return None
    read = [vectors for part, column in filled if (vectors := part.vectors(column)) is not None]
    good = [vectors.values[~np.isnan(vectors.values).all(axis=1)] for vectors in read]
    bad = sum(np.count_nonzero(_bad_cells(*part, nulls)) for part in filled) if read else 0
    if len({vectors.length for vectors in read}) != 1 or sum(map(len, good)) * (1 - MOSTLY) < bad * MOSTLY:
        if kind == "vector":
            raise InputError(
                f"{table.path}, column {name} does not hold lists of numbers of one length. "
                f"Correct it, or set data.types={{{name}:tokens}} if the items are names."
            )
        return None
    sample = np.concatenate([rows[:_SAMPLE] for rows in good])
    if kind is None and not _is_vector(table, name, sample, bool(bad), note_doubt):
        return None
    for part in filled:
        _require_vectors(*part, nulls)
    return read[0].length


def check_vectors(table: Table, columns: Iterable[str], nulls: tuple[str, ...]) -> None:
    """Refuse a column of vectors whose cells do not have the places that a schema lists.

    Args:
        table: The rows of one type of node or edge.
        columns: The schema's feature columns.
        nulls: The spellings of a missing value.
    """
    lengths: dict[str, int] = {}
    for name, place in filter(None, map(table.place_of, columns)):
        lengths[name] = max(lengths.get(name, 0), place + 1)
    for name, length in lengths.items():
        _require_vectors(table, name, nulls, length)


def are_codes(cells: pl.Series) -> bool:
    """Whether most cells are groups of digits that make one code, as the number of a telephone or a card does.

    Args:
        cells: A column of text, without nulls.
    """
    return bool(cells.str.contains(_CODE).sum() > len(cells) / 2)


def _bad_cells(table: Table, column: str, nulls: tuple[str, ...]) -> np.ndarray:
    filled = values.present(table, column, nulls).is_not_null().to_numpy()
    vectors = table.vectors(column)
    return filled & (table[column] != "[]").fill_null(False).to_numpy() if vectors is None else filled & vectors.bad


def _require_vectors(table: Table, column: str, nulls: tuple[str, ...], length: int | None = None) -> None:
    vectors = table.vectors(column)
    if vectors is not None and length not in (None, vectors.length):
        raise InputError(
            f"{table.path}, column {column} holds vectors of {vectors.length} numbers, and the schema has {length}. "
            "Export the same vectors as those that the schema was drafted from."
        )
    if (bad := _bad_cells(table, column, nulls)).any():
        size = length or (vectors.length if vectors is not None else 0)
        remedy = "Correct it, or leave it empty." if length else f"Correct it, or set data.types={{{column}:tokens}}."
        raise table.error(column, bad, f"is not a vector of {size} numbers", remedy)


def _is_scalar(table: Table, column: str, nulls: tuple[str, ...], note_doubt: _Doubt) -> bool:
    """Whether the first cells are single numbers, dates or codes, such as `1,5`, `1 200` or `030 1234`."""
    cells = values.without(table[column].drop_nulls().head(_SAMPLE), nulls).drop_nulls()
    cells = cells.filter(cells.str.contains(r"(?i)\d|(true|false)\W"))
    if not len(cells) or are_codes(cells):
        return True
    if values.look_like_dates(cells) and not cells.str.contains(_SMALL_TRIPLE).all():
        return True
    if cells.str.contains("^[01],[01]$").all() and cells.str.ends_with("1").any():
        return False
    if cells.str.contains(_NUMBER).sum() < 0.95 * len(cells):
        return False
    if table.separator == "," and _VECTOR_NAME.search(column) and cells.str.contains(r"^\d+,\d+$").all():
        note_doubt("one number", "pairs of numbers", "vector")
    return True


def _is_vector(table: Table, column: str, sample: np.ndarray, ragged: bool, note_doubt: _Doubt) -> bool:
    """Ids are whole and not negative, and a bag holds each once. So only small doubts remain, which are logged."""
    known = sample[~np.isnan(sample)]
    length = sample.shape[1]
    if (known % 1).any() or (known < 0).any() or table[column].head(_SAMPLE).str.contains(r"\d\.").any():
        return True
    if length == 1:
        return False
    repeats = (np.diff(np.sort(sample, axis=1), axis=1) == 0).any()
    if known.max(initial=0) <= 1 and (repeats or not ragged):
        return True
    if ragged and not repeats:
        return False
    as_bag = bool(_BAG_NAME.search(column)) or _drawn_like_bags(sample, bool(repeats))
    if as_bag:
        note_doubt("lists of ids (tokens)", f"vectors of {length} numbers", "vector")
    elif not repeats:
        note_doubt(f"vectors of {length} numbers", "lists of ids", "tokens")
    return not as_bag


def _drawn_like_bags(sample: np.ndarray, repeats: bool) -> bool:
    """Whether the places share their values, yet every row is sorted, or none repeats one where chance would."""
    low, high = np.nanmin(sample, axis=0), np.nanmax(sample, axis=0)
    if repeats or len(sample) < 5 or not (np.minimum(high[1:], high[:-1]) >= np.maximum(low[1:], low[:-1])).any():
        return False
    if (np.diff(sample, axis=1) > 0).all():
        return True
    shifted = np.roll(sample, 1, axis=0)
    pairs = combinations(range(min(sample.shape[1], 32)), 2)
    return sum(int((sample[:, i] == shifted[:, j]).sum()) for i, j in pairs) >= 3
