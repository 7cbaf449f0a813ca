"""What a client carries from round to round, in a folder apart from its partition."""

import re
from pathlib import Path

from fedgraph.federation.stored import load_arrays, save_arrays
from fedgraph.files import make_folder
from fedgraph.training.weights import Arrays

FORMAT = 1


class ClientState:
    """Keeps the state after its latest round and after the one before, so a repeated round starts as it did."""

    def __init__(self, folder: Path, sync: bool) -> None:
        self._folder, self._sync = folder, sync
        self._latest: tuple[int, Arrays] | None = None

    def before(self, round_number: int) -> tuple[int, Arrays]:
        """The last round before this one that left a state, and that state. (0, {}) if there is none."""
        if self._latest is not None and self._latest[0] < round_number:
            return self._latest
        earlier = max((number for number in self._rounds() if number < round_number), default=0)
        return (earlier, load_arrays(self._path(earlier), FORMAT)[1]) if earlier else (0, {})

    def save(self, round_number: int, state: Arrays, started_from: int) -> None:
        make_folder(self._folder)
        save_arrays(self._path(round_number), FORMAT, {"round": round_number}, state, self._sync)
        self._latest = (round_number, state)
        for number in self._rounds():
            if number not in (round_number, started_from):
                self._path(number).unlink(missing_ok=True)

    def _path(self, round_number: int) -> Path:
        return self._folder / f"round-{round_number}.safetensors"

    def _rounds(self) -> list[int]:
        names = (re.fullmatch(r"round-(\d+)\.safetensors", path.name) for path in self._folder.glob("round-*"))
        return [int(name[1]) for name in names if name]
