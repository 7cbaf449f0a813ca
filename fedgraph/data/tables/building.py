"""From one set of tables to a whole graph."""

import logging
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from fedgraph.data.relations import mirror_rows
from fedgraph.data.tables import Tables, listed
from fedgraph.data.tables.drafting import ALL, draft
from fedgraph.data.tables.encoding import encode
from fedgraph.data.tables.ends import distinct_ends, ends_of, locate, read_ends
from fedgraph.data.tables.inputs import Inputs, read_inputs
from fedgraph.data.tables.layout import fold
from fedgraph.data.tables.listing import known_rows, no_links, read_links
from fedgraph.data.tables.owning import check_unowned, give_owners, owners_wanted
from fedgraph.data.tables.schema import TableSchema, schema_of
from fedgraph.data.tables.schema_file import load_schema
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Graph, Nodes
from fedgraph.graph.schema import OWNER, TIME

log = logging.getLogger(__name__)


def read_graph(options: Tables, seed: int) -> Graph:
    """The graph of `data=tables`. Its `encoding` holds the schema, scaling included."""
    graph = _whole(options, given_schema(options), seed, scoring=False)
    for one, other in combinations([name for name in graph.edges if not name.is_reverse], 2):
        swapped = one[::2] == other[::-2] and len(graph.edges[one])
        if swapped and mirror_rows(graph.edges[one], graph.edges[other], (TIME,)) is not None:
            problem = (
                f"The relation {other.relation} is {one.relation} from its other end, so it would give held-out links "
                "away. Leave it out: messages pass both ways without it."
            )
            if options.task == "link":
                raise InputError(problem)
            log.warning("%s", problem)
    return graph


def encode_tables(options: Tables, encoding: Mapping[str, Any], seed: int = 0) -> Graph:
    """New tables, encoded exactly as those from which a run's `encoding` came.

    Columns that `options` does not name are found by their names in the encoding. The label, split and
    owner columns may be absent. Unseen categories set no input and unseen classes count as no label.
    """
    return _whole(options, given_schema(options, schema_of(encoding)), seed, scoring=True)


def given_schema(options: Tables, schema: TableSchema | None = None) -> TableSchema | None:
    """The caller's schema or that of `data.schema`, once it is clear that no setting contradicts it."""
    if options.schema is not None:
        if schema is not None:
            raise InputError("data.schema is set, but a schema is given already. Leave data.schema out.")
        schema = load_schema(Path(options.schema))
    if schema is None:
        return None
    parts, roles = schema.parts.values(), [part.columns for part in schema.parts.values()]
    types = {fold(feature.column): feature.type for part in parts for feature in part.features}
    of_edges = {fold(feature.column) for part in schema.edges.values() for feature in part.features}
    of_nodes = {fold(feature.column) for part in schema.nodes.values() for feature in part.features}
    edge_features = listed(options.edge_features)
    agrees = {
        "features": set(map(fold, listed(options.features)))
        == (set(types) if options.edge_features is None else of_nodes),
        "edge_features": bool(of_edges) if edge_features == (ALL,) else set(map(fold, edge_features)) == of_edges,
        "exclude": not types.keys() & set(map(fold, listed(options.exclude))),
        "types": all(types.get(fold(name)) == kind for name, kind in (options.types or {}).items()),
        "label": schema.label is not None,
        "label_kind": schema.label is not None and schema.label.kind == options.label_kind,
        "split": bool(any(one.split for one in roles) or any(part.columns.label for part in schema.nodes.values()))
        if isinstance(options.split, str)
        else options.split == schema.shares and not any(one.split for one in roles),
        "time": any(one.time for one in roles),
        "weight": any(one.weight for one in roles),
        "directed": options.directed == schema.directed,
        "reverse": options.reverse == schema.reverse,
        "ids": options.ids == schema.ids,
        "nulls": set(listed(options.nulls)) == set(schema.nulls),
    }
    for name, agreed in agrees.items():
        if getattr(options, name) is not None and not agreed:
            raise InputError(f"data.{name} contradicts the schema. Leave it out, or change the schema.")
    if options.nodes is None and all(part.features or part.columns.label for part in schema.nodes.values()):
        raise InputError("The schema has features or labels, so it needs a node table. Set data.nodes.")
    return schema


def from_ends(node_type: str, inputs: Inputs, schema: TableSchema) -> bool:
    """Whether the nodes of a type with no sheet are the edges' ends. Otherwise there are none of them here."""
    part = schema.nodes[node_type]
    return not (part.features or part.columns.label or (part.columns.id and inputs.nodes))


def _whole(options: Tables, schema: TableSchema | None, seed: int, *, scoring: bool) -> Graph:
    inputs = read_inputs(options, schema)
    schema = schema or draft([inputs])
    ends, nodes, found = {name: read_ends(sheet) for name, sheet in inputs.edges.items()}, {}, {}
    for name in schema.nodes:
        if (sheet := inputs.nodes.get(name)) is not None and sheet.ids is not None:
            found[name] = sheet.ids, sheet.owners
        else:
            found[name] = distinct_ends(ends_of(name, ends) if from_ends(name, inputs, schema) else [])
        ids, owners = found[name]
        if owners is None and not owners_wanted(inputs) and len(ids):
            check_unowned(inputs, schema, ends_of(name, ends))
        scopes = owners if schema.ids == "per_owner" else None
        nodes[name] = Nodes(ids, {} if owners is None else {OWNER: owners}, scopes)
    if not any(map(len, nodes.values())):
        raise InputError(f"{listed(options.edges)[0]} holds no edges, and there is no node table. Set data.nodes.")
    links = {name: no_links(part, schema) for name, part in schema.edges.items()}
    for relation, sheet in inputs.edges.items():
        places = [locate(end, *found[of]) for of, end in zip(relation[::2], ends[relation], strict=True)]
        known = known_rows(sheet, ends[relation], places, options, "")
        links[relation] = read_links(relation, sheet, schema, places, known, scoring=scoring)
    if owners_wanted(inputs):
        give_owners(nodes, ends, links)
    if all(OWNER in one.columns or not len(one) for one in nodes.values()):
        columns = [one.columns for one in inputs.sheets.values()]
        names = [options.owner, *(one.owner for one in columns), *(one.source_owner for one in columns)]
        for one in nodes.values():
            one.columns.setdefault(OWNER, Text.of([]))
            one.owner_names = tuple(dict.fromkeys(filter(None, names)))
    del ends, found
    return encode(inputs, schema, nodes, links, seed, scoring=scoring).graph
