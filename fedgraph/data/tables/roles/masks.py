"""Mask columns, such as `train_mask`, `val_mask` and `test_mask`, which together are the split.

A set of masks goes by the name of its training mask, in `data.split` and in a schema.
"""

import re

import numpy as np

from fedgraph.data.splits import PARTS
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import Table
from fedgraph.graph.schema import SPLITS

_WORDS = "(?:is|in|for|mask|split|set|flag|node|edge|link|label)"
_NAME = re.compile(rf"({_WORDS}*)({'|'.join(PARTS)})((?:{_WORDS}s?|idx|index)*\d*)")

Masks = dict[str, int]  # the split flag of each column


def mask_sets(table: Table) -> list[Masks]:
    """Return each set of masks: the columns whose names differ only in the part of the split that they name.

    Booleans with names such as `valid` or `is_test` can be features, so they count only beside one for training.

    Args:
        table: The table to search.
    """
    sets: dict[tuple[str, str], Masks] = {}
    for column in table.names:
        match = _NAME.fullmatch(fold(column))
        if match and ("mask" in match[0] or not values.booleans(table, column, values.NULLS).bad.any()):
            sets.setdefault((match[1], match[3]), {})[column] = PARTS[match[2]]
    return [
        masks
        for (before, after), masks in sets.items()
        if "mask" in before + after or (SPLITS["train"] in masks.values() and (len(masks) > 1 or before or after))
    ]


def mask_columns(table: Table) -> set[str]:
    """Return the columns of all sets of masks, which are features only on request.

    Args:
        table: The table to search.
    """
    return {column for masks in mask_sets(table) for column in masks}


def training_mask(table: Table) -> str | None:
    """Return the training mask of the first set that also holds rows out, if there is one.

    Args:
        table: The table to search.
    """
    sets = (masks for masks in mask_sets(table) if len(masks) > 1)
    return next((column for masks in sets for column, flag in masks.items() if flag == SPLITS["train"]), None)


def read_masks(table: Table, column: str, nulls: tuple[str, ...]) -> np.ndarray | None:
    """Read the set of masks to which a column belongs as uint8 split flags. Returns None if it is no mask.

    Args:
        table: The table that holds the column.
        column: The column's name, as the table spells it.
        nulls: The spellings of a missing value, which counts as false.

    Raises:
        InputError: A cell is no boolean, or a row is in two parts.
    """
    masks = next((masks for masks in mask_sets(table) if column in masks), None)
    if masks is None:
        return None
    otherwise = "or set data.split=[0.6,0.2,0.2] for a random split."
    flags = np.zeros(len(table), np.uint8)
    marked: dict[str, np.ndarray] = {}
    for name, flag in masks.items():
        # A vector holds one mask for each of several published splits.
        read = values.booleans(table, next(iter(table.places(name)), name), nulls)
        if read.bad.any():
            raise table.error(name, read.bad, "is not a boolean, as a mask's cells are", f"Correct it, {otherwise}")
        marks = read.values == 1
        for other, others_marks in marked.items():
            if masks[other] != flag and (both := marks & others_marks).any():
                problem = f"marks a row that {other} marks too, so the masks overlap"
                raise table.error(name, both, problem, f"Put each row in one part, {otherwise}")
        marked[name] = marks
        flags[marks] = flag
    return flags
