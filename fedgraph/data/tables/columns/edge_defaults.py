"""What a task on nodes reads of an edge table when no setting lists its features: amounts, times and directions.

Categories and booleans are read only on request. Each costs a dense input on every edge, and on an edge they are often
the label under another name.
"""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from fedgraph.data.tables.columns.kinds import PooledColumn, scalar_type
from fedgraph.data.tables.columns.vectors import vector_length
from fedgraph.data.tables.config import TableConfig, listed
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import is_position, some
from fedgraph.data.tables.roles.ids import IDENTIFIER
from fedgraph.data.tables.roles.sheets import LABELS, Sheet, split_column
from fedgraph.data.tables.schema.model import Kind
from fedgraph.errors import InputError

log = logging.getLogger(__name__)

_EDGE_LIST_COLUMNS = 4  # Source, target, weight and time. Of more columns without names, any may hold ids.
_SENDERS = ("sender", "payer", "debtor", "remitter", "originator")


def names_a_direction(source: str | None) -> bool:
    """Whether the name of the sources' column, such as `payer`, says that edges run one way.

    Args:
        source: That name. `source` and `from` say nothing: undirected graphs are published with them too.
    """
    return fold(source or "").startswith(_SENDERS)


def default_edge_features(kind: Kind, sheets: Mapping[Kind, Sequence[Sheet]], config: TableConfig) -> tuple[str, ...]:
    """Return the columns of numbers and dates of one type of edge, and those that `data.types` names.

    Args:
        kind: The type of edge.
        sheets: Each type's sheets, one for each owner.
        config: The settings of `data=tables`.
    """
    own = sheets[kind]
    table = own[0].table
    nodes = [sheet for name, of_type in sheets.items() if isinstance(name, str) for sheet in of_type]
    labels = {fold(name) for sheet in nodes for name in sheet.columns.label}
    # Where nodes have times too, the model reads each edge's age.
    free_roles = ("weight",) if any(sheet.columns.time for sheet in nodes) else ("weight", "time")
    roles = [value for sheet in own for role, value in vars(sheet.columns).items() if role not in free_roles]
    named = [*(name for value in roles for name in listed(value)), *_names(listed(config.exclude))]
    taken = {split_column(table), *table.find_all(named)}
    typed = set(table.find_all(_names(tuple(config.types or ()))))
    chosen = []
    for name in (name for name in table.names if name not in taken):
        nameless = name in table.unnamed and not (table.headerless and len(table.names) <= _EDGE_LIST_COLUMNS)
        suspect = nameless or IDENTIFIER.search(name) or _is_like_a_label(name, labels)
        if name in typed or (not suspect and _holds_quantities(name, own)):
            chosen.append(name)
    if chosen:
        log.info("%s: the edges' features are %s; data.edge_features=[] turns them off.", table.path, some(chosen))
    return tuple(chosen)


def _names(columns: tuple[str, ...]) -> list[str]:
    """A position is one in the node table."""
    return [name for name in columns if not is_position(name)]


def _is_like_a_label(name: str, labels: set[str]) -> bool:
    """A headerless table's columns are numbered, and share their names with the node table's by chance."""
    folded = fold(name)
    return folded in LABELS or (folded in labels and not is_position(name)) or "fraud" in folded or "launder" in folded


def _holds_quantities(name: str, own: Sequence[Sheet]) -> bool:
    """Whether every owner has the column, with numbers, vectors or dates. A bad cell stops nothing."""
    parts = [(sheet.table, found) for sheet in own if (found := sheet.table.find(name))]
    if len(parts) < len(own):
        return False
    path = own[0].table.path
    try:
        if vector_length(parts, own[0].nulls, quiet=True):
            return True
        kind, read = scalar_type(PooledColumn(parts, own[0].nulls))
    except InputError as error:
        log.warning("%s is left out of the edges' features: %s", name, error)
        return False
    if kind not in ("number", "date") or read is None:
        return False
    if bad := np.count_nonzero(read.bad):
        message = "%s, column %s is left out of the features, as %d cells are no %s; data.edge_features=[%s] shows one."
        log.warning(message, path, name, bad, kind, name)
    return not bad and not np.isnan(read.values).all()
