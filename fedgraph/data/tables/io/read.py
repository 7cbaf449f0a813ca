"""Reading a CSV, TSV or Parquet file into a `Table`."""

import csv
import io
import logging
import re
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl

from fedgraph.data.tables.io.dialect import SEPARATORS, Hints, Layout, detect
from fedgraph.data.tables.io.location import Files, Location, locate
from fedgraph.data.tables.io.parts import group, stack, with_keys
from fedgraph.data.tables.io.table import Table, mask, some
from fedgraph.data.tables.io.text import read_bytes, to_utf8
from fedgraph.errors import InputError

log = logging.getLogger(__name__)

_SPACE = " \t\n\u00a0\u200b\u202f\ufeff"
_INDEX = re.compile(r"Unnamed: \d+")  # what pandas calls a column with no name
_FOOTER = re.compile(r"(?i)(grand )?totals?:?|sum|(total:? )?\(?\d+ (rows?|records?)\b.*|# .*")


class FormatConfig(Protocol):
    """The user's settings for how text and values are written. None detects or guesses."""

    @property
    def encoding(self) -> str | None:
        """The text encoding, such as `cp1250`."""

    @property
    def decimal(self) -> str | None:
        """The decimal mark: `point` or `comma`."""

    @property
    def dates(self) -> str | None:
        """The order of day, month and year: `dmy`, `mdy` or `ymd`."""


def read_parts(files: Files, setting: str, config: FormatConfig, hints: Hints) -> list[Table]:
    """Read each file that a setting names into a table of its own.

    Args:
        files: A file, a folder, a glob or a database, or a list of them.
        setting: The setting that names them, for messages.
        config: The settings `encoding`, `decimal` and `dates`.
        hints: What is known of the files' header and separator.

    Raises:
        InputError: A file cannot be read, or not without a gamble.
    """
    return [with_keys(_read(location, setting, config, hints), location) for location in locate(files, setting)]


def read_tables(files: Files, setting: str, config: FormatConfig, hints: Hints) -> list[Table]:
    """Like `read_parts`, but files with the same columns are one table.

    Args:
        files: A file, a folder, a glob or a database, or a list of them.
        setting: The setting that names them, for messages.
        config: The settings `encoding`, `decimal` and `dates`.
        hints: What is known of the files' header and separator.
    """
    return [stack(parts) for parts in group(read_parts(files, setting, config, hints))]


def read_table(files: Files, setting: str, config: FormatConfig, hints: Hints) -> Table:
    """Like `read_tables`, where all files must be parts of one table.

    Args:
        files: A file, a folder, a glob or a database, or a list of them.
        setting: The setting that names them, for messages.
        config: The settings `encoding`, `decimal` and `dates`.
        hints: What is known of the files' header and separator.
    """
    first, *others = read_tables(files, setting, config, hints)
    if others:
        raise InputError(
            f"{first.path} has the columns {some(first.names)}, and {others[0].path} has {some(others[0].names)}. "
            f"Give {setting} only parts of one table, as in 'folder/part-*.csv', each with the same header or none."
        )
    return first


def _read(location: Location, setting: str, config: FormatConfig, hints: Hints) -> Table:
    path = Path(location.place)
    data = read_bytes(path, setting)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data):
        frame = _read_parquet(path, data)
        log.info("Read %s: %d rows, %d columns (Parquet).", path, frame.height, frame.width)
        return Table(path, frame, np.arange(1, frame.height + 1), None, frozenset(), None, config.dates)
    data = to_utf8(path, data, config.encoding)
    return _read_delimited(path, data, config, hints)


def _read_delimited(path: Path, data: bytes, config: FormatConfig, hints: Hints) -> Table:
    layout = detect(path, data, hints)
    for title in layout.titles:
        log.info("%s: passed over %r above the table (%sheader).", path, title[:80], hints.prefix)
    frame, lines = _rows(path, data, layout, hints)
    header = [*(layout.header or []), *[""] * frame.width][: frame.width]
    names = [name.strip(_SPACE) or str(i) for i, name in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path}, line {layout.skip}: two columns are named {repeated[0]!r}. "
            f"Rename one, or set {hints.prefix}header=false if this line is data."
        )
    frame.columns = names
    unnamed = frozenset(name for name, given in zip(names, header, strict=True) if not given or _INDEX.fullmatch(given))
    while layout.header and frame.columns[-1] in unnamed and frame[:, -1].null_count() == frame.height:
        unnamed -= {frame.columns[-1]}
        frame = frame[:, :-1]
    table = Table(path, frame, lines, layout.separator, unnamed, config.decimal, config.dates)
    table = _without_extra_rows(table, layout)
    separator = {character: word for word, character in SEPARATORS.items()}.get(layout.separator, layout.separator)
    naming = "with a header" if layout.header else "no header, so columns are named 0, 1, ..."
    log.info("Read %s: %d rows, %d columns (separator %s, %s).", path, len(table), frame.width, separator, naming)
    return table


def _stripped(frame: pl.DataFrame) -> pl.DataFrame:
    cells = pl.all().str.strip_chars(_SPACE)
    return frame.select(pl.when(cells != "").then(cells).name.keep())


def _read_parquet(path: Path, data: bytes) -> pl.DataFrame:
    try:
        columns = [text for column in pl.read_parquet(io.BytesIO(data)) for text in _as_text(path, column)]
        return _stripped(pl.DataFrame(columns))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}. Write it again.") from None


def _as_text(path: Path, column: pl.Series) -> list[pl.Series]:
    """A vector of floats becomes a column for each place, and any other list is spelled `[a|b]`."""
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if isinstance(column.dtype, pl.List) and not column.dtype.inner.is_nested():
        if not column.dtype.inner.is_float():
            return [("[" + column.cast(pl.List(pl.String)).list.join("|") + "]").alias(column.name)]
        places = range(column.list.len().fill_null(0).to_numpy().max(initial=0))
        parts = (column.list.get(i, null_on_oob=True).alias(f"{column.name}.{i}") for i in places)
        return [text for part in parts for text in _as_text(path, part)]
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        log.info("%s: left out the column %s, of type %s.", path, column.name, column.dtype)
        return []
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    return [(column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)]


def _rows(path: Path, data: bytes, layout: Layout, hints: Hints) -> tuple[pl.DataFrame, np.ndarray]:
    """The rows that are not blank, and the line on which each starts."""
    start = 0
    for _ in range(layout.skip):
        start = data.find(b"\n", start) + 1 or len(data)
    body = data[start:]
    if layout.separator == " " and b'"' not in body and re.search(rb"  |\n | \n", body):
        body = re.sub(rb"(?m)^ +| +$|(?<= ) +", b"", body)
    frame = _parse_fast(body, layout)
    if frame is None:
        frame = _parse_leniently(path, body, layout, hints)
    lines = np.arange(frame.height) + layout.skip + 1
    if b'"' in body and body.count(b"\n") >= frame.height + body.endswith(b"\n"):
        breaks = _count(frame, "\n")
        lines += np.cumsum(breaks) - breaks
    frame = _stripped(frame)
    if frame[:, 0].has_nulls():
        filled = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
        frame = frame.filter(filled)
        lines = lines[filled]
    if frame[:, -1].has_nulls():
        _note_short_rows(path, data, lines[mask(frame[:, -1].is_null())], layout)
    return frame, lines


def _count(frame: pl.DataFrame, character: str) -> np.ndarray:
    """How often the character occurs in each row."""
    counts = pl.sum_horizontal(pl.all().str.count_matches(character, literal=True))
    return frame.select(counts).to_series().to_numpy().astype(np.int64)


def _parse_fast(body: bytes, layout: Layout) -> pl.DataFrame | None:
    """The fast path, for files whose quotes all follow RFC 4180."""
    separator = layout.separator.encode()
    if b'"' in body and (separator + b' "' in body or separator == b" "):
        return None
    try:
        return pl.read_csv(
            separator * (layout.width - 1) + b"\n" + body,
            has_header=False,
            separator=layout.separator,
            schema={str(i): pl.String for i in range(layout.width)},
        )[1:]
    except pl.exceptions.PolarsError:
        return None


def _parse_leniently(path: Path, body: bytes, layout: Layout, hints: Hints) -> pl.DataFrame:
    """Python's slower parser takes stray quotes and spare separators, and knows the line of a fault."""
    text = re.sub(rf'(?m)" +(?={re.escape(layout.separator)}|$)', '"', body.decode())
    reader = csv.reader(io.StringIO(text), delimiter=layout.separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    try:
        rows.extend(reader)
    except csv.Error as error:
        line = layout.skip + len(rows) + 1 + sum(cell.count("\n") for row in rows for cell in row)
        raise InputError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            'Close it, and write a quote inside it as "".'
        ) from None
    columns = list(zip_longest(*rows, [None] * layout.width))
    frame = pl.DataFrame([pl.Series(str(i), cells[:-1], pl.String) for i, cells in enumerate(columns)])
    if frame.width > layout.width:
        spare = _stripped(frame[:, layout.width :]).select(pl.any_horizontal(pl.all().is_not_null()))
        if len(long := np.flatnonzero(spare.to_series().to_numpy())):
            line = layout.skip + 1 + long[0] + _count(frame[: int(long[0])], "\n").sum()
            raise InputError(
                f"{path}, line {line}, column {layout.width}: the row has {len(rows[long[0]])} cells, and "
                f"the table has {layout.width} columns ({len(long)} such rows). Quote the cells that hold "
                f"{layout.separator!r}, or set {hints.prefix}separator."
            )
    return frame[:, : layout.width]


def _note_short_rows(path: Path, data: bytes, lines: np.ndarray, layout: Layout) -> None:
    """Of the rows on `lines`, whose last cell is empty, report those that end before it."""
    content = np.frombuffer(data, np.uint8)
    ends = np.concatenate([[0], np.flatnonzero(content == ord("\n")), [len(content)]])
    before, quotes = (
        np.searchsorted(np.flatnonzero(content == ord(character)), ends[np.stack([lines - 1, lines])])
        for character in (layout.separator, '"')
    )
    short = lines[(before[1] - before[0] < layout.width - 1) & ((quotes[1] - quotes[0]) % 2 == 0)]
    if len(short):
        message = "%s: %d rows end before the last column (line %s); the cells that they lack count as missing."
        log.warning(message, path, len(short), some(short[:4], 3))


def _without_extra_rows(table: Table, layout: Layout) -> Table:
    """Pass over repeats of the header, as in files put end to end, and a last line of totals."""
    if layout.header is None or not len(table):
        return table
    named = [name for name in table.names[:8] if name not in table.unnamed]
    repeats = np.ones(len(table), bool)
    for name in named:
        repeats &= mask(table[name] == name)
    if named and repeats.any():
        log.info("%s: passed over %d repeats of the header.", table.path, repeats.sum())
        table = table.keep(~repeats)
    last = table.frame.row(-1) if len(table) > 1 else (None,)
    if None in last and _FOOTER.fullmatch(last[0] or ""):
        log.warning("%s, %s: passed over the footer %r.", table.path, table.place(-1), last[0])
        table = table.keep(np.arange(len(table)) < len(table) - 1)
    return table
