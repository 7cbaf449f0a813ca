"""A node table's labels and its split, read as a schema says."""

import logging

import numpy as np

from fedgraph.data.preparation import labelled, time_split
from fedgraph.data.tables import values
from fedgraph.data.tables.inputs import Inputs
from fedgraph.data.tables.schema import TableSchema
from fedgraph.data.tables.table import Table, mask, some
from fedgraph.errors import InputError
from fedgraph.graph.schema import SPLITS

log = logging.getLogger(__name__)

_PARTS = {
    **dict.fromkeys(("train", "training"), SPLITS["train"]),
    **dict.fromkeys(("val", "valid", "validation", "dev"), SPLITS["val"]),
    **dict.fromkeys(("test", "testing"), SPLITS["test"]),
    **dict.fromkeys(("none", "unlabeled", "unlabelled", "predict"), 0),
}


def read_labels(inputs: Inputs, schema: TableSchema, *, scoring: bool = False) -> np.ndarray:
    """Labels as `Target` describes them. With no label column, no node has a label.

    A class that the schema does not list is an error, except when `scoring`: then it counts as no label.
    """
    table, columns, label = inputs.nodes, inputs.roles.label, schema.label
    assert table is not None and label is not None
    if not columns:
        if not scoring:
            log.warning("%s has no column %s, so no node has a label.", table.path, some(schema.columns.label))
        shape = (len(table), len(label.names))
        return np.full(len(table), -1) if label.kind == "class" else np.full(shape, np.nan, np.float32)
    if len(columns) != len(schema.columns.label):
        raise InputError(f"{table.path} needs the label columns {some(schema.columns.label)}. Check data.label.")
    if label.kind != "class" and not label.separator:
        return np.stack([_quantity(table, name, schema) for name in columns], axis=1).astype(np.float32)
    cells = values.categories(table, columns[0], schema.nulls)
    if spelled := table[columns[0]].filter(cells.is_null()).drop_nulls().unique().sort().to_list():
        log.info("%s, column %s: %s means no label (data.nulls).", table.path, columns[0], some(spelled))
    filled = mask(cells.is_not_null())
    rows, items = (
        values.tokens(cells, label.separator) if label.separator else (np.flatnonzero(filled), cells.drop_nulls())
    )
    places = values.positions(items, label.names)
    if (unseen := places < 0).any():
        bad = np.isin(np.arange(len(table)), rows[unseen])
        problem = f"is not among the schema's classes, {some(label.names)}"
        if not scoring:
            raise table.error(columns[0], bad, problem, "Correct it, or add it to label.names in the schema.")
        log.warning("%s", table.error(columns[0], bad, problem, "It counts as no label."))
    if label.kind == "class":
        classes = np.full(len(table), -1)
        classes[rows] = places
        return classes
    flags = np.zeros((len(table), len(label.names)), np.float32)
    flags[rows[~unseen], places[~unseen]] = 1
    flags[~filled] = np.nan
    return flags


def _quantity(table: Table, column: str, schema: TableSchema) -> np.ndarray:
    regression = schema.label is not None and schema.label.kind == "regression"
    read = (values.numbers if regression else values.booleans)(table, column, schema.nulls)
    if read.bad.any():
        remedy = "Correct it, add it to data.nulls if it means no label, or set data.label_kind."
        raise table.error(column, read.bad, f"is not a {'number' if regression else 'boolean'}", remedy)
    return read.values


def given_split(
    inputs: Inputs, schema: TableSchema, labels: np.ndarray, times: np.ndarray | None, *, scoring: bool
) -> np.ndarray | None:
    """Split flags from the split column or from time, or None where the split is random."""
    table, roles, known = inputs.nodes, inputs.roles, labelled(labels)
    assert table is not None
    if roles.split is not None:
        cells = values.without(table[roles.split], schema.nulls).str.to_lowercase()
        places = values.positions(cells, tuple(_PARTS))
        if (bad := (places < 0) & mask(cells.is_not_null())).any():
            remedy = "Use train, val or test, or leave it empty."
            raise table.error(roles.split, bad, "is not a part of the split (data.split)", remedy)
        return np.array([*_PARTS.values(), 0], np.uint8)[places] * known
    if schema.time_cuts and times is not None and roles.node_time:
        if not scoring and (bad := np.isnan(times) & known).any():
            raise table.error(roles.node_time, bad, "is no time", "A split by time needs one for each label.")
        return time_split(times, schema.time_cuts) * known
    needed = schema.columns.split or (schema.time_cuts and schema.columns.node_time)
    if needed and known.any() and not scoring:
        table.require(needed, "by which the schema splits; set data.split or data.time")
    return None


def describe_labels(schema: TableSchema, labels: np.ndarray, flags: np.ndarray, how: str) -> None:
    assert schema.label is not None
    names, known = schema.label.names, labelled(labels)
    if schema.label.kind == "regression":
        found = some(names)
    else:
        counts = np.bincount(labels[known], minlength=len(names)) if labels.ndim == 1 else np.nansum(labels, 0)
        found = some((f"{name} ({count:.0f})" for name, count in zip(names, counts, strict=True)), 12)
    log.info("Labels of kind %s: %s; %d nodes have none.", schema.label.kind, found, (~known).sum())
    if schema.label.kind == "class" and len(names) == 1:
        log.warning(
            "There is only one class, so there is nothing to learn. An empty cell is a node without a label: "
            "give the other nodes a class of their own, or add the other owners' classes to the schema."
        )
    parts = ", ".join(f"{np.count_nonzero(flags & flag)} {name}" for name, flag in SPLITS.items())
    log.info("Split %s: %s.", how, parts)
