"""Atomic writes, which leave either the old content or the new, whenever the process dies or the disk fills.

The rules for the names and format numbers of stored files are here too.
"""
# ruff: noqa: PTH104, PTH105, PTH108
# Each client writes a file in each round, and making a `Path` takes longer than a rename.

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedgraph.errors import InputError, RunError

_PARTS_AT_ONCE = 1024  # the most that `writev` takes


def _scratch_path(path: Path | str) -> str:
    """A hidden, unused name in the same folder, from which a rename to `path` is atomic."""
    folder, slash, name = os.fspath(path).rpartition("/")
    return f"{folder}{slash}.{name}.{os.urandom(4).hex()}.tmp"


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn an `OSError` in the block into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def make_folder(path: Path) -> None:
    """Create the folder `path` and its parents if they are missing, or raise `InputError`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {path}: {error.strerror}. Choose another out=.") from error


def write_file(
    path: Path | str,
    content: bytes | str | list[bytes | memoryview],
    *,
    mode: int = 0o666,
    sync: bool = True,
    recycled: Path | str | None = None,
) -> None:
    """Create or replace a file atomically.

    Args:
        path: The file, in a folder that exists.
        content: Its content, whole or in parts. Text is written as UTF-8.
        mode: Its permissions, before the umask.
        sync: Whether to call `fsync`, so that the content survives a loss of power too.
        recycled: A file of about the same size that is no longer needed. It is written over and renamed, which takes
            the system a fraction of the time to fill a new file and free an old one. It is gone even if this fails.

    Raises:
        RunError: The file system refused the write.
    """
    scratch = _scratch_path(path)
    parts = content if isinstance(content, list) else [content.encode() if isinstance(content, str) else content]
    with writing(path):
        try:
            held = None if recycled is None else _take_over(recycled, scratch)
            file = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL if held is None else os.O_WRONLY, mode)
            try:
                size = _write_parts(file, parts)
                if held is not None and held > size:
                    os.ftruncate(file, size)
                if sync:
                    os.fsync(file)
            finally:
                os.close(file)
            os.replace(scratch, path)
        except BaseException:
            Path(scratch).unlink(missing_ok=True)
            raise


def _write_parts(file: int, parts: Sequence[bytes | memoryview]) -> int:
    """Write all `parts`, in one system call if it takes them, and return their size."""
    sizes = [memoryview(part).nbytes for part in parts]
    written = os.writev(file, parts[:_PARTS_AT_ONCE])
    if written < (total := sum(sizes)):
        with os.fdopen(file, "wb", closefd=False) as rest:
            for part, size in zip(parts, sizes, strict=True):
                if written < size:
                    rest.write(memoryview(part).cast("B")[written:])
                written = max(0, written - size)
    return total


def _take_over(old: Path | str, scratch: str) -> int | None:
    """Rename `old` to `scratch`, and return its size. If it is read-only, or a backup may share it, remove it."""
    with suppress(OSError):
        status = os.lstat(old)
        if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWUSR and status.st_nlink == 1:
            os.rename(old, scratch)
            return status.st_size
        os.unlink(old)
    return None


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically as strict JSON, in which NaN and infinity are errors."""
    write_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds."""
    scratch = Path(_scratch_path(path))
    old = Path(_scratch_path(path))
    make_folder(scratch)
    try:
        with writing(path):
            yield scratch
            if path.exists():
                path.rename(old)
            scratch.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def folder_name(name: str) -> str:
    """A file name for `name`, which may be any text, that no other text maps to."""
    quoted = quote(name, safe="")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def folder_names(names: Iterable[str], present: Collection[str] = ()) -> dict[str, str]:
    """Return a file name for each name, such that no two differ only in case, which the disk of a Mac ignores.

    It is the `folder_name`, unless that clashes with one that is present or comes earlier. Then it gets a suffix.

    Args:
        names: The names of owners, or of types.
        present: The entries of the parent folder. A name that has one there keeps it.
    """
    present = set(present)
    taken = {entry.lower() for entry in present}
    folders = {}
    for name in dict.fromkeys(names):
        plain = folder_name(name)
        marked = f"{plain}+{hashlib.sha256(plain.encode()).hexdigest()[:8]}"  # `folder_name` gives no plus
        clashes = plain not in present and (marked in present or plain.lower() in taken)
        folders[name] = marked if clashes else plain
        taken.add(folders[name].lower())
    return folders


def folders_in(parent: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the folder in `parent` that each of `names` has or is to get, by the rules of `folder_names`."""
    present = [path.name for path in parent.glob("*")]
    return {name: parent / folder for name, folder in folder_names(names, present).items()}


def folder_in(parent: Path, name: str) -> Path:
    """Return the folder in `parent` that `name` has or is to get, by the rules of `folder_names`."""
    return folders_in(parent, [name])[name]


def check_format(found: object, known: int, what: object) -> None:
    """Raise `InputError` unless stored data has the format that this version reads.

    Args:
        found: The format number in the data.
        known: The format number that the caller reads.
        what: How the message names the data, such as its path.
    """
    if found != known:
        raise InputError(
            f"{what} has format {found!r}, and this version of fedgraph reads format {known}. "
            "Upgrade fedgraph, or write it again."
        )
