"""Which types of node the edges of a relation run between."""

import logging

import numpy as np

from fedgraph.data.tables import values
from fedgraph.data.tables.layout import fold
from fedgraph.data.tables.sheets import Choices, Sheet, spelled, type_cells
from fedgraph.data.tables.table import some, to_text
from fedgraph.errors import InputError
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import NODE, EdgeType

log = logging.getLogger(__name__)

_THINGS = ("item", "movie", "product", "merchant", "shop", "book", "song", "track", "page", "post", "article")


def names_for(node_type: str, nodes: dict[str, Sheet]) -> list[str]:
    """The folded names by which a column says that it holds this type's ids."""
    stems = (fold(node_type), fold(node_type).removesuffix("s"))
    columns = {name: fold(sheet.columns.id or "") for name, sheet in nodes.items()}
    own = columns.pop(node_type, "id")
    return [stem + suffix for stem in stems for suffix in ("", "id")] + [own] * (own not in ("id", *columns.values()))


def by_end_types(relation: str, sheet: Sheet, choices: Choices, nodes: dict[str, Sheet]) -> dict[EdgeType, Sheet]:
    """The rows of one relation, by the types of their ends."""
    found = []
    for end in ("source", "target"):
        column, types, codes = _types_of(relation, end, sheet, choices, nodes)
        sheet = sheet.with_columns(**{f"{end}_type": column})
        found.append((types, codes))
    (sources, source_codes), (targets, target_codes) = found
    if len(sources) == len(targets) == 1:
        sheets = {EdgeType(sources[0], relation, targets[0]): sheet}
    else:
        codes = np.broadcast_to(source_codes * len(targets) + target_codes, len(sheet))
        sheets = {
            EdgeType(sources[code // len(targets)], relation, targets[code % len(targets)]): sheet.keep(codes == code)
            for code in np.unique(codes).tolist()
        }
    if not (nodes or choices.schema) and sources == targets == [NODE]:
        _note_two_types(sheet)
    if choices.schema and (stray := [name for name in sheets if name not in choices.schema.edges]):
        raise InputError(
            f"{sheet.table.path} holds edges {spelled(stray[0])}, and the schema does not. "
            "Check data.source_type and data.target_type, or add them to the schema."
        )
    return sheets


def _note_two_types(sheet: Sheet) -> None:
    """Users and items are often numbered alike, and would become one another."""
    source, target = columns = str(sheet.columns.source), str(sheet.columns.target)
    stems = [fold(column).removesuffix("id") for column in columns]
    if sum(stem in _THINGS for stem in stems) == 1 and sheet.table[source].is_in(sheet.table[target].implode()).any():
        log.warning(
            "%s: an id in %s and the same id in %s are one node. If they are two, set data.source_type=%s "
            "data.target_type=%s.",
            *(sheet.table.path, source, target, *stems),
        )


def _types_of(
    relation: str, end: str, sheet: Sheet, choices: Choices, nodes: dict[str, Sheet]
) -> tuple[str | None, list[str], np.ndarray]:
    """The column that gives this end's type, if any; the types; and each row's place among them."""
    table, schema, same = sheet.table, choices.schema, np.zeros(1, np.int64)
    parts = {name: part for name, part in schema.edges.items() if name.relation == relation} if schema else {}
    types = sorted({getattr(name, end) for name in parts} or nodes or [NODE])
    stored = next(filter(None, (getattr(part.columns, f"{end}_type") for part in parts.values())), None)
    column, ends = stored and table.find(stored), getattr(sheet.columns, end)
    for name in choices.given(f"{end}_type", (relation, "edges")):
        column = None if name in types else table.find(name)
        if column in (None, sheet.columns.source, sheet.columns.target):
            return None, [name], same
    if column is None and schema is None and types != [NODE]:
        column = table.guess([f"{end}type", f"{fold(ends)}type"])
    if column is not None:
        cells = type_cells(table, column)
        types = sorted(cells.unique())
        return column, types, values.positions(cells, tuple(types))
    if len(named := [name for name in types if fold(ends) in names_for(name, nodes)]) == 1 or len(types) == 1:
        return None, named or types, same
    return None, types, _by_id(end, sheet, types, nodes)


def _by_id(end: str, sheet: Sheet, types: list[str], nodes: dict[str, Sheet]) -> np.ndarray:
    """The one type that has all the ids, else the one type that has each."""
    column = getattr(sheet.columns, end)
    wanted = node_keys("", to_text(values.names(sheet.table, column)))
    held = np.zeros((len(types), len(sheet)), bool)
    for i, name in enumerate(types):
        if name in nodes and (ids := nodes[name].ids) is not None:
            held[i] = np.isin(wanted, node_keys("", ids))
    known = held.any(axis=0)
    if len(complete := np.flatnonzero(held[:, known].all(axis=1))) == 1:
        return complete
    # An id that no table has is reported later, unless it may be another owner's.
    doubtful = (held.sum(axis=0) > 1) | (~known & bool(getattr(sheet.columns, f"{end}_owner") or not known.any()))
    if doubtful.any():
        remedy = f"Set data.{end}_type to a type, or to a column of types."
        raise sheet.table.error(column, doubtful, f"could be a node of more than one of {some(types)}", remedy)
    return np.where(known, held.argmax(axis=0), held.sum(axis=1).argmax())
