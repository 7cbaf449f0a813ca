"""One party's node and edge tables, by type."""

import logging
from dataclasses import dataclass, replace

from fedgraph.data.tables.config import listed
from fedgraph.data.tables.io import values
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import note_look_alikes, some
from fedgraph.data.tables.roles.edges import END_SUFFIXES, ENDS, read_edges
from fedgraph.data.tables.roles.nodes import IDS, read_nodes
from fedgraph.data.tables.roles.sheets import LABELS, Choices, Sheet, spelled
from fedgraph.data.tables.schema.model import Kind, TableSchema
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.schema import EDGE, NODE, EdgeType

log = logging.getLogger(__name__)

_COMMON = ("split", "name", "type", "owner", "weight", "amount", "time", "date", "timestamp")
_NAMING = ("id", "label", "owner", "time", "source", "target", "edge_id", "weight", "features", "edge_features")


@dataclass(frozen=True, eq=False)
class Inputs:
    """A type of node that only the edges name has no sheet."""

    options: TableSource
    nodes: dict[str, Sheet]
    edges: dict[EdgeType, Sheet]

    @property
    def sheets(self) -> dict[Kind, Sheet]:
        return {**self.nodes, **self.edges}  # type: ignore[dict-item]


def read_inputs(options: TableSource, schema: TableSchema | None = None) -> Inputs:
    """A column comes from the settings, else from the schema, else from a guess."""
    choices, names = Choices(options, schema), _likely_names(options, schema)
    nodes = read_nodes(choices, names)
    edges = read_edges(choices, names, nodes)
    kinds = [*nodes, *edges, *(schema.parts if schema else ())]
    choices.check(
        {"nodes", "edges", *(name for kind in kinds for name in ((kind,) if isinstance(kind, str) else kind))}
    )
    if isinstance(options.nodes, str) and NODE in nodes and edges and not any(NODE in name[::2] for name in edges):
        example = next(iter(edges)).target
        raise InputError(f"The edges' ends have types, so name the node table's: data.nodes={{{example}:FILE}}.")
    edges = {name: _labelled_if_filled(name, sheet, schema, len(edges) > 1) for name, sheet in edges.items()}
    inputs = Inputs(options, nodes, edges)
    if len(found := [kind for kind, sheet in inputs.sheets.items() if sheet.columns.label]) > 1:
        first, column = found[0], inputs.sheets[found[0]].columns.label[0]
        raise InputError(
            f"{some(map(spelled, found))} all have labels, and a run learns those of one type. Choose it, as in "
            f"data.label={{{first if isinstance(first, str) else first.relation}:{column}}}, or leave out "
            "data.node_type or data.edge_type, so that the type is a feature."
        )
    _note_owners(inputs)
    for kind, sheet in list(inputs.sheets.items())[:20]:
        roles = (f"{name}={some(listed(column))}" for name, column in vars(sheet.columns).items() if column)
        log.info(
            "Columns of %s: %s.", {NODE: "the nodes", EDGE: "the edges"}.get(kind, spelled(kind)), ", ".join(roles)
        )
    return inputs


def _note_owners(inputs: Inputs) -> None:
    owners = {
        owner
        for sheet in inputs.sheets.values()
        for column in (sheet.columns.owner, sheet.columns.source_owner, sheet.columns.target_owner)
        if column
        for owner in sheet.table[column].unique().drop_nulls()
    }
    note_look_alikes(owners, "The tables", "owners")


def _labelled_if_filled(name: EdgeType, sheet: Sheet, schema: TableSchema | None, several: bool) -> Sheet:
    """Of several types of edge in one file, those with an empty label column have no labels."""
    label = sheet.columns.label
    empty = several and all(values.without(sheet.table[column], sheet.nulls).is_null().all() for column in label)
    if not label or (schema.edges[name].columns.label if schema else not empty):
        return sheet
    return replace(sheet.with_columns(label=()), withheld=label)


def _likely_names(options: TableSource, schema: TableSchema | None) -> frozenset[str]:
    names = [
        name
        for setting in (*_NAMING, "exclude", "node_type", "edge_type")
        for name in listed(getattr(options, setting))
    ]
    for part in schema.parts.values() if schema else ():
        names += [feature.column for feature in part.features]
        names += [name for column in vars(part.columns).values() for name in listed(column)]
    names += [end + suffix for ends in ENDS.values() for end in ends for suffix in END_SUFFIXES]
    return frozenset(map(fold, [*names, *IDS, *LABELS, *_COMMON]))
