"""Reading a column whose cells are lists of numbers, as JSON, Python, NumPy, PyTorch and databases print them."""

from typing import NamedTuple

import numpy as np
import polars as pl

_SAMPLE = 100
MOSTLY = 0.8  # A column with this share of vectors of one length is one of vectors, and the rest are mistakes.
_WRAPPERS = r"(?i),?\s*(dtype|device|grad_fn|shape)=.*$|\b(np\.|numpy\.|torch\.)?(array|tensor|vector|[a-z]+\d+)\("
_ITEM = r"""[^\s,;|\[\](){}'"]+"""
_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(("null", "none", "na", "<na>"), "nan")


class Vectors(NamedTuple):
    """A column's cells, read as vectors of one length.

    Attributes:
        values: float64 [rows, length], with NaN where a number or the whole cell is missing or unreadable.
        bad: bool [rows], marks the cells that are neither empty nor such a vector.
    """

    values: np.ndarray
    bad: np.ndarray

    @property
    def length(self) -> int:
        """The count of numbers in a cell."""
        return int(self.values.shape[1])


def has_lists(cells: pl.Series) -> bool:
    """Whether one of the first cells has a separator or a bracket. This quick test rules out most columns.

    Args:
        cells: A column of text.
    """
    return bool(cells.drop_nulls().head(20 * _SAMPLE).str.contains(r"[\s,;|\[]").any())


def read_vectors(cells: pl.Series) -> Vectors | None:
    """Read a column as vectors of its commonest length. Returns None if its first cells are mostly something else.

    Args:
        cells: A column of text.
    """
    if not has_lists(cells):
        return None
    first = cells.drop_nulls().head(20 * _SAMPLE)
    sample = first.filter(first.str.contains(r"(?i)\d|true|false")).head(_SAMPLE)
    tried = _parse(sample)
    return None if tried is None or tried.bad.mean() > 1 - MOSTLY else _parse(cells)


def _parse(cells: pl.Series) -> Vectors | None:
    if cells.str.contains("(", literal=True).any():
        cells = cells.str.replace_all(_WRAPPERS, "")
    if cells.head(_SAMPLE).str.contains(r"\d,\d+[;|\s]+-?\d").any():
        cells = cells.str.replace_all(",", ".", literal=True)  # Beside another separator, a comma is a decimal mark.
    lists = cells.str.extract_all(_ITEM)
    lengths = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
    if not lengths.any():
        return None
    length = int(np.bincount(lengths[lengths > 0]).argmax())
    fits = lengths == length
    items = lists.filter(fits).explode()
    numbers = items.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        numbers = items.str.to_lowercase().replace(_WORDS).cast(pl.Float64, strict=False)
    read = numbers.fill_null(np.inf).to_numpy().reshape(-1, length)
    bad = (lengths > 0) & ~fits
    bad[fits] = np.isinf(read).any(axis=1)
    values = np.full((len(cells), length), np.nan, order="F")
    values[fits] = read
    values[bad] = np.nan
    return Vectors(values, bad)
