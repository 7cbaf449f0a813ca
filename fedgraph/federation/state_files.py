"""What a client carries from round to round, in a folder apart from its partition."""

import logging
import re
from pathlib import Path

from fedgraph.errors import InputError
from fedgraph.files import folder_name, make_folder
from fedgraph.graph.array_files import load_arrays, save_arrays
from fedgraph.training.weights import Arrays

log = logging.getLogger(__name__)

FORMAT = 1
STATE, OWN_MODEL = "round", "own"


class RoundFiles:
    """Files of arrays, named `<kind>-<round>`. Two are kept: the latest, and one that is still needed."""

    def __init__(self, folder: Path, kind: str, sync: bool = True) -> None:
        self._folder, self._kind, self._sync = folder, kind, sync
        self._latest: tuple[int, Arrays] | None = None
        names = (re.fullmatch(rf"{kind}-(\d+)\.safetensors", path.name) for path in folder.glob(f"{kind}-*"))
        self._rounds = {int(name[1]) for name in names if name}

    def at(self, round_number: int) -> tuple[int, Arrays]:
        """The last round up to this one that has a file, and its arrays. (0, {}) if there is none."""
        found = self._up_to(round_number)
        if found is None:
            return 0, {}
        if self._latest is not None and self._latest[0] == found:
            return self._latest
        return found, load_arrays(self._path(found), FORMAT)[1]

    def save(self, round_number: int, arrays: Arrays, needed: int) -> None:
        """Afterwards `at(needed)` still gives what it gave."""
        kept = {round_number, self._up_to(needed)}
        if not arrays and not self._rounds:
            return
        make_folder(self._folder)
        save_arrays(self._path(round_number), FORMAT, {"round": round_number}, arrays, self._sync)
        self._latest = (round_number, arrays)
        for number in self._rounds - kept:
            self._path(number).unlink(missing_ok=True)
        self._rounds = (self._rounds & kept) | {round_number}

    def _up_to(self, round_number: int) -> int | None:
        return max((number for number in self._rounds if number <= round_number), default=None)

    def _path(self, round_number: int) -> Path:
        return self._folder / f"{self._kind}-{round_number}.safetensors"


def run_folder(state: Path, run: str) -> Path:
    """Where a client with the state folder `state` keeps what belongs to the run of this id."""
    return state / folder_name(f"run-{run:.64}")


def own_model(state: Path, client: str, run: str, round_number: int) -> Arrays:
    """The `state_dict` that a client evaluated in this round of a personalised run, or in its last before."""
    found, arrays = RoundFiles(run_folder(state, run), OWN_MODEL).at(round_number)
    if not arrays:
        raise InputError(
            f"{client} has a model of its own in this run, and {state} does not hold it. "
            "Give the run's whole folder, and start each client with the out= that it trained with."
        )
    if found != round_number:
        log.warning("%s has no model from round %d, and uses that of round %d.", client, round_number, found)
    return arrays
