"""From a file to its bytes, and from those to UTF-8 with one kind of line end."""

import gzip
import io
import logging
import zlib
from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedgraph.errors import InputError
from fedgraph.machine import memory

log = logging.getLogger(__name__)

_MEMORY_PER_BYTE = 8  # Reading a table takes several times its size.


def size_limit() -> int:
    """Return the most bytes that a packed file may unpack to."""
    return memory() // _MEMORY_PER_BYTE


def require_room(path: Path, size: int) -> None:
    """Refuse a file whose content takes `size` bytes, if that is over `size_limit`. The message names `path`."""
    if size > (limit := size_limit()):
        raise InputError(
            f"{path} unpacks to more than {limit / 1e9:.2f} GB, which is 1/{_MEMORY_PER_BYTE} of the memory that this "
            "process may use. Read fewer rows, or use a machine with more memory."
        )


def read_bytes(path: Path, setting: str, count: int = -1) -> bytes:
    """Return a file's content, unpacked if it is gzip.

    Args:
        path: The file.
        setting: The setting that names the file, for messages.
        count: How many bytes to read, or -1 for all.

    Raises:
        InputError: The file is unreadable or damaged, or unpacks past `size_limit`.
    """
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return file.read(count)
            data = gzip.GzipFile(fileobj=file).read(size_limit() + 1 if count < 0 else count)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check {setting}.") from None
    require_room(path, len(data))
    return data


def to_utf8(path: Path, data: bytes, encoding: str | None) -> bytes:
    """Return text as UTF-8 with line feeds, and without a byte order mark.

    Args:
        path: The file, for messages.
        data: Its content.
        encoding: The user's setting. None leaves the choice to `UnicodeDammit`.
    """
    remedy = "Save it as UTF-8, or set data.encoding, such as utf-16-le."
    if encoding:
        remedy = "data.encoding applies to every text file: save them all as UTF-8 and leave it out, or correct it."
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read() if encoding else _decode(path, data)
    except LookupError:
        raise InputError(f"data.encoding={encoding} is not an encoding. Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}: this is not {encoding} text. {remedy}") from None
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise InputError(f"{path}, line {line}: text holds no zero bytes. {remedy if line == 1 else 'Remove them.'}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()


def _decode(path: Path, data: bytes) -> str:
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf-"):
        log.warning("%s is not UTF-8, and was read as %s. If its text looks wrong, set data.encoding.", path, encoding)
    return decoded.unicode_markup or ""
