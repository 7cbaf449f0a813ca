"""What a client carries from round to round, in a folder apart from its partition."""

import logging
import os
import re
from pathlib import Path

from fedgraph.errors import InputError
from fedgraph.files import folder_name, make_folder
from fedgraph.graph.array_files import check_array_file, load_arrays, save_arrays
from fedgraph.training.weights import Arrays

log = logging.getLogger(__name__)

FORMAT = 1
# The kinds of `RoundFiles`: the state after training, and the personal model that was evaluated.
STATE = "round"
OWN_MODEL = "own"


class RoundFiles:
    """Files of arrays, named `<kind>-<round>`. Two are kept: the latest, and one that is still needed.

    Args:
        folder: Where they are. It is made when the first is saved.
        kind: `STATE` or `OWN_MODEL`.
        fsync: Whether saving waits for the disk. If not, it writes over a file that is no longer needed.
    """

    def __init__(self, folder: Path, kind: str, fsync: bool = True) -> None:
        self._folder = folder
        self._prefix = os.fspath(folder / kind)
        self._fsync = fsync
        self._latest: tuple[int, Arrays] | None = None
        names = (re.fullmatch(rf"{kind}-(\d+)\.safetensors", path.name) for path in folder.glob(f"{kind}-*"))
        self._rounds = {int(name[1]) for name in names if name}

    def at(self, round_number: int) -> tuple[int, Arrays]:
        """Return the last round that has a file, and its arrays, or (0, {}) if there is none.

        Args:
            round_number: No later round is considered.
        """
        found = self._up_to(round_number)
        if found is None:
            return 0, {}
        if self._latest is not None and self._latest[0] == found:
            return self._latest
        header, arrays = load_arrays(Path(self._path(found)), FORMAT)
        if header["round"] != found:  # a file that was written over, as the power failed
            raise InputError(f"{self._path(found)} is damaged. Restore it from a copy, or train anew.")
        return found, arrays

    def take(self, round_number: int) -> tuple[int, Arrays]:
        """Return what `at` does for `round_number`. The caller may change the arrays, so a later call reads anew."""
        found = self.at(round_number)
        self._latest = None
        return found

    def save(self, round_number: int, arrays: Arrays, needed: int) -> None:
        """Store a round's arrays, and remove the files that are no longer needed.

        Args:
            round_number: The round.
            arrays: What to store. While there has never been anything, no file is made.
            needed: A round for which `at` must still give what it gave.
        """
        kept = {round_number, self._up_to(needed)}
        if not arrays and not self._rounds:
            return
        stale = [self._path(number) for number in self._rounds - kept]
        self._rounds &= kept
        recycled = stale.pop() if stale and not self._fsync else None
        if recycled is None and not self._folder.is_dir():
            make_folder(self._folder)
        save_arrays(self._path(round_number), FORMAT, {"round": round_number}, arrays, self._fsync, recycled)
        self._rounds.add(round_number)
        self._latest = (round_number, arrays)
        for path in stale:
            Path(path).unlink(missing_ok=True)

    def _up_to(self, round_number: int) -> int | None:
        return max((number for number in self._rounds if number <= round_number), default=None)

    def _path(self, round_number: int) -> str:
        return f"{self._prefix}-{round_number}.safetensors"


def run_folder(state: Path, run: str) -> Path:
    """Return the folder in which a client keeps what belongs to one run.

    Args:
        state: The client's state folder.
        run: The run's id.
    """
    return state / folder_name(f"run-{run:.64}")


def check_intact(state: Path, run: str) -> None:
    """Raise `InputError` if a file that a client keeps for a run is damaged, before a peer's request runs into it.

    Args:
        state: The client's state folder.
        run: The run's id.
    """
    for path in sorted(run_folder(state, run).rglob("*.safetensors")):
        check_array_file(path)


def own_model(state: Path, client: str, run: str, round_number: int) -> Arrays:
    """Return the `state_dict` that a client evaluated in a personalised run, or raise `InputError`.

    Args:
        state: The client's state folder.
        client: The client's name, for messages.
        run: The run's id.
        round_number: The model's round. If the client missed it, its last before is taken, with a warning.
    """
    found, arrays = RoundFiles(run_folder(state, run), OWN_MODEL).at(round_number)
    if not arrays:
        raise InputError(
            f"{client} has a model of its own in this run, and {state} does not hold it. "
            "Give the run's whole folder, and start each client with the out= that it trained with."
        )
    if found != round_number:
        log.warning("%s has no model from round %d, and uses that of round %d.", client, round_number, found)
    return arrays
