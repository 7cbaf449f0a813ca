"""From a file's bytes to UTF-8 with one kind of line end."""

import codecs
import gzip
import logging
import zlib
from pathlib import Path

from fedgraph.errors import InputError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_bytes(path: Path, setting: str) -> bytes:
    """Return a file's content, unpacked if it is gzip.

    Args:
        path: The file.
        setting: The setting that names the file, for messages.

    Raises:
        InputError: The file is unreadable, damaged, a workbook or a zip archive.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check {setting}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive. Save the table as CSV or Parquet.")
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def _guess(data: bytes) -> str | None:
    """The encoding that a byte order mark or a pattern of zero bytes gives away."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def to_utf8(path: Path, data: bytes, encoding: str | None) -> bytes:
    """Return text as UTF-8 with line feeds, and without a byte order mark or a Markdown fence.

    Args:
        path: The file, for messages.
        data: Its content.
        encoding: The user's setting. None reads UTF-8, UTF-16, UTF-32 and Windows-1252.
    """
    encoding = encoding or _guess(data)
    if encoding is not None or not data.isascii():
        try:
            data = _decode(path, data, encoding).lstrip("\ufeff").encode()
        except LookupError:
            raise InputError(f"data.encoding={encoding} is not an encoding. Try utf-8 or cp1252.") from None
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise InputError(
                f"{path}, line {line}: this is not {encoding or 'UTF-8 or Windows-1252'} text. "
                "Set data.encoding, or save the file as UTF-8."
            ) from None
    if b"\0" in data:
        raise InputError(f"{path} is neither text nor Parquet. Save the table as CSV, or set data.encoding.")
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if data.startswith(b"```"):
        # A Markdown fence. Its first line stays, blank, so that lines keep their numbers.
        data = b"\n" + data.partition(b"\n")[2].rstrip().removesuffix(b"```")
    return data.removesuffix(b"\x1a")


def _decode(path: Path, data: bytes, encoding: str | None) -> str:
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        # A file that is partly UTF-8 would have those parts garbled by the fallback.
        if encoding is not None or _holds_utf8(data):
            raise
    log.info("%s is not UTF-8; reading it as Windows-1252 (data.encoding).", path)
    return data.decode("cp1252")


def _holds_utf8(data: bytes) -> bool:
    """Whether the data has at least as many valid non-ASCII characters as invalid bytes."""
    text = data.decode("utf-8", "ignore")
    valid = len(text) - len(text.encode("ascii", "ignore"))
    return valid >= len(data) - len(text.encode())
