"""A client's hold on its state folder: one process uses it at a time, and only ever for one owner."""

import fcntl
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fedgraph.errors import InputError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.files import check_format, write_json

log = logging.getLogger(__name__)

FORMAT = 1
LOCK = "client.lock"
OWNER = "owner.json"

_LOCK_SECONDS = 2  # for a process that was just stopped to let go


@contextmanager
def hold(folder: Path, name: str) -> Iterator[None]:
    """Lock the state folder `folder` for the block, and tie it to the client `name` for good.

    The system drops the lock when the process dies, so a crash leaves nothing to clean up.

    Raises:
        InputError: Another process holds the folder, or it is another client's.
    """
    try:
        file = (folder / LOCK).open("ab")
    except OSError as error:
        raise InputError(f"Cannot write to the state folder {folder}: {error.strerror}. Choose another out=.") from None
    with file:
        _lock(file, folder)
        try:
            _tie(folder, name)
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past the close


def _lock(file: IO[bytes], folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise InputError(
                    f"The state folder {folder} is in use by another client. "
                    "Stop that one first, or give each client an out= of its own."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            log.warning("Cannot lock %s (%s), so make sure that no other client uses it.", folder, error.strerror)
            return


def _tie(folder: Path, name: str) -> None:
    """A folder from before there were owner files belongs to the client that its ledgers name."""
    path = folder / OWNER
    owners = [_stored_owner(path)] if path.exists() else ledger_file.clients_in(folder / ledger_file.FOLDER)
    if owners and name not in owners:
        raise InputError(
            f"{folder} is the state folder of {owners[0]}, whose ledger and predictions {name} would replace. "
            "Give each client an out= of its own."
        )
    if not path.exists():
        write_json(path, {"format": FORMAT, "client": name})


def _stored_owner(path: Path) -> str:
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], FORMAT, path)
        return str(stored["client"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it, and the folder's ledgers will tell its owner.") from None
