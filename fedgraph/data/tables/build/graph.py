"""From nodes and links to a graph whose columns a model can read.

From one set of tables to a whole graph.
"""

import logging
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedgraph.data.relations import has_timed_examples, in_degrees, mirror_rows, structural_inputs
from fedgraph.data.splits import labelled, random_split
from fedgraph.data.tables.build.edges import distinct_ends, ends_of, known_rows, locate, no_links, read_ends, read_links
from fedgraph.data.tables.build.links import NUMBERS, Links, stored_edges
from fedgraph.data.tables.build.owners import check_unowned, give_owners, owners_wanted
from fedgraph.data.tables.columns.features import describe_features, no_features, read_features
from fedgraph.data.tables.columns.labels import blank_labels, describe_labels, describe_split, given_split, read_labels
from fedgraph.data.tables.config import listed
from fedgraph.data.tables.infer import ALL, draft
from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.table import some
from fedgraph.data.tables.roles.inputs import Inputs, read_inputs
from fedgraph.data.tables.roles.sheets import Sheet, spelled
from fedgraph.data.tables.schema.model import TableSchema, load_schema, schema_of
from fedgraph.data.tables.schema.scaling import node_inputs, sums_of, with_scaling
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Graph, Nodes
from fedgraph.graph.schema import FEATURES, LABEL, OWNER, SPLIT, TIME, EdgeType
from fedgraph.task_traits import traits_of

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """A graph, its nodes' unscaled numbers, and whether the nodes' split was drawn from the seed."""

    graph: Graph
    numbers: dict[str, np.ndarray]
    drawn: bool


def encode(
    inputs: Inputs,
    schema: TableSchema,
    nodes: dict[str, Nodes],
    links: dict[EdgeType, Links],
    seed: int,
    *,
    scoring: bool,
) -> Encoded:
    """Give the nodes and edges their columns. Scaling that the schema lacks comes from these."""
    _describe(schema, nodes, links)
    unscaled = {
        name: read_features(inputs.nodes[name].table, part, schema.nulls) if name in inputs.nodes else no_features(part)
        for name, part in schema.nodes.items()
        if part.features
    }
    if not schema.scaled:
        numbers = [
            links[kind][NUMBERS] if isinstance(kind, EdgeType) else unscaled[kind].numbers
            for kind, part in schema.parts.items()
            if part.numeric
        ]
        schema = with_scaling(schema, np.hstack([sums_of(one) for one in numbers]))
    structural = tuple(name for name in nodes if name not in unscaled)
    graph, drawn = Graph(nodes, {}, schema.target, schema.encoding(), structural), False
    for name, part in schema.nodes.items():
        columns, sheet = nodes[name].columns, inputs.nodes.get(name)
        if part.features:
            columns[FEATURES] = node_inputs(unscaled[name], part)
        if part.columns.time:
            columns[TIME] = np.full(len(nodes[name]), np.nan) if sheet is None else sheet.times
        if part.columns.label:
            drawn = _label_nodes(graph, name, sheet, schema, seed, scoring)
    for relation, edges in links.items():
        graph.edges |= stored_edges(edges, relation, schema, graph.keys, seed)
        if SPLIT in graph.edges[relation].columns and not scoring:
            flags, roles = (
                np.asarray(graph.edges[relation].columns[SPLIT])[: len(edges)],
                schema.edges[relation].columns,
            )
            column = roles.split or (schema.edge_time_cuts and roles.time)
            how = f"of the edges by the column {column}" if column else "of the edges at random"
            if roles.label:
                describe_labels(schema, edges[LABEL], flags, how)
            elif schema.label is None:
                describe_split(flags, how)
    timed = has_timed_examples(graph.schema)
    for name in structural:
        nodes[name].columns[FEATURES] = structural_inputs(in_degrees(graph, name), timed=timed)
    return Encoded(graph, {name: one.numbers for name, one in unscaled.items()}, drawn)


def _label_nodes(graph: Graph, name: str, sheet: Sheet | None, schema: TableSchema, seed: int, scoring: bool) -> bool:
    """Returns whether the split was drawn."""
    if sheet is None:
        graph.nodes[name].columns |= {LABEL: blank_labels(schema, 0), SPLIT: np.zeros(0, np.uint8)}
        return False
    labels = read_labels(sheet, schema, scoring=scoring)
    given = given_split(sheet, schema, labels, scoring=scoring)
    flags = random_split(graph.keys[name], schema.shares, seed) * labelled(labels) if given is None else given
    graph.nodes[name].columns |= {LABEL: labels, SPLIT: flags}
    if not scoring:
        how = "at random" if given is None else f"by the column {sheet.columns.split or sheet.columns.time}"
        describe_labels(schema, labels, flags, how)
    return given is None


def _describe(schema: TableSchema, nodes: dict[str, Nodes], links: dict[EdgeType, Links]) -> None:
    way = "undirected" if all(map(schema.symmetric, links)) else "directed"
    log.info("Graph: %d nodes, %d %s edges.", sum(map(len, nodes.values())), sum(map(len, links.values())), way)
    if schema.types:
        counts = [*nodes.items(), *links.items()]
        log.info("Types: %s.", some((f"{len(one)} {spelled(kind)}" for kind, one in counts), 20))  # type: ignore[arg-type]
    for part in schema.parts.values():
        describe_features(part)
    if schema.label is None:
        log.info("There is no label column; data.label names one.")


def read_graph(options: TableSource, seed: int) -> Graph:
    """The graph of `data=tables`. Its `encoding` holds the schema, scaling included."""
    graph = _whole(options, given_schema(options), seed, scoring=False)
    for one, other in combinations([name for name in graph.edges if not name.is_reverse], 2):
        swapped = one[::2] == other[::-2] and len(graph.edges[one])
        if swapped and mirror_rows(graph.edges[one], graph.edges[other], (TIME,)) is not None:
            problem = (
                f"The relation {other.relation} is {one.relation} from its other end, so it would give held-out links "
                "away. Leave it out: messages pass both ways without it."
            )
            if traits_of(options.task).holds_out_edges:
                raise InputError(problem)
            log.warning("%s", problem)
    return graph


def encode_tables(options: TableSource, encoding: Mapping[str, Any], seed: int = 0) -> Graph:
    """New tables, encoded exactly as those from which a run's `encoding` came.

    Columns that `options` does not name are found by their names in the encoding. The label, split and
    owner columns may be absent. Unseen categories set no input and unseen classes count as no label.
    """
    return _whole(options, given_schema(options, schema_of(encoding)), seed, scoring=True)


def given_schema(options: TableSource, schema: TableSchema | None = None) -> TableSchema | None:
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


def _whole(options: TableSource, schema: TableSchema | None, seed: int, *, scoring: bool) -> Graph:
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
