"""Dates and times in their common spellings, as seconds since 1970. Those with no zone count as UTC."""

import numpy as np
import polars as pl

from fedgraph.data.tables.table import Table, mask
from fedgraph.data.tables.values import Parsed, numbers, present

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ISO = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.fZ")
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    r"(?<a>\d{4}|\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?(?<mark>[-/. ]) *"
    r"(?<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(?<c>\d{4}|\d{1,2})"
    r"(?:(?:t|,? +(?:at )?)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?\s*(?<half>[ap]m)?"
    r" *(?:z|utc|gmt)?(?:(?<sign>[-+])(?<zone>\d\d):?(?<zone_minute>\d\d)?)?)?$"
)


def look_like_dates(cells: pl.Series) -> bool:
    sample = cells.drop_nulls().head(200).str.to_lowercase()
    found = sample.str.contains(_PATTERN) & ~sample.str.contains(r"^\d{1,2}\.\d\.\d$|^\d+\D\d+\D\d$")
    return bool(found.sum() > len(sample) / 2)


def dates(table: Table, column: str, nulls: tuple[str, ...]) -> Parsed:
    cells = present(table, column, nulls)
    if cells.str.contains(r"^\d{4}-").all():
        for spelling in _ISO:
            if cells.drop_nulls().head(1).str.to_datetime(spelling, strict=False).has_nulls():
                continue
            read = cells.str.to_datetime(spelling, time_unit="us", strict=False)
            if read.null_count() == cells.null_count():
                return Parsed(read.dt.epoch("us").to_numpy() / 1e6, np.zeros(len(cells), bool))
    spelled = cells.str.to_lowercase().str.replace(r"^(\d{4})(\d\d)(\d\d)$", "${1}-${2}-${3}")
    parts = spelled.str.extract_groups(_PATTERN).struct.unnest()
    values = _days(table, column, parts) * 86400 + _clock(parts)
    return Parsed(values, np.isnan(values) & mask(cells.is_not_null()))


def _number(cells: pl.Series) -> np.ndarray:
    return cells.cast(pl.Float64, strict=False).to_numpy()


def _month(cells: pl.Series) -> np.ndarray:
    return _number(cells.str.head(3).replace_strict(_MONTHS, range(1, 13), default=None))


def _days(table: Table, column: str, parts: pl.DataFrame) -> np.ndarray:
    a, b, c = (_number(parts[name]) for name in "abc")
    named_first, named_second = _month(parts["a"]), _month(parts["b"])
    year_first = mask(parts["a"].str.contains(r"^\d{4}$"))
    if table.dates == "ymd":
        year_first = year_first | (c < 100) & ~np.isnan(a)
    open_order = ~year_first & ~np.isnan(a + b)
    month_first = ~np.isnan(named_first)
    if open_order.any() and _month_first(table, column, a, b, open_order, mask(parts["mark"] == ".")):
        month_first |= open_order
    year = np.where(year_first, a, c)
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
    month = np.where(month_first, np.fmin(a, named_first), np.fmin(b, named_second))
    day = np.where(year_first, c, np.where(month_first, b, a))
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (year > 0)
    months = np.where(valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64).astype("datetime64[M]")
    start, end = (edge.astype("datetime64[D]").astype(np.int64) for edge in (months, months + 1))
    return np.where(valid & (day <= end - start), start + day - 1, np.nan)


def _month_first(table: Table, column: str, a: np.ndarray, b: np.ndarray, rows: np.ndarray, dotted: np.ndarray) -> bool:
    if table.dates in ("dmy", "mdy"):
        return table.dates == "mdy"
    days_first, days_second = np.count_nonzero(a[rows] > 12), np.count_nonzero(b[rows] > 12)
    if days_first or days_second:
        return bool(days_second > days_first)
    if (doubtful := rows & (a != b) & ~dotted).any():
        remedy = "Set data.dates=dmy or data.dates=mdy."
        raise table.error(column, doubtful, "could have the day or the month first", remedy)
    return False


def _clock(parts: pl.DataFrame) -> np.ndarray:
    hour, minute, second, zone, zone_minute = (
        np.nan_to_num(_number(parts[name])) for name in ("hour", "minute", "second", "zone", "zone_minute")
    )
    hour = np.where(mask(parts["half"].is_not_null()), hour % 12 + 12 * mask(parts["half"] == "pm"), hour)
    offset = (zone * 3600 + zone_minute * 60) * np.where(mask(parts["sign"] == "-"), -1, 1)
    valid = (hour <= 24) & (minute < 60) & (second < 61)
    return np.where(valid, hour * 3600 + minute * 60 + second - offset, np.nan)


def times(table: Table, column: str, nulls: tuple[str, ...]) -> np.ndarray:
    """A time column, of dates or of plain numbers, with NaN where it is empty."""
    read = (dates if look_like_dates(present(table, column, nulls)) else numbers)(table, column, nulls)
    if read.bad.any():
        raise table.error(column, read.bad, "is not a time", "Correct it, or choose another data.time.")
    return read.values
