"""The owners that files are named after, where each owner has a file of its own."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from fedgraph.data.tables.io.dialect import fold

_KINDS_OF_OWNER = ("bank", "org", "client", "owner", "site", "hospital", "party", "company")
_PART = re.compile(r"(?i)(part|chunk|shard|batch|data)[-_.]?\d|\d{4,}([-_.]|$)")


def distinct_names(paths: Sequence[Path]) -> list[str] | None:
    """Return the piece of each path that sets it apart, as `a` in `a/nodes.csv` or `nodes_a.csv`.

    Returns None if the names are alike, or are those of numbered parts or dates.

    Args:
        paths: Two or more files.
    """
    for level in zip(*(reversed(path.absolute().parent.parts) for path in paths), strict=False):
        if len(set(level)) == len(paths):
            return None if all(map(_PART.match, level)) else [name.partition("=")[2] or name for name in level]
    stems = [re.sub(r"\.\w+(\.(gz|bz2|xz|zst|zip))?$", "", path.name) for path in paths]
    pieces = [re.split(r"([-_. ]+)", stem) for stem in stems]  # words, with the marks between them
    start = _common_start(pieces)
    end = _common_start([words[::-1] for words in pieces])
    if start and pieces[0][start - 2].casefold() in _KINDS_OF_OWNER:
        start -= 2
    names = ["".join(words[start : len(words) - end]) for words in pieces]
    numbered = all(map(_PART.match, stems)) or all(map(_PART.match, names))
    return names if all(names) and len(set(names)) == len(paths) and not numbered else None


def _common_start(pieces: list[list[str]]) -> int:
    """How many pieces all names start with, counting a word only with the mark after it."""
    return len(list(takewhile(lambda same: len(set(same)) == 1, zip(*pieces, strict=False)))) // 2 * 2


def named_owner(path: Path, name: str, owners: Iterable[str]) -> str | None:
    """Return the owner that a file is named after, if there is one.

    Args:
        path: The file.
        name: What `distinct_names` gives for it.
        owners: The owners' names, as the tables spell them.
    """
    whole = f"{path.parent.name}/{path.name}"
    matches = [
        owner
        for owner in owners
        if fold(owner) == fold(name)
        or _holds_word(name, owner)
        or (_holds_word(owner, name) and _holds_word(whole, owner))
    ]
    return max(sorted(matches), key=lambda owner: (owner == name, fold(owner) == fold(name), len(owner)), default=None)


def _holds_word(text: str, word: str) -> bool:
    return re.search(rf"(?i)(?<![^\W_]){re.escape(word)}(?![^\W_])", text) is not None
