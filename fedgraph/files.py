"""Writes that leave either the old content or the new, whenever the process dies or the disk fills."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedgraph.errors import InputError, RunError


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the file system in the user's terms."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the folder {path}: {error.strerror}. Choose another out=.") from error


def write_file(path: Path, content: bytes | str, *, mode: int = 0o666, sync: bool = True) -> None:
    """Replace `path` atomically. With `sync`, the content survives a loss of power too."""
    scratch = _sibling(path)
    with writing(path):
        try:
            with os.fdopen(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds."""
    scratch, old = _sibling(path), _sibling(path)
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
    """A file name for any text, such as a client's name, that no other text maps to."""
    quoted = quote(name, safe="")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def check_format(found: object, known: int, what: object) -> None:
    if found != known:
        raise InputError(
            f"{what} has format {found!r}, and this version of fedgraph reads format {known}. "
            "Upgrade fedgraph, or write it again."
        )
