"""Files that put nodes into named groups, as papers publish their partitions and splits (docs/comparing.md)."""

import csv
import gzip
import io
import json
import logging
import re
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.keys import Ids

log = logging.getLogger(__name__)

_PICKLES = (".pt", ".pth", ".pkl", ".pickle")
_NUMBER = re.compile(r"\d+\.\d*([eE]\+?\d+)?")
_ID_HEADER = re.compile(r"(?i)((node|graph|paper)[ _]?)?(id|idx|index)|node|graph|paper")
_GROUP_HEADER = re.compile(r"(?i)(client|owner|part|partition|split|set|role|group|fold)([ _]?(id|name))?")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}

Members = dict[str, list[str]]


class _Malformed(Exception):
    pass


def read_groups(file: str, setting: str, ids: Ids) -> dict[str, np.ndarray]:
    """The positions in `ids` of each group's nodes. No node is in two groups."""
    path, known = Path(file).expanduser(), list(map(str, ids.tolist()))
    try:
        groups = _positions(path, _members(path, known), known)
        _check_apart(groups, known)
    except _Malformed as error:
        raise InputError(f"{setting}={path}: {error}") from None
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {setting}={path}: {why}. Give UTF-8 text, JSON, or NumPy arrays.") from None
    return groups


def _members(path: Path, known: list[str]) -> Members:
    if path.is_dir():
        files = sorted(one for one in path.iterdir() if one.is_file() and not one.name.startswith("."))
        return {one.name.partition(".")[0]: _listed(_content(one), known, one.name) for one in files}
    content = _content(path)
    if isinstance(content, dict):
        if all(isinstance(value, list) for value in content.values()):
            return {str(name): _listed(value, known, name) for name, value in content.items()}
        return _by_name(list(content), list(content.values()))
    if not isinstance(content, list) or not content:
        raise _Malformed("it lists no nodes.")
    if isinstance(content, _Rows):
        return _from_rows(content, known)
    if all(isinstance(value, list) for value in content):
        return {str(number): _listed(value, known, number) for number, value in enumerate(content)}
    return _from_rows([[value] for value in content], known)


class _Rows(list[list[Any]]):
    """The rows of a table, as opposed to a list of groups."""


def _content(path: Path) -> Any:
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if path.suffix in _PICKLES or data.startswith(b"\x80"):
        raise _Malformed("a pickle can run code, so it is never opened. Save its lists with numpy.savez, or as JSON.")
    if data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(array, np.ndarray) and array.ndim in (1, 2) for array in arrays.values()):
            raise _Malformed("it holds something other than vectors and tables.")
        if len(arrays) != 1:
            return {name: array.tolist() for name, array in arrays.items()}
        (array,) = arrays.values()
        return _Rows(array.reshape(len(array), -1).tolist())
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    return json.loads(text) if text.lstrip().startswith(("{", "[")) else _table(text)


def _table(text: str) -> _Rows:
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip(" \t,;|") and not line.startswith("#")]
    separator = next((one for one in "\t;|," if lines and all(one in line for line in lines[-2:])), None)
    cells = csv.reader(lines, delimiter=separator, skipinitialspace=True) if separator else map(str.split, lines)
    rows = [[cell.strip().strip('"') for cell in row] for row in cells]
    while rows and not any(row[-1] for row in rows) and min(map(len, rows)) > 1:
        rows = [row[:-1] for row in rows]
    return _Rows(rows)


def _text(value: Any) -> str:
    """3, 3.0 and the 3.000e+00 of `numpy.savetxt` are one name."""
    if isinstance(value, list | dict):
        raise _Malformed("it nests lists where one id or name is expected. Give one partition or split a file.")
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    return str(int(float(text))) if _NUMBER.fullmatch(text) and float(text).is_integer() else text


def _listed(content: Any, known: list[str], name: object) -> list[str]:
    """The members of one group: their ids, or a mask with an entry for each node."""
    if not isinstance(content, list):
        raise _Malformed(f"{name} is not a list of nodes.")
    if len(content) > 1 and any(isinstance(row, list) and len(row) > 1 for row in content):
        raise _Malformed(f"{name} has several columns. Give one partition or split a file.")
    values = [_text(value) for row in content for value in (row if isinstance(row, list) else [row])]
    values = values[1:] if values and _ID_HEADER.fullmatch(values[0]) else values
    if len(values) > 2 and all(value.lower() in _FLAGS for value in values):
        if len(values) != len(known):
            raise _Malformed(f"the mask {name} has {len(values)} entries, and the graph has {len(known)} nodes.")
        return [one for one, value in zip(known, values, strict=True) if _FLAGS[value.lower()]]
    return values


def _from_rows(rows: list[list[Any]], known: list[str]) -> Members:
    header = [_text(cell) for cell in rows[0]]
    if odd := next((row for row in rows if len(row) != len(header)), None):
        raise _Malformed(f"the row {odd!r:.80} does not have the {len(header)} columns of the first, {header!r:.80}.")
    node, group = (
        next((place for place, cell in enumerate(header) if pattern.fullmatch(cell)), None)
        for pattern in (_ID_HEADER, _GROUP_HEADER)
    )
    columns = list(map(list, zip(*rows[(node, group) != (None, None) :], strict=True))) or [[]] * len(header)
    if len(header) == 1:
        if len(columns[0]) != len(known):
            raise _Malformed(
                f"it has {len(columns[0])} entries, and the graph has {len(known)} nodes. "
                "Give one for each node, in order, or two columns: id and name."
            )
        return _by_name(known, columns[0])
    if len(header) > 2 and None in (node, group):
        raise _Malformed("it has more than two columns. Name one of them id, and another client or split.")
    node = (1 if group == 0 else 0) if node is None else node
    return _by_name(columns[node], columns[1 - node if group is None else group])


def _by_name(nodes: list[Any], names: list[Any]) -> Members:
    members: Members = {}
    for node, name in zip(nodes, names, strict=True):
        members.setdefault(_text(name), []).append(_text(node))
    return members


def _positions(path: Path, members: Members, known: list[str]) -> dict[str, np.ndarray]:
    places = {one: place for place, one in enumerate(known)}
    if len(places) < len(known):
        raise _Malformed("this graph's ids are unique only for each owner, so a file cannot name its nodes.")
    if strays := [one for group in members.values() for one in group if one not in places]:
        places = {str(place): place for place in range(len(known))}
        if not all(one in places for group in members.values() for one in group):
            raise _Malformed(f"the graph has no node {strays[0]!r:.80}. Give its ids, or positions counted from 0.")
        log.warning("%s names nodes such as %s that are not ids, so it is read as positions from 0.", path, strays[0])
    return {name: np.unique(np.array([places[one] for one in group], np.int64)) for name, group in members.items()}


def _check_apart(groups: dict[str, np.ndarray], known: list[str]) -> None:
    counts = np.bincount(np.concatenate([np.empty(0, np.int64), *groups.values()]), minlength=len(known))
    if counts.max(initial=0) > 1:
        first, second, *_ = (name for name, places in groups.items() if counts.argmax() in places)
        raise _Malformed(f"the node {known[counts.argmax()]} is in both {first} and {second}. Keep it in one.")
