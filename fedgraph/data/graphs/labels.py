"""What a small graph's labels mean. Only NaN or an empty cell is a missing one: -1 is an ordinary label."""

import logging
from collections.abc import Sequence

import numpy as np

from fedgraph.data.graphs.base import LabelledGraphSet
from fedgraph.data.tables.schema.model import LabelKind
from fedgraph.errors import InputError
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.schema import Target
from fedgraph.graph.small import GRAPH

log = logging.getLogger(__name__)

_MOST_CLASSES = 20  # more whole numbers than this are a quantity


def _target(kind: LabelKind, names: Sequence[str]) -> Target:
    return Target(node_type=GRAPH, kind=kind, names=tuple(names), level="graph")


def _binary(known: np.ndarray) -> bool:
    return bool(np.isin(known, (0, 1)).all() or np.isin(known, (-1, 1)).all())


def _guess(known: np.ndarray, columns: int, integers: bool | None) -> LabelKind:
    if _binary(known):
        return "class" if columns == 1 else "multilabel"
    if columns > 1 and np.isin(known, (-1, 0, 1)).all():
        raise InputError(
            "The labels hold -1, 0 and 1. If one of these means 'not measured', replace it with NaN, or in a table "
            "add it to data.nulls. If all are values, set data.label_kind=regression."
        )
    few = (known == known.round()).all() and len(np.unique(known)) <= _MOST_CLASSES
    if columns == 1 and (few if integers is None else integers):
        return "class"
    if columns == 1 and few:
        log.warning("The labels are floats, so they are regressed. For classes, set data.label_kind=class.")
    return "regression"


def from_numbers(
    values: np.ndarray, names: Sequence[str], config: LabelledGraphSet, integers: bool | None = None
) -> tuple[np.ndarray, Target]:
    """Turn numeric labels into a label column and its target, guessing their kind unless it is set.

    Args:
        values: float [graphs, names], with NaN for a missing label.
        names: The name of each column of `values`.
        config: The source's settings, for `label_kind` and `classes`.
        integers: Whether the source's type is an integer, if it has types.
    """
    known = values[~np.isnan(values)]
    kind = config.label_kind or ("class" if config.classes else _guess(known, len(names), integers))
    if kind == "class":
        if len(names) > 1:
            raise InputError(f"Classes need one label a graph, and there are {len(names)}. Check data.label_kind.")
        cells = [None if np.isnan(value) else f"{value + 0:.15g}" for value in values[:, 0].tolist()]
        usual = ([-1, 1] if -1 in known else [0, 1]) if _binary(known) else np.unique(known).tolist()
        return from_names(cells, config, [f"{value + 0:.15g}" for value in usual])
    if config.classes:
        raise InputError(f"data.classes does not go with data.label_kind={kind}. Leave one out.")
    if kind == "multilabel" and not _binary(known):
        raise InputError("data.label_kind=multilabel needs labels of 0 and 1, or of -1 and 1. Correct the others.")
    if np.abs(known).max(initial=0) > np.finfo(np.float32).max:
        raise InputError("A label is infinite or too large for float32. Correct it, or make it a missing one.")
    return (np.maximum(values, 0) if kind == "multilabel" else values).astype(np.float32), _target(kind, names)


def from_names(
    cells: Sequence[str | None], config: LabelledGraphSet, usual: Sequence[str] = ()
) -> tuple[np.ndarray, Target]:
    """Turn class names into an int64 label column and its target.

    Args:
        cells: Each graph's class, or None for no label.
        config: The source's settings, for `label_kind` and `classes`.
        usual: The classes to take if `data.classes` is not set. Without either, they are those in `cells`.
    """
    found = {cell for cell in cells if cell is not None}
    classes = config.classes or usual or in_name_order(found)
    if len(set(classes)) < len(classes):
        raise InputError("data.classes lists a class twice. List each once.")
    if unknown := sorted(found.difference(classes)):
        raise InputError(f"The label {unknown[0]!r:.80} is not among data.classes. Correct it, or add it there.")
    if len(classes) < 2:
        raise InputError(f"All labels are {classes[0]!r:.80}. List the classes of all owners in data.classes=[a,b].")
    places = {name: place for place, name in enumerate(classes)}
    return np.array([-1 if cell is None else places[cell] for cell in cells], np.int64), _target("class", classes)
