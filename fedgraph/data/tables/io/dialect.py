"""Where a delimited file's table starts, what separates its cells, and whether it has a header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedgraph.errors import InputError

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 1 << 20
_NUMERIC = re.compile(r"[-+(]?[$€£]?[.,]?\d[\d.,:/ +-]*([eET][-+]?\d[\d.:+-]*Z?)?[%)]?")
_BLANK = {"", "\\n", "na", "n/a", "null", "nan", "none"}


def fold(name: str) -> str:
    """Return a column's name without case, spaces and punctuation. A position keeps its sign.

    Args:
        name: A name from a header, a setting or a schema.
    """
    return name if re.fullmatch(r"-\d+", name) else re.sub(r"[\W_]+", "", name.casefold()) or name


class Hints(NamedTuple):
    """The user's settings for one file's layout, and what else is known of the file.

    Attributes:
        prefix: What the names of those settings start with, for messages.
        header: Whether the file has a header, or its line number. None detects it.
        separator: One character, or its name in `SEPARATORS`. None detects it.
        names: Folded column names that a header is likely to hold.
        is_value: Recognises a cell of data, such as a node's id.
    """

    prefix: str
    header: bool | int | None
    separator: str | None
    names: frozenset[str]
    is_value: Callable[[str], bool] = lambda _: False


class Layout(NamedTuple):
    """How a delimited file is laid out.

    Attributes:
        separator: The character between cells.
        width: The number of columns.
        header: The header's cells, if there is one.
        skip: The number of lines before the first row of data.
        titles: Those of these lines that were passed over.
    """

    separator: str
    width: int
    header: list[str] | None
    skip: int
    titles: list[str]


class _Row(NamedTuple):
    """A row that is not blank, and the range of lines that it takes, counted from 0."""

    start: int
    end: int
    cells: list[str]


def _rows(text: str, separator: str) -> list[_Row]:
    """The file's first rows, as they would be under this separator."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    start = 0
    with suppress(csv.Error):  # A cell too long for the sample; the rows before it decide.
        for cells in islice(reader, _SAMPLE_ROWS):
            cells = [cell.strip() for cell in cells]
            if separator == " " and cells and not cells[-1]:
                cells.pop()
            if any(cells):
                rows.append(_Row(start, reader.line_num, cells))
            start = reader.line_num
    return rows


def _width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(counts.items(), key=lambda item: item[::-1], default=(1, 0))


def _separator(text: str, hints: Hints) -> str:
    """The separator that is set or declared, else the one that gives the most regular rows."""
    if hints.separator is not None:
        separator = SEPARATORS.get(hints.separator, hints.separator).replace("\\t", "\t")
        if len(separator.encode()) != 1 or separator in '"\n\r':
            raise InputError(f"{hints.prefix}separator must be one character, or {', '.join(SEPARATORS)}.")
        return separator
    if declared := re.match(r'"?sep=([\t;,|])"?\n', text):
        return declared[1]
    shares = {}
    for separator in SEPARATORS.values():
        rows = [row for row in _rows(text, separator) if not row.cells[0].startswith("#")]
        several = sum(len(row.cells) > 1 for row in rows)
        shares[separator] = (_width(rows)[1] + several) / (2 * max(len(rows), 1))
    spaces = shares.pop(" ")
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= 0.5 or spaces < 0.8 else " "


def _is_header(cells: list[str], body: list[list[str]], hints: Hints) -> bool | None:
    """Whether `cells` name the columns of `body`. None where the evidence is lacking or points both ways."""
    if len(cells) > 3 and cells == [str(i) for i in range(len(cells))]:
        return True
    named = unlike = alike = 0
    surely_named = starts_alike = False
    for i, cell in enumerate(cells[:64] + cells[64:][-1:]):
        at = i if i < 64 else len(cells) - 1
        below = [row[at] for row in body if at < len(row) and row[at].casefold() not in _BLANK]
        if cell.casefold() in _BLANK:
            continue
        if _NUMERIC.fullmatch(cell) or cell in below or hints.is_value(cell):
            alike += 1
        elif fold(cell) in hints.names and len(cell) > 1:
            named += 1
            over_values = any(_NUMERIC.fullmatch(value) or hints.is_value(value) for value in below)
            surely_named |= fold(cell) in {"id", "label", "labels", "class"} or over_values
        elif below and (all(map(_NUMERIC.fullmatch, below)) or all(map(hints.is_value, below[:3]))):
            unlike += 1
        elif re.search(r"\d", cell):
            alike += re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", value) for value in below}
        elif below and all(re.search(r"\d", value) for value in below):
            unlike += 1
        starts_alike |= i == 0 and alike > 0
    # A word such as "fraud" or "owner" names columns, but may also be a value in a row of data.
    if alike > named > 0 and starts_alike and not (unlike or surely_named):
        return False if any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in cells) else None
    if named or unlike > alike:
        return True
    return False if alike > 2 * unlike else None


def _may_be_title(row: _Row, width: int) -> bool:
    return sum(map(bool, row.cells)) <= width / 2 or len(row.cells) != width or row.cells[0].startswith(("#", "%"))


def _find_header(path: Path, rows: list[_Row], width: int, hints: Hints) -> int | None:
    """The header's place among the rows."""
    if hints.header is False:
        return None
    first = next((i for i, row in enumerate(rows) if not _may_be_title(row, width)), 0)
    if hints.header is True:
        return first
    if hints.header is not None:
        for i, row in enumerate(rows):
            if row.start + 1 == hints.header:
                return i
        raise InputError(f"{hints.prefix}header={hints.header}, but no row of {path} starts on that line.")
    body = [row.cells for row in rows[first + 1 :] if row.cells != rows[first].cells]
    verdict = _is_header(rows[first].cells, body, hints)
    if verdict:
        return first
    # A header may look like a title: behind a #, or with more cells than rows that end early.
    above = rows[first - 1].cells if first else []
    if len(above) >= width and all(above[1:width]) and _is_header(above, [rows[first].cells, *body], hints):
        return first - 1
    # A title may have as many cells as the table, above a header of known names.
    if verdict is None and body and any(fold(cell) in hints.names for cell in body[0] if len(cell) > 1):
        return first + 1
    if verdict is None:
        raise InputError(
            f"{path}, line {rows[first].start + 1}: cannot tell whether {', '.join(rows[first].cells[:6])!r} "
            f"is a header or data. Set {hints.prefix}header=true or {hints.prefix}header=false."
        )
    return None


def detect(path: Path, data: bytes, hints: Hints) -> Layout:
    """Find a delimited file's layout from its first rows.

    Args:
        path: The file, for messages.
        data: Its content, as `to_utf8` returns it.
        hints: What is known of the file.

    Raises:
        InputError: The file is empty, or its first row could be a header or data.
    """
    end = data.find(b"\n", _SAMPLE_BYTES)
    text = data[: end if end > 0 else None].decode()
    separator = _separator(text, hints)
    rows = _rows(text, separator)
    if not rows:
        raise InputError(f"{path} holds no rows. Give a table with at least a header.")
    width = _width(rows)[0]
    if sum(len(row.cells) > 1 for row in rows) < len(rows) / 3:
        width = 1
    at = _find_header(path, rows, width, hints)
    if at is None:
        at = next((i for i, row in enumerate(rows) if not _is_comment(row, width)), 0)
        header = None
        skip = rows[at].start
    else:
        header = rows[at].cells
        skip = rows[at].end
        header[0] = header[0].removeprefix("#").strip() or header[0]
        width = max(width, len(header)) if not any(row.cells[-1] for row in rows[at + 1 :]) else len(header)
    return Layout(separator, width, header, skip, [" ".join(row.cells).strip() for row in rows[:at]])


def _is_comment(row: _Row, width: int) -> bool:
    """Above a table with no header, only what cannot be a row of it is passed over."""
    first = row.cells[0]
    if first in ("#", "%") or first.startswith(("# ", "% ", "%%", "sep=")):
        return True
    return width > 1 and not _NUMERIC.fullmatch(first) and len(row.cells) != width and not any(row.cells[2:])
