"""From one set of tables to a whole graph."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedgraph.data.preparation import labelled, random_split
from fedgraph.data.tables import Tables, listed
from fedgraph.data.tables.dates import times
from fedgraph.data.tables.drafting import draft
from fedgraph.data.tables.ends import (
    distinct_ends,
    distinct_links,
    known_links,
    locate,
    read_ends,
    require_one_owner_an_id,
)
from fedgraph.data.tables.features import describe_features, read_features
from fedgraph.data.tables.inputs import Inputs, read_inputs
from fedgraph.data.tables.labels import describe_labels, given_split, read_labels
from fedgraph.data.tables.layout import fold
from fedgraph.data.tables.scaling import node_inputs, structural_inputs, sums_of, with_scaling
from fedgraph.data.tables.schema import TableSchema, load_schema, schema_of
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, OWNER, SPLIT, TIME, Target

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """A graph, its nodes' unscaled numbers, and whether its split was drawn from the seed."""

    graph: Graph
    numbers: np.ndarray
    drawn: bool


def read_graph(options: Tables, seed: int) -> Graph:
    """The graph of `data=tables`. Its `encoding` holds the schema, scaling included."""
    return _whole(options, given_schema(options), seed, scoring=False)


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
    types = {fold(feature.column): feature.type for feature in schema.features}
    roles = schema.columns
    agrees = {
        "features": set(map(fold, listed(options.features))) == set(types),
        "exclude": not types.keys() & set(map(fold, listed(options.exclude))),
        "types": all(types.get(fold(name)) == kind for name, kind in (options.types or {}).items()),
        "label": schema.label is not None,
        "label_kind": schema.label is not None and schema.label.kind == options.label_kind,
        "split": isinstance(options.split, str) or (options.split == schema.shares and not roles.split),
        "time": bool(roles.node_time or roles.edge_time),
        "directed": options.directed == schema.directed,
        "ids": options.ids == schema.ids,
        "nulls": set(listed(options.nulls)) == set(schema.nulls),
    }
    for name, agreed in agrees.items():
        if getattr(options, name) is not None and not agreed:
            raise InputError(f"data.{name} contradicts the schema. Leave it out, or change the schema.")
    if options.nodes is None and (schema.features or schema.label):
        raise InputError("The schema has features or labels, so it needs a node table. Set data.nodes.")
    return schema


def _whole(options: Tables, schema: TableSchema | None, seed: int, *, scoring: bool) -> Graph:
    inputs = read_inputs(options, schema)
    schema = schema or draft([inputs])
    ends = read_ends(inputs)
    ids, owners = distinct_ends(list(ends)) if inputs.ids is None else (inputs.ids, inputs.owners)
    if not len(ids):
        raise InputError(f"{inputs.edges.path} holds no edges, and there is no node table. Set data.nodes.")
    if owners is None and (options.source_owner or options.target_owner):
        raise InputError("The edges name owners, but the nodes do not. Set data.owner or partition.column.")
    if owners is None and schema.ids != "global":
        require_one_owner_an_id(inputs, ends)
    links = known_links(inputs, schema, ends, [locate(inputs, end, ids, owners) for end in ends])
    edges = distinct_links(inputs, schema, links, len(ids)).edges(schema.directed)
    return encode(inputs, schema, ids, owners, edges, seed, scoring=scoring).graph


def encode(
    inputs: Inputs,
    schema: TableSchema,
    ids: Text,
    owners: Text | None,
    edges: Edges,
    seed: int,
    *,
    scoring: bool,
) -> Encoded:
    """Give the nodes their columns. Scaling that the schema lacks comes from these nodes."""
    table, roles = inputs.nodes, inputs.roles
    nodes = Nodes(ids, {}, owners if schema.ids == "per_owner" else None)
    numbers, drawn, target, when = np.empty((len(ids), 0)), False, None, None
    kind = "directed" if schema.directed else "each undirected edge counted both ways"
    log.info("Graph: %d nodes, %d edges (%s).", len(ids), len(edges), kind)
    describe_features(schema)
    if table is not None and schema.features:
        unscaled = read_features(table, schema)
        numbers = unscaled.numbers
        schema = schema if schema.scaled else with_scaling(schema, sums_of(numbers))
        nodes.columns[FEATURES] = node_inputs(unscaled, schema)
    else:
        nodes.columns[FEATURES] = structural_inputs(np.bincount(edges.targets, minlength=len(ids)))
    if table is not None and schema.columns.node_time:
        when = times(table, roles.node_time, schema.nulls) if roles.node_time else None
        nodes.columns[TIME] = np.full(len(ids), np.nan) if when is None else when
    if schema.label is None:
        log.info("There is no label column; data.label names one.")
    else:
        target = Target(node_type=NODE, kind=schema.label.kind, names=schema.label.names)
        labels = read_labels(inputs, schema, scoring=scoring)
        flags = given_split(inputs, schema, labels, when, scoring=scoring)
        how = f"by the column {roles.split or roles.node_time}"
        if flags is None:
            flags = random_split(node_keys(NODE, ids, nodes.scopes), schema.shares, seed) * labelled(labels)
            drawn, how = True, "at random"
        nodes.columns |= {LABEL: labels, SPLIT: flags}
        if not scoring:
            describe_labels(schema, labels, flags, how)
    if owners is not None:
        nodes.columns[OWNER] = owners
        nodes.owner_names = tuple(filter(None, (inputs.options.owner, roles.owner)))
    return Encoded(Graph({NODE: nodes}, {EDGE: edges}, target, schema.encoding()), numbers, drawn)
